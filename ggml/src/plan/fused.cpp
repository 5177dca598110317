#include "plan/fused.h"

#include "common/error.h"
#include "plan/layouts.h"

namespace ssd::fused {
namespace {

constexpr int AMPERE = 80;
constexpr int HOPPER = 90;

// The wave-cost model, in microseconds on an H100 at d_state 128. A block has an SM to itself and takes its chunks in
// order. Splitting a head's channels over more blocks needs no combine step, but each block fetches all of B and C.
constexpr double WAVE_START = 3;
constexpr double MMA_CHUNK[MAX_COMPUTE_WARPS] = {1.5, 1.55, 1.8, 1.87, 2.75}; // by warps; a fifth shares a scheduler
constexpr double WGMMA_CHUNK = 1.58;
constexpr double RELAY_START = 2.2, RELAY_SHARE = 0.72; // of one block's time; carrying the state is its combine step
constexpr double L2_BYTES_PER_SM = 36e3;                // a microsecond, when all SMs ask

double cost(const ScanProblem & p, const Layout & layout, const FusedShape & shape, int n_processor) {
    const int64_t n_block = int64_t(p.n_seq) * p.n_head * shape.n_part * shape.n_leg;
    const double start = WAVE_START + (shape.n_leg > 1 ? RELAY_START : 0);
    const double n_chunk =
        greater(1.0, double(p.n_token) / CHUNK / (p.cu_seqlens ? p.n_seq : 1)) * (shape.n_leg > 1 ? RELAY_SHARE : 1);
    const double compute =
        (shape.wgmma ? WGMMA_CHUNK : MMA_CHUNK[shape.n_warp - 1]) * layout.n_term * (128 + layout.d_state) / 256;
    const double bytes = layout.record_bytes() + (p.is_mixer() ? 3 : 2) * shape.n_warp * TILE * CHUNK * 4;
    const auto wave = [&](int64_t n_busy) {
        return n_busy ? start + n_chunk * greater(compute, bytes * double(n_busy) / n_processor / L2_BYTES_PER_SM) : 0;
    };
    return double(n_block / n_processor) * wave(n_processor) + wave(n_block % n_processor);
}

// A preparing block takes three or four times as long over a chunk as a main block. One wave of them is soon over
// anyway.
int preparers(const ScanProblem & p, const FusedShape & shape, int n_processor) {
    const int n_idle = n_processor - p.n_head * shape.n_part;
    const bool is_one_run = p.n_seq == 1 && !p.cu_seqlens && p.n_snapshot == 1 && shape.n_leg == 1;
    return shape.bulk_copy && is_one_run && n_idle >= 4 * p.n_group && int64_t(p.n_token / CHUNK) * p.n_group > n_idle
               ? n_idle
               : 0;
}

FusedShape shape_with(int n_warp, const ScanProblem & problem, const Layout & layout, bool native,
                      const ggml_ssd_device & device) {
    FusedShape shape{};
    shape.n_warp = n_warp;
    shape.n_part = problem.head_dim / TILE / n_warp;
    shape.n_leg = 1;
    shape.bulk_copy = native && device.compute_capability >= HOPPER;
    shape.wgmma = native && device.compute_capability == HOPPER && n_warp == WGMMA_WARPS && layout.n_term == 1 &&
                  has_strict(layout.d_state);
    shape.n_stage = MAX_STAGES;
    while (shape.n_stage > 0 && layout.shared_bytes(shape.n_stage, n_warp) > device.shared_bytes) {
        --shape.n_stage;
    }
    shape.shared_bytes = layout.shared_bytes(shape.n_stage, n_warp);
    return shape;
}

// Snapshots are stored before the legs meet, and might be stored over the first state. A mixer's second leg would have
// to convolve the early chunks too, and gains nothing.
bool can_relay(const ScanProblem & p, const FusedShape & shape, int n_processor) {
    return shape.wgmma && !p.is_mixer() && p.n_snapshot == 1 &&
           2 * int64_t(p.n_seq) * p.n_head * shape.n_part <= n_processor;
}

} // namespace

const char * obstacle(const ScanProblem & problem, int n_term, const ggml_ssd_device & device) {
    const int n = problem.d_state;
    if (device.compute_capability < AMPERE) {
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
    if (Layout{n, n_term}.shared_bytes(1, 2) > device.shared_bytes) {
        return "the fused path needs more shared memory than the card has";
    }
    return nullptr;
}

FusedShape choose_shape(const ScanProblem & problem, int n_term, bool native, const ggml_ssd_device & device) {
    const Layout layout{problem.d_state, n_term};
    FusedShape best{};
    double least = 0;
    for (int n_warp = MAX_COMPUTE_WARPS; n_warp > 0; --n_warp) {
        FusedShape shape = shape_with(n_warp, problem, layout, native, device);
        if (problem.head_dim / TILE % n_warp != 0 || shape.n_stage == 0) {
            continue;
        }
        for (const int most = can_relay(problem, shape, device.n_processor) ? 2 : 1; shape.n_leg <= most;
             ++shape.n_leg) {
            // With one stage, fetching and computing take turns.
            const double time = cost(problem, layout, shape, device.n_processor) * (shape.n_stage == 1 ? 1.5 : 1);
            if (best.n_warp == 0 || time < least) {
                best = shape;
                least = time;
            }
        }
    }
    best.n_preparer = preparers(problem, best, device.n_processor);
    return best;
}

std::string describe(const ScanProblem & problem, const FusedShape & shape) {
    return format("%lld blocks of %d channels, %s, %s, %d stages",
                  (long long)problem.n_seq * problem.n_head * shape.n_part, shape.n_warp * TILE,
                  shape.wgmma ? "wgmma" : "mma.sync", shape.bulk_copy ? "TMA" : "cp.async", shape.n_stage) +
           (shape.n_leg > 1 ? ", each a relay of two" : "") +
           (shape.n_preparer ? format(", prepared on %d SMs", shape.n_preparer) : "");
}

} // namespace ssd::fused
