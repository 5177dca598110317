// The rule for products of quantized weights and few tokens, with the neighbours that a projection folds in. A
// decode can replay its steps.

#include "ops/linear/skinny/rule.h"

#include "graph/tuned.h"
#include "ops/linear/group.h"
#include "ops/linear/projection/rule.h"
#include "ops/linear/skinny/proof.h"
#include "runtime/settings.h"

namespace ssd::skinny {
namespace {

using namespace linear;

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_SKINNY", {"auto", "on", "off"});
    return read;
}

bool is_on(int64_t n_token) {
    return setting() == "on" || (setting() == "auto" && projection::leaves_to_skinny(n_token));
}

bool is_skinny(const Nodes & nodes, const Tensor & node) {
    const int64_t n_token = tokens_of_product(nodes, node);
    return n_token > 0 && n_token <= matmul::split_k::MOST_TOKENS && is_on(n_token) &&
           has_constant_weights(nodes, node);
}

// Between the steps of short mixers a product needs no waypoint of its own.
bool has_mixers(const Nodes & nodes) {
    constexpr int REACH = 256; // nodes; several layers' worth
    const int scan = nodes.words.number_of("SSM_SCAN");
    for (int i = 0; i < lesser(nodes.size(), REACH); ++i) {
        if (nodes[i].op == scan) {
            return true;
        }
    }
    return false;
}

// A record has a case for each type of weights, and another for its matvec, as in "q4_K/1".
constexpr std::string_view MATVEC_CASE = "/1";

bool is_case(const std::string & name) {
    const size_t slash = name.find('/');
    return is_weight_type(name.substr(0, slash)) && (slash == name.npos || name.substr(slash) == MATVEC_CASE);
}

// On an H200 the host's matvec is as fast as our tensor cores for 2 to 8 tokens. With Llama-8B's Q4_K its int8 products
// are up to 1.3 times as fast from there to 24, and slower by a third from 25 on.
const char * why_slower(const Survey & survey, const Tensor & node) {
    constexpr int64_t LEAST_WEIGHTS = 1 << 22, MOST_HOST_TOKENS = 24;
    const int64_t n_token = tokens_of_product(survey.nodes, node);
    const bool is_small = node.src[0]->n_element() < LEAST_WEIGHTS;
    const bool is_few = n_token > 1 && n_token <= MOST_HOST_TOKENS && survey.target.card().has_built_in_costs();
    if ((is_small || is_few) && !has_mixers(survey.nodes)) {
        return is_small ? "the host is faster for so small a product" : "the host is as fast for 2 to 24 tokens";
    }
    if (is_few && n_token <= DECODE_TOKENS && !is_found_wrong(survey.target, "skinny")) {
        return nullptr;
    }
    const std::string type = weight_format(node.src[0]->type)->name;
    return why_not_faster(survey.target, "skinny", n_token == 1 ? type + MATVEC_CASE.data() : type, n_token);
}

const char * why_not(const Survey & survey, const Tensor & node) {
    const char * reason = why_not_skinny(node);
    return reason || setting() == "on" ? reason : why_slower(survey, node);
}

template <matmul::Path PATH> struct Kind {
    static constexpr const char * NAME = "skinny";
    static constexpr Foldable FOLDABLE{true, NodeAfter::SECOND_RESIDUAL};
    static constexpr auto would_join = skinny::would_take;
    static constexpr auto prove = skinny::prove;

    static matmul::Plan plan(const Survey & survey, int, const matmul::Problem & problem) {
        return matmul::plan(problem, matmul::Regime::GENERATION, path_name(PATH), survey.target.card());
    }
};

using MmaKind = Kind<matmul::Path::SPLIT_K>;
using MatvecKind = Kind<matmul::Path::MATVEC>;

// A matvec cannot fold in a function whose input the result lies over. A second launch costs less than the host's.
Verdict take_product(const Survey & survey, int position) {
    Verdict mma = take_group<MmaKind>(survey, position);
    if (const Take * rival = std::get_if<Take>(&mma);
        rival && tokens_of_product(survey.nodes, survey.nodes[position]) == 1) {
        const std::optional<Verdict> matvec = attempt([&] { return take_group<MatvecKind>(survey, position); });
        const Take * const take = matvec ? std::get_if<Take>(&*matvec) : nullptr;
        if (take && take->claim.positions.size() >= rival->claim.positions.size()) {
            return *take;
        }
    }
    return mma;
}

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (!is_skinny(survey.nodes, node)) {
        return {};
    }
    if (const char * reason = why_not(survey, node)) {
        return reason;
    }
    Verdict verdict = take_product(survey, position);
    if (Take * take = std::get_if<Take>(&verdict)) {
        take->is_replayable = true;
    }
    return verdict;
}

} // namespace

bool would_take(const Survey & survey, int position) {
    return is_skinny(survey.nodes, survey.nodes[position]) && !why_not(survey, survey.nodes[position]);
}

Take continue_take(const Survey & survey, Take take, int position, const Activations & activations) {
    return continue_group<MatvecKind>(survey, std::move(take), position, activations);
}

extern const Rule RULE{
    "skinny",
    false,
    {"MUL_MAT"},
    examine,
    [] { return json::Members{{"skinny", json::string(setting())}}; },
    [] { return is_on(1); },
    is_case,
};

} // namespace ssd::skinny
