#include "ops/mamba2/scan/fused_plan.h"

#include "ops/mamba2/scan/layouts.h"
#include "runtime/error.h"

namespace ssd::fused {
namespace {

// The wave-cost model, in microseconds on an H100 at d_state 128. A block has an SM to itself and takes its chunks in
// order. Splitting a head's channels over more blocks needs no combine step, but each block fetches all of B and C.
constexpr double WAVE_START = 3;
// On mma.sync a chunk's time goes by the warps, of which a fifth shares a scheduler.
constexpr double SCAN_CHUNK[MAX_COMPUTE_WARPS] = {1.5, 1.55, 1.8, 1.87, 2.75};
constexpr double MIXER_CHUNK[MAX_COMPUTE_WARPS] = {1.75, 2.1, 2.15, 2.35, 3};
constexpr double WGMMA_CHUNK = 1.58, SPECIALISED_CHUNK = 2;
constexpr double RELAY_START = 2.2, RELAY_SHARE = 0.72; // of one block's time; carrying the state is its combine step
constexpr double L2_BYTES_PER_SM = 36e3;                // a microsecond, when all SMs ask

bool uses_wgmma(FusedForm form) { return form != FusedForm::LANES && form != FusedForm::TMA; }

double chunk_time(const ScanProblem & p, const FusedShape & shape) {
    if (uses_wgmma(shape.form)) {
        return p.is_mixer() ? SPECIALISED_CHUNK : WGMMA_CHUNK;
    }
    return (p.is_mixer() ? MIXER_CHUNK : SCAN_CHUNK)[shape.n_warp - 1];
}

double cost(const ScanProblem & p, const Layout & layout, const FusedShape & shape, int n_processor) {
    const bool is_relay = shape.form == FusedForm::RELAY;
    const int64_t n_block = int64_t(p.n_seq) * p.n_head * shape.n_part * legs(shape.form);
    const double start = WAVE_START + (is_relay ? RELAY_START : 0);
    const double n_chunk =
        greater(1.0, double(p.n_token) / CHUNK / (p.cu_seqlens ? p.n_seq : 1)) * (is_relay ? RELAY_SHARE : 1);
    const double compute = chunk_time(p, shape) * layout.n_term * (128 + layout.d_state) / 256;
    const double bytes = layout.record_bytes() + (p.is_mixer() ? 3 : 2) * shape.n_warp * TILE * CHUNK * 4;
    const auto wave = [&](int64_t n_busy) {
        return n_busy ? start + n_chunk * greater(compute, bytes * double(n_busy) / n_processor / L2_BYTES_PER_SM) : 0;
    };
    // With one stage, fetching and computing take turns.
    return (double(n_block / n_processor) * wave(n_processor) + wave(n_block % n_processor)) *
           (shape.n_stage == 1 ? 1.5 : 1);
}

// A preparing block takes three or four times as long over a chunk as a main block. One wave of them is soon over
// anyway, and a mixer's first wave goes on its history.
int preparers(const ScanProblem & p, const FusedShape & shape, int n_processor) {
    const int n_idle = n_processor - p.n_head * shape.n_part;
    const bool is_one_run = p.n_seq == 1 && !p.cu_seqlens && p.n_snapshot == 1;
    const bool has_many = int64_t(p.n_token / CHUNK) * p.n_group > (p.is_mixer() ? n_processor : n_idle);
    return shape.bulk_copy && allows_preparers(shape.form) && is_one_run && n_idle >= 4 * p.n_group && has_many ? n_idle
                                                                                                                : 0;
}

// A plan that is made from sizes alone has no data, and counts on the usual strides.
bool suits_tma(const ScanProblem & p, const ggml_ssd_rows & rows) {
    constexpr int64_t STRIDE_LIMIT = int64_t(1) << 38;
    const bool steps_on =
        rows.stride_token > 0 && (p.n_seq == 1 || (rows.stride_seq > 0 && rows.stride_seq < STRIDE_LIMIT));
    return steps_on || !rows.data;
}

FusedForm form_with(int n_warp, const ScanProblem & p, const Layout & layout, bool has_wgmma) {
    if (p.is_gated) {
        return has_wgmma && n_warp == GROUP_WARPS ? FusedForm::WGMMA : FusedForm::LANES;
    }
    if (!has_wgmma || layout.n_term != 1 || !is_plain(p.x) || !is_plain(p.y)) {
        return FusedForm::LANES;
    }
    if (n_warp == GROUP_WARPS && has_strict(layout.d_state)) {
        return p.is_mixer() ? FusedForm::SPECIALISED : FusedForm::WGMMA;
    }
    // TMA can cut a chunk short only at the tensor's end.
    const bool has_whole_chunks = !p.cu_seqlens && p.n_snapshot == 1 && p.n_token > 0;
    return has_whole_chunks && suits_tma(p, p.x) && suits_tma(p, p.y) ? FusedForm::TMA : FusedForm::LANES;
}

int shared_bytes(const Layout & layout, const FusedShape & shape, bool is_mixer) {
    return layout.channels_offset(shape.n_stage) + shape.n_warp * channel_bytes(shape.form, is_mixer);
}

FusedShape shape_with(int n_warp, const ScanProblem & problem, const Layout & layout, bool native, const Card & card) {
    FusedShape shape{};
    shape.form = form_with(n_warp, problem, layout, native && card.has_wgmma());
    shape.n_warp = n_warp;
    shape.n_part = problem.head_dim / TILE / n_warp;
    shape.bulk_copy = native && card.has_tma();
    shape.n_stage = MAX_STAGES;
    while (shape.n_stage > 0 && shared_bytes(layout, shape, problem.is_mixer()) > card.shared_bytes) {
        --shape.n_stage;
    }
    shape.shared_bytes = shared_bytes(layout, shape, problem.is_mixer());
    return shape;
}

// Snapshots are stored before the legs meet, and might be stored over the first state. A mixer's second leg would have
// to convolve the early chunks too, and gains nothing.
bool can_relay(const ScanProblem & p, const FusedShape & shape, int n_processor) {
    return shape.form == FusedForm::WGMMA && p.n_snapshot == 1 &&
           2 * int64_t(p.n_seq) * p.n_head * shape.n_part <= n_processor;
}

} // namespace

const char * obstacle(const ScanProblem & problem, int n_term, const Card & card) {
    const int n = problem.d_state;
    if (!card.has_async_copies()) {
        return "the fused path needs Ampere or a later card";
    }
    if (n != 64 && n != 96 && n != 128 && n != 256) {
        return "the fused path needs a d_state of 64, 96, 128 or 256";
    }
    if (n_term == 2 && !has_strict(n)) {
        return "the fused path has no strict precision at d_state 256";
    }
    if (problem.head_dim % TILE != 0) {
        return "the fused path needs a head_dim that 16 divides";
    }
    if (Layout{n, n_term}.channels_offset(1) + 2 * channel_bytes(FusedForm::LANES, false) > card.shared_bytes) {
        return "the fused path needs more shared memory than the card has";
    }
    return nullptr;
}

FusedShape choose_shape(const ScanProblem & problem, int n_term, bool native, const Card & card) {
    const Layout layout{problem.d_state, n_term};
    FusedShape best{};
    double least = 0;
    const auto weigh = [&](const FusedShape & shape) {
        if (const double time = cost(problem, layout, shape, card.n_processor); best.n_warp == 0 || time < least) {
            best = shape;
            least = time;
        }
    };
    for (int n_warp = MAX_COMPUTE_WARPS; n_warp > 0; --n_warp) {
        FusedShape shape = shape_with(n_warp, problem, layout, native, card);
        if (problem.head_dim / TILE % n_warp != 0 || shape.n_stage == 0) {
            continue;
        }
        weigh(shape);
        if (can_relay(problem, shape, card.n_processor)) {
            shape.form = FusedForm::RELAY;
            weigh(shape);
        }
    }
    best.n_preparer = preparers(problem, best, card.n_processor);
    return best;
}

std::string describe(const ScanProblem & problem, const FusedShape & shape) {
    return format("%lld blocks of %d channels, %s, %s, %d stages",
                  (long long)problem.n_seq * problem.n_head * shape.n_part, shape.n_warp * TILE,
                  uses_wgmma(shape.form) ? "wgmma" : "mma.sync", shape.bulk_copy ? "TMA" : "cp.async", shape.n_stage) +
           (shape.form == FusedForm::TMA           ? ", x and y by TMA"
            : shape.form == FusedForm::SPECIALISED ? ", warp-specialised"
            : shape.form == FusedForm::RELAY       ? ", each a relay of two"
                                                   : "") +
           (shape.n_preparer ? format(", prepared on %d SMs", shape.n_preparer) : "");
}

} // namespace ssd::fused
