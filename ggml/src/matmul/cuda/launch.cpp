// Starts a plan's main loop. A prompt's dense product runs slab by slab, and may call cuBLASLt.

#include "matmul/cuda/slab.h"
#include "runtime/cuda/cublas_lt.h"
#include "runtime/scratch.h"

#include <utility>

namespace ssd::matmul {
namespace {

using gemm::CUBLAS_WORKSPACE_BYTES, gemm::Slab;

template <class Layout> Job<Layout> job_of(const Problem & p, const Plan & plan, const Layout & layout, Context c) {
    c.scratch = align_scratch(c.scratch);
    return {{p, plan.path, plan.encoding, plan.link, c, p.n_sharing()}, layout};
}

// In the memory of F32 rows, from this token on. Slabs begin with whole tiles.
gemm::Handover handover_in(const float * rows, int n_token, int n_column, int token) {
    char * const start = reinterpret_cast<char *>(const_cast<float *>(rows));
    const int64_t skipped = gemm::handed_bytes(token, n_column), all = gemm::handed_bytes(n_token, n_column);
    return {start + skipped, reinterpret_cast<uint16_t *>(start + all + skipped / (STEP / gemm::STRIPS))};
}

// Calls each(slab, first_row), with the rows innermost.
template <class Each> void for_each_slab(const Job<gemm::Layout> & job, Each each) {
    const Activations & a = job.activations;
    const gemm::Layout & l = job.layout;
    const int n_row = job.weights.n_row;
    for (int token = 0; token < a.n_token; token += l.slab_tokens) {
        for (int row = 0; row < n_row; row += l.slab_rows) {
            Slab slab{
                job, n_row, a.is_handed_over ? handover_in(a.data, a.n_token, a.n_column, token) : gemm::Handover{},
                job.epilogue.hands_over() ? handover_in(job.epilogue.raw, a.n_token, n_row, token) : gemm::Handover{}};
            slab.activations.data += token * a.stride;
            slab.activations.factor += token * a.factor_stride;
            slab.activations.token_gates += token * a.token_gate_stride;
            slab.activations.gate_logits += a.gate_weights ? token : 0;
            slab.activations.n_token = lesser(l.slab_tokens, a.n_token - token);
            slab.weights.data += row * job.weights.row_bytes;
            slab.weights.n_row = lesser(l.slab_rows, n_row - row);
            const int64_t offset = int64_t(token) * n_row + row;
            slab.epilogue.raw += offset;
            slab.epilogue.out += offset;
            slab.epilogue.residual += job.epilogue.residual ? offset : 0;
            slab.epilogue.biases += job.epilogue.biases ? row : 0;
            each(slab, row);
        }
    }
}

const char * operand_weights(const Slab & slab) {
    return slab.layout.rewrites_weights ? slab.at<char>(slab.layout.weights) : slab.weights.data;
}

LtProduct lt_product(const Slab & slab) {
    const bool fp8 = slab.encoding == Encoding::FP8_ROWS;
    return {fp8                                    ? CUDA_R_8F_E4M3
            : slab.encoding == Encoding::BF16_ROWS ? CUDA_R_16BF
                                                   : CUDA_R_16F,
            slab.weights.n_row,
            slab.activations.n_token,
            slab.weights.n_column,
            slab.out_stride,
            operand_weights(slab),
            slab.at<char>(slab.layout.activations),
            slab.at<float>(slab.layout.row_scales),
            slab.at<float>(slab.layout.token_scales),
            fp8 ? slab.epilogue.residual : nullptr,
            fp8 ? slab.epilogue.out : slab.epilogue.raw};
}

void multiply_slab(const Slab & slab) {
    const auto run_cublas = [&] {
        lt_product(slab).run(slab.at<char>(slab.layout.workspace), CUBLAS_WORKSPACE_BYTES,
                             static_cast<cudaStream_t>(slab.context.stream));
    };
    if (slab.path == Path::WGMMA) {
        multiply_wgmma(slab);
    } else if (slab.path == Path::MMA) {
        multiply_mma(slab);
    } else if (slab.path == Path::INT8) {
        multiply_int8(slab);
    } else if (slab.path == Path::CUBLAS) {
        if (slab.layout.rewrites_weights) {
            dequantize_weights(slab);
        }
        run_cublas();
        finish(slab);
    } else {
        quantize_weights(slab);
        slab.path == Path::FP8_CUBLAS ? run_cublas() : multiply_fp8(slab, operand_weights(slab));
    }
}

template <class Layout> void run_alone(const Job<Layout> & job, bool is_prepared) {
    if constexpr (std::is_same_v<Layout, split_k::Layout> || std::is_same_v<Layout, matvec::Layout> ||
                  std::is_same_v<Layout, few::Layout> || std::is_same_v<Layout, batch::Layout>) {
        run(Jobs<Layout>{job}, is_prepared);
    } else {
        run(job, is_prepared);
    }
}

// Only the first of their launches takes the routing snapshot.
template <class Layout>
void run_together(const std::vector<Problem> & problems, const std::vector<Plan> & plans, const Context & context) {
    Jobs<Layout> jobs;
    bool has_snapshot = false;
    const bool is_encoded_once =
        plans[0].path == Path::BATCH && std::all_of(problems.begin(), problems.end(), [&](const Problem & p) {
            return batch::is_interleaved(p.weights.type) == batch::is_interleaved(problems[0].weights.type);
        });
    for (size_t i = 0; i < problems.size(); ++i) {
        jobs.push_back(job_of(problems[i], plans[i], std::get<Layout>(plans[i].layout), context));
        jobs.back().snapshot.is_due &= !has_snapshot;
        if (i + 1 == problems.size() || !plans[i + 1].joins) {
            has_snapshot |= jobs[0].snapshot.is_due;
            const bool is_prepared = is_encoded_once && jobs.size() <= i;
            run(std::exchange(jobs, {}), is_prepared);
        }
    }
}

} // namespace

void run(const Job<gemm::Layout> & job, bool is_prepared) {
    for_each_slab(job, [&](const Slab & slab, int row) {
        if (row == 0 && !is_prepared) {
            slab.taken.tiles ? settle_operands(slab) : encode(slab);
        }
        multiply_slab(slab);
    });
}

bool can_multiply(const Problem & problem, const Plan & plan, int ordinal) {
    if (plan.path == Path::FP8_MMA || plan.path == Path::FP8_SCALAR) {
        require_fp8_toolkit();
    }
    bool supported = true;
    if (plan.path == Path::CUBLAS || plan.path == Path::FP8_CUBLAS) {
        const OnDevice device(ordinal);
        // Only the alignment of scratch matters here.
        const Context context{reinterpret_cast<void *>(uintptr_t(SCRATCH_ALIGNMENT)), nullptr, ordinal, nullptr};
        for_each_slab(job_of(problem, plan, std::get<gemm::Layout>(plan.layout), context), [&](const Slab & slab, int) {
            supported &= lt_product(slab).is_supported(CUBLAS_WORKSPACE_BYTES);
        });
    }
    return supported;
}

void multiply(const Problem & problem, const Plan & plan, bool is_prepared, const Context & context) {
    const OnDevice device(context.ordinal);
    std::visit([&](const auto & layout) { run_alone(job_of(problem, plan, layout, context), is_prepared); },
               plan.layout);
}

void multiply(const std::vector<Problem> & problems, const std::vector<Plan> & plans, const Context & context) {
    const OnDevice device(context.ordinal);
    (plans[0].path == Path::MATVEC  ? run_together<matvec::Layout>
     : plans[0].path == Path::FEW   ? run_together<few::Layout>
     : plans[0].path == Path::BATCH ? run_together<batch::Layout>
                                    : run_together<split_k::Layout>)(problems, plans, context);
}

} // namespace ssd::matmul
