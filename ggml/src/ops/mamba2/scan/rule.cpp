#include "ops/mamba2/scan/rule.h"

#include "graph/tuned.h"
#include "ops/mamba2/proofs.h"
#include "ops/mamba2/scan/cpu/scan.h"
#include "ops/mamba2/scan/kernels.h"
#include "ops/mamba2/scan/layouts.h"
#include "runtime/settings.h"

namespace ssd::scan {
namespace {

constexpr int USUAL_MIN_TOKENS = 64;

struct Options {
    int min_tokens = read_count("GGML_SSD_MIN_TOKENS", USUAL_MIN_TOKENS, "tokens"); // a sequence must be longer
    std::string_view path = read_choice("GGML_SSD_SCAN", {"auto", "on", "fused", "fused-mma", "gemm", "off"});
    std::string_view precision = read_choice("GGML_SSD_PRECISION", {"fast", "strict"});

    ggml_ssd_scan_options for_cuda() const {
        return {path == "fused"       ? GGML_SSD_PATH_FUSED
                : path == "fused-mma" ? GGML_SSD_PATH_FUSED_MMA
                : path == "gemm"      ? GGML_SSD_PATH_GEMM
                                      : GGML_SSD_PATH_AUTO,
                precision == "strict" ? GGML_SSD_PRECISION_STRICT : GGML_SSD_PRECISION_FAST};
    }
};

const Options & options() {
    static const Options read;
    return read;
}

json::Members describe_options() {
    return {{"min_tokens", json::number(options().min_tokens)},
            {"scan", json::string(options().path)},
            {"precision", json::string(options().precision)}};
}

// `sizes` has the token axis at `axis` and the sequence axis after it. The axes before make a dense row.
ggml_ssd_rows rows_of(const Tensor & t, const Sizes & sizes, int axis) {
    Sizes strides = {1, sizes[0], 0, 0};
    strides[axis] = stride_of(t, axis);
    strides[axis + 1] = stride_of(t, axis + 1);
    expect(has_layout(t, sizes, strides), UNKNOWN_FORM);
    return {t.data, strides[axis], strides[axis + 1], GGML_SSD_F32};
}

struct ScanStep {
    ScanProblem problem;
    ScanPlan plan;

    void run(const Resources & r) const {
        r.ordinal < 0 ? cpu::scan(problem, r.scratch, r.thread, r.n_thread)
                      : cuda::scan(problem, plan, r.scratch, r.ordinal, r.stream);
    }
};

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (const char * reason = obstacle(node)) {
        return reason;
    }
    if (is_slower(survey.target, "scan", node)) {
        return FOUND_SLOWER;
    }
    Take take = plan_take(problem_of(node), position, survey.target);
    take.claim = Claim::of_node(survey.nodes, position);
    return take;
}

} // namespace

bool is_on() { return options().path != "off"; }

const char * unknown_kind(const Tensor & node) {
    if (!has_only(node, OPERANDS, 1)) {
        return UNKNOWN_FORM;
    }
    return node.src[A]->ne[0] != 1 ? "it is Mamba-1, with an A for each channel" : nullptr;
}

const char * obstacle(const Tensor & node) {
    if (!is_on()) {
        return "GGML_SSD_SCAN is off";
    }
    if (const char * reason = unknown_kind(node)) {
        return reason;
    }
    if (node.src[X]->ne[2] <= greater(options().min_tokens, 1)) {
        return "its sequences are no longer than GGML_SSD_MIN_TOKENS";
    }
    return nullptr;
}

bool is_slower(Target & target, const char * rule, const Tensor & node) {
    return options().path == "auto" && options().min_tokens == USUAL_MIN_TOKENS &&
           is_found_slower(target, rule, node.src[X]->ne[2]);
}

ScanProblem problem_of(const Tensor & node) {
    const Tensor &state = *node.src[STATE], &x = *node.src[X], &b = *node.src[B];
    ggml_ssd_scan_params p{};
    p.head_dim = narrow(x.ne[0]);
    p.n_head = narrow(x.ne[1]);
    p.n_token = narrow(x.ne[2]);
    p.n_seq = narrow(x.ne[3]);
    p.d_state = narrow(b.ne[0]);
    p.n_group = narrow(b.ne[1]);
    p.n_slot = narrow(state.ne[3]);
    p.n_snapshot = greater(node.op_params[0], 1);

    p.x = rows_of(x, sizes_of(x), 2);
    p.dt = rows_of(*node.src[DT], {p.n_head, p.n_token, p.n_seq, 1}, 1);
    p.B = rows_of(b, {p.d_state, p.n_group, p.n_token, p.n_seq}, 2);
    p.C = rows_of(*node.src[C], sizes_of(b), 2);
    const int64_t row = int64_t(p.n_head) * p.head_dim;
    expect(is_dense(state, {p.d_state, p.head_dim, p.n_head, p.n_slot}) &&
               is_dense(*node.src[A], {1, p.n_head, 1, 1}) && is_dense(*node.src[IDS], {p.n_seq, 1, 1, 1}, I32) &&
               is_dense(node, {x.n_element() + row * p.d_state * p.n_seq * p.n_snapshot, 1, 1, 1}),
           UNKNOWN_FORM);
    p.y = {node.data, row, row * p.n_token, GGML_SSD_F32};
    p.A = floats(*node.src[A]);
    p.state_in = floats(state);
    p.ids = reinterpret_cast<const int32_t *>(node.src[IDS]->data);
    p.state_out = floats(node) + x.n_element();
    return ScanProblem(p);
}

Take plan_take(const ScanProblem & problem, int position, Target & target) {
    const bool on_cpu = !target.is_gpu();
    const ScanPlan plan = plan_scan(problem, on_cpu ? ggml_ssd_scan_options{} : options().for_cuda(), target.card());
    if (on_cpu) {
        expect(2 * problem.head_dim >= cpu::PADDING, "its heads are too narrow for the CPU's vectors");
    } else if (target.ordinal() >= 0) {
        cuda::require(plan, target.ordinal());
    }
    target.require_scratch(plan.scratch_bytes);
    prove(target, problem, plan);
    return {{},
            {{position, ScanStep{problem, plan}}},
            {{"scan", path_name(plan.path), settings().log ? describe(problem, plan) : ""}},
            !on_cpu && may_replay(int64_t(problem.n_seq) * problem.n_token)};
}

extern const Rule RULE{"scan", true, {"SSM_SCAN"}, examine, describe_options, is_on};

} // namespace ssd::scan
