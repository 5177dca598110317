// How the kernels for generation read a router's choice.

#pragma once

#include "arch/tiles.cuh"
#include "matmul/cuda/job.h"

namespace ssd::matmul {

// It is read past L1, as this launch may not have waited for the one that wrote it.
SSD_DEVICE int id_of(const Routing & r, int assignment) {
    return __ldcg(r.ids + (r.stride == r.n_used || r.n_token == 1
                               ? assignment
                               : assignment / r.n_used * r.stride + assignment % r.n_used));
}

// An assignment's expert. A dense product's is 0.
struct Expert {
    SSD_DEVICE explicit Expert(int id) : id(id), weight(1), is_void(false) {}

    SSD_DEVICE Expert(const Problem & p, int assignment) : id(p.routing.ids ? id_of(p.routing, assignment) : 0) {
        weight = p.epilogue.is_summed ? __ldcg(p.routing.weights + assignment) : 1;
        is_void = p.routing.ids && unsigned(id) >= unsigned(p.routing.n_expert);
        id = is_void ? 0 : id;
    }

    int id;
    float weight;
    bool is_void; // its id names none
};

SSD_DEVICE void take_snapshot(const Problem & p, int assignment) {
    p.snapshot.ids[assignment] = id_of(p.routing, assignment);
    p.snapshot.weights[assignment] = p.routing.weights ? p.routing.weights[assignment] : 1;
}

} // namespace ssd::matmul
