// Everything that the rest of the library asks of CUDA. It needs no CUDA header, and a build without CUDA has
// absent.cpp behind it. Each function throws an Error when it fails.

#pragma once

#include "common/finish_problem.h"
#include "plan/attention.h"
#include "plan/indexer.h"
#include "plan/projection.h"
#include "plan/scan.h"

#include <memory>
#include <string>

namespace ssd::cuda {

// The compute capability is that of the code that the card will run, where this build's is older than Hopper's.
ggml_ssd_device device_facts(int ordinal);

// Why no card can be used, or nothing.
std::string problem();

// The "cuda" member of ggml_ssd_describe().
std::string describe();

// Loads what a plan needs besides scratch, so that nothing is found missing once work is queued.
void require(const ScanPlan & plan, int ordinal);

void scan(const ScanProblem & problem, const ScanPlan & plan, void * scratch, int ordinal, void * stream);
void finish_mixer(const FinishProblem & problem, int ordinal, void * stream);

// Whether cuBLASLt has the kernels that the plan needs.
bool can_project(const Activations & activations, const Product & product, const ssd::projection::Plan & plan,
                 int ordinal);

// With `is_encoded`, the last work in scratch was a projection of the same activations, in one slab and this encoding.
void project(const Activations & activations, bool is_encoded, const Product & product,
             const ssd::projection::Plan & plan, void * scratch, int ordinal, void * stream);

void attend(const AttentionProblem & problem, const attention::Plan & plan, void * scratch, int ordinal, void * stream);

void index_pages(const IndexProblem & problem, const indexer::Plan & plan, void * scratch, int ordinal, void * stream);
void gather_keys(const KeyGather & gather, int ordinal, void * stream);
void score_masked(const MaskedScores & problem, const indexer::Plan & plan, int ordinal, void * stream);

// A stream with scratch of its own.
class Queue {
  public:
    static std::unique_ptr<Queue> on_current_device();
    virtual ~Queue() = default;

    virtual int ordinal() const = 0;
    virtual const std::string & device_name() const = 0;
    virtual void * stream() const = 0;
    virtual void * scratch() const = 0;
    virtual bool grow_scratch(int64_t bytes) = 0; // leaves it as it was if it fails

    virtual void copy(void * to, const void * from, int64_t bytes) = 0;

    // `event` is a cudaEvent_t.
    virtual void wait_for(void * event) = 0;
    virtual void record(void * event) = 0;
};

} // namespace ssd::cuda
