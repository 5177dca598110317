// Elements of a tensor whose type and alignment are known only at run time.

#pragma once

#include "cuda/tiles.cuh"

#include <cuda_bf16.h>

namespace ssd::cuda {

// Whether every row is F32 and starts on 16 bytes.
SSD_ANYWHERE bool has_aligned_floats(const ggml_ssd_rows & rows) {
    return rows.type == GGML_SSD_F32 && is_aligned(rows.data, 16) && (rows.stride_token | rows.stride_seq) % 4 == 0;
}

SSD_DEVICE float load_value(const ggml_ssd_rows & rows, int64_t offset) {
    if (rows.type == GGML_SSD_F32) {
        return static_cast<const float *>(rows.data)[offset];
    }
    const uint16_t bits = static_cast<const uint16_t *>(rows.data)[offset];
    return rows.type == GGML_SSD_F16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(uint32_t(bits) << 16);
}

SSD_DEVICE Quad load_values(const ggml_ssd_rows & rows, int64_t offset) {
    return {{load_value(rows, offset), load_value(rows, offset + 1), load_value(rows, offset + 2),
             load_value(rows, offset + 3)}};
}

SSD_DEVICE void store_value(const ggml_ssd_rows & rows, int64_t offset, float value) {
    if (rows.type == GGML_SSD_F32) {
        static_cast<float *>(rows.data)[offset] = value;
    } else {
        static_cast<uint16_t *>(rows.data)[offset] = rows.type == GGML_SSD_F16
                                                         ? __half_as_ushort(__float2half_rn(value))
                                                         : __bfloat16_as_ushort(__float2bfloat16_rn(value));
    }
}

} // namespace ssd::cuda
