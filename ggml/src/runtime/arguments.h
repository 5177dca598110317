// What the functions of ggml-ssd.h share: checks of their arguments, and an Error as a status.

#pragma once

#include "runtime/arithmetic.h"
#include "runtime/checks.h"

#include <cstdio>

namespace ssd::api {

inline thread_local char last_error[512];

template <class Body> ggml_ssd_status guarded(Body body) noexcept {
    try {
        body();
        return GGML_SSD_OK;
    } catch (const std::exception & failure) {
        std::snprintf(last_error, sizeof last_error, "%s", failure.what());
        const Error * error = dynamic_cast<const Error *>(&failure);
        return error ? error->status : GGML_SSD_FAILED;
    }
}

template <class T> T & required(const char * name, T * pointer) {
    reject_if(!pointer, "%s: it is NULL", name);
    return *pointer;
}

inline void check_pointer(const char * name, const void * pointer, int alignment, bool needed) {
    if (needed) {
        required(name, static_cast<const char *>(pointer));
    }
    reject_if(!is_aligned(pointer, alignment), "%s: it is not aligned to %d bytes", name, alignment);
}

inline void check_scratch(const void * scratch, int64_t bytes, int64_t needed) {
    check_pointer("scratch", scratch, 1, needed > 0);
    reject_if(bytes < needed, "scratch: it has %lld bytes, and the plan needs %lld", (long long)bytes,
              (long long)needed);
}

template <class Options> Options or_defaults(const Options * options) { return options ? *options : Options{}; }

template <class Plan> void set_text(Plan & plan, const std::string & text) {
    std::snprintf(plan.text, sizeof plan.text, "%s", text.c_str());
}

} // namespace ssd::api
