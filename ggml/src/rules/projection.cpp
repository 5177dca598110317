#include "rules/projection.h"

#include "common/settings.h"
#include "cuda/cuda.h"
#include "plan/crossovers.h"
#include "rules/neighbours.h"

#include <algorithm>
#include <climits>

namespace ssd::rules {
namespace {

constexpr int DECODE_TOKENS = 8;

// A node's parameters, and ggml's ranks of precision. Sums are F32, which serves any request for them.
enum Parameter { SUM_PRECISION, HINT, WEIGHT_PRECISION, ACTIVATION_PRECISION, PARAMETERS };
enum Precision { ANY = 0, BF16 = 15, F16 = 20, Q4 = 40 };

int64_t token_count(const Tensor & node) { return node.ne[1] * node.ne[2] * node.ne[3]; }

// The setting, less what the node's precision rules out.
std::string_view choice_for(const Tensor & node, WeightType type) {
    const int least = node.op_params[ACTIVATION_PRECISION];
    const bool allows_fp8 = least == ANY || least >= Q4;
    const bool allows_default = type == WeightType::F8_E4M3
                                    ? least == ANY || least > F16
                                    : least == ANY || least >= (type == WeightType::BF16 ? BF16 : F16);
    expect(allows_default, "the node asks for more precise activations");
    return !allows_fp8 && settings().projection.substr(0, 3) == "fp8" ? "on" : settings().projection;
}

} // namespace

bool is_projection(const Nodes & nodes, const Tensor & node) {
    return node.op == nodes.words.mul_mat && token_count(node) > DECODE_TOKENS && nodes.does_work(node) &&
           node.src[0]->ne[2] * node.src[0]->ne[3] == 1;
}

const char * projection_obstacle(const Tensor & node, Target & target) {
    const std::string_view choice = settings().projection;
    const Tensor & weights = *node.src[0];
    if (choice == "off") {
        return "GGML_SSD_PROJECTION is off";
    }
    const WeightFormat * format = weight_format(weights.type);
    if (!format) {
        return "there is no kernel for its type of weights";
    }
    if (choice != "auto" && choice != "fp8") {
        return nullptr;
    }
    const auto & crossovers = projection::crossovers(target.name(), target.facts());
    return crossovers.obstacle(*format, choice == "fp8", weights.ne[1], weights.ne[0], token_count(node));
}

ProjectionRule::Member ProjectionRule::member_at(int position, const Activations & activations) const {
    const Tensor &node = nodes[position], &weights = *node.src[0];
    const WeightFormat & format = *weight_format(weights.type);
    const int64_t row_bytes = weights.ne[0] / format.block_length * format.block_bytes;
    expect(has_only(node, 2, PARAMETERS) && node.op_params[HINT] == 0 && node.op_params[WEIGHT_PRECISION] == ANY,
           "it has parameters that the kernels do not know");
    // Weights that are split over several cards have `extra`, and no data of their own.
    expect(!weights.extra && is_aligned(weights.data, 16) && int64_t(weights.nb[0]) == format.block_bytes &&
               int64_t(weights.nb[1]) == row_bytes && weights.ne[1] <= INT_MAX && is_dense(node, sizes_of(node)) &&
               is_aligned(node.data, 16),
           UNKNOWN_FORM);

    const Product product{weights.data, format.type, int(weights.ne[1]), row_bytes, floats(node), floats(node),
                          nullptr,      nullptr};
    projection::Plan plan = projection::plan(activations, product, choice_for(node, format.type), target.facts());
    if (!cuda::can_project(activations, product, plan, target.ordinal())) {
        expect(plan.path == projection::Path::FP8_CUBLAS, "cuBLASLt has no kernel for it");
        expect(settings().projection != "auto", "FP8 with a scale for each token needs cuBLAS 12.9 or later");
        plan = projection::plan(activations, product, "fp8-mma", target.facts());
    }
    target.require_scratch(plan.scratch_bytes);
    return {position, product, plan};
}

std::vector<ProjectionRule::Member> ProjectionRule::group_at(int position, const Activations & activations) const {
    std::vector<Member> group{member_at(position, activations)};
    const projection::Plan plan = group.front().plan;
    for (int next = position; plan.slab_tokens >= activations.n_token && (next = nodes.next_work(next)) >= 0;) {
        const Tensor & node = nodes[next];
        if (!is_projection(nodes, node) || node.src[1] != nodes[position].src[1] || projection_obstacle(node, target)) {
            break;
        }
        try {
            const Member member = member_at(next, activations);
            if (member.plan.encoding != plan.encoding) {
                break;
            }
            group.push_back(member);
        } catch (const std::exception &) {
            break; // its reason is given when the selection comes to it
        }
    }
    return group;
}

// One slab is encoded before anything is written. With more, results must not land on tokens that are still to be read.
bool ProjectionRule::can_elide(const Tensor & input, const Activations & source,
                               const std::vector<Member> & group) const {
    std::vector<const Tensor *> readers;
    for (const Member & member : group) {
        readers.push_back(&nodes[member.position]);
    }
    return nodes.is_private(nodes.base(input), readers) &&
           (group.front().plan.slab_tokens >= source.n_token || !reads(source, nodes.range(*readers.front())));
}

bool ProjectionRule::is_in_scratch(const Tensor & input, const Member & first) const {
    if (encoded != &input || last_member.plan.encoding != first.plan.encoding ||
        last_member.position > first.position || selection.has_step_between(last_member.position, first.position)) {
        return false;
    }
    for (int i = last_member.position + 1; i < first.position; ++i) {
        if (nodes.does_work(nodes[i]) && nodes.range(nodes[i]).overlaps(nodes.range(input))) {
            return false;
        }
    }
    return true;
}

Take ProjectionRule::take(int position, const Activations * handed) {
    const Tensor & input = *nodes[position].src[1];
    const std::optional<Activations> plain = rows_as_activations(input);
    expect(plain.has_value(), UNKNOWN_FORM);
    Activations activations = *plain;
    std::vector<Member> group = group_at(position, activations);
    const bool is_one_slab = group.front().plan.slab_tokens >= activations.n_token;

    Take take{};
    if (handed) {
        expect(handed->n_column == activations.n_column && handed->n_token == activations.n_token &&
                   input.data == nodes.base(input).data && activations.stride == activations.n_column &&
                   can_elide(input, *handed, group),
               "its activations are needed elsewhere");
        activations = *handed;
    } else if (const auto before = function_before(nodes, position);
               before && !selection.has_any(before->positions) && can_elide(input, before->activations, group)) {
        activations = before->activations;
        take.positions = before->positions;
    }

    bool is_encoded = is_in_scratch(input, group.front());
    for (Member & member : group) {
        take.positions.push_back(member.position);
        if (&member == &group.back()) {
            const std::vector<int> after =
                fold_nodes_after(nodes, member.position, is_one_slab ? nullptr : &activations, member.product);
            take.positions.insert(take.positions.end(), after.begin(), after.end());
        }
        take.counts.push_back({"projection", projection::path_name(member.plan.path),
                               settings().log ? projection::describe(activations, member.product, member.plan) : ""});
        take.steps.push_back({member.position, [=](const Resources & r) {
                                  cuda::project(activations, is_encoded, member.product, member.plan, r.scratch,
                                                r.ordinal, r.stream);
                              }});
        is_encoded = true;
    }
    encoded = is_one_slab ? &input : nullptr;
    last_member = group.back();
    return take;
}

} // namespace ssd::rules
