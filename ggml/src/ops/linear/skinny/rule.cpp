// The rule for products of quantized weights and few tokens, with the neighbours that a projection folds in. A
// decode can replay its steps.

#include "ops/linear/projection/rule.h"
#include "graph/tuned.h"
#include "ops/linear/group.h"
#include "ops/linear/proofs.h"
#include "runtime/settings.h"

namespace ssd::skinny {
namespace {

using namespace linear;

// A matrix with fewer weights is *small*. Up to as many, `mma` is faster than `few` and `batch` despite its three
// launches.
constexpr int64_t LEAST_WEIGHTS = 1 << 22;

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

// A record has a case for each type of weights, and another for its matvec, as in "q4_K/1".
constexpr std::string_view MATVEC_CASE = "/1";

bool is_case(const std::string & name) {
    const size_t slash = name.find('/');
    return is_weight_type(name.substr(0, slash)) && (slash == name.npos || name.substr(slash) == MATVEC_CASE);
}

const char * why_slower(const Survey & survey, const Tensor & node) {
    const int64_t n_token = tokens_of_product(survey.nodes, node);
    if (n_token > 1 && n_token <= DECODE_TOKENS && survey.target.card().has_built_in_costs() &&
        !is_found_wrong(survey.target, "skinny")) {
        return nullptr; // a record's trial has no neighbours to share its waypoint with
    }
    const std::string type = weight_format(node.src[0]->type)->name;
    return why_not_faster(survey.target, "skinny", n_token == 1 ? type + MATVEC_CASE.data() : type, n_token);
}

bool suits_few(const Survey & survey, const Tensor & node) {
    return tokens_of_product(survey.nodes, node) <= matmul::few::MOST_TOKENS &&
           matmul::few::has_form(node.src[0]->ne[0], survey.target.card());
}

bool suits_batch(const Survey & survey, const Tensor & node) {
    const int64_t n_token = tokens_of_product(survey.nodes, node);
    return n_token > matmul::few::MOST_TOKENS &&
           matmul::batch::has_form(node.src[0]->ne[0], n_token, survey.target.card());
}

// For a node that would be taken.
bool is_quantized(const Tensor & node) { return weight_format(node.src[0]->type)->is_quantized(); }

const char * why_not(const Survey & survey, const Tensor & node) {
    const char * reason = why_not_skinny(node, suits_few(survey, node));
    return reason || setting() == "on" ? reason : why_slower(survey, node);
}

bool would_take(const Survey & survey, int position) {
    return is_skinny(survey.nodes, survey.nodes[position]) && !why_not(survey, survey.nodes[position]);
}

// A matvec multiplies F32, F16 and BF16 weights in F32, which pays only for a small matrix that has company.
bool is_small_and_exact(const Nodes & nodes, const Tensor & node) {
    constexpr int64_t MOST_WEIGHTS = 1 << 20;
    if (!is_skinny(nodes, node) || !has_only(node, 2, 1) || node.src[0]->n_element() > MOST_WEIGHTS) {
        return false;
    }
    return node.src[0]->type == F32 || node.src[0]->type == F16 || node.src[0]->type == BF16;
}

constexpr Foldable FOLDABLE{true, true, NodeAfter::SECOND_RESIDUAL};

// Whether the host has a kernel on tensor cores for up to 24 tokens of such weights.
bool host_is_fast_with(const matmul::Weights & w) {
    using W = WeightType;
    constexpr W TYPES[] = {W::Q3_K, W::Q4_K, W::Q5_K, W::Q6_K, W::Q8_0, W::IQ3_S, W::IQ4_NL, W::IQ4_XS};
    return std::count(std::begin(TYPES), std::end(TYPES), w.type) && w.n_column % 256 == 0 && w.n_column >= 2048;
}

// By tools/time-presets on an H100. With 4 tokens, a layer of Llama-8B takes the host 82 microseconds and `mma` 90.
// `few` gains a little beyond the launches that it saves. The host is slower with Q5_0, and from 25 tokens on slower by
// a third. On other cards, a tuning record has found a gain.
double saving_of_product(Target & target, const matmul::Problem & p, matmul::Path path) {
    constexpr int64_t MOST_HOST_TOKENS = 24;
    constexpr double LOSS_FOR_A_WEIGHT = 0.085e-6, FEW_SAVING = 0.04; // the second is for a megabyte
    const int n_token = p.activations.n_token;
    const int64_t n_weight = int64_t(p.weights.n_row) * p.weights.n_column;
    const bool is_small = n_weight < LEAST_WEIGHTS, is_few = path == matmul::Path::FEW;
    if (is_few && !p.weights.format().is_quantized()) {
        constexpr double OF_16_BITS = -0.04; // for one token, the host reads them a tenth faster
        const double of_megabyte = p.weights.type == WeightType::F8_E4M3 ? MATVEC_SAVING
                                   : n_token == 1                        ? OF_16_BITS
                                                                         : 0;
        return is_small ? 0 : of_megabyte * megabytes_of(p.weights);
    }
    if (n_token == 1) {
        return is_small ? 0 : MATVEC_SAVING * megabytes_of(p.weights);
    }
    if (n_token > MOST_HOST_TOKENS || (!is_small && !target.card().has_built_in_costs())) {
        return 4 + 0.25 * megabytes_of(p.weights);
    }
    if (!is_few && n_token <= DECODE_TOKENS && n_weight <= LEAST_WEIGHTS &&
        matmul::few::has_form(p.weights.n_column, target.card())) {
        return -1.5;
    }
    const bool is_mma = path == matmul::Path::SPLIT_K;
    if (is_small) {
        return is_mma ? -1 : 0;
    }
    if (p.weights.type == WeightType::Q5_0 && (is_few || n_token > DECODE_TOKENS)) {
        return (is_few ? MATVEC_SAVING : 0.25) * megabytes_of(p.weights);
    }
    if (host_is_fast_with(p.weights)) {
        return is_mma ? -LOSS_FOR_A_WEIGHT * double(n_weight) : is_few ? FEW_SAVING * megabytes_of(p.weights) : 0;
    }
    // The host's matvec slows with each token, and `few` does not.
    return is_few ? FEW_SAVING * (n_token - 1) * megabytes_of(p.weights) : 0;
}

// With one token, the host's own matvec applies a gate, a scale and the first sum. It has one launch for two sums.
int host_launches_around(const matmul::Problem & p, bool applies_prologue) {
    const matmul::Epilogue & e = p.epilogue;
    const bool is_matvec = p.activations.n_token == 1, has_factor = e.factor != 1;
    const bool has_function = applies_prologue && p.activations.prologue != matmul::Prologue::NONE &&
                              !(is_matvec && p.activations.is_gated());
    const bool has_first_sum = (e.biases || e.residual) && !is_matvec;
    return has_function + (e.scales && !is_matvec) + has_first_sum + has_factor +
           (e.second_residual && (has_factor || !has_first_sum));
}

// The host reads the weights again for each sequence that lies along the third dimension.
template <matmul::Path PATH>
double estimate_saving(Target & target, const Tensor & node, const matmul::Problem & p, bool applies_prologue) {
    const double rereading = double(node.ne[2] * node.ne[3] - 1) * (1 + MATVEC_SAVING * megabytes_of(p.weights));
    // One launch of ours lasts as long as several of the host's for small matrices, so sharing it saves nothing.
    const bool shares_in_vain =
        !applies_prologue && p.activations.n_token <= DECODE_TOKENS && node.src[0]->n_element() < LEAST_WEIGHTS;
    return setting() == "on" ? INFINITY
                             : saving_of_product(target, p, PATH) - LAUNCH_SAVING * shares_in_vain +
                                   LAUNCH_SAVING * host_launches_around(p, applies_prologue) + rereading;
}

template <matmul::Path PATH> struct Kind {
    static constexpr const char * NAME = "skinny";
    static constexpr bool TOGETHER = true;
    static constexpr auto saving = estimate_saving<PATH>;
    static constexpr auto prove = skinny::prove;

    static Foldable foldable(const matmul::Plan &) { return FOLDABLE; }

    static bool would_join(const Survey & survey, int position, bool) {
        return (would_take(survey, position) && (PATH == matmul::Path::FEW || is_quantized(survey.nodes[position]))) ||
               (PATH == matmul::Path::MATVEC && is_small_and_exact(survey.nodes, survey.nodes[position]));
    }

    static matmul::Plan plan(const Survey & survey, int, const matmul::Problem & problem, const matmul::Plan * lead) {
        const auto * const layout = lead ? std::get_if<matmul::few::Layout>(&lead->layout) : nullptr;
        expect(!layout || layout->is_exact != problem.weights.format().is_quantized(), NO_KERNEL);
        return matmul::plan(problem, matmul::Regime::GENERATION, path_name(PATH), survey.target.card());
    }
};

using MmaKind = Kind<matmul::Path::SPLIT_K>;
using MatvecKind = Kind<matmul::Path::MATVEC>;
using FewKind = Kind<matmul::Path::FEW>;
using BatchKind = Kind<matmul::Path::BATCH>;

// Whether it has the function before its first product, unless another take has that, and all that can follow its last.
bool folds_all(const Survey & survey, int position, const Take & take) {
    const Nodes & nodes = survey.nodes;
    const auto is_product = [&](int each) { return nodes[each].op == nodes.words.mul_mat; };
    const int last = *std::find_if(take.claim.positions.rbegin(), take.claim.positions.rend(), is_product);
    const std::vector<NodeAfter> after = nodes_after(nodes, last, FOLDABLE);
    const std::optional<FunctionBefore> before =
        take.claim.span().first < position ? std::nullopt : function_before(nodes, position);
    return (!before || survey.selection.is_claimed(before->positions.back())) &&
           (after.empty() || take.claim.has(after.back().position));
}

// One launch cannot fold in a function whose input the result lies over. `mma` can, which for one token costs less than
// the host's launch. For more, the estimates decide.
template <class OneLaunch> Verdict take_in_one_launch(const Survey & survey, int position) {
    std::optional<Verdict> own = attempt([&] { return take_group<OneLaunch>(survey, position); });
    const Take * const take = own ? std::get_if<Take>(&*own) : nullptr;
    if (take && folds_all(survey, position, *take)) {
        return std::move(*own);
    }
    Verdict mma = take_group<MmaKind>(survey, position);
    const Take * const rival = std::get_if<Take>(&mma);
    const bool is_better = take && (!rival || take->claim.positions.size() >= rival->claim.positions.size() ||
                                    take->saving > rival->saving);
    return is_better ? std::move(*own) : std::move(mma);
}

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (!is_skinny(survey.nodes, node)) {
        return {};
    }
    if (const char * reason = why_not(survey, node)) {
        return reason;
    }
    const bool is_large = setting() == "on" || node.src[0]->n_element() > LEAST_WEIGHTS;
    return !is_quantized(node)                          ? take_group<FewKind>(survey, position)
           : tokens_of_product(survey.nodes, node) == 1 ? take_in_one_launch<MatvecKind>(survey, position)
           : is_large && suits_few(survey, node)        ? take_in_one_launch<FewKind>(survey, position)
           : is_large && suits_batch(survey, node)      ? take_group<BatchKind>(survey, position)
                                                        : take_group<MmaKind>(survey, position);
}

bool reads(const Survey & survey, int position, const Tensor & result) {
    const Tensor & node = survey.nodes[position];
    return tokens_of_product(survey.nodes, node) == 1 && would_take(survey, position) && is_quantized(node) &&
           &survey.nodes.base(*node.src[1]) == &result;
}

constexpr Absorber ABSORBER{reads, absorb<MatvecKind>};

} // namespace

extern const Rule RULE{"skinny", false, {"MUL_MAT"}, examine, setting, [] { return is_on(1); }, is_case, &ABSORBER};

} // namespace ssd::skinny
