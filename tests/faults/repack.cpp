// With GGML_SSD_FAULT=repack, the host seems to keep Q8_0 weights on the card in a layout of its own. Their memory has
// the blocks in reverse order, and the host's own nodes read the memory that they had before.

#include "graph/rules.h"
#include "host/executor.h"
#include "runtime/settings.h"
#include "weights/types.h"

#include <map>

#define SELECT "_ZN3ssd5graph6selectERKNS0_5NodesERNS0_6TargetE"
#define FOR_CUDA "_ZN3ssd4host8Executor8for_cudaERKNS0_5StockE"

using namespace ssd;
using namespace ssd::host;

namespace {

const Abi * abi;
int (*stock_compute)(Backend, Graph *);
std::map<const char *, Tensor> originals; // by the address of the repacked bytes

void repack(Tensor & weights) {
    const Functions & ggml = abi->ggml;
    const size_t size = ggml.nbytes(&weights), block_bytes = abi->words.type_traits(weights.type)->block_bytes;
    std::vector<char> bytes(size);
    ggml.backend_tensor_get(&weights, bytes.data(), 0, size);
    for (size_t at = 0; at + block_bytes <= size / 2; at += block_bytes) {
        std::swap_ranges(&bytes[at], &bytes[at + block_bytes], &bytes[size - at - block_bytes]);
    }
    const Tensor original = weights;
    weights.buffer = ggml.backend_buft_alloc_buffer(ggml.backend_buffer_get_type(weights.buffer), size);
    weights.data = static_cast<char *>(ggml.backend_buffer_get_base(weights.buffer));
    ggml.backend_buffer_set_usage(weights.buffer, WEIGHTS_USAGE);
    ggml.backend_tensor_set(&weights, bytes.data(), 0, size);
    originals[weights.data] = original;
}

int compute(Backend backend, Graph * graph) {
    std::map<Tensor *, Tensor> before;
    for (int i = 0; i < graph->n_node; ++i) {
        Tensor * const weights = graph->nodes[i]->src[0];
        if (const auto found = weights ? originals.find(weights->data) : originals.end(); found != originals.end()) {
            before.emplace(weights, *weights);
            *weights = found->second;
        }
    }
    const int status = stock_compute(backend, graph);
    for (const auto & [weights, was] : before) {
        *weights = was;
    }
    return status;
}

} // namespace

Selection real_select(const Nodes &, Target &) asm("__real_" SELECT);
Selection repacking_select(const Nodes &, Target &) asm("__wrap_" SELECT);
std::unique_ptr<Executor> real_for_cuda(const Stock &) asm("__real_" FOR_CUDA);
std::unique_ptr<Executor> repacking_for_cuda(const Stock &) asm("__wrap_" FOR_CUDA);

Selection repacking_select(const Nodes & nodes, Target & target) {
    for (int i = 0; abi && target.is_gpu() && i < nodes.size(); ++i) {
        Tensor * const weights = nodes[i].src[0];
        if ((nodes.is(nodes[i], "MUL_MAT") || nodes.is(nodes[i], "MUL_MAT_ID")) &&
            WeightType(weights->type) == WeightType::Q8_0 && !originals.count(weights->data)) {
            repack(*weights);
        }
    }
    return real_select(nodes, target);
}

std::unique_ptr<Executor> repacking_for_cuda(const Stock & stock) {
    if (variable("GGML_SSD_FAULT") != "repack") {
        return real_for_cuda(stock);
    }
    abi = &stock.abi;
    stock_compute = stock.compute;
    return real_for_cuda({stock.abi, stock.device, stock.backend, compute});
}
