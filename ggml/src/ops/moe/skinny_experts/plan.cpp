#include "ops/moe/skinny_experts/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::skinny_experts {
namespace {

using matmul::Path;

Path choose_path(const Problem & problem, const Card & card) {
    const Rounds rounds(problem, Path::MATVEC, moe::PLANNED_MEMORY);
    for (const std::vector<matmul::Problem> & round : rounds.products) {
        for (const matmul::Problem & p : round) {
            if (p.is_grouped() && matmul::plan(p, matmul::Regime::GENERATION, "auto", card).path != Path::MATVEC) {
                return Path::SPLIT_K;
            }
        }
    }
    return Path::MATVEC;
}

// Empty where the path `few` cannot run the block, with a router of its own.
std::optional<Plan> plan_few(Problem problem, const Card & card) {
    problem.input.prologue = matmul::Prologue::NONE;
    const Launches launches(problem, moe::PLANNED_MEMORY);
    Plan p{Path::FEW, {}, lay_out(launches.products, card), 0, launches.bytes + SCRATCH_ALIGNMENT};
    if (p.launches.empty()) {
        return std::nullopt;
    }
    const int64_t n_term = problem.is_block() * p.launches.back().parts[0].n_slot * problem.routing.n_token;
    p.scratch_bytes += 4 * n_term * problem.stages.back().weights.n_row;
    return p;
}

// On matvecs, a gate and up that are alike and have no constants become one product, which writes only their GLU.
void pair_up(std::vector<matmul::Problem> & ups, matmul::Activations & hidden) {
    const auto is_bare = [](const matmul::Problem & p) { return !p.epilogue.scales && !p.epilogue.biases; };
    if (ups.size() != 2 || !is_bare(ups[0]) || !is_bare(ups[1])) {
        return;
    }
    const matmul::Weights &gate = ups[0].weights, &up = ups[1].weights;
    if (gate.type == up.type && gate.expert_bytes == up.expert_bytes && (up.data - gate.data) % 16 == 0) {
        ups[0].up_weights = up.data;
        ups.pop_back();
        hidden.prologue = matmul::Prologue::NONE;
        hidden.factor = nullptr;
    }
}

} // namespace

Rounds::Rounds(const Problem & problem, Path path, char * memory) {
    const matmul::Routing & r = problem.routing;
    ScratchCursor scratch;
    const auto take = [&](int64_t n_value) { return reinterpret_cast<float *>(memory + scratch.take(4 * n_value)); };
    std::vector<matmul::Problem> first, ups = problem.stages;
    float * const logits = problem.logits ? take(r.n_token * r.n_expert) : nullptr;
    if (logits) {
        matmul::Problem & p = first.emplace_back(*problem.logits);
        p.activations = problem.input;
        p.epilogue.raw = p.epilogue.out = logits;
    }

    const matmul::RoutingSnapshot snapshot{reinterpret_cast<int32_t *>(take(r.n_assignment())), take(r.n_assignment()),
                                           true};
    for (matmul::Problem & p : ups) {
        p.routing = r;
        p.routing.logits = logits;
        p.activations = problem.input;
        p.snapshot = snapshot;
        p.epilogue.raw = problem.is_block() ? take(int64_t(r.n_assignment()) * p.weights.n_row) : p.epilogue.out;
        p.epilogue.out = &p == &ups.back() ? p.epilogue.out : p.epilogue.raw;
    }
    bytes = scratch.size();
    if (!problem.is_block()) {
        products = {ups};
        return;
    }
    matmul::Problem down = ups.back();
    ups.pop_back();
    down.activations = moe::hidden_rows(problem.stages, r.n_assignment(), ups[0].epilogue.out, ups.back().epilogue.out);
    if (path == Path::MATVEC) {
        pair_up(ups, down.activations);
    }
    down.snapshot.is_due = false;
    down.epilogue.is_summed = true;

    std::vector<matmul::Problem> downs;
    if (problem.shared) {
        bytes += shared.emplace(problem.shared, problem.input, memory + bytes).bytes;
        down.epilogue.residual = shared->down.epilogue.out;
        if (path == Path::MATVEC) {
            pair_up(shared->ups, shared->down.activations);
        }
        std::vector<matmul::Problem> & round = path == Path::MATVEC ? first : ups;
        round.insert(round.end(), shared->ups.begin(), shared->ups.end());
        if (problem.shared.token_gate && path == Path::MATVEC) {
            first.push_back(shared->token_gate_as_product());
        }
        (path == Path::MATVEC ? ups : downs).push_back(shared->down);
    }
    downs.push_back(down);
    products = {first, ups, downs};
    products.erase(products.begin(), products.begin() + first.empty());
}

