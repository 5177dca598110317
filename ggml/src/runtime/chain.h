// A step of few tokens is a *chain* of short launches. Where the card allows, each starts while the one before it runs,
// and waits for that only once it needs its results (programmatic dependent launch).
//
// Blocks then go wherever there is room, and a launch with two on one SM takes twice as long. So each launch of one
// token has a block for every SM, if need be an idle one, of a size that lets an SM hold exactly two. A block that ends
// then makes room for just one of the launch after next.

#pragma once

#include "runtime/arithmetic.h"
#include "runtime/card.h"

namespace ssd {

constexpr int N_TICKET = 128; // see graph::Resources

// How a launch joins its chain.
struct Link {
    bool dependent_launch;
    int least_blocks, least_shared_bytes;

    static Link of_any_size(const Card & card) { return {card.has_dependent_launch(), 0, 0}; }

    static Link for_each_sm(const Card & card, int64_t n_block) {
        return card.has_dependent_launch() && n_block <= card.n_processor
                   ? Link{true, card.n_processor, int(card.shared_bytes / 3) + 1024}
                   : of_any_size(card);
    }

    static Link for_blocks(const Card & card, int n_token, int64_t n_block) {
        return n_token == 1 ? for_each_sm(card, n_block) : of_any_size(card);
    }
};

} // namespace ssd
