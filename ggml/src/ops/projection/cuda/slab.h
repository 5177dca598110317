// The launchers of a projection's kernels. Each takes one slab of tokens and of rows. The device is current.

#pragma once

#include "ops/projection/plan.h"

#include <cuda_runtime.h>

namespace ssd::cuda::projection {

using namespace ssd::projection;

// Where the operands of a slab's tokens are handed over, or NULL: see handover.cuh.
struct Handover {
    char * tiles;
    uint16_t * largest; // of each strip
};

struct Slab {
    Plan plan;
    char * scratch;
    Product product; // with the slab's rows, and pointers to its first row and token
    int n_token, n_column;
    int64_t out_stride;
    bool dependent_launch; // see Grid
    Handover taken, given; // from the product before, and to the one after

    template <class T> SSD_ANYWHERE T * at(int64_t offset) const { return reinterpret_cast<T *>(scratch + offset); }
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

} // namespace ssd::cuda::projection
