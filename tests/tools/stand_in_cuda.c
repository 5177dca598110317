// A plug-in under the CUDA backend's name, with one device that no model is put on. As the process ends, it says which
// library holds the function that would make that device's backends.

#define _GNU_SOURCE
#include "ggml-backend-impl.h"

#include <dlfcn.h>
#include <stdio.h>

static const char * device_name(ggml_backend_dev_t device) { return "CUDA0"; }
static void memory(ggml_backend_dev_t device, size_t * free, size_t * total) { *free = *total = 0; }
static enum ggml_backend_dev_type type(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_GPU; }
static ggml_backend_t make_backend(ggml_backend_dev_t device, const char * params) { return NULL; }

static struct ggml_backend_device only;
static const char * buffer_type_name(ggml_backend_buffer_type_t type) { return "CUDA0"; }
static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) { return NULL; }
static struct ggml_backend_buffer_type buffers = {.iface = {.get_name = buffer_type_name, .alloc_buffer = allocate},
                                                  .device = &only};
static ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device) { return &buffers; }

static struct ggml_backend_reg registry;
static struct ggml_backend_device only = {.iface = {.get_name = device_name,
                                                    .get_description = device_name,
                                                    .get_memory = memory,
                                                    .get_type = type,
                                                    .init_backend = make_backend,
                                                    .get_buffer_type = buffer_type},
                                          .reg = &registry};

static const char * registry_name(ggml_backend_reg_t reg) { return "CUDA"; }
static size_t device_count(ggml_backend_reg_t reg) { return 1; }
static ggml_backend_dev_t device_at(ggml_backend_reg_t reg, size_t index) { return &only; }

static struct ggml_backend_reg registry = {
    .api_version = GGML_BACKEND_API_VERSION,
    .iface = {.get_name = registry_name, .get_device_count = device_count, .get_device = device_at}};

ggml_backend_reg_t ggml_backend_init(void) { return &registry; }

__attribute__((destructor)) static void report(void) {
    Dl_info holder;
    dladdr((void *)only.iface.init_backend, &holder);
    fprintf(stderr, "CUDA0's backends are made by %s\n", holder.dli_fname);
}
