// GGML_SSD_UPLOADS and GGML_SSD_PREFETCH_MIB.

#pragma once

#include "runtime/settings.h"
#include "uploads/policy.h"

namespace ssd::uploads {

struct Options {
    std::string_view mode;
    int prefetch_mib;
    bool host_may_not_pin;

    bool is_off() const { return mode == "off"; }

    // Of the weights that a graph uploads. Few would not repay the start of the threads and their ring.
    bool takes(int64_t bytes) const { return !is_off() && (mode != "auto" || bytes >= 256 * MIB); }

    Method allowed(Method method) const {
        return method == Method::PIN && (mode == "staged" || host_may_not_pin) ? Method::STAGE : method;
    }
};

inline const Options & options() {
    static const Options read{read_choice("GGML_SSD_UPLOADS", {"auto", "on", "staged", "off"}),
                              read_count("GGML_SSD_PREFETCH_MIB", 2048, "MiB"),
                              !variable("GGML_CUDA_NO_PINNED").empty()};
    return read;
}

} // namespace ssd::uploads
