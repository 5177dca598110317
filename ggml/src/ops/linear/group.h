// Takes a product, those right after it that read the same activations, and as many of their neighbours as is safe.
// The rule that wants this describes its kernels as a `Kind`:
//
//     NAME, TOGETHER                        the rule's name, and whether its products can share launches. If not, some
//                                           may run side by side.
//     foldable(plan)                        the nodes after a product that its kernels can fold in
//     would_join(survey, position, shares)  none of the everyday reasons keeps that node from a group, where it would
//                                           share the operands of the one before or not
//     saving(target, node, problem, first)  see Take::saving; the first of a group stands for the function before it
//     plan(survey, position, problem, lead) with the plan before, or NULL; throws a Mismatch or an Error to decline
//     prove(target, problems, plans)        for one, or those that run together; throws a Mismatch if they are wrong

#pragma once

#include "graph/patterns/neighbours.h"
#include "graph/patterns/products.h"
#include "matmul/kernels.h"
#include "runtime/settings.h"

namespace ssd::linear {

using namespace patterns;

inline Range rows_range(const Activations & a, const float * rows, int64_t stride) {
    return {reinterpret_cast<const char *>(rows),
            reinterpret_cast<const char *>(rows + (a.n_token - 1) * stride + a.n_column)};
}

// Where the activations come from.
struct Source {
    Activations activations;
    std::vector<int> folded; // the nodes that would have made them
    int position;            // at which the host would have begun to read them
};

// Products of the same activations. Neighbours with the same encoding share it.
template <class Kind> class Group {
  public:
    Group(const Survey & survey, int position) : survey(survey), nodes(survey.nodes), input(*nodes[position].src[1]) {
        const std::optional<Activations> rows = rows_as_activations(input);
        expect(rows.has_value(), UNKNOWN_FORM);
        plain = *rows;
        members.push_back(member_at(position));
        is_one_slab = first_plan().slab_tokens >= plain.n_token;
        while (is_one_slab && grow()) {
        }
        std::vector<matmul::Problem> problems;
        for (const Member & member : members) {
            problems.push_back(member.problem);
            side_by_side.push_back(member.plan);
        }
        side_by_side = plan_side_by_side(problems, std::move(side_by_side));
    }

    Activations plain;

    bool is_single() const { return members.size() == 1; }
    const matmul::Problem & first_problem() const { return members[0].problem; }
    const matmul::Plan & first_plan() const { return members[0].plan; }
    void hand_over() { members[0].problem.epilogue.output = matmul::Output::SQUARED_RELU; }

    // Adds the group to `take`, with as many of the nodes after it as is safe. Returns why it cannot, or NULL.
    const char * join(Take & take, const Source & source) const {
        if (join_paired(take, source)) {
            return nullptr;
        }
        const char * reason = nullptr;
        for (int n_after = int(members.back().after.size()); n_after >= 0; --n_after) {
            for (int together = can_run_together(); together >= 0; --together) {
                Claim claim = extended(take.claim, source, {n_after, bool(together)});
                if (!(reason = survey.obstacle(claim))) {
                    add_steps(take, source, {n_after, bool(together)});
                    take.claim = std::move(claim);
                    return nullptr;
                }
            }
        }
        return reason;
    }

  private:
    struct Member {
        int position;
        matmul::Problem problem;
        matmul::Plan plan;
        std::vector<NodeAfter> after;

        int end(size_t n_after) const { return n_after ? after[n_after - 1].position : position; }
    };

    struct Way {
        int n_after;   // of the last member's. The others fold in all theirs.
        bool together; // in one step, or side by side
    };

    bool can_run_together() const {
        return Kind::TOGETHER ? !is_single()
                              : std::any_of(side_by_side.begin(), side_by_side.end(),
                                            [](const matmul::Plan & plan) { return plan.joins; });
    }

    int n_after_of(const Member & member, Way way) const {
        return &member == &members.back() ? way.n_after : int(member.after.size());
    }

    Member member_at(int position) const {
        expect(has_only(nodes[position], 2, PARAMETERS), UNKNOWN_PARAMETERS);
        matmul::Problem problem = bare_product(nodes[position]);
        problem.activations = plain;
        survey.target.prove_layout(*nodes[position].src[0]);
        add_codebook(survey, problem.weights);
        const matmul::Plan plan =
            Kind::plan(survey, position, problem, members.empty() ? nullptr : &members.back().plan);
        survey.target.require_scratch(plan.scratch_bytes);
        return {position, problem, plan, nodes_after(nodes, position, Kind::foldable(plan))};
    }

    // Whether the nodes after it only apply constants, such as biases, and can surely be folded in.
    bool may_be_followed(const Member & member) const {
        for (size_t i = 0; i < member.after.size(); ++i) {
            const Tensor * const operand = member.after[i].operand;
            if (!operand || operand->op != nodes.words.none ||
                !nodes.is_private(nodes[member.end(i)], {&nodes[member.end(i + 1)]})) {
                return false;
            }
        }
        return true;
    }

    bool is_input(const Tensor & other) const {
        return &other == &input || (&nodes.base(other) == &nodes.base(input) && other.ne[0] == input.ne[0] &&
                                    is_reshape_of(other, input) && is_reshape_of(input, other));
    }

    // A product that cannot join gets its reason when the selection comes to it.
    bool grow() {
        const int next = nodes.next_work(members.back().end(members.back().after.size()));
        if (next < 0 || !Kind::would_join(survey, next, true) || !is_input(*nodes[next].src[1]) ||
            !may_be_followed(members.back())) {
            return false;
        }
        const std::optional<Member> member = attempt([&] { return member_at(next); });
        const bool joins =
            member && (member->plan.encoding == members.back().plan.encoding ||
                       (member->plan.slab_tokens >= plain.n_token && Kind::would_join(survey, next, false)));
        if (joins) {
            members.push_back(*member);
        }
        return joins;
    }

    // The activations go to scratch; or else each product reads them.
    bool encodes() const { return first_plan().encoding != matmul::Encoding::NONE; }
    bool is_encoded_once(const Source & source) const {
        const auto is_alike = [&](const Member & each) { return each.plan.encoding == first_plan().encoding; };
        return encodes() && is_one_slab && !source.activations.is_handed_over &&
               std::all_of(members.begin(), members.end(), is_alike);
    }

    // One slab is encoded before anything is written. Otherwise, results must not land on tokens that are still to be
    // read.
    void claim_source(Claim & claim, const Source & source) const {
        const int phase = claim.next_phase();
        const Activations & a = source.activations;
        const Span reading{source.position, (is_encoded_once(source) ? members[0] : members.back()).position};
        const Span encoding{phase, is_encoded_once(source) ? phase : LAST_PHASE};
        claim.reads(rows_range(a, a.data, a.stride), reading, encoding);
        if (a.factor) {
            claim.reads(rows_range(a, a.factor, a.factor_stride), reading, encoding);
        }
        for (const int position : source.folded) {
            claim.add_intermediate(position);
        }
    }

    Claim extended(Claim claim, const Source & source, Way way) const {
        int phase = claim.next_phase();
        claim_source(claim, source);
        for (size_t i = 0, first = 0; i < members.size(); ++i) { // of those that run at once
            first = way.together && (Kind::TOGETHER || side_by_side[i].joins) ? first : i;
            phase += first == i;
            claim_product(claim, members[i], n_after_of(members[i], way), members[first].position, {phase, phase});
        }
        return claim;
    }

    void claim_product(Claim & claim, const Member & member, int n_after, int at_step, Span phases) const {
        const std::vector<NodeAfter> & after = member.after;
        const int at_out = member.end(n_after);
        const Tensor &raw = nodes[member.position], &out = nodes[at_out];
        const Span span{at_step, at_out};
        claim.reads(nodes.range(*raw.src[0]), span, phases);
        const int product = claim.writes(nodes.range(raw), span, phases);
        int in_place = out.data == raw.data ? product : -1;
        for (int i = 0; i < n_after; ++i) {
            claim.add_intermediate(member.end(i));
            if (const Tensor * operand = after[i].operand) {
                const int access = claim.reads(nodes.range(*operand), span, phases);
                in_place = after[i].is_sum() && out.data == operand->data ? access : in_place;
            }
        }
        claim.add_result(at_out);
        claim.writes(nodes.range(out), span, phases, in_place);
    }

    void prepare(Take & take) const {
        if (take.steps.empty()) {
            take.saving = 0;
        }
        take.is_replayable = (take.steps.empty() || take.is_replayable) && may_replay(plain.n_token);
    }

    // A gate and up that are alike become one product, which writes only their GLU.
    bool join_paired(Take & take, const Source & source) const {
        using matmul::Path;
        if (const Path path = first_plan().path;
            (path != Path::MATVEC && path != Path::FEW && path != Path::BATCH) || members.size() != 2) {
            return false;
        }
        const std::optional<GluAfter> after = glu_after(nodes, members[0].position, members[1].position);
        if (!after || members[0].problem.weights.type != members[1].problem.weights.type) {
            return false;
        }
        Claim claim = take.claim;
        const Span span{members[0].position, after->position},
            phases{claim.next_phase() + is_encoded_once(source), LAST_PHASE};
        claim_source(claim, source);
        for (const Member & member : members) {
            claim.add_intermediate(member.position);
            claim.reads(nodes.range(*nodes[member.position].src[0]), span, phases);
        }
        claim.add_result(after->position);
        claim.writes(nodes.range(nodes[after->position]), span, phases);
        if (survey.obstacle(claim)) {
            return false;
        }

        matmul::Problem problem = members[!after->is_gate_first].problem;
        problem.up_weights = members[after->is_gate_first].problem.weights.data;
        problem.activations = source.activations;
        problem.epilogue.raw = problem.epilogue.out = floats(nodes[after->position]);
        problem.epilogue.glu = after->glu;
        const matmul::Plan plan = Kind::plan(survey, span.first, problem, nullptr);
        survey.target.require_scratch(plan.scratch_bytes);
        Kind::prove(survey.target, {problem}, {plan});
        prepare(take);
        // The second shares the launch. The GLU needs none, nor does the host's for one token.
        for (int i = 0; i < 2; ++i) {
            take.counts.push_back(
                {Kind::NAME, path_name(plan.path), settings().log && i == 0 ? describe(problem, plan) : ""});
            take.saving += Kind::saving(survey.target, nodes[members[i].position], problem, i == 0) +
                           (i > 0 || plain.n_token > 1 ? LAUNCH_SAVING : 0);
        }
        take.steps.emplace_back(span.first, ProductStep{problem, plan});
        take.claim = std::move(claim);
        return true;
    }

    void add_steps(Take & take, const Source & source, Way way) const {
        prepare(take);
        ProductsStep all;
        for (const Member & each : members) {
            matmul::Problem & problem = all.problems.emplace_back(each.problem);
            problem.activations = source.activations;
            for (int i = 0; i < n_after_of(each, way); ++i) {
                fold(problem.epilogue, nodes, each.after[i]);
            }
            all.plans.push_back(each.plan);
        }
        const bool is_one_step = way.together && Kind::TOGETHER;
        if (way.together && !is_one_step) {
            all.plans = side_by_side;
        } else if (is_one_step) {
            all.plans = plan_together(all.problems, first_plan().path, survey.target.card());
            survey.target.require_scratch(all.plans.back().scratch_bytes);
            Kind::prove(survey.target, all.problems, all.plans);
            take.steps.emplace_back(members[0].position, all);
        }
        for (size_t i = 0; i < members.size(); ++i) {
            const matmul::Problem & problem = all.problems[i];
            const matmul::Plan & plan = all.plans[i];
            take.counts.push_back({Kind::NAME, path_name(plan.path), settings().log ? describe(problem, plan) : ""});
            take.saving += Kind::saving(survey.target, nodes[members[i].position], problem, i == 0) +
                           (plan.joins ? LAUNCH_SAVING : 0);
            if (!is_one_step) {
                const bool is_prepared = i > 0 && plan.encoding == all.plans[i - 1].encoding;
                Kind::prove(survey.target, {problem}, {plan});
                take.steps.emplace_back(members[i].position, ProductStep{problem, plan, is_prepared,
                                                                         is_encoded_once(source) ? &input : nullptr});
            }
        }
    }

    const Survey & survey;
    const Nodes & nodes;
    const Tensor & input;
    std::vector<Member> members;
    std::vector<matmul::Plan> side_by_side; // for each
    bool is_one_slab;
};

// `group` begins at `position`.
template <class Kind> Verdict take_group(const Survey & survey, int position, const Group<Kind> & group) {
    Take take;
    const std::optional<FunctionBefore> before = function_before(survey.nodes, position);
    if (before && !group.join(take, {before->activations, before->positions, before->positions.front()})) {
        return take;
    }
    const char * reason = group.join(take, {group.plain, {}, position});
    return reason ? Verdict(reason) : std::move(take);
}

template <class Kind> Verdict take_group(const Survey & survey, int position) {
    return take_group(survey, position, Group<Kind>(survey, position));
}

// Adds the group to a take that makes its activations. Throws a Mismatch or an Error where it cannot.
template <class Kind> Take absorb(const Survey & survey, OpenTake open, int position) {
    const Group<Kind> group(survey, position);
    const Tensor & input = *survey.nodes[position].src[1];
    expect(is_reshape_of(input, survey.nodes.base(input)) && input.ne[0] == open.activations.n_column, UNKNOWN_FORM);
    const char * reason = group.join(open.take, {open.activations, {}, open.take.claim.span().last});
    expect(!reason, reason);
    return std::move(open.take);
}

} // namespace ssd::linear
