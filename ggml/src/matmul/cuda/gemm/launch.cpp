// Runs a projection slab by slab, on the path that its plan names.

#include "matmul/cuda/gemm/slab.h"
#include "runtime/cuda/cublas_lt.h"
#include "runtime/cuda/launching.h"
#include "runtime/gpu.h"
#include "runtime/scratch.h"

namespace ssd::matmul {
namespace {

using namespace gemm;

// In the memory of F32 rows, from this token on. Slabs begin with whole tiles.
Handover handover_in(const float * rows, int n_token, int n_column, int token) {
    char * const start = reinterpret_cast<char *>(const_cast<float *>(rows));
    const int64_t skipped = handed_bytes(token, n_column);
    return {start + skipped,
            reinterpret_cast<uint16_t *>(start + handed_bytes(n_token, n_column) + skipped / (STEP / STRIPS))};
}

// Calls each(slab, first_token, first_row), with the rows innermost.
template <class Each> void for_each_slab(const Problem & p, const Plan & plan, const Context & c, Each each) {
    const Layout & l = std::get<Layout>(plan.layout);
    const Activations & a = p.activations;
    const int n_row = p.weights.n_row;
    Slab slab{};
    slab.path = plan.path;
    slab.encoding = plan.encoding;
    slab.n_processor = l.n_processor;
    slab.out_stride = n_row;
    slab.dependent_launch = device_facts(c.ordinal).has_dependent_launch();
    slab.flags = in_scratch<int>(c, l.flags);
    slab.token_scales = in_scratch<float>(c, l.token_scales);
    slab.row_scales = in_scratch<float>(c, l.row_scales);
    slab.activations = in_scratch<char>(c, l.activations);
    slab.workspace = in_scratch<char>(c, l.workspace);
    slab.rewritten = in_scratch<char>(c, l.weights);
    for (int token = 0; token < a.n_token; token += plan.slab_tokens) {
        slab.n_token = lesser(plan.slab_tokens, a.n_token - token);
        slab.taken = a.is_handed_over ? handover_in(a.data, a.n_token, a.n_column, token) : Handover{};
        slab.given = p.epilogue.hands_over() ? handover_in(p.epilogue.raw, a.n_token, n_row, token) : Handover{};
        for (int row = 0; row < n_row; row += l.slab_rows) {
            const int64_t offset = int64_t(token) * n_row + row;
            Weights & w = slab.weights = p.weights;
            w.data += row * w.row_bytes;
            w.n_row = lesser(l.slab_rows, n_row - row);
            Epilogue & e = slab.epilogue = p.epilogue;
            e.raw += offset;
            e.out += offset;
            e.residual += e.residual ? offset : 0;
            each(slab, token, row);
        }
    }
}

const char * operand_weights(const Slab & slab) {
    const WeightType type = slab.weights.type;
    const bool as_stored =
        slab.path == Path::CUBLAS ? !weight_format(int(type))->is_quantized() : type == WeightType::F8_E4M3;
    return as_stored ? slab.weights.data : slab.rewritten;
}

LtProduct lt_product(const Slab & slab) {
    const Weights & w = slab.weights;
    const bool fp8 = slab.encoding == Encoding::FP8_ROWS;
    return {fp8                                    ? CUDA_R_8F_E4M3
            : slab.encoding == Encoding::BF16_ROWS ? CUDA_R_16BF
                                                   : CUDA_R_16F,
            w.n_row,
            slab.n_token,
            slab.weights.n_column,
            slab.out_stride,
            operand_weights(slab),
            slab.activations,
            slab.row_scales,
            slab.token_scales,
            fp8 ? slab.epilogue.residual : nullptr,
            fp8 ? slab.epilogue.out : slab.epilogue.raw};
}

void multiply_slab(const Slab & slab, unsigned * ticket, cudaStream_t stream) {
    const auto run_cublas = [&] { lt_product(slab).run(slab.workspace, CUBLAS_WORKSPACE_BYTES, stream); };
    if (slab.path == Path::WGMMA) {
        multiply_wgmma(slab, ticket, stream);
    } else if (slab.path == Path::CUBLAS) {
        if (operand_weights(slab) != slab.weights.data) {
            dequantize_weights(slab, stream);
        }
        run_cublas();
        finish_outputs(slab, stream);
    } else {
        quantize_weights(slab, stream);
        slab.path == Path::FP8_CUBLAS ? run_cublas() : multiply_fp8(slab, operand_weights(slab), stream);
    }
}

} // namespace

bool can_multiply(const Problem & problem, const Plan & plan, int ordinal) {
    if (plan.path == Path::FP8_MMA || plan.path == Path::FP8_SCALAR) {
        require_fp8_toolkit();
    }
    bool supported = true;
    if (plan.path == Path::CUBLAS || plan.path == Path::FP8_CUBLAS) {
        const OnDevice device(ordinal);
        // Only the alignment of scratch matters here.
        const Context context{reinterpret_cast<void *>(uintptr_t(SCRATCH_ALIGNMENT)), nullptr, ordinal, nullptr};
        for_each_slab(problem, plan, context, [&](const Slab & slab, int, int) {
            supported &= lt_product(slab).is_supported(CUBLAS_WORKSPACE_BYTES);
        });
    }
    return supported;
}

void run(const Layout &, const Problem & problem, const Plan & plan, bool is_prepared, const Context & context) {
    const auto stream = static_cast<cudaStream_t>(context.stream);
    for_each_slab(problem, plan, context, [&](const Slab & slab, int token, int row) {
        if (row == 0 && !is_prepared && slab.taken.tiles) {
            settle_operands(slab, stream);
        } else if (row == 0 && !is_prepared) {
            Activations part = problem.activations;
            part.data += token * part.stride;
            part.factor += token * part.factor_stride;
            encode_activations(part, slab, stream);
        }
        multiply_slab(slab, context.tickets, stream);
    });
}

} // namespace ssd::matmul
