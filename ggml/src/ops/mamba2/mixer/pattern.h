// Recognises a mixer's nodes by their edges, sizes and strides:
//
//     window = concat(history, transpose(xBC))     history_store copies its last columns to the cache
//     active = silu(conv(window) + bias)           x, B and C are views of it
//     scan(x, cont(dt) + dt_bias, B, C)            state_store copies its states to the cache
//     gated  = swiglu(cont(z), y + x D)
//     output = rms_norm(gated) weights             or `gated` itself

#pragma once

#include "graph/patterns/mixers.h"
#include "matmul/problem.h"
#include "ops/mamba2/scan/problem.h"

namespace ssd::mixer {

using namespace patterns;

struct Pattern : patterns::MixerNodes {
    // Throws a Mismatch where the nodes around the scan at `position` are anything else.
    Pattern(const Nodes & nodes, int position);

    // Whether a product's prologue can apply its norm, and what that product then reads if `y` holds the gated rows.
    bool can_leave_norm() const { return finish.n_group == 1 || finish.length % matmul::NORM_SEGMENT == 0; }
    matmul::Activations before_norm(const Tensor & y) const;

    // Reads the mixer's inputs. y and the states still go to the scan's own output.
    ScanProblem problem;
    // Copies the states from there to the cache. It has no rows to read yet.
    FinishProblem finish{};

    const Tensor *scan, *active, *dt_copy, *dt_sum, *z_copy, *skip, *sum, *gated, *output;

  private:
    void match_inputs();
    void match_dt();
    void match_gate();
    void match_norm();
};

} // namespace ssd::mixer
