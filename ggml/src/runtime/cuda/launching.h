// Checked CUDA calls and kernel launches.

#pragma once

#include "runtime/error.h"

#include <cuda_runtime.h>

namespace ssd::cuda {

inline void check(cudaError_t result, const char * doing, ggml_ssd_status status = GGML_SSD_FAILED) {
    if (result != cudaSuccess) {
        cudaGetLastError();
        throw Error(status, format("%s: %s", doing, cudaGetErrorString(result)));
    }
}

inline void require_fp8_toolkit() {
    if (CUDART_VERSION < 12040) {
        throw Error(GGML_SSD_UNSUPPORTED, "the FP8 kernel needs a build with CUDA 12.4 or later");
    }
}

// Makes a device current for a scope.
class OnDevice {
  public:
    explicit OnDevice(int ordinal) : ordinal(ordinal) {
        check(cudaGetDevice(&previous), "no CUDA driver", GGML_SSD_UNAVAILABLE);
        if (previous != ordinal) {
            check(cudaSetDevice(ordinal), "selecting the device", GGML_SSD_UNAVAILABLE);
        }
    }
    OnDevice(const OnDevice &) = delete;
    ~OnDevice() {
        if (previous != ordinal) {
            cudaSetDevice(previous);
        }
    }

  private:
    int ordinal;
    int previous = 0;
};

// Throws why not, where there is no driver or no card.
int current_device();

// Lets a kernel use all the shared memory of the current device. With `shares_sms`, an SM that runs it sets all of that
// aside, so that another kernel's blocks can have the rest.
void allow_shared_memory(const void * kernel, bool shares_sms);

// CUDA loads a file's kernels when the first of them is used. Each file lists an empty one, by which they can be loaded
// sooner. It has code for the same architectures as the others.
bool list_kernel(const void * kernel);
#ifdef __CUDACC__
static __global__ void empty_kernel() {}
[[maybe_unused]] static const bool IS_LISTED = list_kernel(reinterpret_cast<const void *>(empty_kernel));
#endif

struct Grid {
    dim3 blocks;
    int n_thread;
    int shared_bytes;
    cudaStream_t stream;
    bool dependent_launch = false; // programmatic; see ptx::await_previous_launch()
    int cluster = 1;               // blocks, along x
    bool shares_sms = false;       // with the launches before and after it

    template <class... Parameters, class... Arguments>
    void run(void (*kernel)(Parameters...), const Arguments &... arguments) const {
        if (shared_bytes > 48 * 1024 || shares_sms) {
            allow_shared_memory(reinterpret_cast<const void *>(kernel), shares_sms);
        }
        cudaLaunchAttribute attributes[2] = {};
        cudaLaunchConfig_t config{blocks, dim3(n_thread), size_t(shared_bytes), stream, attributes, 0};
        if (dependent_launch) {
            attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
            attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
        }
        if (cluster > 1) {
            attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
            attributes[config.numAttrs++].val.clusterDim = {unsigned(cluster), 1, 1};
        }
        check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
    }
};

} // namespace ssd::cuda
