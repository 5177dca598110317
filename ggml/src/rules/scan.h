// The rule for one SSM_SCAN node.

#pragma once

#include "common/scan_problem.h"
#include "rules/rules.h"

namespace ssd::rules {

enum ScanOperand { SCAN_STATE, SCAN_X, SCAN_DT, SCAN_A, SCAN_B, SCAN_C, SCAN_IDS, SCAN_OPERANDS };

// The everyday reasons to leave a scan to the host, or NULL. Each token of a decode asks, so it throws nothing.
const char * scan_obstacle(const Tensor & node);

// These throw a Mismatch or an Error to decline.
ScanProblem scan_problem(const Tensor & node);
Take take_scan(const Nodes & nodes, int position, Target & target);

// A take whose steps run `problem` at `position`, in place of the node there.
Take plan_take(const ScanProblem & problem, int position, Target & target);

} // namespace ssd::rules
