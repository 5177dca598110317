// Takes a product, those right after it that read the same activations, and as many of their neighbours as is safe.
// The rule that wants this describes its kernels as a `Kind`:
//
//     NAME, FOLDABLE                        the rule's name, and the nodes after a product that its kernels can fold in
//     would_join(survey, position)          none of the everyday reasons keeps that node from a group
//     saving(target, node, problem, first)  see Take::saving; the first of a group stands for the function before it
//     plan(survey, position, problem)       throws a Mismatch or an Error to decline
//     prove(target, problem, plan)          throws a Mismatch where the kernel is wrong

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

// Products that share one encoding of their activations.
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
        after = nodes_after(nodes, members.back().position, Kind::FOLDABLE);
    }

    Activations plain;

    bool is_single() const { return members.size() == 1; }
    const matmul::Problem & first_problem() const { return members[0].problem; }
    const matmul::Plan & first_plan() const { return members[0].plan; }
    void hand_over() { members[0].problem.epilogue.output = matmul::Output::SQUARED_RELU; }

    // Adds the group to `take`, with as many of the nodes after it as is safe. Returns why it cannot, or NULL.
    const char * join(Take & take, const Source & source) const {
        const char * reason = nullptr;
        for (int n_after = int(after.size()); n_after >= 0; --n_after) {
            Claim claim = extended(take.claim, source, n_after);
            if (!(reason = survey.obstacle(claim))) {
                add_steps(take, source, n_after);
                take.claim = std::move(claim);
                break;
            }
        }
        return reason;
    }

  private:
    struct Member {
        int position;
        matmul::Problem problem;
        matmul::Plan plan;
    };

    Member member_at(int position) const {
        expect(has_only(nodes[position], 2, PARAMETERS), UNKNOWN_PARAMETERS);
        matmul::Problem problem = bare_product(nodes[position]);
        problem.activations = plain;
        survey.target.prove_layout(*nodes[position].src[0]);
        add_codebook(survey, problem.weights);
        const matmul::Plan plan = Kind::plan(survey, position, problem);
        survey.target.require_scratch(plan.scratch_bytes);
        return {position, problem, plan};
    }

    // A product that cannot join gets its reason when the selection comes to it.
    bool grow() {
        const int next = nodes.next_work(members.back().position);
        if (next < 0 || !Kind::would_join(survey, next) || nodes[next].src[1] != &input) {
            return false;
        }
        const std::optional<Member> member = attempt([&] { return member_at(next); });
        const bool joins = member && member->plan.encoding == first_plan().encoding;
        if (joins) {
            members.push_back(*member);
        }
        return joins;
    }

    // The activations go to scratch; or else each product reads them.
    bool encodes() const { return first_plan().encoding != matmul::Encoding::NONE; }
    bool is_encoded_once(const Source & source) const {
        return encodes() && is_one_slab && !source.activations.is_handed_over;
    }

    // One slab is encoded before anything is written. Otherwise, results must not land on tokens that are still to be
    // read.
    Claim extended(Claim claim, const Source & source, int n_after) const {
        int phase = claim.next_phase();
        const Activations & a = source.activations;
        const Span reading{source.position, members[encodes() ? 0 : members.size() - 1].position};
        const Span encoding{phase, is_encoded_once(source) ? phase : LAST_PHASE};
        claim.reads(rows_range(a, a.data, a.stride), reading, encoding);
        if (a.factor) {
            claim.reads(rows_range(a, a.factor, a.factor_stride), reading, encoding);
        }
        for (const int position : source.folded) {
            claim.add_intermediate(position);
        }
        for (const Member & member : members) {
            ++phase;
            claim_product(claim, member.position, &member == &members.back() ? n_after : 0, {phase, phase});
        }
        return claim;
    }

    void claim_product(Claim & claim, int position, int n_after, Span phases) const {
        const int at_out = n_after ? after[n_after - 1].position : position;
        const Tensor &raw = nodes[position], &out = nodes[at_out];
        const Span span{position, at_out};
        claim.reads(nodes.range(*raw.src[0]), span, phases);
        const int product = claim.writes(nodes.range(raw), span, phases);
        int in_place = out.data == raw.data ? product : -1;
        for (int i = 0; i < n_after; ++i) {
            claim.add_intermediate(i ? after[i - 1].position : position);
            if (const Tensor * operand = after[i].operand) {
                const int access = claim.reads(nodes.range(*operand), span, phases);
                in_place = after[i].is_sum() && out.data == operand->data ? access : in_place;
            }
        }
        claim.add_result(at_out);
        claim.writes(nodes.range(out), span, phases, in_place);
    }

    void add_steps(Take & take, const Source & source, int n_after) const {
        if (take.steps.empty()) {
            take.saving = 0;
        }
        take.is_replayable = (take.steps.empty() || take.is_replayable) && may_replay(plain.n_token);
        for (const Member & each : members) {
            matmul::Problem problem = each.problem;
            problem.activations = source.activations;
            for (int i = 0; &each == &members.back() && i < n_after; ++i) {
                fold(problem.epilogue, nodes, after[i]);
            }
            const matmul::Plan & plan = each.plan;
            Kind::prove(survey.target, problem, plan);
            take.counts.push_back({Kind::NAME, path_name(plan.path), settings().log ? describe(problem, plan) : ""});
            take.saving += Kind::saving(survey.target, nodes[each.position], problem, &each == &members[0]);
            take.steps.emplace_back(each.position, ProductStep{problem, plan, &each != &members[0],
                                                               is_encoded_once(source) ? &input : nullptr});
        }
    }

    const Survey & survey;
    const Nodes & nodes;
    const Tensor & input;
    std::vector<Member> members;
    std::vector<NodeAfter> after; // the last member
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
