#include "ops/mamba2/short_mixer/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::short_mixer {
namespace {

constexpr int MOST_SEQUENCES = 65535;    // a grid's second axis
constexpr int64_t AHEAD_BYTES = 8 << 20; // on an H200, twice as many gained nothing

} // namespace

Plan plan(const Problem & problem, const Card & card) {
    const ScanProblem & p = problem.scan;
    require(card.has_mma(), "the card is older than Turing");
    require(p.d_state == 64 || p.d_state == 96 || p.d_state == 128 || p.d_state == 256,
            "its d_state is not 64, 96, 128 or 256");
    require(p.head_dim % WARP_CHANNELS == 0, "8 does not divide its head dim");
    require(p.n_seq <= MOST_SEQUENCES, "it is too large");
    require(!problem.is_lone() || p.n_group <= N_TICKET, "it has too many groups");

    // Each block convolves B and C for itself, so wide ones repeat the least work.
    int channels = MOST_BLOCK_CHANNELS;
    while (p.head_dim % channels != 0) {
        channels -= WARP_CHANNELS;
    }
    ScratchCursor scratch;
    const int64_t word_each = int64_t(4) * p.n_seq;
    return {channels,
            int(ceil_div(AHEAD_BYTES, 4 * problem.state_size())),
            problem.is_lone() ? Link::for_blocks(card, 1, problem.d_inner() / channels) : Link::of_any_size(card),
            Link::of_any_size(card),
            scratch.take(word_each * p.n_token * problem.d_inner()),
            scratch.take(word_each * p.next_history.n_window * problem.history_size()),
            scratch.take(word_each),
            scratch.size() + SCRATCH_ALIGNMENT};
}

std::string describe(const Problem & problem, const Plan & plan) {
    const ScanProblem & p = problem.scan;
    return format("%d x %d tokens, %d heads of %d, d_state %d: blocks of %d channels; %s gathers the histories%s%s",
                  p.n_seq, p.n_token, p.n_head, p.head_dim, p.d_state, plan.block_channels,
                  problem.history_ids ? "the kernel" : "the host",
                  problem.zero_state_row >= 0 ? "; with fresh sequences" : "",
                  problem.is_lone()    ? "; one launch"
                  : problem.norms_last ? "; the norm runs apart"
                                       : "");
}

} // namespace ssd::short_mixer
