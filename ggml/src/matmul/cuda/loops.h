// Each main loop's part of kernels.h. The device is current, and scratch is aligned.

#pragma once

#include "matmul/kernels.h"
#include "runtime/cuda/launching.h"

namespace ssd::matmul {

template <class T> T * in_scratch(const Context & context, int64_t offset) {
    return reinterpret_cast<T *>(static_cast<char *>(context.scratch) + offset);
}

void run(const gemm::Layout &, const Problem &, const Plan &, bool is_prepared, const Context &);
void run(const grouped::Layout &, const Problem &, const Plan &, bool is_prepared, const Context &);
void run(const split_k::Layout &, const Problem &, const Plan &, bool is_prepared, const Context &);
void run(const matvec::Layout &, const Problem &, const Plan &, bool is_prepared, const Context &);

// From the epilogue's `raw` to its `out`. With no weights the rows have theirs already. It sets the grid's sizes.
void add_up_experts(const Problem & problem, const float * router_weights, cuda::Grid grid);

} // namespace ssd::matmul
