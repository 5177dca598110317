// The rule for products of weights and activations in prefill, with the nodes next to them.

#pragma once

#include "plan/projection.h"
#include "rules/rules.h"

namespace ssd::rules {

// Whether the node multiplies one matrix by more tokens than a decode has. No other is counted as declined.
bool is_projection(const Nodes & nodes, const Tensor & node);

// The everyday reasons to leave a projection to the host, or NULL.
const char * projection_obstacle(const Tensor & node, Target & target);

// Makes the takes of one graph, and remembers which activations the last one leaves in scratch.
class ProjectionRule {
  public:
    ProjectionRule(const Nodes & nodes, Target & target, const Selection & selection)
        : nodes(nodes), target(target), selection(selection) {}

    // Takes the product at `position`, and those right after it that read the same activations. `handed` stands for
    // those activations where another take leaves them uncomputed. Throws a Mismatch or an Error to decline.
    Take take(int position, const Activations * handed = nullptr);

  private:
    struct Member {
        int position;
        Product product;
        projection::Plan plan;
    };

    Member member_at(int position, const Activations & activations) const;
    std::vector<Member> group_at(int position, const Activations & activations) const;
    bool can_elide(const Tensor & input, const Activations & source, const std::vector<Member> & group) const;
    bool is_in_scratch(const Tensor & input, const Member & first) const;

    const Nodes & nodes;
    Target & target;
    const Selection & selection;

    const Tensor * encoded = nullptr;
    Member last_member{};
};

} // namespace ssd::rules
