#include "rules/scan.h"

#include "common/settings.h"
#include "cpu/mixer.h"
#include "cpu/scan.h"
#include "cuda/cuda.h"
#include "plan/layouts.h"

namespace ssd::rules {
namespace {

// `sizes` has the token axis at `axis` and the sequence axis after it. The axes before make a dense row.
ggml_ssd_rows rows_of(const Tensor & t, const Sizes & sizes, int axis) {
    Sizes strides = {1, sizes[0], 0, 0};
    strides[axis] = stride_of(t, axis);
    strides[axis + 1] = stride_of(t, axis + 1);
    expect(has_layout(t, sizes, strides), UNKNOWN_FORM);
    return {t.data, strides[axis], strides[axis + 1], GGML_SSD_F32};
}

} // namespace

const char * scan_obstacle(const Tensor & node) {
    if (settings().scan == "off") {
        return "GGML_SSD_SCAN is off";
    }
    if (!has_only(node, SCAN_OPERANDS, 1)) {
        return UNKNOWN_FORM;
    }
    if (node.src[SCAN_A]->ne[0] != 1) {
        return "it is Mamba-1, with an A for each channel";
    }
    if (node.src[SCAN_X]->ne[2] <= greater(settings().min_tokens, 1)) {
        return "its sequences are no longer than GGML_SSD_MIN_TOKENS";
    }
    return nullptr;
}

ScanProblem scan_problem(const Tensor & node) {
    const Tensor &state = *node.src[SCAN_STATE], &x = *node.src[SCAN_X], &B = *node.src[SCAN_B];
    ggml_ssd_scan_params p{};
    p.head_dim = narrow(x.ne[0]);
    p.n_head = narrow(x.ne[1]);
    p.n_token = narrow(x.ne[2]);
    p.n_seq = narrow(x.ne[3]);
    p.d_state = narrow(B.ne[0]);
    p.n_group = narrow(B.ne[1]);
    p.n_slot = narrow(state.ne[3]);
    p.n_snapshot = greater(node.op_params[0], 1);

    p.x = rows_of(x, sizes_of(x), 2);
    p.dt = rows_of(*node.src[SCAN_DT], {p.n_head, p.n_token, p.n_seq, 1}, 1);
    p.B = rows_of(B, {p.d_state, p.n_group, p.n_token, p.n_seq}, 2);
    p.C = rows_of(*node.src[SCAN_C], sizes_of(B), 2);
    const int64_t row = int64_t(p.n_head) * p.head_dim;
    expect(is_dense(state, {p.d_state, p.head_dim, p.n_head, p.n_slot}) &&
               is_dense(*node.src[SCAN_A], {1, p.n_head, 1, 1}) &&
               is_dense(*node.src[SCAN_IDS], {p.n_seq, 1, 1, 1}, host::I32) &&
               is_dense(node, {x.n_element() + row * p.d_state * p.n_seq * p.n_snapshot, 1, 1, 1}),
           UNKNOWN_FORM);
    p.y = {node.data, row, row * p.n_token, GGML_SSD_F32};
    p.A = floats(*node.src[SCAN_A]);
    p.state_in = floats(state);
    p.ids = reinterpret_cast<const int32_t *>(node.src[SCAN_IDS]->data);
    p.state_out = floats(node) + x.n_element();
    return ScanProblem(p);
}

Take plan_take(const ScanProblem & problem, int position, Target & target) {
    const bool on_cpu = !target.is_gpu();
    const ScanPlan plan =
        plan_scan(problem, on_cpu ? ggml_ssd_scan_options{} : settings().cuda_options(), target.facts());
    const Count count{"scan", path_name(plan.path), settings().log ? describe(problem, plan) : ""};
    Take take{{count}, {position}, {}};
    const auto add_step = [&](auto run) { take.steps.push_back({position, run}); };
    if (on_cpu) {
        expect(2 * problem.head_dim >= cpu::PADDING, "its heads are too narrow for the CPU's vectors");
        if (problem.is_mixer()) {
            add_step([=](const Resources & r) { cpu::start_mixer(problem, r.scratch, r.thread, r.n_thread); });
        }
        add_step([=](const Resources & r) { cpu::scan(problem, r.scratch, r.thread, r.n_thread); });
    } else {
        cuda::require(plan, target.ordinal());
        add_step([=](const Resources & r) { cuda::scan(problem, plan, r.scratch, r.ordinal, r.stream); });
    }
    target.require_scratch(plan.scratch_bytes);
    return take;
}

Take take_scan(const Nodes & nodes, int position, Target & target) {
    const Tensor & node = nodes[position];
    const ScanProblem problem = scan_problem(node);
    for (int i = 0; i < SCAN_OPERANDS; ++i) {
        expect(!nodes.range(node).overlaps(nodes.range(*node.src[i])), "its output overlaps an input");
    }
    return plan_take(problem, position, target);
}

} // namespace ssd::rules
