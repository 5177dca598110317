// The faults of libggml-ssd-faulty.so. GGML_SSD_FAULT chooses one:
//
//     kernel       the scan swaps B and C, once it has passed its self-check
//     lost-value   the scan loses one value of y in 256
//     self-check   the host seems to lay out its graphs differently
//     scratch      there is no memory
//     full         there is none the first time
//     driver       there is no CUDA driver
//     missing-op   the host has no SSM_CONV
//
// ggml_ssd_limit_allocations() makes `new` fail.

#include "ops/mamba2/proofs.h"

#include <atomic>
#include <cstdlib>
#include <new>
#include <string_view>
#include <utility>

#ifdef SSD_HAS_CUDA
#include <cuda_runtime.h>
#endif

#define CPU_SCAN "_ZN3ssd3cpu4scanERKNS_11ScanProblemEPvii"
#define CUDA_SCAN "_ZN3ssd4cuda4scanERKNS_11ScanProblemERKNS_8ScanPlanEPviS7_"

using ssd::ScanPlan;
using ssd::ScanProblem;

namespace {

bool is_chosen(std::string_view fault) {
    const char * chosen = std::getenv("GGML_SSD_FAULT");
    return chosen && chosen == fault;
}

ScanProblem spoiled(ScanProblem problem) {
    if (is_chosen("kernel") && problem.n_token != ssd::scan::PROOF_TOKENS) {
        std::swap(problem.B, problem.C);
    }
    return problem;
}

constexpr int LOST_PITCH = 256;

int64_t count_lost(const ScanProblem & p) {
    return is_chosen("lost-value") ? p.n_seq * p.y.stride_seq / LOST_PITCH : 0;
}

int wrong_node_count(void *) { return 1000; }

const char * (*real_op_name)(int);
const char * op_name_without_convolution(int op) {
    return std::string_view(real_op_name(op)) == "SSM_CONV" ? "OTHER" : real_op_name(op);
}

bool is_out_of_memory() {
    static bool has_asked = false;
    return is_chosen("scratch") || (is_chosen("full") && !std::exchange(has_asked, true));
}

std::atomic<int64_t> allocations_left{INT64_MAX};

} // namespace

void real_cpu_scan(const ScanProblem &, void *, int, int) asm("__real_" CPU_SCAN);
void faulty_cpu_scan(const ScanProblem &, void *, int, int) asm("__wrap_" CPU_SCAN);
void real_cuda_scan(const ScanProblem &, const ScanPlan &, void *, int, void *) asm("__real_" CUDA_SCAN);
void faulty_cuda_scan(const ScanProblem &, const ScanPlan &, void *, int, void *) asm("__wrap_" CUDA_SCAN);

void faulty_cpu_scan(const ScanProblem & problem, void * scratch, int thread, int n_thread) {
    real_cpu_scan(spoiled(problem), scratch, thread, n_thread);
    for (int64_t i = 0; i < count_lost(problem); ++i) {
        static_cast<float *>(problem.y.data)[i * LOST_PITCH] = 0;
    }
}

void faulty_cuda_scan(const ScanProblem & problem, const ScanPlan & plan, void * scratch, int ordinal, void * stream) {
    real_cuda_scan(spoiled(problem), plan, scratch, ordinal, stream);
#ifdef SSD_HAS_CUDA
    cudaMemset2DAsync(problem.y.data, 4 * LOST_PITCH, 0, 4, count_lost(problem), static_cast<cudaStream_t>(stream));
#endif
}

extern "C" {

void * __real_dlsym(void * handle, const char * symbol);
void * __wrap_dlsym(void * handle, const char * symbol) {
    if (is_chosen("missing-op") && std::string_view(symbol) == "ggml_op_name") {
        real_op_name = reinterpret_cast<const char * (*)(int)>(__real_dlsym(handle, symbol));
        return real_op_name ? reinterpret_cast<void *>(op_name_without_convolution) : nullptr;
    }
    const bool spoil = is_chosen("self-check") && std::string_view(symbol) == "ggml_graph_n_nodes";
    return spoil ? reinterpret_cast<void *>(wrong_node_count) : __real_dlsym(handle, symbol);
}

// Returns how many of the last limit were left, which is negative if any failed.
GGML_SSD_API int64_t ggml_ssd_limit_allocations(int64_t count) { return allocations_left.exchange(count); }

void * __real__Znwm(size_t bytes);
void * __wrap__Znwm(size_t bytes) { return --allocations_left < 0 ? throw std::bad_alloc() : __real__Znwm(bytes); }

void * __real_aligned_alloc(size_t alignment, size_t bytes);
void * __wrap_aligned_alloc(size_t alignment, size_t bytes) {
    return is_out_of_memory() ? nullptr : __real_aligned_alloc(alignment, bytes);
}

#ifdef SSD_HAS_CUDA
cudaError_t __real_cudaMalloc(void ** memory, size_t bytes);
cudaError_t __wrap_cudaMalloc(void ** memory, size_t bytes) {
    return __real_cudaMalloc(memory, is_out_of_memory() ? size_t(1) << 50 : bytes);
}

cudaError_t __real_cudaDriverGetVersion(int * version);
cudaError_t __wrap_cudaDriverGetVersion(int * version) {
    *version = 0;
    return is_chosen("driver") ? cudaSuccess : __real_cudaDriverGetVersion(version);
}
#endif
}
