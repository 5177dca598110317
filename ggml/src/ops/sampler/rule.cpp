// The rule for sampling on the card, as under --backend-sampling and for a draft's tokens. Each take is one sequence's
// chain, and a pass then gives the chains that are alike one pair of launches.

#include "graph/rule.h"
#include "graph/patterns/products.h"
#include "ops/sampler/kernels.h"
#include "ops/sampler/pattern.h"
#include "ops/sampler/proof.h"

namespace ssd::sampler {
namespace {

using namespace graph;

constexpr int LEAST_LOGITS = 4097;  // the host sorts fewer in one launch
constexpr double TOP_K_SAVING = 20; // an estimate, for two launches in place of ten

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_SAMPLER", {"auto", "on", "off"});
    return read;
}

struct SamplerStep {
    Program program;
    Row row;
    Plan plan;
    std::vector<Row> rows{row}; // that it runs: its own and some later steps', or none

    void run(const Resources & r) const {
        if (!rows.empty()) {
            Problem problem{program, int(rows.size()), {}};
            std::copy(rows.begin(), rows.end(), problem.rows);
            sample(problem, plan, r.scratch, r.ordinal, r.stream);
        }
    }
};

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (setting() == "off" || node.n_element() != node.ne[0] ||
        (setting() == "auto" && node.src[0]->ne[0] < LEAST_LOGITS)) {
        return {};
    }
    if (node.ne[0] > MOST_KEPT) {
        return "it keeps more than 128 logits";
    }
    const Match match = match_chain(survey.nodes, position);
    const Plan chosen = plan(match.program, survey.target.card());
    survey.target.require_scratch(chosen.scratch_bytes);
    prove(survey.target);
    const std::vector<int> & own = match.claim.positions;
    return Take{match.claim,
                {{own.back(), SamplerStep{match.program, match.row, chosen}}},
                {{"sampler", "top-k", settings().log ? describe(match.program) : ""}},
                may_replay(1),
                setting() == "on" ? INFINITY : TOP_K_SAVING + patterns::LAUNCH_SAVING * (own.size() - 1)};
}

// Rows that run together read all their inputs before any writes.
bool depends_on(const Claim & later, const std::vector<Range> & written) {
    return std::any_of(later.accesses.begin(), later.accesses.end(), [&](const Access & access) {
        return std::any_of(written.begin(), written.end(),
                           [&](const Range & range) { return range.overlaps(access.range); });
    });
}

} // namespace

void gather_rows(const Nodes & nodes, Selection & selection) {
    SamplerStep * leader = nullptr;
    std::vector<Range> written;
    int end = 0; // of the last chain
    for (const Take & take : selection.takes()) {
        SamplerStep * const step = take.steps.front().as<SamplerStep>();
        if (!step) {
            continue;
        }
        const bool joins = leader && leader->rows.size() < MOST_ROWS && leader->program == step->program &&
                           nodes.next_work(end) == take.claim.span().first && !depends_on(take.claim, written);
        step->rows.clear();
        if (!joins) {
            leader = step;
            written.clear();
        }
        leader->rows.push_back(step->row);
        for (const Access & access : take.claim.accesses) {
            if (access.is_write) {
                written.push_back(access.range);
            }
        }
        end = take.claim.span().last;
    }
}

extern const Rule RULE{"sampler", false, {"TOP_K"}, examine, setting, [] { return setting() != "off"; }};

} // namespace ssd::sampler
