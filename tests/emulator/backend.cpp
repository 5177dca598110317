// In a host, the CPU backend poses as a CUDA backend on the emulated card. It takes on the two habits of llama.cpp's
// that the library relies on: it asks for the size of a product's weights as it comes to them, and it captures a graph
// on the second unchanged call and replays it from then on.
//
// GGML_SSD_FAULT changes it:
//
//     no-cue, early-cue   it does not ask, or asks before any node has run
//     launch, capture     the first launch of a step fails, outside a capture or in one
//     one-graph           it keeps one graph, and fails where such a host would stop capturing for good
//     steady              it fails where a graph would displace another that has the same first node
//     tells-replays       it prints a line for each graph that it replays
//     reads-past          it fails unless an empty node follows a part's last, where the host would read one
//     scale               its tensor cores, integer dot products and exponentials give 3% too much
//     repack              see tests/faults/repack.cpp
//     no-events           it was built without peer copies
//     full                the first time that it is asked, it has no free memory
//     always-full         it never has any

#include "emulator.h"
#include "host/executor.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

namespace ssd::host {
namespace {

struct Known {
    uint64_t uid = 0;
    std::string looks;
    std::vector<std::function<void()>> captured;
};

struct Imitation {
    std::mutex mutex;
    Abi abi;
    int (*compute)(Backend, Graph *);
    BufferType buffer_type;
    std::map<Backend, std::map<const Tensor *, Known>> graphs; // by first node
    std::string last_looks;
    int n_change = 0;
} imitation;

using emulator::is_away;
thread_local bool was_overtaken;

std::string looks_of(const Graph & graph) {
    std::string looks;
    for (int i = 0; i < graph.n_node; ++i) {
        looks.append(reinterpret_cast<const char *>(graph.nodes[i]), sizeof(Tensor));
        for (const Tensor * source : graph.nodes[i]->src) {
            if (source) {
                looks.append(reinterpret_cast<const char *>(source->ne), sizeof source->ne + sizeof source->nb);
                looks.append(reinterpret_cast<const char *>(&source->data), sizeof source->data);
            }
        }
    }
    return looks;
}

bool is_waypoint(const Tensor & node) { return std::strstr(node.name, "waypoint") != nullptr; }

void evaluate(Backend backend, const Graph & graph) {
    const auto ask = [&](const Tensor & node) {
        if (is_waypoint(node)) {
            imitation.abi.ggml.backend_buft_get_alloc_size(imitation.buffer_type, node.src[0]);
        }
    };
    for (int i = 0; emulator::has_fault("early-cue") && i < graph.n_node; ++i) {
        ask(*graph.nodes[i]);
    }
    for (int first = 0, end = 0; first < graph.n_node; first = end) {
        while (++end < graph.n_node && !is_waypoint(*graph.nodes[end])) {
        }
        if (!emulator::has_fault("no-cue")) {
            ask(*graph.nodes[first]);
        }
        emulator::queue([backend, nodes = std::vector(graph.nodes + first, graph.nodes + end),
                         counts = graph.with_nodes(nullptr, 0)]() mutable {
            Graph part = counts.with_nodes(nodes.data(), nodes.size());
            imitation.compute(backend, &part);
        });
    }
}

// A graph that adds more than one row is not captured, and starts the count again.
bool gives_up_capturing(const Graph & graph) {
    const bool is_batch = std::any_of(graph.nodes, graph.nodes + graph.n_node, [](Tensor * t) {
        return t->op == imitation.abi.words.add && t->src[1]->ne[1] > 1;
    });
    const std::string looks = looks_of(graph);
    imitation.n_change = std::exchange(imitation.last_looks, looks) != looks && !is_batch ? imitation.n_change + 1 : 0;
    return imitation.n_change >= 4;
}

// The graph that proves the waypoints, whose hash set has one place, holds no router.
bool would_read_garbage(const Graph & graph) {
    const Tensor nothing{};
    return graph.is_part() && graph.hash_size > 1 && std::memcmp(graph.nodes[graph.n_node], &nothing, sizeof nothing);
}

int compute(Backend backend, Graph * graph) {
    const std::lock_guard lock(imitation.mutex);
    if (emulator::has_fault("reads-past") && would_read_garbage(*graph)) {
        return STATUS_FAILED;
    }
    if (is_away || was_overtaken || (emulator::has_fault("one-graph") && gives_up_capturing(*graph))) {
        return STATUS_FAILED;
    }
    if (std::none_of(graph->nodes, graph->nodes + graph->n_node, [](Tensor * t) { return is_waypoint(*t); })) {
        return imitation.compute(backend, graph);
    }
    Known & known = imitation.graphs[backend][graph->nodes[0]];
    const bool is_same_uid = graph->uid != 0 && std::exchange(known.uid, graph->uid) == graph->uid;
    if (const std::string looks = is_same_uid ? known.looks : looks_of(*graph); looks != known.looks) {
        if (!known.looks.empty() && emulator::has_fault("steady")) {
            return STATUS_FAILED;
        }
        known = {graph->uid, looks, {}};
        evaluate(backend, *graph);
    } else if (known.captured.empty()) {
        emulator::capture = &known.captured;
        evaluate(backend, *graph);
        emulator::capture = nullptr;
    } else {
        if (emulator::has_fault("tells-replays")) {
            std::fputs("the host replays a graph\n", stderr);
        }
        for (const auto & work : known.captured) {
            work();
        }
    }
    return STATUS_SUCCESS;
}

} // namespace

// The CPU backend has no events, and as all its work is synchronous, it needs none.
std::unique_ptr<Executor> Executor::for_cpu(const Stock & stock) {
    const std::lock_guard lock(imitation.mutex);
    if (!imitation.compute) {
        Functions & ggml = (imitation.abi = stock.abi).ggml;
        ggml.backend_event_new = [](Device device) {
            return emulator::has_fault("no-events") ? nullptr : new Event{device, nullptr};
        };
        ggml.backend_event_free = [](Event * event) { delete event; };
        ggml.backend_event_record = [](Event *, Backend) { was_overtaken |= std::exchange(is_away, true); };
        ggml.backend_event_wait = [](Backend, Event *) { is_away = false; };
        ggml.backend_dev_memory = [](Device, size_t * free, size_t * total) {
            *total = size_t(80) << 30;
            *free = emulator::strikes_once("full") || emulator::has_fault("always-full") ? 0 : *total;
        };
        imitation.compute = stock.compute;
        imitation.buffer_type = ggml.backend_dev_buffer_type(stock.device);
    }
    imitation.graphs.erase(stock.backend); // a freed backend may have had its address
    return for_cuda({imitation.abi, stock.device, stock.backend, host::compute});
}

} // namespace ssd::host
