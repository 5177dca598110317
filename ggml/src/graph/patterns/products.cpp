#include "graph/patterns/products.h"

#include "runtime/settings.h"
#include "weights/codebooks.h"

#include <strings.h>

namespace ssd::patterns {
namespace {

bool user_wants_f32() {
    static const bool wants = [type = variable("GGML_CUDA_CUBLAS_COMPUTE_TYPE")] {
        return strcasecmp(type.c_str(), "f32") == 0 || strcasecmp(type.c_str(), "fp32") == 0;
    }();
    return wants;
}

} // namespace

int64_t tokens_of_product(const Nodes & nodes, const Tensor & node) {
    const bool is_dense = nodes.is(node, "MUL_MAT") && node.src[0]->ne[2] * node.src[0]->ne[3] == 1;
    return is_dense ? node.ne[1] * node.ne[2] * node.ne[3] : 0;
}

matmul::Problem bare_product(const Tensor & node) {
    const Tensor & w = *node.src[0];
    const WeightFormat & format = *weight_format(w.type);
    const int64_t row_bytes = format.row_bytes(w.ne[0]);
    // Weights that are split over several cards have `extra`, and no data of their own.
    expect(!w.extra && is_aligned(w.data, 16) && int64_t(w.nb[0]) == format.block_bytes &&
               int64_t(w.nb[1]) == row_bytes && (w.ne[2] == 1 || w.nb[2] % row_bytes == 0) &&
               is_dense(node, sizes_of(node)) && is_aligned(node.data, 16),
           UNKNOWN_FORM);
    return {{w.data, format.type, narrow(w.ne[1]), narrow(w.ne[0]), row_bytes, int64_t(w.nb[2]), nullptr},
            {},
            {floats(node), floats(node)}};
}

void add_codebook(const Survey & survey, matmul::Weights & w) {
    w.codebook = codebook_on_device(w.format(), survey.nodes.words.dequantizer(Type(w.type)), survey.target.ordinal());
}

const char * why_too_precise(const Tensor & node, const WeightFormat & format, WeightType operands) {
    if (user_wants_f32()) {
        return "GGML_CUDA_CUBLAS_COMPUTE_TYPE asks for F32";
    }
    // The host then widens both operands. With quantized weights it still rounds activations to 8 bits.
    if (node.op_params[SUM_PRECISION] == AS_F32 && !format.is_quantized()) {
        return "the node asks for F32";
    }
    if (!allows_activations(node, operands == WeightType::BF16  ? AS_BF16
                                  : operands == WeightType::F16 ? AS_F16
                                                                : AS_Q8)) {
        return "the node asks for more precise activations";
    }
    return node.op_params[HINT] == 0 && node.op_params[WEIGHT_PRECISION] == ANY ? nullptr : UNKNOWN_PARAMETERS;
}

const char * why_not_skinny(const Tensor & node, bool may_be_exact) {
    const WeightFormat * format = weight_format(node.src[0]->type);
    if (!format || !(format->is_quantized() || (may_be_exact && matmul::few::has_type(*format)))) {
        return NO_KERNEL;
    }
    return settings().host_forks_streams ? FORKED_STREAMS : why_too_precise(node, *format, WeightType::F16);
}

} // namespace ssd::patterns
