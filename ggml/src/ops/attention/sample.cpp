#include "ops/attention/sample.h"

#include <complex>
#include <numeric>

namespace ssd::attention {
namespace {

using namespace graph;

// Makes a preparation's inputs, and gives what it is to make of them.
class Preparer {
  public:
    Preparer(Rig & rig, const Preparation & like, Preparation & made, int dim, int n_token)
        : rig(rig), made(made = like), dim(dim), n_token(n_token), divisors(rig.random(Rope::MOST_PAIRS, 1, 4)) {
        const std::vector<float> drawn = rig.random(Rope::AXES * n_token, 0, 1000);
        positions.assign(drawn.begin(), drawn.end());
        made.rope.positions = rig.place(positions);
        made.rope.divisors = like.rope.divisors ? rig.place(divisors) : nullptr;
    }

    // Its values are of about this magnitude.
    std::vector<float> source(int which, int n_head, float magnitude) {
        Source & source = made.sources[which];
        std::vector<float> values = rig.random(n_token * n_head * dim, -magnitude, magnitude);
        const std::vector<float> weights = rig.random(dim, 0.2f * magnitude, magnitude);
        source = {rig.place(values),
                  dim,
                  n_head * dim,
                  source.norm ? rig.place(weights) : nullptr,
                  0.1f * magnitude * magnitude,
                  source.rotates};
        if (source.norm) {
            normalise(values, dim, source.epsilon, weights);
        }
        for (int row = 0; source.rotates && row < n_token * n_head; ++row) {
            rotate(&values[row * dim], row / n_head);
        }
        return values;
    }

  private:
    void rotate(float * head, int token) const {
        const Rope & rope = made.rope;
        for (int pair = 0; pair < rope.n_pair; ++pair) {
            const double angle = 2 * M_PI * positions[rope.axes[pair] * n_token + token] * rope.turns[pair] /
                                 (rope.divisors ? divisors[pair] : 1);
            float &a = head[rope.first_of(pair)], &b = head[rope.second_of(pair)];
            const auto turned = double(rope.magnitude) * std::complex<double>(a, b) * std::polar(1.0, angle);
            a = float(turned.real());
            b = float(turned.imag());
        }
    }

    Rig & rig;
    Preparation & made;
    const int dim, n_token;
    const std::vector<float> divisors;
    std::vector<int32_t> positions;
};

} // namespace

Sample::Sample(Rig & rig, const AttentionProblem & like, CacheTypes types, const Preparation * prepared_like,
               int n_query, int n_head)
    : problem(ggml_ssd_attention_params{}) {
    const int dim = problem.dim = like.dim, width = value_dim(dim);
    const int n_key = round_up(n_query, 2) + 290, window = n_key - 30;
    constexpr uint16_t HIDDEN = 0xfc00; // -inf in F16
    const SampleMatrix k = rig.matrix(int(types.k), n_key, dim);
    const SampleMatrix v = is_latent(dim) ? k : rig.matrix(int(types.v), n_key, dim);
    std::vector<float> q = rig.random(n_query * n_head * dim, -1, 1);
    const std::vector<float> sinks = rig.random(n_head, 4, 6), gate = rig.random(q.size(), -2, 2);
    const auto is_seen = [&](int query, int key) { return unsigned(n_key - n_query + query - key) < unsigned(window); };
    std::vector<uint16_t> mask(n_query * n_key);
    for (size_t i = 0; i < mask.size(); ++i) {
        mask[i] = is_seen(int(i / n_key), int(i % n_key)) ? 0 : HIDDEN;
    }
    std::vector<int32_t> rows(n_key); // of the cache, for each key
    like.page_table ? std::iota(rows.rbegin(), rows.rend(), 0) : std::iota(rows.begin(), rows.end(), 0);
    exact.resize(n_query * n_head * width);

    AttentionProblem & p = problem;
    p.n_seq = p.n_kv_head = 1;
    p.n_query = n_query;
    p.n_head = n_head;
    p.n_key = n_key;
    p.scale = 3 / (k.magnitude * std::sqrt(float(dim)));
    p.soft_cap = like.soft_cap != 0 ? 4 : 0;
    const auto cache_of = [&](const SampleMatrix & m, int type) {
        const int64_t pitch = m.row_bytes / 2;
        return ggml_ssd_heads{const_cast<char *>(m.data), pitch, pitch, like.page_table ? pitch : n_key * pitch, type};
    };
    p.k = cache_of(k, like.k.type);
    p.v = cache_of(v, like.v.type);
    p.q = {rig.place(q), dim, n_head * dim, int64_t(q.size()), GGML_SSD_F32};
    p.out = {rig.output(exact.size()), width, n_head * width, int64_t(exact.size()), GGML_SSD_F32};
    p.gate = p.out;
    p.gate.data = like.gate.data ? rig.place(gate) : nullptr;
    p.mask = {rig.place(mask), n_key, 0, 0, 1, 1};
    p.sinks = like.sinks ? rig.place(sinks) : nullptr;
    if (like.page_table) {
        p.page_table = rig.place(rows);
        p.page_size = 1;
        p.n_page = n_key;
    }

    // The cache's rows repeat, so each distinct one is weighed once, for all the keys that have it.
    std::vector<float> keys = k.values.values, values = v.values.values;
    const int period = k.values.period, n_old = prepared_like ? n_key - n_query : n_key;
    if (prepared_like) {
        Preparer preparer(rig, *prepared_like, preparation, dim, n_query);
        q = preparer.source(0, n_head, 1);
        // The few new values are large enough to show among the old.
        const std::vector<float> added[] = {preparer.source(1, 1, k.magnitude),
                                            preparer.source(2, 1, 64 * v.magnitude)};
        keys.insert(keys.end(), added[0].begin(), added[0].end());
        values.insert(values.end(), added[1].begin(), added[1].end());
        const int64_t * const new_rows = rig.place(std::vector<int64_t>(rows.begin() + n_old, rows.end()));
        preparation.stores[0] = {static_cast<uint16_t *>(p.k.data), p.k.stride_token, n_key, new_rows};
        preparation.stores[1] = {static_cast<uint16_t *>(p.v.data), p.v.stride_token, n_key, new_rows};
    }
    for (int row = 0; row < n_query * n_head; ++row) {
        std::vector<float> counts(keys.size() / dim);
        for (int key = 0; key < n_key; ++key) {
            counts[key < n_old ? rows[key] % period : period + key - n_old] += is_seen(row / n_head, key);
        }
        float * const out = &exact[row * width];
        float total = p.sinks ? std::exp(sinks[row % n_head]) : 0;
        for (size_t i = 0; i < counts.size(); ++i) {
            const float logit = p.scale * dot(&q[row * dim], &keys[i * dim], dim);
            const float weight =
                counts[i] * std::exp(p.soft_cap != 0 ? p.soft_cap * std::tanh(logit / p.soft_cap) : logit);
            std::transform(out, out + width, &values[i * dim], out,
                           [&](float sum, float value) { return sum + weight * value; });
            total += weight;
        }
        std::transform(out, out + width, &gate[row * width], out,
                       [&](float sum, float own) { return sum / total / (p.gate.data ? 1 + std::exp(-own) : 1); });
    }
}

} // namespace ssd::attention
