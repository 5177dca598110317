// What the skinny kernels share: mostly, how they read a router's choice.

#pragma once

#include "arch/tiles.cuh"
#include "ops/skinny/problem.h"

namespace ssd::cuda {

// No plan has a skinny product on Turing, so its kernels are empty there.
#if __CUDA_ARCH__ >= 800
constexpr bool HAS_ASYNC_COPIES = true;
#else
constexpr bool HAS_ASYNC_COPIES = false;
#endif

// It is read past L1, as this launch may not have waited for the one that wrote it.
SSD_DEVICE int id_of(const experts::Routing & r, int assignment) {
    return __ldcg(r.ids + (r.stride == r.n_used || r.n_token == 1
                               ? assignment
                               : assignment / r.n_used * r.stride + assignment % r.n_used));
}

// An assignment's expert. A dense product's is 0.
struct Expert {
    SSD_DEVICE Expert(const skinny::Routed & r, int assignment) : id(r.routing.ids ? id_of(r.routing, assignment) : 0) {
        weight = r.router_weights ? __ldcg(r.router_weights + assignment) : 1;
        is_void = r.routing.ids && unsigned(id) >= unsigned(r.routing.n_expert);
        id = is_void ? 0 : id;
    }

    int id;
    float weight;
    bool is_void; // its id names none
};

SSD_DEVICE void copy_choice(const skinny::Fence & fence, int assignment) {
    fence.ids_copy[assignment] = id_of(fence.routing, assignment);
    fence.weights_copy[assignment] = fence.router_weights ? fence.router_weights[assignment] : 1;
}

} // namespace ssd::cuda
