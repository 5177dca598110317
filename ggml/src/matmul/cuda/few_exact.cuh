// The operand and the engine for F16, BF16 and F8_E4M3 weights, which tensor cores take as they are. The host may
// multiply those by F32 activations. So each activation is a sum of *terms* that hold its whole significand: two of
// F16, or three of BF16.

#pragma once

#include "arch/reductions.cuh"
#include "arch/rows.cuh"
#include "arch/scales.cuh"
#include "matmul/cuda/prologue.cuh"
#include "weights/codes.cuh"

namespace ssd::matmul::few {

// Lane 4t + q has token t, and the columns of every fourth unit of 16 bytes of weights, from the q-th on. Its sums are
// as an Engine's.
template <WeightType TYPE> class ExactEngine {
    static constexpr bool IS_BF16 = TYPE == WeightType::BF16, IS_FP8 = TYPE == WeightType::F8_E4M3;
    static constexpr int OPERANDS = IS_BF16 ? GGML_SSD_BF16 : GGML_SSD_F16, TERMS = IS_BF16 ? 3 : 2;
    static constexpr int QUADS = EXACT_PANEL / 16, UNIT_QUADS = IS_FP8 ? 4 : 2, UNITS = QUADS / UNIT_QUADS; // of a lane

  public:
    // A norm leaves each token's squares in `squares`.
    SSD_DEVICE ExactEngine(const Activations & a, int panel, float * squares)
        : is_whole((panel + 1) * EXACT_PANEL <= a.n_column) {
        Quad values[QUADS];
        with_prologue(a, [&](auto function) { read(function, a, panel, values, squares); });
        const Scale scale(row_max(largest_magnitude(values)));
        const float factor = IS_BF16 ? 1 : scale.inverse() * F16_RANGE;
        const float unit = IS_BF16 ? 1 : scale.value() * ((IS_FP8 ? 256 : 1) / F16_RANGE);
        SSD_UNROLL
        for (int j = 0; j < 2; ++j) {
            units[j] = __shfl_sync(ALL_LANES, unit, 4 * (lane() % 4 * 2 + j));
        }
        SSD_UNROLL
        for (int i = 0; i < 2 * QUADS; ++i) {
            const int first = IS_FP8 ? i % 2 : i % 2 * 2;
            float2 rest{values[i / 2][first] * factor, values[i / 2][first + 1 + IS_FP8] * factor};
            SSD_UNROLL
            for (auto & term : terms) {
                term[i] = round_pair<OPERANDS>(rest.x, rest.y);
                rest = {rest.x - widen(uint16_t(term[i]), OPERANDS), rest.y - widen(term[i] >> 16, OPERANDS)};
            }
        }
    }

    // The lesser terms have sums of their own, as tensor cores cut off what is small beside the sum.
    SSD_DEVICE float4 multiply(const char * first, const char * second) const {
        float sums[2][4] = {};
        SSD_UNROLL
        for (int unit = 0; unit < UNITS; ++unit) {
            if (unit == UNITS / 2 && !is_whole) {
                break;
            }
            uint32_t a[4], b[4];
            load_words<4, 16>(a, first + 16 * (4 * unit + lane() % 4));
            load_words<4, 16>(b, second + 16 * (4 * unit + lane() % 4));
            SSD_UNROLL
            for (int quad = 0; quad < UNIT_QUADS; ++quad) {
                const uint32_t left[4] = {pair(a, quad, 0), pair(b, quad, 0), pair(a, quad, 1), pair(b, quad, 1)};
                const int i = 2 * (unit * UNIT_QUADS + quad);
                SSD_UNROLL
                for (int term = 0; term < TERMS; ++term) {
                    mma_of<OPERANDS>(sums[term > 0], left, terms[term][i], terms[term][i + 1]);
                }
            }
        }
        const auto sum = [&](int i) { return (sums[0][i] + sums[1][i]) * units[i % 2]; };
        return {sum(0), sum(1), sum(2), sum(3)};
    }

  private:
    template <class Function>
    SSD_DEVICE void read(Function function, const Activations & a, int panel, Quad (&values)[QUADS],
                         float * squares) const {
        const int token = lesser(lane_row(), a.n_token - 1), first = panel * EXACT_PANEL + lane() % 4 * 4 * UNIT_QUADS;
        const float * const data = a.data + token * a.stride + first;
        const float * const factors = a.factor + (Function::IS_NORM ? 0 : token * a.factor_stride) + first;
        float sum = 0;
        SSD_UNROLL
        for (int i = 0; i < QUADS; ++i) { // with no branch: what lies past the row reads the half before it again
            const bool exists = i < QUADS / 2 || is_whole;
            const int at = 4 * (i / UNIT_QUADS * 4 * UNIT_QUADS + i % UNIT_QUADS) - (exists ? 0 : EXACT_PANEL / 2);
            const Quad x = Quad::at(data + at);
            sum = exists ? add_squares(sum, x) : sum;
            values[i] = function(x, Function::HAS_FACTOR ? Quad::at(factors + at) : Quad{});
        }
        sum = Function::IS_NORM ? row_sum(sum) : 0;
        if (Function::IS_NORM && lane() % 4 == 0) {
            squares[lane_row()] = sum;
        }
    }

    // Two of a quad's weights. E4M3's bits below the sign become an F16 value that is 256 times too small.
    SSD_DEVICE static uint32_t pair(const uint32_t (&words)[4], int quad, int j) {
        if constexpr (IS_FP8) {
            const uint32_t tops = j ? words[quad] : words[quad] << 8;
            return (tops & 0x80008000) | (tops >> 1 & 0x3f803f80);
        } else {
            return words[2 * quad + j];
        }
    }

    bool is_whole; // or else the row ends halfway through the panel
    uint32_t terms[TERMS][2 * QUADS];
    float units[2]; // of tokens 2q and 2q + 1
};

} // namespace ssd::matmul::few
