#include "ops/moe/proofs.h"

#include "matmul/kernels.h"
#include "ops/moe/sample.h"

namespace ssd::experts {

using namespace matmul;

void prove(graph::Target & target, Path path, const std::vector<Problem> & like) {
    const bool is_summed = like.back().epilogue.is_summed;
    const char * const type = like[0].weights.format().name;
    target.prove({"experts", path_name(path), type, {moe::form_of(like), is_summed}}, [&](graph::Rig & rig) {
        // Each expert has a whole tile and a narrow one.
        const moe::SampleBlock block(rig, like, 7 * grouped::tile_tokens(path == Path::GROUPED_WGMMA) / 4, is_summed);
        const Weights & down = block.stages.back().weights;
        const int n_assignment = block.routing.n_assignment();
        float * const hidden = rig.output(n_assignment * grouped::operand_pitch(down.n_column) / 2);
        float * const rows = rig.output(n_assignment * down.n_row);
        float * const out = is_summed ? rig.output(block.exact.size()) : rows;

        graph::Resources r{};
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
            const Plan small = plan(p, Regime::PROMPT, path_name(path), target.card());
            r = i == 0 ? rig.resources(small.scratch_bytes) : r;
            multiply(p, small, i > 0, {r.scratch, r.ticket, r.ordinal, r.stream});
        }
        rig.compare(out, block.exact);
    });
}

} // namespace ssd::experts
