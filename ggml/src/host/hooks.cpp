#include "host/hooks.h"

#include "common/error.h"
#include "common/log.h"
#include "host/executor.h"

#include <cstring>
#include <map>
#include <mutex>

namespace ssd::host {
namespace {

struct HookedDevice {
    Backend (*init)(Device, const char *);
    bool is_cuda;
};

struct HookedBackend {
    int (*compute)(Backend, Graph *);
    void (*free)(Backend);
    std::unique_ptr<Executor> executor;
    bool is_reference;
};

struct Hooks {
    std::mutex mutex;
    const Abi * abi = nullptr;
    std::map<Device, HookedDevice> devices;
    std::map<Backend, HookedBackend> backends;
    void * (*find_cpu_function)(Registry, const char *) = nullptr;
    void (*mark_reference)(Backend, bool) = nullptr;
};

Hooks & hooks() {
    static Hooks & all = *new Hooks;
    return all;
}

template <class Entry> Entry * find(std::map<void *, Entry> & entries, void * key) {
    const std::lock_guard lock(hooks().mutex);
    const auto found = entries.find(key);
    return found == entries.end() ? nullptr : &found->second;
}

int compute(Backend backend, Graph * graph) {
    const HookedBackend & hooked = *find(hooks().backends, backend);
    return hooked.is_reference ? hooked.compute(backend, graph) : hooked.executor->compute(*graph);
}

void free_backend(Backend backend) {
    std::unique_lock lock(hooks().mutex);
    auto entry = hooks().backends.extract(backend);
    lock.unlock();
    entry.mapped().executor.reset();
    entry.mapped().free(backend);
}

Backend init_backend(Device device, const char * params) {
    const HookedDevice & hooked = *find(hooks().devices, device);
    const Backend backend = hooked.init(device, params);
    if (!backend) {
        return nullptr;
    }
    try {
        const std::lock_guard lock(hooks().mutex);
        const Abi & abi = *hooks().abi;
        const Stock stock{abi, device, backend, abi.backend_compute.in(backend)};
        hooks().backends[backend] = {stock.compute, abi.backend_free.in(backend),
                                     hooked.is_cuda ? Executor::for_cuda(stock) : Executor::for_cpu(stock), false};
        abi.backend_compute.in(backend) = compute;
        abi.backend_free.in(backend) = free_backend;
    } catch (const std::exception & error) {
        warn(format("%s, so the host runs as stock", error.what()));
    }
    return backend;
}

void mark_reference(Backend backend, bool is_reference) {
    if (HookedBackend * hooked = find(hooks().backends, backend)) {
        hooked->is_reference = is_reference;
    }
    hooks().mark_reference(backend, is_reference);
}

constexpr const char * MARK_REFERENCE = "ggml_backend_cpu_set_use_ref";

void * find_cpu_function(Registry registry, const char * name) {
    return std::strcmp(name, MARK_REFERENCE) == 0 ? reinterpret_cast<void *>(mark_reference)
                                                  : hooks().find_cpu_function(registry, name);
}

} // namespace

void hook_device(const Abi & abi, Device device, bool is_cuda) {
    const std::lock_guard lock(hooks().mutex);
    hooks().abi = &abi;
    if (auto & init = abi.device_init.in(device); init != init_backend) {
        hooks().devices[device] = {init, is_cuda};
        init = init_backend;
    }
}

void hook_reference_mark(const Abi & abi, Registry cpu) {
    void * mark = abi.ggml.backend_reg_get_proc_address(cpu, MARK_REFERENCE);
    if (auto & find_function = abi.registry_function.in(cpu); mark && find_function != find_cpu_function) {
        hooks().mark_reference = reinterpret_cast<void (*)(Backend, bool)>(mark);
        hooks().find_cpu_function = find_function;
        find_function = find_cpu_function;
    }
}

} // namespace ssd::host
