// A block of experts as the products of the path `few`.

#include "ops/moe/skinny_experts/plan.h"

namespace ssd::skinny_experts {
namespace {

using matmul::few_grouped::Product;

bool can_pair(const std::vector<matmul::Problem> & stages) {
    if (stages.size() < 3) {
        return true;
    }
    const matmul::Problem &gate = stages[0], &up = stages[1];
    return gate.weights.type == up.weights.type && gate.weights.expert_bytes == up.weights.expert_bytes &&
           (!gate.epilogue.biases || !up.epilogue.biases || gate.epilogue.bias_stride == up.epilogue.bias_stride);
}

// The stages before the down, with their function.
Product hidden_of(const std::vector<matmul::Problem> & stages) {
    Product p{stages[0]};
    if (stages.size() == 2) {
        p.epilogue.output = matmul::Output::SQUARED_RELU;
        return p;
    }
    const matmul::Epilogue & up = stages[1].epilogue;
    p.up_weights = stages[1].weights.data;
    p.up_scales = up.scales;
    p.up_biases = up.biases;
    p.epilogue.bias_stride = up.biases ? up.bias_stride : p.epilogue.bias_stride;
    return p;
}

} // namespace

Launches::Launches(const Problem & problem, char * memory) : bytes(0) {
    if (!problem.is_block()) {
        Product p{problem.stages[0]};
        p.routing = problem.routing;
        p.activations = problem.input;
        p.epilogue.raw = p.epilogue.out;
        products = {{p}};
        return;
    }
    if (!can_pair(problem.stages) || !can_pair(problem.shared.stages)) {
        return;
    }
    ScratchCursor scratch;
    const auto take = [&](int64_t n_value) { return reinterpret_cast<float *>(memory + scratch.take(4 * n_value)); };
    products.resize(2);
    const auto add = [&](const std::vector<matmul::Problem> & stages, const matmul::Routing & routing) {
        Product &up = products[0].emplace_back(hidden_of(stages)),
                &down = products[1].emplace_back(Product{stages.back()});
        const int width = up.weights.n_row;
        up.routing = down.routing = routing;
        up.activations = problem.input;
        up.epilogue.raw = take(int64_t(up.n_output()) * width);
        down.activations = {up.epilogue.raw, width, up.n_output(), width};
        down.epilogue.is_summed = true;
    };
    add(problem.stages, problem.routing);
    if (problem.shared) {
        add(problem.shared.stages, {});
    }
    if (problem.shared.token_gate) {
        matmul::Activations &x = products[0][1].activations, &hidden = products[1][1].activations;
        x.gate_weights = problem.shared.token_gate;
        hidden.token_gates = x.gate_logits = take(x.n_token);
        hidden.token_gate_stride = 1;
    }
    bytes = scratch.size();
    for (Product & down : products[1]) {
        down.epilogue.raw = reinterpret_cast<float *>(memory + bytes);
    }
}

} // namespace ssd::skinny_experts
