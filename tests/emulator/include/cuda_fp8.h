#pragma once

#include "cuda_runtime.h"
#include "small_floats.h"

struct __nv_fp8x4_e4m3 {
    explicit __nv_fp8x4_e4m3(float4 values) {
        for (const float value : {values.w, values.z, values.y, values.x}) {
            __x = __x << 8 | emulator::E4M3::encode(value);
        }
    }

    uint32_t __x = 0;
};
