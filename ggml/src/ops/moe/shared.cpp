#include "ops/moe/shared.h"

#include "ops/moe/router/kernels.h"

namespace ssd::moe {

using namespace matmul;

constexpr int LOGIT_STRIDE = 2; // of a router with one expert

Activations hidden_rows(const std::vector<Problem> & stages, int n_row, const float * first, const float * second) {
    const int width = stages.back().weights.n_column;
    Activations rows{first, width, n_row, width, Prologue::SQUARED_RELU};
    if (stages.size() == 3) {
        rows.glu = stages[0].epilogue.glu;
        rows.prologue = rows.glu.prologue();
        rows.factor = second;
        rows.factor_stride = width;
    }
    return rows;
}

SharedProducts::SharedProducts(const SharedExpert & expert, const Activations & x, char * memory)
    : ups(expert.stages), token_gate(expert.token_gate) {
    ScratchCursor scratch;
    const auto take = [&](int n_row) {
        return reinterpret_cast<float *>(memory + scratch.take(int64_t(4) * x.n_token * n_row));
    };
    for (Problem & p : ups) {
        p.activations = x;
        p.epilogue.raw = p.epilogue.out = take(p.weights.n_row);
    }
    down = ups.back();
    ups.pop_back();
    down.activations = hidden_rows(expert.stages, x.n_token, ups.front().epilogue.out, ups.back().epilogue.out);
    logits = take(LOGIT_STRIDE);
    down.activations.token_gates = token_gate ? logits : nullptr;
    down.activations.token_gate_stride = token_gate ? LOGIT_STRIDE : 0;
    bytes = scratch.size();
}

Problem SharedProducts::token_gate_as_product() {
    const Activations & x = ups[0].activations;
    down.activations.token_gate_stride = 1;
    return {f32_weights(token_gate, 1, x.n_column), x, {logits, logits}};
}

void SharedProducts::fold_token_gate() {
    ups[0].activations.gate_weights = token_gate;
    ups[0].activations.gate_logits = logits;
    down.activations.token_gate_stride = token_gate ? 1 : 0;
}

void SharedProducts::launch_token_gate(const Link & link, const Context & context) const {
    if (!token_gate) {
        return;
    }
    router::Problem p{};
    p.activations = ups[0].activations;
    p.weights = token_gate;
    p.n_expert = 1;
    router::Plan plan{};
    plan.first = link;
    router::find_logits(p, plan, logits, context.ordinal, context.stream);
}

} // namespace ssd::moe
