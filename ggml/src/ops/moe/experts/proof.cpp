#include "ops/moe/proofs.h"

#include "ops/moe/experts/shared_step.h"
#include "ops/moe/sample.h"

namespace ssd::experts {

using namespace matmul;

void prove(graph::Target & target, const Plan & last, const std::vector<Problem> & like,
           const moe::SharedExpert & shared) {
    const Path path = last.path;
    const int tile = std::get<grouped::Layout>(last.layout).tile_tokens;
    const bool is_summed = like.back().epilogue.is_summed;
    const graph::Kernel kernel{"experts",
                               path_name(path),
                               like[0].weights.format().name,
                               {samples::form_of(like), is_summed, form_of(shared), tile}};
    target.prove(kernel, [&](graph::Rig & rig) {
        // Each expert has more than a tile, unless so many would be given a wider one.
        const int n_token = tile == grouped::NARROW_TOKENS ? tile : 7 * tile / 4;
        const moe::SampleBlock block(rig, like, shared, n_token, is_summed);
        const Weights & down = block.stages.back().weights;
        const int n_assignment = block.routing.n_assignment();
        float * const hidden = rig.output(n_assignment * grouped::operand_pitch(down.n_column) / 2);
        float * const out = block.stages.back().epilogue.out;
        float * const rows = is_summed ? rig.output(n_assignment * down.n_row) : out;

        std::vector<patterns::ProductStep> steps;
        for (size_t i = 0; i < like.size(); ++i) {
            const bool is_last = i + 1 == like.size();
            Problem p = block.stages[i];
            p.routing = block.routing;
            p.activations = is_last && i > 0 ? Activations{hidden, 0, n_assignment, down.n_column} : block.tokens;
            p.activations.is_handed_over = is_last && i > 0;
            p.epilogue.raw = is_last ? rows : hidden;
            p.epilogue.out = is_last ? out : hidden;
            p.epilogue.output = like[i].epilogue.output;
            p.epilogue.is_summed = like[i].epilogue.is_summed;
            steps.push_back({p, plan(p, Regime::PROMPT, path_name(path), target.card()), i > 0});
        }
        if (shared) {
            const SharedStep all(block.shared, block.tokens, steps, target.card());
            all.run(rig.resources(all.scratch_bytes));
        } else {
            const graph::Resources r =
                rig.resources(greater(steps[0].plan.scratch_bytes, steps.back().plan.scratch_bytes));
            std::for_each(steps.begin(), steps.end(), [&](const patterns::ProductStep & step) { step.run(r); });
        }
        rig.compare(out, block.exact);
    });
}

} // namespace ssd::experts
