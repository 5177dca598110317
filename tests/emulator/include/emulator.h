// What emulated instructions ask of the emulated block. Each thread is a fibre, and a warp runs alone from one barrier
// of the block to the next, so a missing barrier gives wrong results every time. A kernel's misuse throws.

#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <set>
#include <string>
#include <vector>

struct dim3 {
    unsigned x, y, z;

    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int LANES = 32;
constexpr int SHARED_BYTES = 227 * 1024;
constexpr int MOST_RANKS = 2; // blocks in a cluster

// Whether GGML_SSD_FAULT, a list with commas, has this fault. backend.cpp describes them.
inline bool has_fault(const std::string & name) {
    const char * faults = std::getenv("GGML_SSD_FAULT");
    return faults && ("," + std::string(faults) + ",").find("," + name + ",") != std::string::npos;
}

inline bool strikes_once(const std::string & name) {
    static std::set<std::string> struck;
    return has_fault(name) && struck.insert(name).second;
}

// Between the two events of a hand-off, in which a graph's steps are queued. The host's next work would overtake ours.
inline thread_local bool is_away;

// What a wrong card multiplies some of its results by.
inline float error_of_scale() {
    static const float error = has_fault("scale") ? 1.03f : 1;
    return error;
}

// Does the work now. While `capture` is set, it is also kept there, as a CUDA graph would keep it.
void queue(const std::function<void()> & work);
inline thread_local std::vector<std::function<void()>> * capture;

void launch(dim3 blocks, int cluster, int n_thread, int shared_bytes, const std::function<void()> & kernel);

// The blocks of the cluster, the running one among them, and the running thread among all of theirs.
int n_rank();
int own_rank();
int own_fibre();

void sync_cluster();

// Returns whether any thread's flag is set.
bool sync_block(bool flag);

// Lets other threads run until `holds` does.
void await(const std::function<bool()> & holds);

void expect(bool holds, const char * otherwise);

// Waits for every lane. The last to come calls `step` with each lane's `operands`.
void meet(void * operands, void (*step)(void * const * lanes));

template <class Operands, void (*STEP)(Operands * const * lanes)> void meet(Operands & operands) {
    meet(&operands, [](void * const * lanes) { STEP(reinterpret_cast<Operands * const *>(lanes)); });
}

// The first block's is what `extern __shared__` gives, so a kernel in a cluster must use ptx::swizzled_shared().
char * block_shared(int rank);
uint32_t shared_address(const void * pointer);
char * shared_piece(uint32_t address, int rank = own_rank()); // 16 aligned bytes, within what the launch asked for

// The destination holds NaN until the thread waits for the copy. With no source, it then holds zeros.
void start_copy(uint32_t to, const void * from, int bytes = 16);
void commit_copies();
void finish_copies(int n_group_left);

} // namespace emulator
