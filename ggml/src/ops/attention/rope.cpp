#include "ops/attention/rope.h"

#include "ops/attention/problem.h"

#include <cmath>
#include <numeric>

namespace ssd::attention {
namespace {

using namespace graph;

enum Operand { INPUT, POSITIONS, DIVISORS, OPERANDS };
enum Parameter {
    ROTATED = 1,
    MODE,
    KEEPS_FRACTIONS,
    TRAINED_LENGTH,
    BASE,
    INTERPOLATION,
    EXTRAPOLATION,
    MAGNITUDE,
    FAST_TURNS,
    SLOW_TURNS,
    SECTIONS,
    PARAMETERS = SECTIONS + Rope::AXES
};
// The last two are M-RoPE: the pairs are those of HALVES, and they go by four positions.
enum Mode { INTERLEAVED = 0, HALVES = 2, AXES_IN_RUNS = 8, AXES_IN_TURN = 40 };

int axis_of(const int32_t * sections, int mode, int pair) {
    int place = pair % std::accumulate(sections, sections + Rope::AXES, 0), axis = 0;
    if (mode == AXES_IN_TURN) {
        return place / 3 < sections[place % 3] ? place % 3 : Rope::AXES - 1;
    }
    while (place >= sections[axis]) {
        place -= sections[axis++];
    }
    return axis;
}

bool has_sections(const int32_t * sections) {
    return std::all_of(sections, sections + Rope::AXES, [](int n) { return n >= 0 && n <= INT16_MAX; }) &&
           std::any_of(sections, sections + Rope::AXES, [](int n) { return n > 0; });
}

// YaRN (arXiv 2309.00071) interpolates the slow pairs, leaves the fast ones alone, and blends those between.
void set_frequencies(Rope & rope, const Tensor & node) {
    const auto real = [&](Parameter which) { return double(float_parameter(node, which)); };
    const auto pair_that_turns = [&](Parameter count) { // in the length that the model was trained on
        return rope.n_pair * std::log(node.op_params[TRAINED_LENGTH] / (2 * M_PI * real(count))) / std::log(real(BASE));
    };
    const bool is_yarn = real(EXTRAPOLATION) != 0, is_exact = node.op_params[KEEPS_FRACTIONS];
    const double fast = is_yarn ? pair_that_turns(FAST_TURNS) : 0, slow = is_yarn ? pair_that_turns(SLOW_TURNS) : 0;
    const double first = std::max(is_exact ? fast : std::floor(fast), 0.0);
    const double last = std::min(is_exact ? slow : std::ceil(slow), 2.0 * rope.n_pair - 1);
    const double ratio = std::pow(real(BASE), -1.0 / rope.n_pair);
    double turns = 1 / (2 * M_PI);
    for (int pair = 0; pair < rope.n_pair; ++pair, turns *= ratio) {
        const double unscaled =
            real(EXTRAPOLATION) * (1 - std::clamp((pair - first) / std::max(last - first, 1e-3), 0.0, 1.0));
        rope.turns[pair] = float(turns * (unscaled + (1 - unscaled) * real(INTERPOLATION)));
    }
    rope.magnitude = float(real(MAGNITUDE) * (is_yarn ? 1 - 0.1 * std::log(real(INTERPOLATION)) : 1));
}

} // namespace

std::optional<Rope> rope_of(const Nodes & nodes, const Tensor & node) {
    const int dim = int(node.ne[0]), n_rotated = node.op_params[ROTATED];
    const int mode = node.op_params[MODE];
    const bool has_axes = mode == AXES_IN_RUNS || mode == AXES_IN_TURN;
    const Tensor *const positions = node.src[POSITIONS], *const divisors = node.src[DIVISORS];
    const bool is_known =
        has_none_beyond(node, OPERANDS, PARAMETERS) && node.op_params[0] == 0 &&
        (has_axes ? has_sections(node.op_params + SECTIONS) : mode == INTERLEAVED || mode == HALVES) && n_rotated > 0 &&
        n_rotated % 8 == 0 && (n_rotated == dim || n_rotated <= part_channels(dim)) && positions &&
        is_dense(*positions, {node.ne[2] * (has_axes ? Rope::AXES : 1), 1, 1, 1}, I32) &&
        (!divisors || (divisors->op == nodes.words.none && divisors->ne[0] >= n_rotated / 2 &&
                       is_dense(*divisors, sizes_of(*divisors))));
    if (!is_known) {
        return std::nullopt;
    }
    Rope rope{};
    rope.n_pair = n_rotated / 2;
    rope.is_interleaved = mode == INTERLEAVED;
    rope.positions = reinterpret_cast<const int32_t *>(positions->data);
    rope.divisors = divisors ? floats(*divisors) : nullptr;
    set_frequencies(rope, node);
    for (int pair = 0; has_axes && pair < rope.n_pair; ++pair) {
        rope.axes[pair] = uint8_t(axis_of(node.op_params + SECTIONS, mode, pair));
    }
    return rope;
}

bool rotate_alike(const Tensor & a, const Tensor & b) {
    return std::equal(a.op_params, std::end(a.op_params), b.op_params) &&
           std::equal(a.src + POSITIONS, std::end(a.src), b.src + POSITIONS);
}

} // namespace ssd::attention
