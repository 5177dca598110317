// Runs the rules and their plans on the host's real graphs for a card that need not be there.

#include "graph/rules.h"
#include "host/executor.h"
#include "host/placement.h"
#include "runtime/counters.h"
#include "runtime/listed_card.h"
#include "runtime/log.h"
#include "runtime/settings.h"
#include "uploads/machine.h"
#include "uploads/options.h"

#include <set>

namespace ssd::host {
namespace {

// The CPU beside that card. Its scratch is none of the card's.
class DescribedCpu : public Target {
    bool is_gpu() const override { return false; }
    int ordinal() override { return -1; }
    Card card() override { return ggml_ssd_device{0, 1, 0}; }
    const std::string & name() override { return own_name; }
    const TuningRecord & record() override { return no_record; }
    void require_scratch(int64_t, int64_t) override {}

    const std::string own_name = "CPU";
    const TuningRecord no_record{};
};

class DescribedExecutor : public Executor {
  public:
    explicit DescribedExecutor(const Stock & stock)
        : Executor({stock.abi, stock.device, stock.backend, [](Backend, Graph *) { return STATUS_SUCCESS; }}) {
        if (const std::string text = variable("GGML_SSD_EXPLAIN_PLACEMENT"); !text.empty()) {
            placement = Placement::parse(text);
        }
        warn("GGML_SSD_EXPLAIN is set, so graphs are read for %s and not computed", described.name.c_str());
    }

    bool is_gpu() const override { return true; }
    int ordinal() override { return -1; }
    Card card() override { return described.facts; }
    const std::string & name() override { return described.name; }
    bool has_waypoints() override { return true; }

  private:
    bool grow_scratch(int64_t) override { return true; }
    int run(const Graph &, Route &) override { return STATUS_SUCCESS; }

    int compute(Graph & graph) override try {
        if (!placement) {
            return Executor::compute(graph);
        }
        std::set<const Tensor *> uploaded;
        for (const Split & split : splits_of(nodes_of(graph), *placement)) {
            const Graph part = graph.with_nodes(graph.nodes + split.first, split.n_node);
            count(nodes_of(part), split.is_on_gpu);
            uploaded.insert(split.uploaded);
        }
        count_uploads(uploaded);
        return STATUS_SUCCESS;
    } catch (const std::exception & error) {
        warn("a graph failed: %s", error.what());
        return STATUS_FAILED;
    }

    // The nodes that no rule takes are counted by their ops, as declined by "host/gpu" or "host/cpu".
    void count(const Nodes & nodes, bool is_on_gpu) {
        const Selection selection = select(nodes, is_on_gpu ? static_cast<Target &>(*this) : cpu);
        selection.report();
        for (int position = 0; position < nodes.size(); ++position) {
            if (const Tensor & node = nodes[position]; nodes.does_work(node) && !selection.is_claimed(position)) {
                counters::declined(is_on_gpu ? "host/gpu" : "host/cpu", std::string(nodes.words.ops.at(node.op)));
            }
        }
    }

    // As they would go on this machine once the weights are pinned, with every expert in use.
    void count_uploads(const std::set<const Tensor *> & tensors) const {
        using namespace uploads;
        int64_t bytes = 0;
        for (const Tensor * tensor : tensors) {
            bytes += tensor ? stock.abi.ggml.nbytes(tensor) : 0;
        }
        if (bytes > 0) {
            const Method method = options().takes(bytes) ? method_for(bytes, present_memory(), false) : Method::HOST;
            counters::uploads("passes", 1);
            counters::uploads(counter_of(options().allowed(method)), bytes);
        }
    }

    const ListedCard described = described_card();
    std::optional<Placement> placement;
    DescribedCpu cpu;
};

} // namespace

std::unique_ptr<Executor> Executor::for_described_card(const Stock & stock) {
    return std::make_unique<DescribedExecutor>(stock);
}

} // namespace ssd::host
