// The rule for one FLASH_ATTN_EXT node of a decode.

#pragma once

#include "rules/rules.h"

namespace ssd::rules {

// Whether it is a FLASH_ATTN_EXT with few queries.
bool is_decode_attention(const Nodes & nodes, const Tensor & node);

// The everyday reasons to leave it to the host, or NULL. Each token of a decode asks, so it throws nothing.
const char * attention_obstacle(const Tensor & node);

// Throws a Mismatch or an Error to decline.
Take take_attention(const Nodes & nodes, int position, const Selection & selection, Target & target);

} // namespace ssd::rules
