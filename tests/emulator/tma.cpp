// Tensor maps, with the limits that the driver's manual gives, and TMA's loads of a tile of rows, swizzled or plain.

#include "arch/ptx/tma.cuh"
#include "arch/ptx/streaming.cuh"
#include "barriers.h"
#include "runtime/cuda/tensor_map.h"
#include "swizzle.h"

#include <cstring>

namespace ssd {

using emulator::expect;

CUtensorMap cuda::tensor_map(const TiledTensor & t) {
    const bool is_plain =
        t.n_axis == 2 && t.type == CU_TENSOR_MAP_DATA_TYPE_UINT32 && t.swizzle == CU_TENSOR_MAP_SWIZZLE_NONE;
    expect(is_plain ? t.tile[0] % 4 == 0 && t.tile[0] <= 256
                    : t.n_axis == 4 && t.tile[0] == 64 && t.tile[2] == 1 && t.tile[3] == 1,
           "no such tile is emulated");
    expect(uintptr_t(t.data) % 16 == 0 && t.tile[1] > 0 && t.tile[1] <= 256, "the driver would refuse a tensor map");
    for (int axis = 0; axis < t.n_axis; ++axis) {
        const uint64_t stride = axis ? t.strides[axis - 1] : 0;
        expect(t.sizes[axis] > 0 && t.sizes[axis] <= 1ull << 32 && stride % 16 == 0 && stride < 1ull << 40,
               "the driver would refuse a tensor map");
    }
    CUtensorMap map{};
    static_assert(sizeof t <= sizeof map);
    std::memcpy(&map, &t, sizeof t);
    return map;
}

void ptx::load_tile(uint32_t to, const void * map, Corner at, int outermost, uint32_t barrier) {
    cuda::TiledTensor t;
    std::memcpy(&t, map, sizeof t);
    expect(t.data && to % 1024 == 0, "a TMA copy has no map, or is unaligned");
    const int n_value = int(t.tile[0] * t.tile[1]);
    for (int i = 0; i < n_value; ++i) {
        emulator::swizzled(to + 2 * i) = 0xffff;
    }
    emulator::start_transfer(barrier, 2 * n_value, [=] {
        for (int i = 0; i < n_value; ++i) {
            const int index[] = {at.column + i % 64, at.row + i / 64, at.batch, outermost};
            const char * from = static_cast<const char *>(t.data);
            bool is_inside = true;
            for (int axis = 0; axis < t.n_axis; ++axis) {
                from += index[axis] * (axis ? t.strides[axis - 1] : 2);
                is_inside &= uint64_t(index[axis]) < t.sizes[axis];
            }
            emulator::swizzled(to + 2 * i) = is_inside ? *reinterpret_cast<const uint16_t *>(from) : 0;
        }
    });
}

void ptx::stream_tile(uint32_t to, const void * map, int column, int row, uint32_t barrier, uint64_t) {
    cuda::TiledTensor t;
    std::memcpy(&t, map, sizeof t);
    expect(t.data && to % 128 == 0 && column % 4 == 0, "a TMA copy has no map, or is unaligned");
    const int n_word = int(t.tile[0] * t.tile[1]);
    emulator::shared_piece(to + 4 * n_word - 16);
    auto * const words = reinterpret_cast<uint32_t *>(emulator::shared_piece(to));
    std::memset(words, 0xff, 4 * n_word);
    emulator::start_transfer(barrier, 4 * n_word, [=] {
        for (int i = 0; i < n_word; ++i) {
            const uint64_t x = column + i % t.tile[0], y = row + i / t.tile[0];
            words[i] =
                x < t.sizes[0] && y < t.sizes[1] ? static_cast<const uint32_t *>(t.data)[y * t.strides[0] / 4 + x] : 0;
        }
    });
}

} // namespace ssd
