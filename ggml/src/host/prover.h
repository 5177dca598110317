// Runs proofs for one backend, and keeps their verdicts for the whole process.

#pragma once

#include "graph/proof.h"
#include "host/abi.h"

#include <functional>

namespace ssd::host {

// Both functions throw a Mismatch for what has failed, now or before. The first failure prints a line.
class Prover {
  public:
    using Run = std::function<void(Rig &)>;
    // Has the host compute a node, and returns its status.
    using Compute = std::function<int(Graph &)>;

    // With no queue, the device is the CPU.
    Prover(const Abi & abi, Device device, Backend backend, cuda::Queue * queue)
        : abi(abi), device(device), backend(backend), queue(queue) {}

    void prove(const Kernel & kernel, const Run & run);

    // A host may keep weights on the card in a layout of its own. So its product with them must be that of the bytes
    // there, read as a GGUF file's. This is tried once for each type, shape and type of buffer.
    void prove_layout(const Tensor & weights, const Compute & compute);

  private:
    using Key = std::array<int64_t, 8>;

    void settle(const Key & key, const std::function<std::string()> & subject, const char * reason, const Run & run);
    void multiply_on_host(Rig & rig, Tensor weights, const Compute & compute) const;

    const Abi & abi;
    const Device device;
    const Backend backend;
    cuda::Queue * const queue;
};

} // namespace ssd::host
