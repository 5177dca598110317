#include "host/waypoints.h"

#include "runtime/error.h"

#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

namespace ssd::host {
namespace {

constexpr int PROOF_RUNS = 3; // a host captures on the second, and replays on the third

// Where each lies in the buffer, in floats.
enum Place { WEIGHTS = 0, INPUT = 64, PRODUCT = 128, SEED = 192, FLOATS = 256 };

// The graph that this thread is computing.
struct Journey {
    const std::deque<Waypoints::Waypoint> & waypoints;
    size_t count;
    const Waypoints::Visit & visit;
    size_t next = 0;
    std::exception_ptr failure = nullptr;
};

thread_local Journey * journey;

struct Hooks {
    std::mutex mutex;
    std::map<BufferType, size_t (*)(BufferType, const Tensor *)> stock_size; // NULL means ggml_nbytes
    size_t (*nbytes)(const Tensor *) = nullptr;
};

Hooks & hooks() {
    static Hooks & all = *new Hooks;
    return all;
}

size_t size_and_visit(BufferType type, const Tensor * tensor) {
    if (Journey * j = journey; j && j->next < j->count && tensor == &j->waypoints[j->next].weights) {
        try {
            j->visit(j->next++);
        } catch (const std::exception &) {
            j->failure = std::current_exception(); // it must not unwind through the host
        }
    }
    const std::lock_guard lock(hooks().mutex);
    const auto stock_size = hooks().stock_size.find(type)->second;
    return stock_size ? stock_size(type, tensor) : hooks().nbytes(tensor);
}

void hook(const Abi & abi, BufferType type) {
    const std::lock_guard lock(hooks().mutex);
    hooks().nbytes = abi.ggml.nbytes;
    if (auto & size = abi.buffer_type_size.in(type); size != size_and_visit) {
        hooks().stock_size[type] = size;
        size = size_and_visit;
    }
}

} // namespace

Waypoints::Waypoints(const Stock & stock, const Copy & copy) : stock(stock), memory(stock.abi, stock.device, FLOATS) {
    hook(stock.abi, stock.abi.ggml.backend_dev_buffer_type(stock.device));
    prove(copy);
}

Tensor * Waypoints::node(size_t index) {
    while (waypoints.size() <= index) {
        Waypoint & added =
            waypoints.emplace_back(Waypoint{memory.leaf(WEIGHTS, 2), memory.leaf(INPUT, 2), memory.leaf(PRODUCT, 1)});
        memory.connect(added.product, stock.abi.words.mul_mat, added.weights, added.input);
        std::strcpy(added.product.name, "ggml-ssd waypoint");
    }
    return &waypoints[index].product;
}

int Waypoints::compute(Graph & graph, size_t count, uint64_t signature, const Visit & visit) {
    std::snprintf(node(0)->name, sizeof Tensor::name, "ggml-ssd waypoint %016" PRIx64, signature);
    Journey own{waypoints, count, visit};
    const std::unique_ptr<Journey, void (*)(Journey *)> travelling(journey = &own,
                                                                   [](Journey *) { journey = nullptr; });
    const int status = stock.compute(stock.backend, &graph);
    if (own.failure) {
        std::rethrow_exception(own.failure);
    }
    if (status == STATUS_SUCCESS && own.next != 0 && own.next != count) {
        throw Error(GGML_SSD_FAILED, "the host passed over a waypoint");
    }
    return status;
}

// Each waypoint doubles the input. The first visit sets that to a seed, and the second to the first product.
void Waypoints::prove(const Copy & copy) {
    const Functions & ggml = stock.abi.ggml;
    Tensor whole = memory.leaf(0, FLOATS);
    float * const floats = reinterpret_cast<float *>(whole.data);
    Tensor * nodes[] = {node(0), node(1)};
    Graph graph = SmallTensors::graph_of(nodes, 2);
    for (int seed = 1; seed <= PROOF_RUNS; ++seed) {
        float values[FLOATS] = {};
        values[WEIGHTS] = 2;
        values[SEED] = seed;
        ggml.backend_tensor_set(&whole, values, 0, sizeof values);
        const int status =
            compute(graph, 2, 0, [&](size_t i) { copy(floats + INPUT, floats + (i == 0 ? SEED : PRODUCT)); });
        ggml.backend_synchronize(stock.backend);
        ggml.backend_tensor_get(&whole, values, 0, sizeof values);
        require(status == STATUS_SUCCESS && values[PRODUCT] == 4 * seed, "the host gives no cue at a waypoint");
    }
}

} // namespace ssd::host
