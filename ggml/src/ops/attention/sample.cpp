#include "ops/attention/sample.h"

#include <numeric>

namespace ssd::attention {

using namespace graph;

Sample::Sample(Rig & rig, const AttentionProblem & like, int dim, CacheTypes types, int n_query)
    : problem(ggml_ssd_attention_params{}) {
    constexpr int N_HEAD = 2;
    const int n_key = round_up(n_query, 2) + 290, window = n_key - 30;
    constexpr uint16_t HIDDEN = 0xfc00; // -inf in F16
    const SampleMatrix k = rig.matrix(int(types.k), n_key, dim), v = rig.matrix(int(types.v), n_key, dim);
    const std::vector<float> q = rig.random(n_query * N_HEAD * dim, -1, 1), sinks = rig.random(N_HEAD, 4, 6);
    const auto is_seen = [&](int query, int key) { return unsigned(n_key - n_query + query - key) < unsigned(window); };
    std::vector<uint16_t> mask(n_query * n_key);
    for (size_t i = 0; i < mask.size(); ++i) {
        mask[i] = is_seen(int(i / n_key), int(i % n_key)) ? 0 : HIDDEN;
    }
    std::vector<int32_t> rows(n_key); // of the cache, for each key
    like.page_table ? std::iota(rows.rbegin(), rows.rend(), 0) : std::iota(rows.begin(), rows.end(), 0);
    exact.resize(q.size());

    AttentionProblem & p = problem;
    p.n_seq = p.n_kv_head = 1;
    p.n_query = n_query;
    p.n_head = N_HEAD;
    p.n_key = n_key;
    p.scale = 3 / (k.magnitude * std::sqrt(float(dim)));
    p.soft_cap = like.soft_cap != 0 ? 4 : 0;
    const auto cache_of = [&](const SampleMatrix & m, int type) {
        const int64_t pitch = m.row_bytes / 2;
        return ggml_ssd_heads{const_cast<char *>(m.data), pitch, pitch, like.page_table ? pitch : n_key * pitch, type};
    };
    p.k = cache_of(k, like.k.type);
    p.v = cache_of(v, like.v.type);
    p.q = {rig.place(q), dim, N_HEAD * dim, int64_t(q.size()), GGML_SSD_F32};
    p.out = p.q;
    p.out.data = rig.output(exact.size());
    p.mask = {rig.place(mask), n_key, 0, 0, 1, 1};
    p.sinks = like.sinks ? rig.place(sinks) : nullptr;
    if (like.page_table) {
        p.page_table = rig.place(rows);
        p.page_size = 1;
        p.n_page = n_key;
    }

    // The cache's rows repeat, so each distinct one is weighed once, for all the keys that have it.
    for (int row = 0; row < n_query * N_HEAD; ++row) {
        std::vector<float> counts(k.values.period);
        for (int key = 0; key < n_key; ++key) {
            counts[rows[key] % counts.size()] += is_seen(row / N_HEAD, key);
        }
        float * const out = &exact[row * dim];
        float total = p.sinks ? std::exp(sinks[row % N_HEAD]) : 0;
        for (int i = 0; i < k.values.period; ++i) {
            const float logit = p.scale * dot(&q[row * dim], k.values[i], dim);
            const float weight =
                counts[i] * std::exp(p.soft_cap != 0 ? p.soft_cap * std::tanh(logit / p.soft_cap) : logit);
            std::transform(out, out + dim, v.values[i], out,
                           [&](float sum, float value) { return sum + weight * value; });
            total += weight;
        }
        std::transform(out, out + dim, out, [&](float sum) { return sum / total; });
    }
}

} // namespace ssd::attention
