#include "host/prover.h"

#include "host/small_tensors.h"
#include "runtime/arithmetic.h"
#include "runtime/log.h"
#include "runtime/settings.h"

#include <chrono>
#include <mutex>
#include <set>

namespace ssd::host {
namespace {

constexpr const char * WRONG_KERNEL = "its kernel failed the self-check on this device";
constexpr const char * WRONG_LAYOUT = "the host keeps its weights in a layout that the kernels do not know";

// The host reads quantized rows in groups of up to this many, even past the last row.
constexpr int ROW_GROUP = 8;

struct Verdicts {
    std::mutex mutex;
    std::set<std::array<int64_t, 8>> passed;
    std::chrono::duration<double, std::milli> time{};
    std::set<std::pair<int, std::string>> failed; // by ordinal and subject
};

Verdicts & verdicts() {
    static Verdicts & all = *new Verdicts;
    return all;
}

} // namespace

void Prover::settle(const Key & key, const std::function<std::string()> & subject, const char * reason,
                    const Run & run) {
    Verdicts & all = verdicts();
    const std::lock_guard lock(all.mutex);
    const int ordinal = int(key[0]);
    expect(all.failed.empty() || !all.failed.count({ordinal, subject()}), reason);
    if (all.passed.count(key)) {
        return;
    }
    abi.ggml.backend_synchronize(backend); // it may still be uploading the weights
    const auto start = std::chrono::steady_clock::now();
    double nmse = INFINITY;
    bool passes = false, is_conclusive = false;
    try {
        Rig rig(abi.words, queue);
        run(rig);
        passes = (nmse = rig.worst) <= rig.tolerance;
        is_conclusive = rig.has_evidence;
    } catch (const Error & error) {
        if (error.status != GGML_SSD_FAILED) {
            throw; // which says nothing of the kernel
        }
    }
    all.time += std::chrono::steady_clock::now() - start;
    if (settings().log) {
        warn("the self-check of %s found an NMSE of %.1e; all have taken %.3f ms", subject().c_str(), nmse,
             all.time.count());
    }
    if (!passes) {
        all.failed.insert({ordinal, subject()});
        warn("%s failed the self-check on %s, so the host keeps that work", subject().c_str(),
             abi.ggml.backend_dev_name(device));
        throw Mismatch(reason);
    }
    if (is_conclusive) {
        all.passed.insert(key);
    }
}

void Prover::prove(const Kernel & k, const Run & run) {
    const auto subject = [&] {
        return format("the kernel of %s (%s%s%s)", k.rule, k.path, *k.type ? ", " : "", k.type);
    };
    settle({queue ? queue->ordinal() : -1, intptr_t(k.rule), intptr_t(k.path), intptr_t(k.type), k.variant[0],
            k.variant[1], k.variant[2], k.variant[3]},
           std::cref(subject), WRONG_KERNEL, run);
}

void Prover::prove_layout(const Tensor & w, const Compute & compute) {
    // A node's result or a part of a cache has nothing in it yet. Of experts that stay on the CPU, the host uploads
    // only those in use.
    const int usage = abi.ggml.backend_buffer_get_usage(w.buffer);
    const bool is_leaf = w.op == abi.words.none && !w.view_src;
    if (usage != WEIGHTS_USAGE && (!is_leaf || (usage == COMPUTE_USAGE && w.ne[2] > 1))) {
        return;
    }
    if (w.ne[2] == 1 && w.ne[1] < ROW_GROUP && abi.words.type_traits(w.type)->block_length > 1) {
        return;
    }
    const auto subject = [&] { return format("the layout of %s weights", abi.words.type_traits(w.type)->name); };
    const auto run = [&](Rig & rig) { multiply_on_host(rig, w, compute); };
    settle(
        {queue->ordinal(), 0, intptr_t(abi.ggml.backend_buffer_get_type(w.buffer)), w.type, w.ne[0], w.ne[1], w.ne[2]},
        std::cref(subject), WRONG_LAYOUT, std::cref(run));
}

// The token's values are -1, 0 and 1, which no rounding of the host's changes by much. The host gets whole groups of a
// matrix's rows, or an expert that has another behind it.
void Prover::multiply_on_host(Rig & rig, Tensor w, const Compute & compute) const {
    constexpr int CHECKED_ROWS = 16, ALIGNMENT = 64;
    const bool has_experts = w.ne[2] > 1;
    if (!has_experts && w.ne[1] > ROW_GROUP && abi.words.type_traits(w.type)->block_length > 1) {
        w.data += w.ne[1] % ROW_GROUP * w.nb[1];
        w.ne[1] -= w.ne[1] % ROW_GROUP;
        w.nb[2] = w.nb[3] = w.ne[1] * w.nb[1];
    }
    const int n_column = narrow(w.ne[0]), n_row = narrow(w.ne[1]);
    // The host's cache of experts is a view, and fills from its first slot.
    const int32_t expert = has_experts && !w.view_src ? narrow(w.ne[2] - 2) : 0;
    const int at_result = ALIGNMENT + round_up(n_column, ALIGNMENT);
    const SmallTensors memory(abi, device, at_result + n_row);
    Tensor id = memory.leaf(0, 1), token = memory.leaf(ALIGNMENT, n_column);
    Tensor product = memory.leaf(at_result, n_row);
    id.type = I32;
    memory.connect(product, has_experts ? abi.words.number_of("MUL_MAT_ID") : abi.words.mul_mat, w, token);
    product.src[2] = has_experts ? &id : nullptr;
    require(abi.ggml.backend_dev_supports_op(device, &product), "the host cannot multiply its weights by one token");

    std::vector<float> values = rig.random(n_column, -1.5, 1.5);
    std::transform(values.begin(), values.end(), values.begin(), [](float value) { return std::round(value); });
    abi.ggml.backend_tensor_set(&token, values.data(), 0, n_column * sizeof(float));
    abi.ggml.backend_tensor_set(&id, &expert, 0, sizeof expert);
    Tensor * node = &product;
    Graph graph = SmallTensors::graph_of(&node, 1);
    const int status = compute(graph);
    abi.ggml.backend_synchronize(backend);
    if (status != STATUS_SUCCESS) {
        throw Error(GGML_SSD_UNAVAILABLE, "the host failed to compute a product for the self-check");
    }

    const std::vector<float> results = rig.read(floats(product), n_row);
    std::vector<float> found, exact;
    for (int64_t i = 0; i < CHECKED_ROWS; ++i) {
        const int64_t row = i * (n_row - 1) / (CHECKED_ROWS - 1);
        const std::vector<char> bytes = rig.read(w.data + expert * w.nb[2] + row * w.nb[1], w.nb[1]);
        // A row that is no number shows nothing of the layout. The host reads some types' NaN as zero.
        if (results[row] != 0 && std::abs(results[row]) < 1e30f) {
            found.push_back(results[row]);
            exact.push_back(dot(rig.dequantized(w.type, bytes.data(), n_column).data(), values.data(), n_column));
        }
    }
    rig.tolerance = 1e-2; // another layout gives about 1, and the host may round its sums to 16 bits
    rig.hold(found, exact);
}

} // namespace ssd::host
