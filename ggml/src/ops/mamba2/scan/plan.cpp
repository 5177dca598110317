#include "ops/mamba2/scan/plan.h"

#include "ops/mamba2/scan/chunks.h"
#include "ops/mamba2/scan/fused_plan.h"
#include "ops/mamba2/scan/layouts.h"
#include "runtime/checks.h"

#include <climits>

namespace ssd {
namespace {

constexpr int64_t SCRATCH_LIMIT = 54'000'000; // under the 55 MB that the host's own path takes for Nemotron-Nano-9B
constexpr int MAX_SEGMENT_CHUNKS = 4096;      // keeps grids and cuBLAS batches small
constexpr int MAX_ROW = 1 << 24;              // elements of one token, so that an offset within a row is an int

void check_sizes(const ScanProblem & p) {
    require_range("n_head", p.n_head, 1, UINT16_MAX);
    require_range("head_dim", p.head_dim, 1, MAX_ROW / p.n_head);
    require_range("n_group", p.n_group, 1, p.n_head);
    require_range("d_state", p.d_state, 1, lesser<int>(MAX_ROW / p.n_group, UINT16_MAX));
    require_range("n_seq", p.n_seq, 1, UINT16_MAX);
    require_range("n_token", p.n_token, 0, INT_MAX / 2);
    require_range("n_slot", p.n_slot, 0, INT_MAX);
    require_range("n_snapshot", p.n_snapshot, 1, INT_MAX);
    reject_if(p.n_head % p.n_group != 0, "n_group: %d does not divide n_head, %d", p.n_group, p.n_head);
    require_range("the number of chunks", Chunking(p, cpu::CHUNK).n_number(), 1, INT_MAX / 2);
}

// Cuts the batch into the fewest segments whose scratch is within the limit, and makes them equal.
template <class Bytes> void fit_segments(ScanPlan & plan, const Chunking & chunking, Bytes bytes_for) {
    const int n_chunk = int(chunking.n_number());
    const int64_t fixed = bytes_for(0) + SCRATCH_ALIGNMENT;
    const int64_t fitting = (SCRATCH_LIMIT - fixed) / (bytes_for(1) - bytes_for(0));
    plan.n_segment = ceil_div(n_chunk, int(greater<int64_t>(lesser<int64_t>(fitting, MAX_SEGMENT_CHUNKS), 1)));
    plan.segment_chunks = ceil_div(n_chunk, plan.n_segment);
    plan.scratch_bytes = bytes_for(plan.segment_chunks) + SCRATCH_ALIGNMENT;
}

ScanPlan plan_cpu(const ScanProblem & problem, int path, const Card & card) {
    if (path != GGML_SSD_PATH_AUTO && path != GGML_SSD_PATH_CPU) {
        throw Error(GGML_SSD_UNSUPPORTED, format("the %s path needs a CUDA device", path_name(ggml_ssd_path(path))));
    }
    const int64_t bytes = history_bytes(problem) + card.n_processor * cpu::Layout(problem).bytes + SCRATCH_ALIGNMENT;
    return {GGML_SSD_PATH_CPU, 1, 0, 1, bytes, {}};
}

} // namespace

ScanPlan plan_scan(const ScanProblem & problem, const ggml_ssd_scan_options & options, const Card & card) {
    check_sizes(problem);
    require_range("path", options.path, GGML_SSD_PATH_AUTO, GGML_SSD_PATH_FUSED_MMA);
    require_range("precision", options.precision, GGML_SSD_PRECISION_FAST, GGML_SSD_PRECISION_STRICT);
    require_range("n_processor", card.n_processor, 1, UINT16_MAX);

    if (card.is_cpu()) {
        return plan_cpu(problem, options.path, card);
    }
    require(options.path != GGML_SSD_PATH_CPU, "the cpu path cannot run on a CUDA device");
    require(card.has_mma(), "the card is older than Turing");

    ScanPlan plan{};
    plan.n_term = options.precision == GGML_SSD_PRECISION_STRICT ? 2 : 1;
    const char * obstacle = fused::obstacle(problem, plan.n_term, card);
    if (options.path == GGML_SSD_PATH_GEMM || (options.path == GGML_SSD_PATH_AUTO && obstacle)) {
        require(!problem.is_mixer(), "the gemm path has no mixer");
        plan.path = GGML_SSD_PATH_GEMM;
        fit_segments(plan, Chunking(problem, gemm::CHUNK),
                     [&](int n_chunk) { return gemm::Layout(problem, plan.n_term, n_chunk).bytes; });
        return plan;
    }
    require(!obstacle, obstacle);
    plan.path = GGML_SSD_PATH_FUSED;
    const int64_t chunk_bytes = int64_t(problem.n_group) * fused::Layout{problem.d_state, plan.n_term}.record_bytes();
    fit_segments(plan, Chunking(problem, fused::CHUNK), [&](int n_chunk) {
        return history_bytes(problem) + fused::flag_bytes(problem, n_chunk) + SCRATCH_ALIGNMENT + n_chunk * chunk_bytes;
    });
    plan.fused = fused::choose_shape(problem, plan.n_term, options.path != GGML_SSD_PATH_FUSED_MMA, card);
    return plan;
}

const char * path_name(ggml_ssd_path path) {
    constexpr const char * names[] = {"auto", "fused", "gemm", "cpu", "fused-mma"};
    return names[path];
}

std::string describe(const ScanProblem & p, const ScanPlan & plan) {
    std::string text = format("%s%s: %d x %d heads, %d groups, d_state %d, %d tokens %s %d sequences",
                              path_name(plan.path), plan.n_term == 2 ? " (strict)" : "", p.n_head, p.head_dim,
                              p.n_group, p.d_state, p.n_token, p.cu_seqlens ? "in" : "x", p.n_seq);
    if (p.n_snapshot > 1) {
        text += format(", %d snapshots", p.n_snapshot);
    }
    if (plan.path == GGML_SSD_PATH_FUSED) {
        text += "; " + fused::describe(p, plan.fused);
    }
    if (plan.n_segment > 1) {
        text += format("; %d segments", plan.n_segment);
    }
    return text + format("; %.1f MB of scratch", double(plan.scratch_bytes) / 1e6);
}

} // namespace ssd
