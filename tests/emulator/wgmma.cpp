// wgmma, with the descriptors and the layouts that the PTX manual gives for 16-bit operands, with the 128-byte swizzle
// or none.

#include "cuda_runtime.h"

#include "arch/ptx/wgmma.cuh"
#include "small_floats.h"
#include "swizzle.h"

#include <deque>
#include <map>

namespace emulator {
namespace {

constexpr int K = 16, MOST_COLUMNS = 256;

struct Started {
    std::deque<std::pair<WarpgroupProduct, int>> products; // each with its group
    int n_group = 0;
};

std::map<unsigned, Started> started; // by thread

// `mn` is a row of the left operand, or a column of the right one.
uint16_t operand(uint64_t descriptor, bool is_transposed, int mn, int k) {
    const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) << 4; };
    const uint32_t start = field(0), leading = field(16), stride = field(32);
    if (descriptor >> 46 == 0) {
        const char * const row = shared_piece(start + mn % 8 * 16 + mn / 8 * stride + k / 8 * leading);
        return reinterpret_cast<const uint16_t *>(row)[k % 8];
    }
    return swizzled(start + (is_transposed ? mn % 64 * 2 + mn / 64 * leading + k % 8 * 128 + k / 8 * stride
                                           : mn % 8 * 128 + mn / 8 * stride + k * 2));
}

// For a warp's 16 rows.
void multiply(WarpgroupProduct * const * lanes) {
    const WarpgroupProduct & p = *lanes[0];
    const bool is_plain = p.b_descriptor >> 46 == 0 && !p.is_transposed;
    expect((is_plain || p.b_descriptor >> 46 == 1 << 16) && (p.a || p.a_descriptor >> 46 == 1 << 16),
           "no such descriptor is emulated");
    const auto decode = p.is_bf16 ? BF16::decode : F16::decode;
    float right[K][MOST_COLUMNS];
    for (int i = 0; i < K * p.n; ++i) {
        right[i % K][i / K] = decode(operand(p.b_descriptor, p.is_transposed, i / K, i % K));
    }
    for (int row = 0; row < 16; ++row) {
        double sums[MOST_COLUMNS] = {};
        for (int k = 0; k < K; ++k) {
            const double left = decode(p.a ? lanes[row % 8 * 4 + k % 8 / 2]->a[k / 8 * 2 + row / 8] >> k % 2 * 16
                                           : operand(p.a_descriptor, false, threadIdx.x / LANES % 4 * 16 + row, k));
            for (int column = 0; column < p.n; ++column) {
                sums[column] += left * right[k][column];
            }
        }
        for (int column = 0; column < p.n; ++column) {
            float & sum = lanes[row % 8 * 4 + column % 8 / 2]->d[column / 8 * 4 + row / 8 * 2 + column % 2];
            sum = float((p.adds ? sum : 0) + sums[column] * error_of_scale());
        }
    }
}

} // namespace

void start_product(const WarpgroupProduct & product) {
    Started & own = started[own_fibre()];
    WarpgroupProduct & placed = own.products.emplace_back(product, own.n_group).first;
    placed.a = placed.kept ? placed.kept->data() : placed.a;
}

void commit_products() { ++started[own_fibre()].n_group; }

void finish_products(int n_group_left) {
    for (Started & own = started[own_fibre()];
         !own.products.empty() && own.products.front().second < own.n_group - n_group_left; own.products.pop_front()) {
        meet<WarpgroupProduct, multiply>(own.products.front().first);
    }
}

} // namespace emulator
