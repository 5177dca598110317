#include "recurrent/kernels.h"

#include "runtime/cpu.h"

#include <cmath>
#include <cstring>

namespace ssd::cpu {
namespace {

SSD_VECTORISED void normalise(const float * in, const float * weights, float epsilon, int length, float * out) {
    double squares[4] = {};
    for (int i = 0; i < length; i += 4) {
        for (int j = 0; j < 4; ++j) {
            squares[j] += double(in[i + j]) * in[i + j];
        }
    }
    const double mean = (squares[0] + squares[1] + squares[2] + squares[3]) / length;
    const float scale = float(1 / std::sqrt(mean + epsilon));
    for (int i = 0; i < length; ++i) {
        out[i] = in[i] * scale * weights[i];
    }
}

} // namespace

void finish_mixer(const FinishProblem & p, int thread, int n_thread) {
    const int64_t n = p.n_row;
    for (int64_t row = n * thread / n_thread; row < n * (thread + 1) / n_thread; ++row) {
        const int64_t offset = row * p.length;
        if (p.weights) {
            normalise(p.in + offset, p.weights + row % p.n_group * p.length, p.epsilon, p.length, p.out + offset);
        } else {
            std::memmove(p.out + offset, p.in + offset, p.length * sizeof(float));
        }
    }
    const int64_t begin = p.snapshot_size * thread / n_thread, end = p.snapshot_size * (thread + 1) / n_thread;
    for (int k = 0; k < p.n_snapshot; ++k) {
        std::memcpy(p.cache + k * p.cache_stride_snapshot + begin, p.states + k * p.snapshot_size + begin,
                    (end - begin) * sizeof(float));
    }
}

} // namespace ssd::cpu
