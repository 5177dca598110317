// What a card can do. Plans and launches ask here, and compare no compute capabilities of their own.

#pragma once

#include "ggml-ssd.h"

namespace ssd {

struct Card : ggml_ssd_device {
    Card(const ggml_ssd_device & device) : ggml_ssd_device(device) {}

    bool is_cpu() const { return compute_capability == 0; }
    bool has_mma() const { return compute_capability >= TURING; }
    bool has_async_copies() const { return compute_capability >= AMPERE; } // and barriers in shared memory
    bool has_fp8() const { return compute_capability >= ADA; }
    bool has_tma() const { return compute_capability >= HOPPER; } // and clusters
    bool has_dependent_launch() const { return compute_capability >= HOPPER; }
    bool has_wgmma() const { return compute_capability == HOPPER; }
    bool has_fp8_row_scales() const { return compute_capability == HOPPER; } // in cuBLASLt

    // The costs that are built in were measured on an H100. Another card has only those of its tuning record.
    bool has_built_in_costs() const { return compute_capability == HOPPER; }

    // The most that a block gets on any card of this compute capability's generation: up to Ada, or an RTX 50's.
    int64_t generation_shared_bytes() const {
        return (!has_async_copies() ? 64 : compute_capability == AMPERE || compute_capability == ORIN ? 163 : 99) << 10;
    }

  private:
    static constexpr int TURING = 75, AMPERE = 80, ORIN = 87, ADA = 89, HOPPER = 90;
};

} // namespace ssd
