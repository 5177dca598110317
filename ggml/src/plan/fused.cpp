#include "plan/fused.h"

#include "common/error.h"
#include "plan/layouts.h"

namespace ssd::fused {
namespace {

constexpr int AMPERE = 80;
constexpr int HOPPER = 90;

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

FusedShape choose_shape(const ScanProblem & problem, const ScanPlan & plan, bool native, const ggml_ssd_device & device) {
    const Layout layout{problem.d_state, plan.n_term};
    const int n_tile = problem.head_dim / TILE;
    FusedShape shape{};
    shape.n_warp = MAX_COMPUTE_WARPS;
    while (n_tile % shape.n_warp != 0 || layout.shared_bytes(1, shape.n_warp) > device.shared_bytes) {
        --shape.n_warp;
    }
    shape.n_part = n_tile / shape.n_warp;
    shape.bulk_copy = native && device.compute_capability >= HOPPER;
    shape.wgmma = native && device.compute_capability == HOPPER && shape.n_warp == WGMMA_WARPS && plan.n_term == 1 && problem.d_state <= 128;
    shape.n_stage = MAX_STAGES;
    while (layout.shared_bytes(shape.n_stage, shape.n_warp) > device.shared_bytes) {
        --shape.n_stage;
    }
    shape.shared_bytes = layout.shared_bytes(shape.n_stage, shape.n_warp);
    return shape;
}

std::string describe(const ScanProblem & problem, const FusedShape & shape) {
    return format("%lld blocks of %d channels, %s, %s, %d stages", (long long) problem.n_seq * problem.n_head * shape.n_part,
                  shape.n_warp * TILE, shape.wgmma ? "wgmma" : "mma.sync", shape.bulk_copy ? "TMA" : "cp.async",
                  shape.n_stage);
}

} // namespace ssd::fused
