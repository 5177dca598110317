// The scan's functions of ggml-ssd.h.

#include "ops/mamba2/scan/plan.h"

#include "ops/mamba2/scan/cpu/scan.h"
#include "ops/mamba2/scan/kernels.h"
#include "runtime/arguments.h"
#include "runtime/gpu.h"

#include <algorithm>

using namespace ssd;
using namespace ssd::api;

namespace {

void check_rows(const char * name, const ggml_ssd_rows & rows, bool is_needed) {
    reject_if(rows.type < GGML_SSD_F32 || rows.type > GGML_SSD_BF16, "%s: its type, %d, is no ggml_ssd_type", name,
              rows.type);
    check_pointer(name, rows.data, type_size(rows.type), is_needed);
}

void check_gate(const ScanProblem & p, const ScanPlan & plan) {
    check_rows("dt_bias", p.gate.dt_bias, false);
    check_rows("D", p.gate.D, false);
    require(plan.path == GGML_SSD_PATH_FUSED && plan.n_term == 1 && p.d_state == GATED_D_STATE,
            "a gate needs the fused path, fast precision and a d_state of 128");
    for (const ggml_ssd_rows & rows : {p.x, p.B, p.C, p.y, p.gate.z.data ? p.gate.z : p.x}) {
        require(is_plain(rows, GGML_SSD_BF16), "a gate needs BF16 rows that are aligned to 16 bytes");
    }
}

void check_snapshots(const ScanProblem & p, int seq, int n_token) {
    reject_if(p.n_snapshot > greater(n_token, 1), "n_snapshot: %d is more than the %d tokens of sequence %d",
              p.n_snapshot, n_token, seq);
}

void check_value_pointers(const ScanProblem & p) {
    check_pointer("A", p.A, 4, true);
    check_pointer("ids", p.ids, 4, false);
    check_pointer("cu_seqlens", p.cu_seqlens, 4, false);
}

// Its arrays are in the CPU's memory.
void check_values(const ScanProblem & p) {
    reject_if(std::any_of(p.A, p.A + greater(p.n_head, 0), [](float rate) { return rate > 0; }),
              "A: has a positive entry; from a checkpoint's A_log, pass -exp(A_log)");
    for (int seq = 0; seq < p.n_seq; ++seq) {
        if (p.state_in && p.ids && p.ids[seq] >= p.n_slot) {
            throw Error(GGML_SSD_INVALID, format("ids: %d is past the state's %d rows; a negative id starts from zero",
                                                 p.ids[seq], p.n_slot));
        }
        if (p.cu_seqlens) {
            const int first = p.cu_seqlens[seq], end = p.cu_seqlens[seq + 1];
            reject_if(first < 0 || end < first || end > p.n_token,
                      "cu_seqlens: must be ascending, within the %d tokens, but has %d and then %d; pass "
                      "the running sum of the lengths, from 0",
                      p.n_token, first, end);
            check_snapshots(p, seq, end - first);
        }
    }
}

void check_tensors(const ScanProblem & p) {
    const std::pair<const char *, const ggml_ssd_rows &> all[] = {
        {"x", p.x}, {"dt", p.dt}, {"B", p.B}, {"C", p.C}, {"y", p.y}};
    for (const auto & [name, rows] : all) {
        check_rows(name, rows, p.n_token > 0);
    }
    check_value_pointers(p);
    check_pointer("state_out", p.state_out, 4, true);
    check_pointer("state_in", p.state_in, 4, false);
    reject_if(p.state_in && !p.ids && p.n_slot < p.n_seq,
              "state: has %d rows for %d sequences; pass ids to share a row", p.n_slot, p.n_seq);
    if (!p.cu_seqlens) {
        check_snapshots(p, 0, p.n_token);
    }
}

ScanProblem problem_of(const ggml_ssd_scan_params * params) {
    const ggml_ssd_scan_params & given = required("params", params);
    reject_if(given.n_snapshot < 0, "n_snapshot: %d is negative", given.n_snapshot);
    return ScanProblem(given);
}

void queue(const ScanProblem & problem, const ggml_ssd_scan_options * options, void * scratch, int64_t scratch_bytes,
           int ordinal, void * stream) {
    const ScanPlan plan = plan_scan(problem, or_defaults(options), cuda::device_facts(ordinal));
    check_tensors(problem);
    if (problem.is_gated) {
        check_gate(problem, plan);
    }
    check_scratch(scratch, scratch_bytes, plan.scratch_bytes);
    cuda::scan(problem, plan, scratch, ordinal, stream);
}

} // namespace

ggml_ssd_status ggml_ssd_scan_plan(const ggml_ssd_scan_params * params, const ggml_ssd_scan_options * options,
                                   const ggml_ssd_device * device, ggml_ssd_plan * plan) {
    return guarded([&] {
        const ScanProblem problem = problem_of(params);
        const ScanPlan chosen = plan_scan(problem, or_defaults(options), required("device", device));
        required("plan", plan) = {chosen.path, chosen.scratch_bytes, {}};
        set_text(*plan, describe(problem, chosen));
    });
}

ggml_ssd_status ggml_ssd_check_scan(const ggml_ssd_scan_params * params) {
    return guarded([&] {
        const ScanProblem problem = problem_of(params);
        check_value_pointers(problem);
        check_values(problem);
    });
}

ggml_ssd_status ggml_ssd_scan_cuda(const ggml_ssd_scan_params * params, const ggml_ssd_scan_options * options,
                                   void * scratch, int64_t scratch_bytes, int ordinal, void * stream) {
    return guarded([&] { queue(problem_of(params), options, scratch, scratch_bytes, ordinal, stream); });
}

ggml_ssd_status ggml_ssd_gated_scan_cuda(const ggml_ssd_scan_params * params, const ggml_ssd_scan_gate * gate,
                                         const ggml_ssd_scan_options * options, void * scratch, int64_t scratch_bytes,
                                         int ordinal, void * stream) {
    return guarded([&] {
        ScanProblem problem = problem_of(params);
        problem.is_gated = true;
        problem.gate = required("gate", gate);
        queue(problem, options, scratch, scratch_bytes, ordinal, stream);
    });
}

ggml_ssd_status ggml_ssd_scan_cpu(const ggml_ssd_scan_params * params, void * scratch, int64_t scratch_bytes,
                                  int thread, int n_thread) {
    return guarded([&] {
        const ScanProblem problem = problem_of(params);
        reject_if(thread < 0 || thread >= n_thread, "thread: %d is not one of %d", thread, n_thread);
        const ScanPlan plan = plan_scan(problem, {}, ggml_ssd_device{0, n_thread, 0});
        check_tensors(problem);
        check_values(problem);
        check_scratch(scratch, scratch_bytes, plan.scratch_bytes);
        cpu::scan(problem, scratch, thread, n_thread);
    });
}
