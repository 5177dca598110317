// TMA copies of a tile of a tensor of three or four axes, which a tensor map describes (Hopper and later).

#pragma once

#include "arch/ptx/copy.cuh"

#include <cstdint>

namespace ssd::ptx {

struct Corner {
    int column, row, batch;
};

// What lies outside the tensor arrives as zeros.
__device__ __forceinline__ void load_tile([[maybe_unused]] uint32_t to, [[maybe_unused]] const void * map,
                                          [[maybe_unused]] Corner at, [[maybe_unused]] uint32_t barrier) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.tensor.3d." SSD_OWN_SHARED ".global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(barrier)
                 : "memory");
#endif
}

__device__ __forceinline__ void load_tile([[maybe_unused]] uint32_t to, [[maybe_unused]] const void * map,
                                          [[maybe_unused]] Corner at, [[maybe_unused]] int outermost,
                                          [[maybe_unused]] uint32_t barrier) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.tensor.4d." SSD_OWN_SHARED ".global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                 "l"(map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(outermost), "r"(barrier)
                 : "memory");
#endif
}

// What lies outside the tensor is dropped.
__device__ __forceinline__ void store_tile([[maybe_unused]] const void * map, [[maybe_unused]] Corner at,
                                           [[maybe_unused]] uint32_t from) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
                 "cp.async.bulk.commit_group;" ::"l"(map),
                 "r"(at.column), "r"(at.row), "r"(at.batch), "r"(from)
                 : "memory");
#endif
}

// Returns once this thread's stores have read their shared memory.
__device__ __forceinline__ void await_stores_read() {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
#endif
}

} // namespace ssd::ptx
