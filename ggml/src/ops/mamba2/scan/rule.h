// The rule for one SSM_SCAN node, and the parts of it that a mixer builds on.

#pragma once

#include "graph/rule.h"
#include "ops/mamba2/scan/problem.h"

namespace ssd::scan {

using namespace graph;

enum Operand { STATE, X, DT, A, B, C, IDS, OPERANDS };

bool is_on();

// Why no rule knows this scan, or NULL.
const char * unknown_kind(const Tensor & node);
// The everyday reasons to leave a scan to the host, or NULL.
const char * obstacle(const Tensor & node);
// Whether the card's record has `rule` lose at this scan's length, and the user has chosen no path or length.
bool is_slower(Target & target, const char * rule, const Tensor & node);

// These throw a Mismatch or an Error to decline.
ScanProblem problem_of(const Tensor & node);
// The steps that run `problem` at `position`, and their count. It claims nothing yet.
Take plan_take(const ScanProblem & problem, int position, Target & target);

} // namespace ssd::scan
