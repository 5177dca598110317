#include "matmul/cuda/grouped/grouped.cuh"

namespace ssd::matmul {

using namespace grouped;

void run(const Layout & l, const Problem & p, const Plan & plan, bool is_prepared, const Context & c) {
    const bool on_wgmma = plan.path == Path::GROUPED_WGMMA;
    if (!is_prepared) {
        route(p, l, tile_tokens(on_wgmma), c);
    }
    const Activations & a = p.activations;
    const Job job{p.weights,
                  p.epilogue,
                  a.is_handed_over ? reinterpret_cast<const char *>(a.data) : in_scratch<char>(c, l.operands),
                  unsigned(p.n_sharing()),
                  p.routing.n_expert,
                  in_scratch<int>(c, l.n_tile),
                  in_scratch<TokenTile>(c, l.tiles),
                  in_scratch<int>(c, l.order),
                  l};
    const int64_t n_block = lesser<int64_t>(int64_t(l.most_tiles) * job.items_per_tile(), l.n_processor);
    with_format<&WeightFormat::is_staged>(p.weights.type, [&](auto format) {
        using Format = decltype(format);
        grid_of(l, c, n_block, THREADS, l.shared_bytes)
            .run(on_wgmma ? grouped_kernel<Format, true> : grouped_kernel<Format, false>, job);
    });
    if (p.epilogue.is_summed) {
        add_up_experts(p, in_scratch<float>(c, l.router_weights), grid_of(l, c, 0, 0));
    }
}

} // namespace ssd::matmul
