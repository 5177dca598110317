// Every rule, and the reading of a graph with them.

#pragma once

#include "graph/rule.h"

namespace ssd::graph {

// The rules match nodes and neighbours are fused. What does not pay is then given back, and the ops' passes run.
Selection select(const Nodes & nodes, Target & target);

// Before the host gives the nodes their memory, the ops may reorder them. The host keeps one allocation for graphs that
// differ only in their sizes, so the order must depend on no batch's size.
void arrange(Graph & graph, const Nodes & nodes, Target & target);

// Brings a selection up to date for a graph of the same structure, in which only the `changed` nodes (ascending) have
// other sizes, parameters or addresses. Returns false, and leaves it unusable, where the rules would now take other
// nodes.
bool renew(const Nodes & nodes, Target & target, Selection & selection, const std::vector<int> & changed);

// Those of all rules. The first call reads them.
json::Members rule_settings();

// The names of those that are on, that this host has the ops for, and that run on one of its devices.
std::vector<std::string> active_rules(const Vocabulary & words, bool has_gpu);

// Whether `key` is a rule's name, perhaps with a colon and one of its cases, and `engine` is that rule's or empty.
bool may_be_recorded(const std::string & key, const std::string & engine);

} // namespace ssd::graph
