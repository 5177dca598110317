// On the CPU each step becomes a custom op, so the graph stays in one piece and runs on the host's own threads.

#include "host/executor.h"
#include "host/prover.h"
#include "runtime/arithmetic.h"

#include <cstdlib>
#include <cstring>
#include <deque>
#include <thread>

namespace ssd::host {
namespace {

constexpr int MAX_THREADS = 128; // each has its own part of scratch
constexpr int PAGE_BYTES = 4096;

class CpuExecutor : public Executor {
  public:
    explicit CpuExecutor(const Stock & stock) : Executor(stock) {}

    Card card() override { return ggml_ssd_device{0, max_threads, 0}; }
    int ordinal() override { return -1; }
    bool is_gpu() const override { return false; }
    const std::string & name() override { return own_name; }

  private:
    struct StandIn {
        Tensor node;
        const Step & step;
        const CpuExecutor & executor;
    };

    // The host's threads call this, so a step on the CPU must not throw.
    static void run_share(Tensor *, int thread, int n_thread, void * user_data) {
        const StandIn & stand_in = *static_cast<StandIn *>(user_data);
        n_thread = lesser(n_thread, stand_in.executor.max_threads);
        if (thread < n_thread) {
            stand_in.step.run({stand_in.executor.scratch.get(), nullptr, -1, nullptr, thread, n_thread});
        }
    }

    bool grow_scratch(int64_t bytes) override {
        void * larger = std::aligned_alloc(PAGE_BYTES, round_up(bytes, PAGE_BYTES));
        if (larger) {
            scratch.reset(larger);
        }
        return larger != nullptr;
    }

    void run_proof(const Kernel & kernel, const Prover::Run & run) override {
        Prover(stock.abi, stock.device, stock.backend, nullptr).prove(kernel, run);
    }

    int run(const Graph & graph, Route & route) override {
        std::deque<StandIn> stand_ins;
        std::vector<Tensor *> nodes;
        for (const Stretch & stretch : route.stretches) {
            nodes.insert(nodes.end(), stretch.nodes.begin(), stretch.nodes.end());
            if (stretch.step) {
                StandIn & stand_in =
                    stand_ins.emplace_back(StandIn{*graph.nodes[stretch.step->position], *stretch.step, *this});
                const CustomOp op{run_share, -1, &stand_in};
                stand_in.node.op = stock.abi.words.custom;
                std::memcpy(stand_in.node.op_params, &op, sizeof op);
                nodes.push_back(&stand_in.node);
            }
        }
        return run_part(graph, std::move(nodes));
    }

    const std::string own_name = "CPU";
    const int max_threads = lesser(greater(int(std::thread::hardware_concurrency()), 1), MAX_THREADS);
    std::unique_ptr<void, void (*)(void *)> scratch{nullptr, std::free};
};

} // namespace

std::unique_ptr<Executor> Executor::for_cpu(const Stock & stock) { return std::make_unique<CpuExecutor>(stock); }

} // namespace ssd::host
