#include "graph/proof.h"

#include "runtime/scratch.h"
#include "runtime/tickets.h"

#include <numeric>

namespace ssd::graph {
namespace {

// Primes, so that nothing that repeats lines up with a tile.
constexpr int DISTINCT_ROWS = 13, DISTINCT_RUNS = 127;
constexpr int RUN_LENGTH = 32; // values that a sample draws at once, unless a block has more

// NaN if any is not a number.
float magnitude_of(const std::vector<float> & values) {
    return std::sqrt(dot(values.data(), values.data(), int(values.size())) / float(values.size()));
}

} // namespace

float dot(const float * a, const float * b, int length) {
    constexpr int LANES = 16;
    float sums[LANES] = {};
    int i = 0;
    for (; i + LANES <= length; i += LANES) {
        for (int lane = 0; lane < LANES; ++lane) {
            sums[lane] += a[i + lane] * b[i + lane];
        }
    }
    return std::inner_product(a + i, a + length, b + i, std::accumulate(sums, sums + LANES, 0.0f));
}

void normalise(std::vector<float> & values, int length, float epsilon, const std::vector<float> & weights) {
    for (size_t first = 0; first < values.size(); first += length) {
        const float scale = 1 / std::sqrt(dot(&values[first], &values[first], length) / float(length) + epsilon);
        for (size_t i = first; i < first + length; ++i) {
            values[i] *= scale * weights[i % weights.size()];
        }
    }
}

std::vector<float> Periodic::first(int n_row) const {
    std::vector<float> rows;
    rows.reserve(size_t(n_row) * n_column);
    for (int row = 0; row < n_row; ++row) {
        rows.insert(rows.end(), (*this)[row], (*this)[row] + n_column);
    }
    return rows;
}

std::vector<float> Rig::random(int64_t count, float low, float high) {
    std::vector<float> values(count);
    std::generate(values.begin(), values.end(), [&] { return low + (high - low) * 0x1p-31f * float(generator()); });
    return values;
}

void * Rig::allocate(int64_t bytes) {
    if (queue) {
        return allocations.emplace_back(queue->allocate(bytes)).get();
    }
    return align_scratch(allocations.emplace_back(std::shared_ptr<char[]>(new char[bytes + SCRATCH_ALIGNMENT])).get());
}

void Rig::copy(void * to, const void * from, int64_t bytes) {
    queue ? queue->transfer(to, from, bytes) : void(std::memcpy(to, from, bytes));
}

void * Rig::place(const void * values, int64_t bytes) {
    void * const memory = allocate(round_up(bytes, SCRATCH_ALIGNMENT)); // kernels read whole units of 16 bytes
    copy(memory, values, bytes);
    return memory;
}

float * Rig::output(int64_t count) { return place(std::vector<float>(count, NAN)); }

Resources Rig::resources(int64_t scratch_bytes, int64_t kept_bytes) {
    const auto room = [&](int64_t bytes) { return bytes ? allocate(bytes) : nullptr; };
    return {room(scratch_bytes),
            place(std::vector<unsigned>(ALL_TICKETS)),
            queue ? queue->ordinal() : -1,
            queue ? queue->stream() : nullptr,
            0,
            1,
            room(kept_bytes)};
}

std::vector<float> Rig::dequantized(int type, const char * blocks, int64_t n_value) const {
    std::vector<float> values(n_value);
    if (type == F32) {
        std::memcpy(values.data(), blocks, n_value * sizeof(float));
    } else {
        const auto to_float = words.dequantizer(Type(type));
        require(to_float, "the host cannot dequantize its type of weights, so it cannot be checked");
        to_float(blocks, values.data(), n_value);
    }
    return values;
}

// Any bytes make a block, but few have a sensible scale.
std::vector<char> Rig::random_blocks(int type, int64_t n_block) {
    const TypeTraits & traits = *words.type_traits(Type(type));
    std::vector<char> blocks(n_block * traits.block_bytes);
    for (char * block = blocks.data(); block < blocks.data() + blocks.size();) {
        std::generate_n(block, traits.block_bytes, [&] { return char(generator() >> 8); });
        const float magnitude = magnitude_of(dequantized(type, block, traits.block_length));
        block += magnitude >= 0x1p-6f && magnitude <= 2 ? traits.block_bytes : 0;
    }
    return blocks;
}

SampleMatrix Rig::matrix(int type, int n_row, int n_column, const void * own, int64_t own_bytes) {
    const TypeTraits & traits = *words.type_traits(Type(type));
    const int run_length = greater(int(traits.block_length), RUN_LENGTH);
    const int64_t run_blocks = run_length / traits.block_length, run_bytes = run_blocks * traits.block_bytes;

    int64_t n_run = lesser<int64_t>(own_bytes / run_bytes, DISTINCT_RUNS);
    std::vector<char> runs = n_run ? read(static_cast<const char *>(own), n_run * run_bytes) : std::vector<char>();
    if (const float magnitude = n_run ? magnitude_of(dequantized(type, runs.data(), n_run * run_length)) : 0;
        !(magnitude >= 0x1p-12f && magnitude <= 0x1p8f)) {
        runs = random_blocks(type, (n_run = DISTINCT_RUNS) * run_blocks);
    }

    const int64_t row_bytes = n_column / run_length * run_bytes, period_bytes = DISTINCT_ROWS * row_bytes;
    std::vector<char> bytes(round_up(n_row, DISTINCT_ROWS) * row_bytes);
    for (int64_t at = 0; at < period_bytes; at += run_bytes) {
        std::copy_n(&runs[generator() % n_run * run_bytes], run_bytes, &bytes[at]);
    }
    for (size_t at = period_bytes; at < bytes.size(); at += period_bytes) {
        std::copy_n(bytes.data(), period_bytes, &bytes[at]);
    }
    Periodic values(DISTINCT_ROWS, n_column);
    values.values = dequantized(type, bytes.data(), DISTINCT_ROWS * n_column);
    const float magnitude = magnitude_of(values.values);
    return {place(bytes), row_bytes, std::move(values), magnitude};
}

void Rig::hold(const std::vector<float> & result, const std::vector<float> & exact) {
    double error = 0, energy = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
        error += (double(result[i]) - exact[i]) * (double(result[i]) - exact[i]);
        energy += double(exact[i]) * exact[i];
    }
    has_evidence |= energy > 0;
    const double nmse = error == 0 ? 0 : error / energy;
    worst = std::isnan(nmse) ? INFINITY : greater(worst, nmse);
}

} // namespace ssd::graph
