#include "ops/mamba2/mixer/pattern.h"

#include "ops/mamba2/scan/rule.h"

#include <climits>

namespace ssd::mixer {
namespace {

ggml_ssd_rows aligned_rows(float * data, int64_t stride_token, int64_t stride_seq) {
    const ggml_ssd_rows rows{data, stride_token, stride_seq, GGML_SSD_F32};
    expect(is_plain(rows), UNALIGNED_ROWS);
    return rows;
}

} // namespace

Pattern::Pattern(const Nodes & nodes, int position)
    : MixerNodes(nodes, position), problem(scan::problem_of(nodes[position])), scan(&nodes[position]) {
    match_inputs();
    problem.next_history = match_history_store();
    match_dt();
    match_state_store(finish, problem.state_out, problem.n_head * problem.head_state_size(), problem.n_seq,
                      lesser(problem.n_snapshot, problem.n_token));
    expect(is_aligned(problem.state_in, 16), UNALIGNED_ROWS);
    match_gate();
    match_norm();
}

void Pattern::match_inputs() {
    constexpr const char * OTHER = "x, B and C are not made here by a convolution with bias and SiLU";
    ScanProblem & p = problem;
    active = &member(&nodes.base(*scan->src[scan::X]), "SILU", 1, 1, OTHER);
    const Tensor & biased = member(active->src[0], "ADD", 2, 0, OTHER);
    const int64_t C = p.n_channel(), T = p.n_token, S = p.n_seq;
    p.conv = match_convolution(biased.src[0], {C, T, S, 1}, OTHER);
    const Tensor &bias = *biased.src[1], &raw = *window->src[1];
    expect(is_dense(*active, {C, T, S, 1}) && is_dense(bias, {C, 1, 1, 1}), OTHER);
    expect(is_aligned(bias.data, 16), UNALIGNED_ROWS);
    p.conv.bias = floats(bias);

    int64_t column = 0;
    for (const auto & [operand, rows] : {std::pair{scan::X, &p.x}, {scan::B, &p.B}, {scan::C, &p.C}}) {
        const Tensor & view = *scan->src[operand];
        expect(&nodes.base(view) == active && floats(view) == floats(*active) + column &&
                   has_layout(view, sizes_of(view), {1, view.ne[0], C, C * T}),
               OTHER);
        *rows = aligned_rows(floats(raw) + column, stride_of(raw, 0), S > 1 ? stride_of(raw, 2) : 0);
        column += view.ne[0] * view.ne[1];
    }
}

void Pattern::match_dt() {
    constexpr const char * OTHER = "dt is not made here by adding a bias";
    ScanProblem & p = problem;
    dt_sum = &member(scan->src[scan::DT], "ADD", 2, 0, OTHER);
    dt_copy = &member(dt_sum->src[0], "CONT", 1, 0, OTHER);
    const Tensor &raw = *dt_copy->src[0], &bias = *dt_sum->src[1];
    expect(has_layout(raw, sizes_of(*dt_sum), {1, stride_of(raw, 1), stride_of(raw, 2), 0}) &&
               is_dense(bias, {p.n_head, 1, 1, 1}),
           OTHER);
    p.dt = {raw.data, stride_of(raw, 1), stride_of(raw, 2), GGML_SSD_F32};
    p.dt_bias = floats(bias);
}

void Pattern::match_gate() {
    constexpr const char * OTHER = "y is not followed here by the D term and a SwiGLU gate";
    ScanProblem & p = problem;
    sum = &member(nodes.reader(position, "ADD", 0), "ADD", 2, 0, OTHER);
    skip = &member(sum->src[1], "MUL", 2, 0, OTHER);
    gated = &member(nodes.reader(nodes.position_of(*sum, position), "SWIGLU", 1), "SWIGLU", 2, 1, OTHER);
    z_copy = &member(gated->src[0], "CONT", 1, 0, OTHER);

    const Tensor &x = *scan->src[scan::X], &y = *sum->src[0], &D = *skip->src[1], &z = *z_copy->src[0];
    const Sizes sizes = sizes_of(x);
    expect(y.data == scan->data && is_dense(y, sizes) && skip->src[0] == &x && is_dense(D, {1, p.n_head, 1, 1}) &&
               gated->src[1] == sum && is_dense(*gated, sizes) &&
               has_layout(z, sizes, {1, p.head_dim, stride_of(z, 2), stride_of(z, 3)}),
           OTHER);
    p.D = floats(D);
    p.z = aligned_rows(floats(z), stride_of(z, 2), p.n_seq > 1 ? stride_of(z, 3) : 0);
    expect(p.z.stride_token == p.x.stride_token && p.z.stride_seq == p.x.stride_seq,
           "z and x are not parts of the same rows");
}

// A norm of any other form stays with the host.
void Pattern::match_norm() {
    const ScanProblem & p = problem;
    output = gated;
    finish.length = p.head_dim;
    finish.n_group = p.n_head;

    const Tensor * norm = nodes.reader(nodes.position_of(*gated, position), "RMS_NORM", 0);
    const int norm_position = norm ? nodes.position_of(*norm, position) : -1;
    const Tensor * weighted = norm_position >= 0 ? nodes.reader(norm_position, "MUL", 0) : nullptr;
    if (weighted && nodes.position_of(*weighted, position) >= 0 && has_only(*norm, 1, 1) && has_only(*weighted, 2, 0)) {
        const Tensor & weights = *weighted->src[1];
        const int64_t length = norm->ne[0], n_group = norm->ne[1];
        if (is_reshape_of(*norm->src[0], *gated) && weighted->src[0] == norm && is_dense(*weighted, sizes_of(*norm)) &&
            length * n_group == p.n_head * p.head_dim && is_dense(weights, {length, n_group, 1, 1}) &&
            is_aligned(weights.data, 16) && length % 4 == 0 && length <= MAX_NORM_LENGTH &&
            nodes.is_private(*gated, {norm}) && nodes.is_private(*norm, {weighted})) {
            add(*norm);
            add(*weighted);
            output = weighted;
            finish.weights = floats(weights);
            finish.length = int(length);
            finish.n_group = int(n_group);
            finish.epsilon = float_parameter(*norm, 0);
        }
    }
    const int64_t n_row = output->n_element() / finish.length;
    expect(n_row <= INT_MAX / 2 && finish.length <= MAX_NORM_LENGTH, "it is too large");
    expect(is_aligned(output->data, 16) && finish.length % 4 == 0, UNALIGNED_ROWS);
    finish.n_row = int(n_row);
    finish.out = floats(*output);
}

matmul::Activations Pattern::before_norm(const Tensor & y) const {
    const FinishProblem & f = finish;
    const int row = f.n_group * f.length;
    const auto prologue = f.weights ? matmul::Prologue::NORM : matmul::Prologue::NONE;
    return {floats(y), row, f.n_row / f.n_group, row, prologue, f.weights, 0, f.length, f.epsilon};
}

} // namespace ssd::mixer
