// The launchers of a projection's kernels. Each takes one slab of tokens and of rows. The device is current.

#pragma once

#include "matmul/cuda/loops.h"

#include "runtime/cuda/launching.h"

namespace ssd::matmul::gemm {

using namespace cuda;

// Where the operands of a slab's tokens are handed over, or NULL: see handover.cuh.
struct Handover {
    char * tiles;
    uint16_t * largest; // of each strip
};

struct Slab {
    Path path;
    Encoding encoding;
    Weights weights;   // the slab's rows
    Epilogue epilogue; // from its first row and token on
    int n_token, n_processor;
    int64_t out_stride;
    bool dependent_launch; // see Grid
    Handover taken, given; // from the product before, and to the one after

    // In scratch: see Layout.
    int * flags;
    float *token_scales, *row_scales;
    char *activations, *workspace, *rewritten; // the last are the weights
};

// Applies the activations' function, and writes them and their scales to scratch. It also clears the flags.
void encode_activations(const Activations & activations, const Slab & slab, cudaStream_t stream);

// In its place, for operands that were handed over.
void settle_operands(const Slab & slab, cudaStream_t stream);

// To scratch, as rows of F16.
void dequantize_weights(const Slab & slab, cudaStream_t stream);

// Writes the rows' scales and, unless the weights are F8_E4M3 already, the rows in that format.
void quantize_weights(const Slab & slab, cudaStream_t stream);

// out = raw times its token's scale, plus the residual. Tokens that this would not change are skipped.
void finish_outputs(const Slab & slab, cudaStream_t stream);

void multiply_wgmma(const Slab & slab, unsigned * ticket, cudaStream_t stream);
void multiply_fp8(const Slab & slab, const char * weights, cudaStream_t stream);

} // namespace ssd::matmul::gemm
