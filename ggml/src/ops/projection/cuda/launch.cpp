// Runs a projection slab by slab, on the path that its plan names.

#include "ops/projection/cuda/slab.h"
#include "ops/projection/kernels.h"
#include "runtime/cuda/cublas_lt.h"
#include "runtime/cuda/launching.h"
#include "runtime/gpu.h"
#include "runtime/scratch.h"

namespace ssd::cuda {
namespace {

using namespace cuda::projection;

// In the memory of F32 rows, from this token on. Slabs begin with whole tiles.
Handover handover_in(const float * rows, int n_token, int n_column, int token) {
    char * const start = reinterpret_cast<char *>(const_cast<float *>(rows));
    const int64_t skipped = handed_bytes(token, n_column);
    return {start + skipped,
            reinterpret_cast<uint16_t *>(start + handed_bytes(n_token, n_column) + skipped / (STEP / STRIPS))};
}

// Calls each(slab, first_token, first_row), with the rows innermost.
template <class Each>
void for_each_slab(const Activations & a, const Product & p, const Plan & plan, char * scratch, int ordinal,
                   Each each) {
    const bool dependent_launch = device_facts(ordinal).has_dependent_launch();
    for (int token = 0; token < a.n_token; token += plan.slab_tokens) {
        for (int row = 0; row < p.n_row; row += plan.slab_rows) {
            const int64_t offset = int64_t(token) * p.n_row + row;
            const Product part{p.weights + row * p.row_bytes,
                               p.type,
                               lesser(plan.slab_rows, p.n_row - row),
                               p.row_bytes,
                               p.raw + offset,
                               p.out + offset,
                               p.scale,
                               p.residual ? p.residual + offset : nullptr,
                               p.codebook};
            each(Slab{plan, scratch, part, lesser(plan.slab_tokens, a.n_token - token), a.n_column, p.n_row,
                      dependent_launch,
                      plan.takes_operands ? handover_in(a.data, a.n_token, a.n_column, token) : Handover{},
                      plan.gives_operands ? handover_in(p.raw, a.n_token, p.n_row, token) : Handover{}},
                 token, row);
        }
    }
}

const char * operand_weights(const Slab & slab) {
    const WeightType type = slab.product.type;
    const bool as_stored =
        slab.plan.path == Path::CUBLAS ? !weight_format(int(type))->is_quantized() : type == WeightType::F8_E4M3;
    return as_stored ? slab.product.weights : slab.at<char>(slab.plan.weights);
}

LtProduct lt_product(const Slab & slab) {
    const Plan & plan = slab.plan;
    const Product & p = slab.product;
    const bool fp8 = plan.encoding == Encoding::FP8_ROWS;
    return {fp8                                    ? CUDA_R_8F_E4M3
            : plan.encoding == Encoding::BF16_ROWS ? CUDA_R_16BF
                                                   : CUDA_R_16F,
            p.n_row,
            slab.n_token,
            slab.n_column,
            slab.out_stride,
            operand_weights(slab),
            slab.at<char>(plan.activations),
            slab.at<float>(plan.row_scales),
            slab.at<float>(plan.token_scales),
            fp8 ? p.residual : nullptr,
            fp8 ? p.out : p.raw};
}

void multiply(const Slab & slab, unsigned * ticket, cudaStream_t stream) {
    const auto run_cublas = [&] {
        lt_product(slab).run(slab.at<char>(slab.plan.workspace), CUBLAS_WORKSPACE_BYTES, stream);
    };
    if (slab.plan.path == Path::WGMMA) {
        multiply_wgmma(slab, ticket, stream);
    } else if (slab.plan.path == Path::CUBLAS) {
        if (operand_weights(slab) != slab.product.weights) {
            dequantize_weights(slab, stream);
        }
        run_cublas();
        finish_outputs(slab, stream);
    } else {
        quantize_weights(slab, stream);
        slab.plan.path == Path::FP8_CUBLAS ? run_cublas() : multiply_fp8(slab, operand_weights(slab), stream);
    }
}

} // namespace

bool can_project(const Activations & activations, const Product & product, const Plan & plan, int ordinal) {
    if (plan.path == Path::FP8_MMA || plan.path == Path::FP8_SCALAR) {
        require_fp8_toolkit();
    }
    bool supported = true;
    if (plan.path == Path::CUBLAS || plan.path == Path::FP8_CUBLAS) {
        const OnDevice device(ordinal);
        // Only the alignment of scratch matters here.
        char * const scratch = reinterpret_cast<char *>(uintptr_t(SCRATCH_ALIGNMENT));
        for_each_slab(activations, product, plan, scratch, ordinal, [&](const Slab & slab, int, int) {
            supported &= lt_product(slab).is_supported(CUBLAS_WORKSPACE_BYTES);
        });
    }
    return supported;
}

void project(const Activations & activations, bool is_encoded, const Product & product, const Plan & plan,
             void * scratch, unsigned * ticket, int ordinal, void * queue) {
    const OnDevice device(ordinal);
    const auto stream = static_cast<cudaStream_t>(queue);
    for_each_slab(activations, product, plan, align_scratch(scratch), ordinal,
                  [&](const Slab & slab, int token, int row) {
                      if (row == 0 && !is_encoded && plan.takes_operands) {
                          settle_operands(slab, stream);
                      } else if (row == 0 && !is_encoded) {
                          Activations part = activations;
                          part.data += token * part.stride;
                          part.factor += token * part.factor_stride;
                          encode_activations(part, slab, stream);
                      }
                      multiply(slab, ticket, stream);
                  });
}

} // namespace ssd::cuda
