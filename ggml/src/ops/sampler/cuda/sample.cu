// Sampling in two launches. The first finds the top k of each slice of 8192 logits. The second has a block for each
// row, which finds the top k of those and runs the row's program, with a thread for each value.

#include "arch/ptx/barrier.cuh"
#include "arch/tiles.cuh"
#include "ops/sampler/kernels.h"
#include "runtime/cuda/chained.h"
#include "runtime/scratch.h"

namespace ssd::sampler {
namespace {

using namespace cuda;

// A value above its index, so that keys differ, and of equal values the first is the greatest. No key is 0.
using Key = unsigned long long;

SSD_DEVICE Key key_of(float value, int index) {
    const unsigned bits = __float_as_uint(value);
    return Key(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~unsigned(index);
}

SSD_DEVICE unsigned bits_of(Key key) { return key >> 63 ? unsigned(key >> 32) ^ 1u << 31 : ~unsigned(key >> 32); }

struct Shared {
    union {
        float biases[SLICE];
        Key contenders[MOST_KEPT * KEYS_OF_THREAD];
        unsigned registers[N_REGISTER][MOST_KEPT];
    };
    Key maxima[N_THREAD], best[MOST_KEPT], least;
    int n_contender;
};

SSD_DEVICE int count_above(const Key * keys, int n, Key key) {
    int count = 0;
#pragma unroll 8
    for (int i = 0; i < n; ++i) {
        count += keys[i] > key;
    }
    return count;
}

// Leaves the block's k greatest keys in `best`, descending, and 0 where there are fewer. None of them is under the kth
// greatest of the threads' maxima, which only k threads reach. So few contend, and those are ranked by counting.
SSD_DEVICE void keep_best(Shared & s, const Key (&keys)[KEYS_OF_THREAD], int k) {
    Key maximum = 0;
    SSD_UNROLL
    for (const Key key : keys) {
        maximum = greater(maximum, key);
    }
    s.maxima[threadIdx.x] = maximum;
    if (threadIdx.x < k) {
        s.best[threadIdx.x] = 0;
    }
    if (threadIdx.x == 0) {
        s.least = 1;
        s.n_contender = 0;
    }
    __syncthreads();
    if (count_above(s.maxima, N_THREAD, maximum) == k - 1 && maximum != 0) {
        s.least = maximum;
    }
    __syncthreads();
    if (const Key least = s.least; maximum >= least) {
        int count = 0;
        SSD_UNROLL
        for (const Key key : keys) {
            count += key >= least;
        }
        Key * to = s.contenders + atomicAdd(&s.n_contender, count);
        SSD_UNROLL
        for (const Key key : keys) {
            if (key >= least) {
                *to++ = key;
            }
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < s.n_contender; i += N_THREAD) {
        if (const int rank = count_above(s.contenders, s.n_contender, s.contenders[i]); rank < k) {
            s.best[rank] = s.contenders[i];
        }
    }
    __syncthreads();
}

// A row's scratch has `n_key` keys, and then its scalar.
__global__ void __launch_bounds__(N_THREAD) slices_kernel(const __grid_constant__ Problem p, Key * scratch, int n_key) {
    __shared__ Shared s;
    const Program & program = p.program;
    const Row & row = p.rows[blockIdx.y];
    Key * const own = scratch + blockIdx.y * (n_key + 1);
    const int first = blockIdx.x * SLICE;
    ptx::release_next_launch();
    for (int i = threadIdx.x; program.n_bias > 0 && i < SLICE; i += N_THREAD) {
        s.biases[i] = 0;
    }
    __syncthreads();
    ptx::await_previous_launch();

    float values[KEYS_OF_THREAD];
    SSD_UNROLL
    for (int i = 0; i < KEYS_OF_THREAD; ++i) {
        values[i] = row.logits[lesser<int>(first + i * N_THREAD + threadIdx.x, program.n_logit - 1)];
    }
    if (row.scalar && blockIdx.x == 0 && threadIdx.x == 0) {
        own[n_key] = __float_as_uint(*row.scalar);
    }
    for (int i = threadIdx.x; i < program.n_bias; i += N_THREAD) {
        if (const unsigned at = unsigned(row.bias_ids[i]) - first; at < SLICE) {
            s.biases[at] = row.biases[i];
        }
    }
    __syncthreads();
    Key keys[KEYS_OF_THREAD];
    SSD_UNROLL
    for (int i = 0; i < KEYS_OF_THREAD; ++i) {
        const int at = i * N_THREAD + threadIdx.x;
        const float value = program.n_bias > 0 ? values[i] + s.biases[at] : values[i];
        keys[i] = first + at < program.n_logit ? key_of(value, first + at) : 0;
    }
    keep_best(s, keys, program.n_kept);
    if (threadIdx.x < program.n_kept) {
        own[blockIdx.x * program.n_kept + threadIdx.x] = s.best[threadIdx.x];
    }
}

// Element i of the result. Sums run from the left, so a cumulative one never falls.
SSD_DEVICE void execute(const Instruction & in, const unsigned (*registers)[MOST_KEPT], unsigned * result, int i) {
    const unsigned *const a_bits = registers[in.a], *const b_bits = registers[in.b];
    const auto a = [&](int at) { return __uint_as_float(a_bits[at]); };
    const auto b = [&] { return __uint_as_float(b_bits[in.b_length > 1 ? i : 0]); };
    const auto give = [&](float value) { result[i] = __float_as_uint(value); };
    const auto fold = [&](int n, auto total, auto combine) {
#pragma unroll 4
        for (int at = 0; at < n; ++at) {
            total = combine(total, at);
        }
        return total;
    };
    const auto add = [&](float sum, int at) { return sum + a(at); };
    switch (in.op) {
    case Op::GET_ROWS:
        result[i] = a_bits[lesser(b_bits[i], in.a_length - 1u)];
        break;
    case Op::SET_ROWS:
        result[i] = b_bits[0] == i ? registers[in.c][0] : a_bits[i];
        break;
    case Op::ARGSORT:
        result[fold(in.length, 0, [&](int rank, int at) { return rank + (key_of(a(at), at) > key_of(a(i), i)); })] = i;
        break;
    case Op::ARGMAX:
        result[i] =
            ~unsigned(fold(in.a_length, Key(0), [&](Key best, int at) { return greater(best, key_of(a(at), at)); }));
        break;
    case Op::SOFT_MAX: {
        const float most = fold(in.length, -INFINITY, [&](float so_far, int at) { return fmaxf(so_far, a(at)); });
        give(expf(a(i) - most) / fold(in.length, 0.f, [&](float sum, int at) { return sum + expf(a(at) - most); }));
        break;
    }
    case Op::CUMSUM:
    case Op::SUM:
        give(fold(in.op == Op::SUM ? in.a_length : i + 1, 0.f, add));
        break;
    case Op::SCALE:
        give(fmaf(a(i), in.x, in.y));
        break;
    case Op::CLAMP:
        give(fminf(fmaxf(a(i), in.x), in.y));
        break;
    case Op::STEP:
        give(a(i) > 0);
        break;
    case Op::LOG:
        give(logf(a(i)));
        break;
    case Op::ADD:
        give(a(i) + b());
        break;
    case Op::SUB:
        give(a(i) - b());
        break;
    case Op::TO_I32:
        result[i] = int(a(i));
        break;
    }
}

__global__ void __launch_bounds__(N_THREAD)
    program_kernel(const __grid_constant__ Problem p, const Key * scratch, int n_key) {
    __shared__ Shared s;
    __shared__ Instruction instructions[N_REGISTER];
    const Program & program = p.program;
    const Row & row = p.rows[blockIdx.x];
    const Key * const own = scratch + blockIdx.x * (n_key + 1);
    const int i = threadIdx.x;
    ptx::release_next_launch();
    if (i < program.n_instruction) {
        instructions[i] = program.instructions[i];
    }
    ptx::await_previous_launch();

    // A slice's best keys go to different threads, whose maxima then make a close bound.
    Key keys[KEYS_OF_THREAD];
    SSD_UNROLL
    for (int j = 0; j < KEYS_OF_THREAD; ++j) {
        keys[j] = j * N_THREAD + i < n_key ? own[j * N_THREAD + i] : 0;
    }
    const unsigned scalar = row.scalar ? unsigned(own[n_key]) : 0;
    keep_best(s, keys, program.n_kept);
    if (i < program.n_kept) {
        s.registers[KEPT_IDS][i] = ~unsigned(s.best[i]);
        s.registers[KEPT_LOGITS][i] = bits_of(s.best[i]);
        s.registers[SCALAR][i] = scalar;
    }
    __syncthreads();
    for (int step = 0; step < program.n_instruction; ++step) {
        if (const Instruction instruction = instructions[step]; i < instruction.length) {
            execute(instruction, s.registers, s.registers[FIRST_COMPUTED + step], i);
        }
        __syncthreads();
    }
    for (int r = 0; r < program.n_result; ++r) {
        if (i < program.results[r].length) {
            static_cast<unsigned *>(row.results[r])[i] = s.registers[program.results[r].from][i];
        }
    }
}

} // namespace

void sample(const Problem & p, const Plan & plan, void * scratch, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    Key * const keys = reinterpret_cast<Key *>(align_scratch(scratch));
    const int n_key = plan.n_slice * p.program.n_kept;
    chained(plan.link, dim3(plan.n_slice, p.n_row), N_THREAD, 0, stream).run(slices_kernel, p, keys, n_key);
    chained(plan.link, dim3(p.n_row), N_THREAD, 0, stream).run(program_kernel, p, keys, n_key);
}

} // namespace ssd::sampler
