// The rule for the chain that scores pages of keys in llama.cpp's MiniMax-M3 graph:
//
//     POOL_2D(ADD(MUL_MAT(GET_ROWS(cache, cells), q), mask))
//
// The bias and TOP_K that follow are small, and stay with the host.

#pragma once

#include "rules/rules.h"

namespace ssd::rules {

// Whether the node is a GET_ROWS that starts such a chain.
bool starts_indexer(const Nodes & nodes, int position);

// The everyday reasons to leave it to the host, or NULL. Each token of a decode asks, so it throws nothing.
const char * indexer_obstacle(const Nodes & nodes, int position);

// Throws a Mismatch or an Error to decline.
Take take_indexer(const Nodes & nodes, int position, Target & target);

} // namespace ssd::rules
