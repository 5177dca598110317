// A FLASH_ATTN_EXT node, as the rules for decode and for prefill read it.

#pragma once

#include "graph/nodes.h"
#include "ops/attention/problem.h"

namespace ssd::attention {

constexpr int MOST_QUERIES = 16; // of a sequence, in a decode

enum Operand { Q, K, V, MASK, SINKS, KV_ROWS, OPERANDS };
// Sums are F32, which serves any request for them. The last is only a hint that the mask is sparse.
enum Parameter { SCALE, MAX_BIAS, SOFT_CAP, SUM_PRECISION, MOST_UNMASKED, PARAMETERS };

std::string_view decode_setting();
std::string_view prefill_setting();

// Whether K and V have the same one of HEAD_DIMS.
bool has_known_dim(const graph::Tensor & node);

bool has_latent_heads(const graph::Tensor & node);

// Q8_0 or Q4_0.
bool is_quantized(const graph::Tensor & cache);

// For K and V that are each F16, BF16 or quantized. Throws a Mismatch for a layout that no kernel knows.
AttentionProblem problem_of(const graph::Tensor & node);

} // namespace ssd::attention
