// What a product's kernels are given, and the launchers that its main loops share. The device is current.

#pragma once

#include "matmul/kernels.h"
#include "runtime/cuda/chained.h"

namespace ssd::matmul {

using namespace cuda;

struct Launch : Problem {
    Path path;
    Encoding encoding;
    Link link;
    Context context; // whose scratch is aligned
    int sharing;     // n_sharing()

    template <class T> SSD_ANYWHERE T * at(int64_t offset) const {
        return reinterpret_cast<T *>(static_cast<char *>(context.scratch) + offset);
    }

    // For a kernel that awaits the launch before it. Only those of generation leave room on an SM for the next.
    Grid grid(dim3 blocks, int n_thread, int shared_bytes = 0) const {
        Grid grid = chained(link, blocks, n_thread, shared_bytes, context.stream);
        grid.shares_sms &= path == Path::SPLIT_K || path == Path::MATVEC || path == Path::FEW || path == Path::BATCH;
        return grid;
    }

    // For any other kernel.
    Grid serial_grid(dim3 blocks, int n_thread, int shared_bytes = 0) const {
        return chained({}, blocks, n_thread, shared_bytes, context.stream);
    }

    void read_snapshot() {
        routing = {snapshot.ids, routing.n_used, routing.n_token, routing.n_used, routing.n_expert, snapshot.weights};
    }
};

template <class Layout> struct Job : Launch {
    alignas(8) Layout layout; // so that a kernel loads its fields in pairs
};

// The jobs of one launch, each with a run of its blocks.
template <class Layout> struct Parts {
    int n_part = 0, n_block = 0;
    int first_blocks[MOST_PARTS] = {};
    Job<Layout> jobs[MOST_PARTS] = {};

    void add(const Job<Layout> & job, int n_own) {
        first_blocks[n_part] = n_block;
        jobs[n_part++] = job;
        n_block += n_own;
    }

    // Blocks past the last are the last part's.
    SSD_ANYWHERE int part_of(int block) const {
        int part = 0;
        for (int i = 1; i < MOST_PARTS; ++i) {
            part += i < n_part && block >= first_blocks[i];
        }
        return part;
    }
};

static_assert(sizeof(Parts<matvec::Layout>) <= 4096 && sizeof(Parts<split_k::Layout>) <= 4096 &&
              sizeof(Parts<few::Layout>) <= 4096);

template <class Layout> using Jobs = std::vector<Job<Layout>>;

// Each main loop with the launches around it. See multiply(). Those of generation take products that share launches.
void run(const Job<gemm::Layout> & job, bool is_prepared);
void run(const Job<grouped::Layout> & job, bool is_prepared);
void run(Jobs<split_k::Layout> jobs, bool is_prepared);
void run(Jobs<matvec::Layout> jobs, bool is_prepared);
void run(Jobs<few::Layout> jobs, bool is_prepared);
void run(Jobs<batch::Layout> jobs, bool is_prepared);

// Applies the prologue, and writes the operands and their scales to scratch.
void encode(const Job<split_k::Layout> & job);

// Sorts the assignments by expert, into scratch. It also makes the operands there, unless they are handed over, and
// keeps the router's weights, whose memory the sum may be given.
void sort(const Job<grouped::Layout> & job);

// Adds up the partials, and applies the epilogues. A summed product comes after all others have ended.
void finish(const Jobs<split_k::Layout> & jobs);

// From the epilogue's `raw` to its `out`. With no `router_weights`, the rows have theirs already.
void add_up_experts(const Launch & launch, const float * router_weights);

} // namespace ssd::matmul
