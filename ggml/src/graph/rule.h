// What an op gives the core: a rule, which recognises its nodes in a graph. graph/rules.cpp lists them.

#pragma once

#include "graph/selection.h"
#include "graph/target.h"
#include "matmul/problem.h"
#include "runtime/json.h"
#include "runtime/settings.h"

#include <optional>
#include <variant>

namespace ssd::graph {

// A graph as far as it has been read.
struct Survey {
    const Nodes & nodes;
    Target & target;
    const Selection & selection;

    const char * obstacle(const Claim & claim) const { return selection.obstacle(nodes, claim); }
};

// A decode's reason under Settings::host_forks_streams.
constexpr const char * FORKED_STREAMS = "GGML_CUDA_GRAPH_OPT is on, and the host's streams would stay unjoined";

inline bool may_replay(int64_t n_token) { return n_token <= MOST_REPLAYED_TOKENS && !settings().host_forks_streams; }

// A take that leaves its result unwritten. The prologue of `activations`, such as a norm, would complete it.
struct OpenTake {
    Take take;
    matmul::Activations activations;
};

// A take that can also be left open, for whoever reads its result next. Both functions may throw to decline.
struct Offer {
    const Tensor * result;
    int last_position;
    int n_way; // of leaving it open, the best first
    std::function<OpenTake(int way)> open;
    std::function<Take()> closed;
};

// How a rule's take continues an open one.
struct Absorber {
    // Whether the rule would take the node at `position`, which reads `result` as its activations.
    bool (*reads)(const Survey & survey, int position, const Tensor & result);
    Take (*absorb)(const Survey & survey, OpenTake open, int position); // it may throw to decline
};

// Nothing, where the node is not of the rule's kind; or the reason to leave it to the host; or a take.
using Verdict = std::variant<std::monostate, const char *, Take, Offer>;

struct Rule {
    const char * name; // in the counters and the log
    bool runs_on_cpu;
    // ggml's ops that it needs. It is asked about each node of the first that nothing has claimed.
    std::initializer_list<std::string_view> ops;
    // It may also decline by throwing a Mismatch or an Error. That is slow, and each token of a decode may ask.
    Verdict (*examine)(const Survey & survey, int position);
    // For ggml_ssd_describe(): the value of its one setting, which goes under its name; or else members of its own.
    std::variant<std::string_view (*)(), json::Members (*)()> settings;
    bool (*is_on)(); // by those
    // Whether a tuning record can name this case of it. NULL if it has no cases.
    bool (*has_case)(const std::string & name) = nullptr;
    const Absorber * absorber = nullptr;
    // Whether a record can name this engine of it. NULL if it has no choice of them.
    bool (*has_engine)(std::string_view name) = nullptr;
};

// The result of `work`, or nothing if that declines.
template <class Work> auto attempt(Work work) -> std::optional<decltype(work())> {
    try {
        return work();
    } catch (const std::runtime_error &) {
        return std::nullopt;
    }
}

} // namespace ssd::graph
