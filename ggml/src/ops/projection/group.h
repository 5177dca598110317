// Takes a product, those right after it that read the same activations, and as many of their neighbours as is safe.
// The rule that wants this describes its kernels as a `Kind`:
//
//     Plan, Product
//     EPILOGUE, fold(product, node_after)                the nodes after a product that its kernels can fold in
//     ENCODES                                            the activations go to scratch; or else each product reads them
//     would_join(survey, position)                       none of the everyday reasons keeps that node from a group
//     plan(survey, position, activations, product)       makes room in scratch; throws a Mismatch or an Error
//     form(plan)                                         of the activations in scratch; no two kinds share one
//     slab_tokens(plan)                                  the most that scratch holds at once
//     prove(target, activations, product, plan)          throws a Mismatch where the kernel is wrong
//     count(activations, product, plan)
//     run(activations, is_encoded, product, plan, resources)

#pragma once

#include "ops/projection/neighbours.h"
#include "ops/projection/rule.h"

namespace ssd::projection {

inline Range rows_range(const Activations & a, const float * rows, int64_t stride) {
    return {reinterpret_cast<const char *>(rows),
            reinterpret_cast<const char *>(rows + (a.n_token - 1) * stride + a.n_column)};
}

// Where the activations come from.
struct Source {
    Activations activations;
    std::vector<int> folded;     // the nodes that would have made them
    int position;                // at which the host would have begun to read them
    bool holds_operands = false; // they are encoded in their own memory, where the products read them
};

// Products that share one encoding of their activations.
template <class Kind> class Group {
  public:
    Group(const Survey & survey, int position) : survey(survey), nodes(survey.nodes), input(*nodes[position].src[1]) {
        const std::optional<Activations> rows = rows_as_activations(input);
        expect(rows.has_value(), UNKNOWN_FORM);
        plain = *rows;
        members.push_back(member_at(position));
        is_one_slab = Kind::slab_tokens(members[0].plan) >= plain.n_token;
        while (is_one_slab && grow()) {
        }
        after = nodes_after(nodes, members.back().position, Kind::EPILOGUE);
    }

    Activations plain;

    bool is_single() const { return members.size() == 1; }
    const typename Kind::Product & first_product() const { return members[0].product; }
    typename Kind::Plan & first_plan() { return members[0].plan; }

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
        typename Kind::Product product;
        typename Kind::Plan plan;
    };

    Member member_at(int position) const {
        const typename Kind::Product product{product_at(survey, position)};
        return {position, product, Kind::plan(survey, position, plain, product)};
    }

    // A product that cannot join gets its reason when the selection comes to it.
    bool grow() {
        const int next = nodes.next_work(members.back().position);
        if (next < 0 || !Kind::would_join(survey, next) || nodes[next].src[1] != &input) {
            return false;
        }
        const std::optional<Member> member = attempt([&] { return member_at(next); });
        const bool joins = member && Kind::form(member->plan) == Kind::form(members[0].plan);
        if (joins) {
            members.push_back(*member);
        }
        return joins;
    }

    bool is_encoded_once(const Source & source) const { return Kind::ENCODES && is_one_slab && !source.holds_operands; }

    // One slab is encoded before anything is written. Otherwise, results must not land on tokens that are still to be
    // read.
    Claim extended(Claim claim, const Source & source, int n_after) const {
        int phase = claim.next_phase();
        const Activations & a = source.activations;
        const Span reading{source.position, members[Kind::ENCODES ? 0 : members.size() - 1].position};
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
        const Activations & activations = source.activations;
        const Leftover own{is_encoded_once(source) ? &input : nullptr, Kind::form(members[0].plan)};
        const Leftover found = survey.selection.leftover_at(nodes, members[0].position);
        bool is_encoded = take.steps.empty() && found.tensor == &input && found.form == own.form;
        for (const Member & each : members) {
            Member member = each;
            for (int i = 0; &each == &members.back() && i < n_after; ++i) {
                Kind::fold(member.product, after[i]);
                member.product.out = floats(nodes[after[i].position]);
            }
            Kind::prove(survey.target, activations, member.product, member.plan);
            take.counts.push_back(Kind::count(activations, member.product, member.plan));
            const auto run = [=](const Resources & r) {
                Kind::run(activations, is_encoded, member.product, member.plan, r);
            };
            take.steps.push_back({member.position, run, own});
            is_encoded = true;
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
template <class Kind>
Take continue_group(const Survey & survey, Take take, int position, const Activations & activations) {
    const Group<Kind> group(survey, position);
    const Tensor & input = *survey.nodes[position].src[1];
    expect(is_reshape_of(input, survey.nodes.base(input)) && input.ne[0] == activations.n_column, UNKNOWN_FORM);
    const char * reason = group.join(take, {activations, {}, take.claim.span().last});
    expect(!reason, reason);
    return take;
}

} // namespace ssd::projection
