// The launchers of a prompt's dense product. Each takes one slab of tokens and of rows.

#pragma once

#include "matmul/cuda/job.h"

namespace ssd::matmul::gemm {

// Where the operands of a slab's tokens are handed over, or NULL: see epilogue.cuh.
struct Handover {
    char * tiles;
    uint16_t * largest; // of each strip
};

// Its sizes are the slab's, and its pointers are to the slab's first row and token.
struct Slab : Job<Layout> {
    int64_t out_stride;
    Handover taken, given; // from the product before, and to the one after
};

// Applies the prologue, and writes the operands and their scales to scratch. It also clears the flags.
void encode(const Slab & slab);

// In its place, for operands that were handed over.
void settle_operands(const Slab & slab);

// To scratch, as rows of F16.
void dequantize_weights(const Slab & slab);

// Writes the rows' scales and, unless the weights are F8_E4M3 already, the rows in that format.
void quantize_weights(const Slab & slab);

// out = raw times its token's scale, plus the biases and the residual. Tokens that this would not change are skipped.
void finish(const Slab & slab);

void multiply_wgmma(const Slab & slab);
void multiply_mma(const Slab & slab);
void multiply_int8(const Slab & slab);
void multiply_fp8(const Slab & slab, const char * weights);

} // namespace ssd::matmul::gemm
