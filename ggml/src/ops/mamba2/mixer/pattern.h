// Recognises a mixer's nodes by their edges, sizes and strides:
//
//     window = concat(history, transpose(xBC))     history_store copies its last columns to the cache
//     active = silu(conv(window) + bias)           x, B and C are views of it
//     scan(x, cont(dt) + dt_bias, B, C)            state_store copies its states to the cache
//     gated  = swiglu(cont(z), y + x D)
//     output = rms_norm(gated) weights             or `gated` itself

#pragma once

#include "graph/nodes.h"
#include "matmul/problem.h"
#include "ops/mamba2/scan/problem.h"
#include "recurrent/finish.h"

namespace ssd::mixer {

using namespace graph;

constexpr const char * UNALIGNED = "its rows are not aligned to 16 bytes";

struct Pattern {
    // Throws a Mismatch where the nodes around the scan at `position` are anything else.
    Pattern(const Nodes & nodes, int position);

    int position_of(const Tensor * member) const;
    int last_position() const { return *std::max_element(positions.begin(), positions.end()); }
    // Whether the mixer reads this operand of a member from memory.
    bool is_input(const Tensor * member, const Tensor * operand) const;

    // Whether a product's prologue can apply its norm, and what that product then reads if `y` holds the gated rows.
    bool can_leave_norm() const { return finish.n_group == 1 || finish.length % matmul::NORM_SEGMENT == 0; }
    matmul::Activations before_norm(const Tensor & y) const;

    // Reads the mixer's inputs. y and the states still go to the scan's own output.
    ScanProblem problem;
    // Copies the states from there to the cache. It has no rows to read yet.
    FinishProblem finish{};

    std::vector<const Tensor *> members;
    const Tensor *scan, *window, *history_store, *active, *dt_copy, *dt_sum, *state_store, *z_copy, *skip, *sum, *gated,
        *output;

  private:
    const Tensor & member(const Tensor * node, std::string_view op, int n_source, int n_param, const char * otherwise);
    void match_convolution();
    void match_history_store();
    void match_countdown(const Tensor & slots);
    void match_dt();
    void match_state_store();
    void match_gate();
    void match_norm();

    const Nodes & nodes;
    int position;
    std::vector<int> positions; // of each member
};

} // namespace ssd::mixer
