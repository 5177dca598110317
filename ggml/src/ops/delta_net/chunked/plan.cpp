#include "ops/delta_net/chunked/plan.h"

#include "ops/delta_net/chunked/layouts.h"
#include "runtime/error.h"
#include "runtime/scratch.h"

#include <algorithm>
#include <climits>

namespace ssd::delta_net::chunked {
namespace {

// Operands get what the rest of scratch leaves of its budget, within limits. The most is 2048 tokens of 48 value heads.
constexpr int64_t SCRATCH_BUDGET = 104 << 20, LEAST_FOR_OPERANDS = 24 << 20, MOST_FOR_OPERANDS = 74 << 20;

void check_sizes(const Problem & p, int n_warp) {
    const std::pair<const char *, int> sizes[] = {{"n_seq", p.n_seq},           {"n_token", p.n_token},
                                                  {"n_key_head", p.n_key_head}, {"n_head", p.n_head},
                                                  {"head_dim", p.head_dim},     {"n_snapshot", p.n_snapshot}};
    for (const auto & [name, size] : sizes) {
        if (size < 1) {
            throw Error(GGML_SSD_INVALID, format("%s: %d is not positive", name, size));
        }
    }
    if (p.n_head % p.n_key_head) {
        throw Error(GGML_SSD_INVALID, format("n_key_head: %d does not divide the %d heads", p.n_key_head, p.n_head));
    }
    if (n_warp < 0 || n_warp > MOST_WARPS || (n_warp && HEAD_WARPS % n_warp)) {
        throw Error(GGML_SSD_INVALID, format("n_warp: %d is not 0, 1, 2 or 4", n_warp));
    }
}

void require_kernel(const Problem & p, const Card & card) {
    require(card.has_async_copies(), "the chunked delta rule needs Ampere or later");
    require(p.head_dim == HEAD_DIM, "the chunked delta rule needs heads of 128");
    require(int64_t(p.n_seq) * p.n_token <= INT_MAX / HEAD_WARPS / p.n_head, "the batch has too many tokens");
    require(!p.is_bf16 || !(p.convolves() || p.norm.weights || p.gates_channels),
            "a mixer, or a gate for each channel, needs F32");
    bool is_plain = p.out.is_aligned_to_quads() && p.norm.z.is_aligned_to_quads() && p.norm.out.is_aligned_to_quads() &&
                    is_aligned(p.norm.weights, 16) && is_aligned(p.state_in, 16) && is_aligned(p.state_out, 16) &&
                    p.stride_snapshot % 4 == 0;
    is_plain = is_plain && (!p.gates_channels || (p.g.is_aligned_to_quads() && is_aligned(p.dt_bias, 16)));
    for (const Input * input : {&p.q, &p.k, &p.v}) {
        is_plain = is_plain && input->is_aligned_to_quads() && is_aligned(input->conv.weights, 16);
        require(!input->conv.weights == !p.convolves(), "q, k and v must all have a convolution, or none of them");
        require(!p.convolves() || input->next_history.n_window + CONV_HISTORY - 1 <= p.n_token,
                "the next history must lie within the new tokens");
    }
    require(is_plain, "the chunked delta rule needs heads that are aligned to 16 bytes");
}

// A head's chunks run one after another, so its channels spread over as many blocks as have an SM each. But every block
// reads all of the head's operands, so no further. Filling the card gains more than wgmma does.
int choose_warps(const Problem & p, const Card & card) {
    int n_warp = 1;
    while (n_warp < MOST_WARPS && p.n_seq * p.n_head * (HEAD_WARPS / n_warp) > card.n_processor) {
        n_warp *= 2;
    }
    return n_warp;
}

} // namespace

Plan plan(const Problem & p, const Card & card, int n_warp) {
    check_sizes(p, n_warp);
    require_kernel(p, card);

    Plan plan{};
    plan.n_warp = n_warp ? n_warp : choose_warps(p, card);
    plan.wgmma = plan.n_warp == MOST_WARPS && card.has_wgmma();
    plan.n_stage = int(lesser<int64_t>(MOST_STAGES, (card.shared_bytes - BARRIER_BYTES) / STAGE_BYTES));
    require(plan.n_stage >= 2, "the card has too little shared memory");
    plan.shared_bytes = BARRIER_BYTES + plan.n_stage * STAGE_BYTES;
    plan.bulk_copy = card.has_tma();
    plan.dependent_launch = card.has_dependent_launch();

    const int64_t n_all_head = int64_t(p.n_seq) * p.n_head, head_bytes = HEAD_DIM * sizeof(float);
    ScratchCursor cursor;
    plan.value_history = p.convolves() ? cursor.take(n_all_head * CONV_HISTORY * head_bytes) : -1;
    plan.first_states = p.n_seq > 1 && p.ids ? cursor.take(n_all_head * HEAD_DIM * head_bytes) : -1;
    plan.output = p.norm.weights && !p.out.data ? cursor.take(n_all_head * p.n_token * head_bytes) : -1;

    const int64_t budget = std::clamp(SCRATCH_BUDGET - cursor.size(), LEAST_FOR_OPERANDS, MOST_FOR_OPERANDS);
    const int64_t key_bytes = int64_t(p.n_seq) * n_key_operand(p) * sizeof(KeyOperands);
    const int64_t value_bytes = n_all_head * sizeof(HeadOperands);
    const int n_chunk = Chunks(p).count();
    plan.n_segment = ceil_div(n_chunk, int(greater<int64_t>(1, budget / (key_bytes + value_bytes))));
    plan.segment_chunks = ceil_div(n_chunk, plan.n_segment);
    plan.key_operands = cursor.take(plan.segment_chunks * key_bytes);
    plan.head_operands = cursor.take(plan.segment_chunks * value_bytes);
    plan.scratch_bytes = cursor.size() + SCRATCH_ALIGNMENT;
    return plan;
}

std::string describe(const Problem & p, const Plan & plan) {
    return format("chunked: %d chunks in %d segments, %d blocks of %d channels on %s, %d stages by %s",
                  Chunks(p).count(), plan.n_segment, p.n_seq * p.n_head * (HEAD_WARPS / plan.n_warp),
                  plan.n_warp * WARP_CHANNELS, plan.wgmma ? "wgmma" : "mma.sync", plan.n_stage,
                  plan.bulk_copy ? "TMA" : "cp.async");
}

} // namespace ssd::delta_net::chunked
