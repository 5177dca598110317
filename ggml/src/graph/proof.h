// Before a kernel's first use in a process, it must *prove* itself on the device: it runs a small problem of the same
// form, and its results are held to a plain reference. Each op's proof.cpp has those problems.

#pragma once

#include "graph/take.h"
#include "runtime/gpu.h"

#include <cmath>
#include <random>

namespace ssd::graph {

// An NMSE. A block of experts in BF16 stays under 1.5e-4. A 3% error of scale gives 9e-4, and one lost value in 256
// gives 4e-3.
constexpr double PROOF_TOLERANCE = 2.5e-4;

// Each `variant` is proved by itself. If one fails, the others with its three names are not used either.
struct Kernel {
    const char *rule, *path, *type; // of the weights or the cache; "" if there are none
    std::array<int, 4> variant;
};

// One number for a variant's flags.
template <class... Flags> int bits_of(Flags... flags) {
    int bits = 0;
    ((bits = bits << 1 | bool(flags)), ...);
    return bits;
}

// Rows that repeat, so that a reference needs only a few of them.
struct Periodic {
    int period, n_column;
    std::vector<float> values;

    Periodic(int period, int n_column) : period(period), n_column(n_column), values(size_t(period) * n_column) {}

    float * operator[](int64_t row) { return values.data() + row % period * n_column; }
    const float * operator[](int64_t row) const { return values.data() + row % period * n_column; }
    std::vector<float> first(int n_row) const;
};

// A matrix on the device, and what the host's ggml takes its bytes for.
struct SampleMatrix {
    const char * data;
    int64_t row_bytes;
    Periodic values;
    float magnitude; // their root mean square
};

// Plain forms of what several references need.
float dot(const float * a, const float * b, int length);
inline float silu(float x) { return x / (1 + std::exp(-x)); }
// An RMS norm of each `length` values, times `weights`, which repeat.
void normalise(std::vector<float> & values, int length, float epsilon, const std::vector<float> & weights);

// The memory and the stream of one proof. Its functions throw an Error where the device fails.
class Rig {
  public:
    // With no queue, the device is the CPU.
    Rig(const Vocabulary & words, cuda::Queue * queue) : words(words), queue(queue) {}

    std::vector<float> random(int64_t count, float low, float high);

    template <class T> T * place(const std::vector<T> & values) {
        return static_cast<T *>(place(values.data(), values.size() * sizeof(T)));
    }
    float * output(int64_t count); // of NaNs

    // Its blocks are drawn from the first of the `own_bytes` at `own`, which are the model's weights on the device.
    // Where those are missing, zero or not numbers, the blocks are random.
    SampleMatrix matrix(int type, int n_row, int n_column, const void * own = nullptr, int64_t own_bytes = 0);

    Resources resources(int64_t scratch_bytes, int64_t kept_bytes = 0);

    // These wait for the stream.
    template <class T> std::vector<T> read(const T * from, int64_t count) {
        std::vector<T> values(count);
        copy(values.data(), from, count * sizeof(T));
        return values;
    }
    void compare(const float * result, const std::vector<float> & exact) { hold(read(result, exact.size()), exact); }

    void hold(const std::vector<float> & result, const std::vector<float> & exact);
    std::vector<float> dequantized(int type, const char * blocks, int64_t n_value) const;

    double tolerance = PROOF_TOLERANCE;
    double worst = 0;          // NMSE so far; infinite after a NaN
    bool has_evidence = false; // some reference was not all zeros

  private:
    void * allocate(int64_t bytes);
    void * place(const void * values, int64_t bytes);
    void copy(void * to, const void * from, int64_t bytes);
    std::vector<char> random_blocks(int type, int64_t n_block);

    const Vocabulary & words;
    cuda::Queue * const queue;
    std::vector<std::shared_ptr<void>> allocations;
    std::minstd_rand generator;
};

} // namespace ssd::graph
