// The functions of ggml-ssd.h.

#include "common/counters.h"
#include "common/json.h"
#include "common/settings.h"
#include "cpu/scan.h"
#include "cuda/cuda.h"
#include "host/attach.h"
#include "plan/scan.h"

#include <cstdio>

using namespace ssd;

namespace {

thread_local char last_error[512];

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
    if (!pointer) {
        throw Error(GGML_SSD_INVALID, format("%s: it is NULL", name));
    }
    return *pointer;
}

void check_pointer(const char * name, const void * pointer, int alignment, bool needed) {
    if (needed) {
        required(name, static_cast<const char *>(pointer));
    }
    if (!is_aligned(pointer, alignment)) {
        throw Error(GGML_SSD_INVALID, format("%s: it is not aligned to %d bytes", name, alignment));
    }
}

void check_tensors(const ScanProblem & p) {
    const std::pair<const char *, const ggml_ssd_rows &> all[] = {
        {"x", p.x}, {"dt", p.dt}, {"B", p.B}, {"C", p.C}, {"y", p.y}};
    for (const auto & [name, rows] : all) {
        if (rows.type < GGML_SSD_F32 || rows.type > GGML_SSD_BF16) {
            throw Error(GGML_SSD_INVALID, format("%s: its type, %d, is no ggml_ssd_type", name, rows.type));
        }
        check_pointer(name, rows.data, type_size(rows.type), p.n_token > 0);
    }
    check_pointer("A", p.A, 4, true);
    check_pointer("state_out", p.state_out, 4, true);
    check_pointer("state_in", p.state_in, 4, false);
    check_pointer("ids", p.ids, 4, false);
    check_pointer("cu_seqlens", p.cu_seqlens, 4, false);
}

ScanProblem problem_of(const ggml_ssd_scan_params * params) {
    if (required("params", params).n_snapshot < 0) {
        throw Error(GGML_SSD_INVALID, format("n_snapshot: %d is negative", params->n_snapshot));
    }
    return ScanProblem(*params);
}

ggml_ssd_scan_options or_defaults(const ggml_ssd_scan_options * options) {
    return options ? *options : ggml_ssd_scan_options{};
}

void check_scratch(const void * scratch, int64_t bytes, const ScanPlan & plan) {
    check_pointer("scratch", scratch, 1, true);
    if (bytes < plan.scratch_bytes) {
        throw Error(GGML_SSD_INVALID, format("scratch: it has %lld bytes, and the plan needs %lld", (long long)bytes,
                                             (long long)plan.scratch_bytes));
    }
}

std::string describe_all() {
    const Settings & s = settings();
    const json::Members chosen = {{"enabled", json::boolean(s.enabled)},
                                  {"min_tokens", json::number(s.min_tokens)},
                                  {"scan", json::string(std::string(s.scan))},
                                  {"precision", json::string(std::string(s.precision))},
                                  {"projection", json::string(std::string(s.projection))},
                                  {"mixer", json::boolean(s.mixer)}};
    return json::object({{"version", json::string(SSD_VERSION)},
                         {"cpu", json::string(cpu::instruction_set())},
                         {"cuda", cuda::describe()},
                         {"host", host::describe()},
                         {"settings", json::object(chosen)}});
}

template <std::string (*MAKE)()> const char * report() {
    thread_local std::string text;
    return guarded([] { text = MAKE(); }) == GGML_SSD_OK ? text.c_str() : "{}";
}

} // namespace

const char * ggml_ssd_last_error(void) { return last_error; }
const char * ggml_ssd_stats(void) { return report<counters::json>(); }
const char * ggml_ssd_describe(void) { return report<describe_all>(); }

ggml_ssd_status ggml_ssd_cuda_device(int ordinal, ggml_ssd_device * device) {
    return guarded([&] { required("device", device) = cuda::device_facts(ordinal); });
}

ggml_ssd_status ggml_ssd_scan_plan(const ggml_ssd_scan_params * params, const ggml_ssd_scan_options * options,
                                   const ggml_ssd_device * device, ggml_ssd_plan * plan) {
    return guarded([&] {
        const ScanProblem problem = problem_of(params);
        const ScanPlan chosen = plan_scan(problem, or_defaults(options), required("device", device));
        required("plan", plan) = {chosen.path, chosen.scratch_bytes, {}};
        std::snprintf(plan->text, sizeof plan->text, "%s", describe(problem, chosen).c_str());
    });
}

ggml_ssd_status ggml_ssd_scan_cuda(const ggml_ssd_scan_params * params, const ggml_ssd_scan_options * options,
                                   void * scratch, int64_t scratch_bytes, int ordinal, void * stream) {
    return guarded([&] {
        const ScanProblem problem = problem_of(params);
        const ScanPlan plan = plan_scan(problem, or_defaults(options), cuda::device_facts(ordinal));
        check_tensors(problem);
        check_scratch(scratch, scratch_bytes, plan);
        cuda::scan(problem, plan, scratch, ordinal, stream);
    });
}

ggml_ssd_status ggml_ssd_scan_cpu(const ggml_ssd_scan_params * params, void * scratch, int64_t scratch_bytes,
                                  int thread, int n_thread) {
    return guarded([&] {
        const ScanProblem problem = problem_of(params);
        if (thread < 0 || thread >= n_thread) {
            throw Error(GGML_SSD_INVALID, format("thread: %d is not one of %d", thread, n_thread));
        }
        const ScanPlan plan = plan_scan(problem, {}, {0, n_thread, 0});
        check_tensors(problem);
        check_scratch(scratch, scratch_bytes, plan);
        cpu::scan(problem, scratch, thread, n_thread);
    });
}