// By whole blocks on an H200, with even routing. A matvec decodes most types faster, but reads an expert, and a shared
// one, again for each token.
int least_few_tokens(const std::vector<matmul::Problem> & stages, int64_t shared_bytes) {
    const WeightType up = stages[0].weights.type, down = stages.back().weights.type;
    const bool is_k_quant = up == WeightType::Q4_K && (down == up || down == WeightType::Q6_K);
    const bool is_block = stages.size() > 1;
    return is_block && up == WeightType::MXFP4 && down == up ? 2
           : is_block && is_k_quant                          ? (shared_bytes ? 4 : 8)
           : shared_bytes > LARGE_SHARED_BYTES               ? 3
                                                             : matmul::matvec::MOST_TOKENS + 1;
}

bool runs_on_few(const Problem & problem, const Card & card) { return plan_few(problem, card).has_value(); }

Plan plan(const Problem & problem, const Card & card, std::optional<Path> path) {
    const matmul::Routing & r = problem.routing;
    require(r.n_assignment() <= matmul::split_k::MOST_ASSIGNMENTS,
            "its tokens use more than 1024 experts between them");
    for (const matmul::Problem & stage : problem.stages) {
        require(is_aligned(stage.weights.data, 16) && stage.weights.expert_bytes % 16 == 0,
                "its experts are not aligned to 16 bytes");
    }
    const bool tries_few =
        path ? path == Path::FEW : r.n_token >= least_few_tokens(problem.stages, problem.shared.bytes());
    const std::optional<Plan> on_few = tries_few ? plan_few(problem, card) : std::nullopt;
    require(on_few || path != Path::FEW, "the path few has no kernel for it");
    Plan p = on_few ? *on_few : Plan{choose_path(problem, card), {}, {}, 0, 0};
    require(!problem.logits || (p.path == Path::MATVEC && matmul::matvec::can_choose(r.choice, r.n_expert, r.n_used)),
            "its products cannot choose their experts");
    if (on_few) {
        return p;
    }

    const Rounds rounds(problem, p.path, moe::PLANNED_MEMORY);
    for (const std::vector<matmul::Problem> & round : rounds.products) {
        p.rounds.push_back(plan_together(round, p.path, card));
        p.results = greater(p.results, round_up(p.rounds.back().back().scratch_bytes, SCRATCH_ALIGNMENT));
    }
    p.scratch_bytes = p.results + rounds.bytes + SCRATCH_ALIGNMENT;
    return p;
}

std::string describe(const Problem & problem, const Plan & plan, size_t stage) {
    const matmul::Routing & r = problem.routing;
    const matmul::Weights & w = problem.stages[stage].weights;
    const bool is_down = problem.is_down(stage);
    const char * const place = !problem.is_block()          ? "alone"
                               : is_down                    ? "down, then the sum"
                               : problem.stages.size() == 2 ? "up, then a squared ReLU"
                               : stage == 0                 ? "the gate"
                                                            : "up";
    const auto own_plan = [&]() -> const matmul::Plan & {
        const size_t round = plan.rounds.size() - 1 - problem.is_block();
        const bool is_paired = Rounds(problem, plan.path, moe::PLANNED_MEMORY).products[round][0].is_paired();
        return is_down ? plan.rounds.back().back() : plan.rounds[round][is_paired ? 0 : stage];
    };
    const std::string blocks = plan.path == Path::FEW ? describe(plan.launches[is_down]) : describe_blocks(own_plan());
    return format("%s: %d of %d experts of %d x %d %s, %d tokens, %s%s; %s", path_name(plan.path), r.n_used, r.n_expert,
                  w.n_row, w.n_column, w.format().name, r.n_token, place,
                  describe_sums(problem.stages[stage].epilogue).c_str(), blocks.c_str());
}

} // namespace ssd::skinny_experts
