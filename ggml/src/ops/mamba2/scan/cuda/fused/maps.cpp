#include "ops/mamba2/scan/cuda/fused/maps.h"

#include "ops/mamba2/scan/layouts.h"
#include "runtime/cuda/tensor_map.h"

namespace ssd::cuda::fused {
namespace {

using namespace ssd::fused;

CUtensorMap map_of(const ScanProblem & p, const ggml_ssd_rows & rows, int tile_tokens) {
    return tensor_map(
        {CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
         rows.data,
         3,
         {cuuint64_t(p.n_head) * p.head_dim, cuuint64_t(p.n_token), cuuint64_t(p.n_seq)},
         {cuuint64_t(rows.stride_token) * 4, cuuint64_t(p.n_seq > 1 ? rows.stride_seq : rows.stride_token) * 4},
         {TILE, cuuint32_t(tile_tokens), 1},
         CU_TENSOR_MAP_SWIZZLE_64B});
}

} // namespace

Maps make_maps(const ScanProblem & p) {
    return {map_of(p, p.x, TmaTiles{p.is_mixer()}.lead() + CHUNK), p.is_mixer() ? map_of(p, p.z, CHUNK) : CUtensorMap{},
            map_of(p, p.y, CHUNK)};
}

} // namespace ssd::cuda::fused
