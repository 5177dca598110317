// The host's structs are private and drift, so each layout is tested on objects that its public functions build, and
// each function slot is found by seeing which marker in a dummy object gets called.

#include "host/abi.h"
#include "host/slots.h"
#include "runtime/error.h"
#include "runtime/loaded_libraries.h"

#include <cstring>
#include <memory>
#include <utility>

namespace ssd::host {
namespace {

constexpr size_t OBJECT_HEADER_BYTES = 32; // before each tensor in a context
constexpr int MAX_OPS = 1000;

Functions bind_functions() {
    const LoadedLibraries libraries("libggml");
    require(!libraries.find("ggml_backend_sched_set_batch_size"),
            "it is Ollama, whose ggml is a fork that cannot be hooked (use llama-server)");
    Functions ggml{};
#define SSD_BIND(name, ...) require(libraries.bind(ggml.name, "ggml_" #name), "no loaded libggml has ggml_" #name);
    SSD_HOST_FUNCTIONS(SSD_BIND)
#undef SSD_BIND
    return ggml;
}

// glu(silu(view), view), and the same as a graph.
struct Sample {
    Tensor *base, *view, *silu, *glu;
    Graph * graph;

    Sample(const Functions & ggml, Context context)
        : base(ggml.new_tensor_2d(context, F32, 8, 5)), view(ggml.view_2d(context, base, 8, 3, 32, 64)),
          silu(ggml.silu(context, view)), glu(ggml.swiglu_split(context, silu, view)),
          graph(ggml.new_graph_custom(context, 16, false)) {
        ggml.build_forward_expand(graph, glu);
    }
};

void check_tensors(const Functions & ggml, Context context, const Sample & sample) {
    const Tensor & view = *sample.view;
    const int64_t sizes[] = {8, 3, 1, 1};
    const size_t strides[] = {4, 32, 96, 96};
    require(ggml.tensor_overhead() == OBJECT_HEADER_BYTES + sizeof(Tensor) && ggml.get_name(&view) == view.name &&
                ggml.new_tensor_2d(context, I32, 1, 1)->type == I32 && !std::memcmp(view.ne, sizes, sizeof sizes) &&
                !std::memcmp(view.nb, strides, sizeof strides) && view.view_src == sample.base &&
                view.view_offs == 64 && view.data == static_cast<char *>(ggml.get_data(sample.base)) + 64 &&
                sample.glu->src[0] == sample.silu && sample.glu->src[1] == &view && !sample.glu->src[2],
            "its tensors have an unknown layout");

    const CustomOp given{[](Tensor *, int, int, void *) {}, 3, context};
    CustomOp stored;
    const Tensor * custom =
        ggml.custom_4d(context, F32, 1, 1, 1, 1, nullptr, 0, given.function, given.n_task, given.user_data);
    std::memcpy(&stored, custom->op_params, sizeof stored);
    require(stored.function == given.function && stored.n_task == given.n_task && stored.user_data == given.user_data,
            "its custom ops have an unknown layout");
}

// The arrays follow the header, so the first one gives its size.
size_t header_bytes(const Functions & ggml, Graph * graph) {
    return uintptr_t(ggml.graph_nodes(graph)) - uintptr_t(graph);
}

void check_graphs(const Functions & ggml, const Sample & sample) {
    const Graph & graph = *sample.graph;
    const size_t header = header_bytes(ggml, sample.graph);
    const auto follows = [&](const void * array) { return uintptr_t(array) - uintptr_t(&graph) < 4096; };
    require((header == sizeof(Graph) || header == offsetof(Graph, uid)) && graph.capacity == 16 && graph.n_node == 3 &&
                graph.n_leaf == 1 && graph.n_node == ggml.graph_n_nodes(sample.graph) &&
                graph.nodes == ggml.graph_nodes(sample.graph) && follows(graph.use_counts) &&
                follows(graph.hash_used) && follows(graph.hash_keys) && graph.hash_size < 128 &&
                graph.use_count(sample.view) == 2 && graph.use_count(sample.silu) == 1 &&
                graph.use_count(sample.glu) == 0,
            "its graphs have an unknown layout");
}

Vocabulary learn_words(const Functions & ggml, const Sample & sample) {
    // ggml_op_name has no bounds check. GLU is known to exist, and comes after every op that the rules name.
    const int last = sample.glu->op;
    require(last > 0 && last < MAX_OPS, "its ops have unknown numbers");
    Vocabulary words{};
    for (int number = 0; number <= last; ++number) {
        words.ops.push_back(ggml.op_name(number));
    }
    const std::pair<int &, const char *> needed[] = {
        {words.none, "NONE"},       {words.view, "VIEW"},           {words.reshape, "RESHAPE"},
        {words.permute, "PERMUTE"}, {words.transpose, "TRANSPOSE"}, {words.unary, "UNARY"},
        {words.glu, "GLU"},         {words.custom, "CUSTOM"},       {words.add, "ADD"},
        {words.mul_mat, "MUL_MAT"}};
    for (const auto & [number, name] : needed) {
        number = words.number_of(name);
        require(number >= 0, format("it has no op %s", name).c_str());
    }
    words.function_name = ggml.op_desc;
    words.buffer_usage = ggml.backend_buffer_get_usage;
    words.type_traits = ggml.get_type_traits;
    require(words.dequantizer(F16) == ggml.fp16_to_fp32_row, "its types' traits have an unknown layout");
    words.compute_flag = sample.glu->flags;
    ggml.set_output(sample.glu);
    words.output_flag = sample.glu->flags & ~words.compute_flag;
    require(sample.view->op == words.view && sample.silu->op == words.unary &&
                !std::strcmp(ggml.op_desc(sample.silu), "SILU") && words.output_flag != 0,
            "its ops or flags have an unknown layout");
    return words;
}

void find_slots(Abi & abi, const Sample & sample) {
    const Functions & ggml = abi.ggml;
    find_slot(abi.registry_name, "a registry's name", ggml.backend_reg_name);
    find_slot(abi.registry_device_count, "counting devices", ggml.backend_reg_dev_count);
    find_slot(abi.registry_function, "finding a function",
              [&](void * dummy) { ggml.backend_reg_get_proc_address(dummy, ""); });
    find_slot(abi.device_init, "making a backend", [&](void * dummy) { ggml.backend_dev_init(dummy, nullptr); });
    find_slot(abi.backend_free, "freeing a backend", ggml.backend_free);
    find_slot(abi.backend_compute, "computing a graph",
              [&](void * dummy) { ggml.backend_graph_compute_async(dummy, sample.graph); });
    find_slot(abi.backend_wait, "waiting for an event", [&](void * dummy) { ggml.backend_event_wait(dummy, nullptr); });
    abi.backend_optimize.index = abi.backend_wait.index + 1;
    const Tensor empty{}; // the host checks the answer, which is zero
    find_slot(abi.buffer_type_size, "a tensor's size",
              [&](void * dummy) { ggml.backend_buft_get_alloc_size(dummy, &empty); });
}

} // namespace

Abi self_check() {
    Abi abi{};
    abi.ggml = bind_functions();
    const Functions & ggml = abi.ggml;
    const std::unique_ptr<void, void (*)(Context)> context(ggml.init({1 << 16, nullptr, false}), ggml.free);
    require(context != nullptr, "it could not make a context");

    const Sample sample(ggml, context.get());
    check_tensors(ggml, context.get(), sample);
    check_graphs(ggml, sample);
    abi.graphs_have_uid = header_bytes(ggml, sample.graph) == sizeof(Graph);
    abi.version = format("%s %s", ggml.version(), ggml.commit());
    abi.words = learn_words(ggml, sample);
    find_slots(abi, sample);

    require(ggml.backend_reg_count() > 0, "it has loaded no backend of its own yet");
    abi.api_version = *static_cast<const int *>(ggml.backend_reg_get(0));
    require(abi.api_version > 0 && abi.api_version < 100 && abi.registry_name.index > 0,
            "its registries have an unknown layout");
    return abi;
}

} // namespace ssd::host
