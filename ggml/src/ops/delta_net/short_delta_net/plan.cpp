#include "ops/delta_net/short_delta_net/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::short_delta_net {
namespace {

constexpr int MOST_SEQUENCES = 65535; // a grid's second axis
constexpr int MOST_HEADS = 256;       // so that an int counts the heads of all tokens

} // namespace

Plan plan(const Problem & problem, const Card & card, int block_channels) {
    const delta_net::Problem & p = problem.mixer;
    const HistoryStore & store = p.q.next_history;
    require(card.has_mma(), "the card is older than Turing");
    require(p.gates_channels == p.norm.is_sigmoid, "its output's gate is not the one that goes with its form of g");
    require(p.n_seq <= MOST_SEQUENCES && p.n_head <= MOST_HEADS, "it is too large");
    for (const delta_net::Heads & input :
         std::initializer_list<delta_net::Heads>{p.q, p.k, p.v, p.norm.z, p.g, p.beta}) {
        require(p.n_token == 1 || input.stride_token <= INT32_MAX, "its tokens are too far apart");
    }
    require(!problem.is_lone() || p.n_key_head <= N_TICKET, "it has too many key heads");
    require(is_aligned(p.state_in, 16) && is_aligned(store.data, 16) && (store.stride_slot | store.stride_seq) % 4 == 0,
            "its caches are not aligned to 16 bytes");

    // Each block convolves q and k for itself, so narrow ones are for where SMs would otherwise be idle.
    const int64_t n_channel = int64_t(p.n_seq) * problem.d_inner();
    const int channels = block_channels ? block_channels : n_channel / NARROW <= card.n_processor ? NARROW : WIDE;
    const bool states_wait = problem.may_cross() && !problem.waiting_states;
    ScratchCursor scratch;
    const int64_t word_each = int64_t(4) * p.n_seq;
    return {channels,
            problem.is_lone() ? Link::for_blocks(card, 1, n_channel / channels) : Link::of_any_size(card),
            Link::of_any_size(card),
            scratch.take(word_each * p.n_token * problem.d_inner()),
            scratch.take(word_each * p.n_token * problem.d_inner()),
            scratch.take(word_each * store.n_window * problem.history_size()),
            scratch.take(word_each),
            scratch.take(states_wait ? word_each * p.n_snapshot * problem.state_size() : 0),
            scratch.size() + SCRATCH_ALIGNMENT};
}

std::string describe(const Problem & problem, const Plan & plan) {
    const delta_net::Problem & p = problem.mixer;
    return format("%d x %d tokens, %d key and %d value heads: blocks of %d channels; %s gathers the states%s%s",
                  p.n_seq, p.n_token, p.n_key_head, p.n_head, plan.block_channels, p.ids ? "the kernel" : "the host",
                  p.zero_state_row >= 0 ? "; with fresh sequences" : "",
                  problem.is_lone()                                ? "; one launch"
                  : problem.may_cross() && !problem.waiting_states ? "; crossed states wait in scratch"
                                                                   : "");
}

} // namespace ssd::short_delta_net
