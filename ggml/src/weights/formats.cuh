// The format of each type of weights. A row is taken in steps of 128 weights, and a thread decodes a quarter of a step:
//
//     ALIGNMENT, N_PIECE        every piece of every row is aligned to this, if the matrix is
//     piece(i, step)            the bytes of the row that a step needs, so that a kernel can stage those alone
//     decode<T>(pieces, place)  32 weights, whose pair() gives two of them as F16 or BF16

#pragma once

#include "weights/codebook_blocks.cuh"
#include "weights/large_blocks.cuh"
#include "weights/plain_values.cuh"
#include "weights/small_blocks.cuh"

namespace ssd::cuda {

template <WeightType TYPE> constexpr auto format_of() {
    using W = WeightType;
    if constexpr (TYPE == W::F32 || TYPE == W::BF16 || TYPE == W::F8_E4M3) {
        return PlainValues<TYPE>();
    } else if constexpr (TYPE == W::Q4_1 || TYPE == W::Q5_1) {
        return SmallBlocksWithMinima<TYPE == W::Q5_1>();
    } else if constexpr (TYPE == W::MXFP4) {
        return Mxfp4Blocks();
    } else if constexpr (TYPE == W::NVFP4) {
        return Nvfp4Blocks();
    } else if constexpr (weight_format(int(TYPE))->block_length == QUARTER) {
        return SmallBlocks<TYPE, weight_format(int(TYPE))->block_bytes / 4>();
    } else if constexpr (TYPE == W::Q2_K) {
        return Q2KBlocks();
    } else if constexpr (TYPE == W::Q3_K) {
        return Q3KBlocks();
    } else if constexpr (TYPE == W::Q4_K || TYPE == W::Q5_K) {
        return BlocksWithMinima<TYPE == W::Q5_K>();
    } else if constexpr (TYPE == W::Q6_K) {
        return Q6KBlocks();
    } else if constexpr (TYPE == W::IQ4_XS) {
        return IQ4XSBlocks();
    } else {
        return CodebookBlocks<TYPE, weight_format(int(TYPE))->block_bytes>();
    }
}

constexpr bool holds(bool (WeightFormat::*property)() const, const WeightFormat & format) {
    return (format.*property)();
}

template <WeightType TYPE> using FormatOf = decltype(format_of<TYPE>());
template <int I> using FormatAt = FormatOf<WEIGHT_FORMATS[I].type>;
template <int I> constexpr WeightType TYPE_AT = WEIGHT_FORMATS[I].type;
template <bool (WeightFormat::*WANTED)() const, int I> constexpr bool IS_WANTED = holds(WANTED, WEIGHT_FORMATS[I]);
constexpr int N_FORMAT = std::size(WEIGHT_FORMATS);

// The line of WEIGHT_FORMATS that a format has.
template <class Format, int I = 0> constexpr WeightFormat facts_of() {
    if constexpr (std::is_same_v<Format, FormatAt<I>>) {
        return WEIGHT_FORMATS[I];
    } else {
        return facts_of<Format, I + 1>();
    }
}

// Calls use(format) with an object of the type's format. Only the types for which WANTED holds are compiled.
template <bool (WeightFormat::*WANTED)() const, int I = 0, class Use> void with_format(WeightType type, Use use) {
    if constexpr (I < N_FORMAT) {
        if constexpr (IS_WANTED<WANTED, I>) {
            if (type == TYPE_AT<I>) {
                static_assert(first_unit<FormatAt<I>>(FormatAt<I>::N_PIECE) == WEIGHT_FORMATS[I].staged_units);
                return use(FormatAt<I>());
            }
        }
        with_format<WANTED, I + 1>(type, use);
    }
}

// The same in a kernel.
template <bool (WeightFormat::*WANTED)() const, int I = 0, class Use>
SSD_DEVICE void with_device_format(WeightType type, Use use) {
    if constexpr (I < N_FORMAT) {
        if constexpr (IS_WANTED<WANTED, I>) {
            if (type == TYPE_AT<I>) {
                return use(FormatAt<I>());
            }
        }
        with_device_format<WANTED, I + 1>(type, use);
    }
}

template <WeightType... FIRST, class Use> SSD_DEVICE void with_first_formats(WeightType type, Use use) {
    if (!((type == FIRST && (use(FormatOf<FIRST>()), true)) || ...)) {
        with_device_format<&WeightFormat::is_quantized>(type, use);
    }
}

// It asks for the commonest types before all others, as each question is a branch that delays the first row.
template <class Use> SSD_DEVICE void with_quantized_format(WeightType type, Use use) {
    with_first_formats<WeightType::Q4_K, WeightType::Q6_K, WeightType::Q5_0, WeightType::Q8_0>(type, use);
}

} // namespace ssd::cuda
