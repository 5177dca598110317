// Whether each of the two rules is used on a card: by its setting, and under `auto` by what is known of its speed.

#pragma once

#include "graph/target.h"

namespace ssd::delta_net {

struct Choice {
    const char * rule;
    std::string_view setting; // "auto", "on" or "off"

    bool is_forced() const { return setting == "on"; }
    bool is_on() const { return setting != "off"; }

    // For sequences of this length, where it is on. NULL if it is to take them.
    const char * why_not(graph::Target & target, int64_t n_token) const;
    // For any length.
    bool may_take(graph::Target & target) const;
};

const Choice & prompt_choice();
const Choice & short_choice();

} // namespace ssd::delta_net
