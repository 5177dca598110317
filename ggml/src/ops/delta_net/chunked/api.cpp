// The delta rule's functions of ggml-ssd.h.

#include "ops/delta_net/chunked/kernels.h"
#include "runtime/arguments.h"
#include "runtime/gpu.h"

using namespace ssd;
using namespace ssd::api;
using namespace ssd::delta_net;

namespace {

// A plan reads no tensor, so its pointers may be NULL.
enum class Use { PLAN, RUN };

Heads heads_of(const char * name, const ggml_ssd_heads & heads, int type, Use use) {
    if (heads.type != type) {
        throw Error(GGML_SSD_INVALID, format("%s: its type is %d, and must be %d", name, heads.type, type));
    }
    check_pointer(name, heads.data, type_size(type), use == Use::RUN);
    const int per_word = 4 / type_size(type);
    require((heads.stride_head | heads.stride_token | heads.stride_seq) % per_word == 0,
            "the chunked delta rule needs heads that are aligned to 16 bytes");
    return {static_cast<float *>(heads.data), heads.stride_head / per_word, heads.stride_token / per_word,
            heads.stride_seq / per_word};
}

void add_mixer(Problem & p, const ggml_ssd_delta_mixer & m, Use use) {
    const std::pair<const char *, const float *> arrays[] = {{"conv_weights", m.conv_weights},
                                                             {"next_history", m.next_history},
                                                             {"A", m.A},
                                                             {"dt_bias", m.dt_bias},
                                                             {"norm_weights", m.norm_weights}};
    for (const auto & [name, array] : arrays) {
        check_pointer(name, array, 4, use == Use::RUN);
    }
    check_pointer("history", m.history, 4, false);

    alignas(16) static constexpr float UNREAD = 0; // a plan asks only whether there are weights
    const int64_t key_channels = int64_t(p.n_key_head) * HEAD_DIM;
    const int64_t row = (2 * key_channels + int64_t(p.n_head) * HEAD_DIM) * CONV_HISTORY;
    int64_t first = 0;
    for (Input * input : {&p.q, &p.k, &p.v}) {
        input->conv = {m.conv_weights ? m.conv_weights + first * CONV_WIDTH : &UNREAD, nullptr,
                       m.history ? m.history + first * CONV_HISTORY : nullptr, row};
        input->next_history = {m.next_history ? m.next_history + first * CONV_HISTORY : nullptr, nullptr, 0, row, 1, 1};
        first += key_channels;
    }
    p.history_ids = p.ids;
    p.n_history_row = p.n_slot;
    p.beta_is_logit = true;
    p.A = m.A;
    p.dt_bias = m.dt_bias;
    // The norm works in place, so it adds nothing to a plan that has no `out` yet.
    p.norm = {p.out.data ? m.norm_weights : nullptr, m.norm_epsilon, m.gate_is_sigmoid != 0,
              heads_of("z", m.z, GGML_SSD_F32, use), p.out};
}

Problem problem_of(const ggml_ssd_delta_params & a, const ggml_ssd_delta_mixer * mixer, Use use) {
    Problem p{};
    p.n_seq = a.n_seq, p.n_token = a.n_token;
    p.n_key_head = a.n_key_head, p.n_head = a.n_head, p.head_dim = HEAD_DIM;
    p.mapping = a.grouped ? HeadMapping::GROUPED : HeadMapping::TILED;
    p.scale = a.scale;
    p.gates_channels = a.gates_channels;
    p.normalises_qk = a.normalises_qk, p.qk_epsilon = a.qk_epsilon;

    p.is_bf16 = a.q.type == GGML_SSD_BF16;
    const int type = p.is_bf16 ? GGML_SSD_BF16 : GGML_SSD_F32;
    p.q = {heads_of("q", a.q, type, use), {}, {}};
    p.k = {heads_of("k", a.k, type, use), {}, {}};
    p.v = {heads_of("v", a.v, type, use), {}, {}};
    p.g = heads_of("g", a.g, GGML_SSD_F32, use);
    p.beta = heads_of("beta", a.beta, GGML_SSD_F32, use);
    p.out = heads_of("out", a.out, type, use);

    check_pointer("ids", a.ids, 4, false);
    check_pointer("state_out", a.state_out, 4, use == Use::RUN);
    if ((a.state_in || (mixer && mixer->history)) && !a.ids && a.n_slot < a.n_seq) {
        throw Error(GGML_SSD_INVALID,
                    format("state: has %d rows for %d sequences; pass ids to share a row", a.n_slot, a.n_seq));
    }
    p.state_in = a.state_in, p.ids = a.ids, p.n_slot = a.n_slot;
    p.state_out = a.state_out;
    p.stride_snapshot = int64_t(uint64_t(a.n_seq) * a.n_head * HEAD_STATE_SIZE); // the plan checks the sizes
    p.n_snapshot = a.n_snapshot ? a.n_snapshot : 1;
    if (mixer) {
        add_mixer(p, *mixer, use);
    }
    return p;
}

} // namespace

ggml_ssd_status ggml_ssd_plan_delta(const ggml_ssd_delta_params * params, const ggml_ssd_delta_mixer * mixer,
                                    int n_warp, const ggml_ssd_device * device, ggml_ssd_delta_plan * plan) {
    return guarded([&] {
        const Problem problem = problem_of(required("params", params), mixer, Use::PLAN);
        const chunked::Plan chosen = chunked::plan(problem, required("device", device), n_warp);
        required("plan", plan) = {chosen.n_warp, chosen.scratch_bytes, {}};
        set_text(*plan, chunked::describe(problem, chosen));
    });
}

ggml_ssd_status ggml_ssd_delta_cuda(const ggml_ssd_delta_params * params, const ggml_ssd_delta_mixer * mixer,
                                    int n_warp, void * scratch, int64_t scratch_bytes, int ordinal, void * stream) {
    return guarded([&] {
        const Problem problem = problem_of(required("params", params), mixer, Use::RUN);
        const chunked::Plan plan = chunked::plan(problem, cuda::device_facts(ordinal), n_warp);
        check_scratch(scratch, scratch_bytes, plan.scratch_bytes);
        chunked::run(problem, plan, scratch, ordinal, stream);
    });
}
