// A skinny product's launchers. Each throws an Error when it fails. A product reads its weights, its ids and its
// router's weights as earlier launches run, so a launch that writes those needs a fence after it.

#pragma once

#include "ops/skinny/matvec_plan.h"
#include "ops/skinny/plan.h"

namespace ssd::cuda {

// Applies the activations' function, and writes them and their scales to scratch.
void encode_skinny(const Activations & activations, const skinny::Plan & plan, const skinny::Fence & fence,
                   void * scratch, int ordinal, void * stream);

// The last work in scratch was the encoding of its activations, or another product of them. It leaves its sums there.
void multiply_skinny(const Activations & activations, const skinny::Product & product, const skinny::Routed & routed,
                     const skinny::Plan & plan, void * scratch, int ordinal, void * stream);

// Turns those sums into the result. Its ids have no gaps.
void finish_skinny(const skinny::Product & product, const skinny::Routed & routed, const skinny::Plan & plan,
                   void * scratch, int ordinal, void * stream);

// It reads its activations as it writes its result. Those of an output's segments are adjacent.
void multiply_vectors(const Activations & activations, const skinny::Product & product, const skinny::Routed & routed,
                      const skinny::MatvecPlan & plan, const skinny::Fence & fence, int ordinal, void * stream);

} // namespace ssd::cuda
