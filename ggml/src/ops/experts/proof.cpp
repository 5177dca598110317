#include "ops/experts/proof.h"

#include "ops/experts/kernels.h"
#include "ops/experts/sample.h"

namespace ssd::experts {

void prove(graph::Target & target, const Plan & real, const std::vector<GroupedProduct> & products, bool is_summed) {
    std::vector<Matrices> like;
    for (const GroupedProduct & product : products) {
        like.push_back(product.matrices);
    }
    const char * const type = weight_format(int(like[0].type))->name;
    target.prove({"experts", path_name(real.engine), type, {form_of(like), is_summed}}, [&](graph::Rig & rig) {
        const int n_token = 7 * tile_tokens(real.engine) / 4; // each expert has a whole tile and a narrow one
        const SampleBlock block(rig, like, n_token, is_summed);
        const Input input{block.tokens.data, block.tokens.stride, 0, 1, block.tokens.n_column};
        const Plan small = plan(block.routing, input, real.engine == Engine::WGMMA, target.card());
        const graph::Resources r = rig.resources(small.scratch_bytes);
        const Launch launch{block.routing, small, r.scratch, r.ordinal, r.stream};

        const Matrices & down = block.stages.back();
        const int n_assignment = block.routing.n_assignment();
        float * const hidden = like.size() > 1 ? rig.output(n_assignment * operand_pitch(down.n_column) / 2) : nullptr;
        float * const rows = rig.output(n_assignment * down.n_row);
        float * const out = is_summed ? rig.output(block.exact.size()) : rows;
        route(launch, &input, block.router_weights);
        for (size_t i = 0; i + 1 < like.size(); ++i) {
            multiply(launch, nullptr, block.routing.n_used, {block.stages[i], products[i].output, hidden});
        }
        multiply(launch, hidden, hidden ? 1 : block.routing.n_used, {down, products.back().output, rows});
        if (is_summed) {
            add_up(launch, {rows, products.back().output == Output::BF16, out, down.n_row});
        }
        rig.compare(out, block.exact);
    });
}

} // namespace ssd::experts
