// The device that a graph is read for.

#pragma once

#include "graph/proof.h"
#include "runtime/card.h"
#include "runtime/tuning.h"

#include <functional>
#include <string>

namespace ssd::graph {

// On a GPU, all but the first throw an Error where CUDA cannot be used.
class Target {
  public:
    virtual ~Target() = default;
    virtual bool is_gpu() const = 0;
    virtual int ordinal() = 0; // CUDA's; -1 for the CPU, and for a card that is only described
    virtual Card card() = 0;
    virtual const std::string & name() = 0;
    virtual const TuningRecord & record() = 0; // empty for the CPU

    // What the setting "on" stands for on this backend, if `ggml-ssd tune` has made it to time one engine.
    virtual std::string_view trial_engine() const { return {}; }

    // Whether replayable steps can run without a cut in the graph.
    virtual bool has_waypoints() { return false; }

    // Makes scratch and its kept part at least this large, or throws an Error and leaves them as they were.
    virtual void require_scratch(int64_t bytes, int64_t kept = 0) = 0;

    // These throw a Mismatch unless `run` shows that the kernel is right, and unless the host reads these weights as a
    // GGUF file has them. Each is tried once in a process, and not at all for a card that is only described.
    template <class Run> void prove(const Kernel & kernel, const Run & run) { run_proof(kernel, std::cref(run)); }
    virtual void prove_layout(const Tensor &) {}

  private:
    virtual void run_proof(const Kernel &, const std::function<void(Rig &)> &) {}
};

} // namespace ssd::graph
