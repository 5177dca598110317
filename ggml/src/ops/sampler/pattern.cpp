#include "ops/sampler/pattern.h"

#include <optional>

namespace ssd::sampler {
namespace {

using namespace graph;

enum Phase { READING, WRITING };

constexpr int DESCENDING = 1; // ARGSORT's parameter

const Tensor & owner_of(const Tensor & tensor) { return tensor.view_src ? *tensor.view_src : tensor; }
bool is_row(const Tensor & t, Type type = F32) { return is_dense(t, {t.ne[0], 1, 1, 1}, type); }
bool is_column(const Tensor & t, Type type = F32) { return is_dense(t, {1, t.ne[1], 1, 1}, type); }

bool is_vector(const Tensor & t) {
    return (t.type == F32 || t.type == I32) && (is_row(t, t.type) || is_column(t, t.type));
}

// ADD(logits, SET_ROWS(biases, ids, FILL(0))), just before the TOP_K. These are their positions, or none.
std::vector<int> bias_before(const Nodes & nodes, int position) {
    std::vector<int> found;
    for (const char * op : {"ADD", "SET_ROWS", "FILL"}) {
        if ((position = nodes.previous_work(position)) < 0 || !nodes.is(nodes[position], op)) {
            return {};
        }
        found.insert(found.begin(), position);
    }
    const Tensor &zeros = nodes[found[0]], &scatter = nodes[found[1]], &sum = nodes[found[2]];
    const auto is_zeros = [&](const Tensor & t) { return &owner_of(t) == &zeros && is_reshape_of(t, zeros); };
    const bool fits = has_only(zeros, 1, 0) && has_only(scatter, 3, 0) && has_only(sum, 2, 0) && is_row(sum) &&
                      is_row(*sum.src[0]) && !sum.view_src && is_row(*sum.src[1]) && is_zeros(*sum.src[1]) &&
                      zeros.n_element() == sum.ne[0] && is_zeros(scatter) && is_column(scatter) &&
                      is_column(*scatter.src[0]) && is_row(*scatter.src[1], I32) && &owner_of(*sum.src[0]) != &zeros;
    return fits ? found : std::vector<int>();
}

class Reader {
  public:
    Reader(const Nodes & nodes, int position) : nodes(nodes), top(nodes[position]), logits(*top.src[0]) {
        expect(has_only(top, 1, 0) && is_row(logits) && is_row(top, I32), UNKNOWN_FORM);
        match.program.n_logit = narrow(logits.ne[0]);
        match.program.n_kept = int(top.ne[0]);
        assign(position, KEPT_IDS);
        for (int next = position; (next = nodes.next_work(next)) >= 0 && add(next);) {
            last = next;
        }
        last = std::max(last, position);
        read_inputs(position);
        write_results();
    }

    Match match{};

  private:
    // The nodes that have written some memory, one after another, and the register that now stands for it.
    struct Value {
        const Tensor * owner;
        std::vector<int> positions;
        uint8_t held_in;
    };

    Value * find(const Tensor & tensor) {
        const auto found = std::find_if(values.begin(), values.end(),
                                        [&](const Value & value) { return value.owner == &owner_of(tensor); });
        return found == values.end() ? nullptr : &*found;
    }

    void assign(int position, uint8_t to) {
        Value * const known = find(nodes[position]);
        Value & value = known ? *known : values.emplace_back(Value{&nodes[position], {}, to});
        value.positions.push_back(position);
        value.held_in = to;
        members.push_back(&nodes[position]);
    }

    bool is_whole(const Tensor & t) {
        return is_vector(t) && t.n_element() <= MOST_KEPT && t.type == owner_of(t).type &&
               t.n_element() == owner_of(t).n_element() && t.data == owner_of(t).data;
    }

    std::optional<uint8_t> register_of(const Tensor * t, Type type) {
        const Value * const value = t && t->type == type && is_whole(*t) ? find(*t) : nullptr;
        return value ? std::optional(value->held_in) : std::nullopt;
    }

    // The operands are a, b and c. None if one is not in a register.
    std::optional<Instruction> instruction(Op op, const Tensor & node, std::vector<std::pair<int, Type>> operands,
                                           int n_parameter = 0) {
        Instruction made{op, 0, 0, 0, uint8_t(node.n_element()), 0, 0, 0, 0, 0};
        uint8_t unused = 0;
        uint8_t * const places[][2] = {{&made.a, &made.a_length}, {&made.b, &made.b_length}, {&made.c, &unused}};
        for (size_t i = 0; i < operands.size(); ++i) {
            const Tensor * const operand = node.src[operands[i].first];
            std::optional<uint8_t> from = register_of(operand, operands[i].second);
            if (!from && op == Op::SUB && i == 1 && !scalar && operand && is_dense(*operand, {1, 1, 1, 1}) &&
                operand->op == nodes.words.none) {
                from = SCALAR;
            }
            if (!from) {
                return std::nullopt;
            }
            *places[i][0] = *from;
            *places[i][1] = uint8_t(operand->n_element());
        }
        if (n_parameter == 2) {
            made.x = float_parameter(node, 0);
            made.y = float_parameter(node, 1);
        }
        return has_none_beyond(node, op == Op::TO_I32 ? 2 : int(operands.size()), n_parameter) ? std::optional(made)
                                                                                               : std::nullopt;
    }

    std::optional<Instruction> translate(const Tensor & node) {
        const auto is = [&](const char * op) { return nodes.is(node, op); };
        const auto of_floats = [&](Op op, int n_parameter = 0) {
            return instruction(op, node, {{0, F32}}, n_parameter);
        };
        const Tensor &a = *node.src[0], *const b = node.src[1];
        const bool is_of_row = is_row(a), gives_floats = node.type == F32;
        if (is("GET_ROWS") && is_column(a, node.type)) {
            return instruction(Op::GET_ROWS, node, {{0, node.type}, {1, I32}});
        } else if (is("SET_ROWS") && is_column(node) && a.n_element() == 1) {
            return instruction(Op::SET_ROWS, node, {{2, F32}, {1, I32}, {0, F32}});
        } else if (is("ARGSORT") && is_of_row && node.op_params[0] == DESCENDING) {
            return of_floats(Op::ARGSORT, 1);
        } else if (is("ARGMAX") && is_of_row) {
            return of_floats(Op::ARGMAX);
        } else if (is("CPY") && node.type == I32 && b == &node) {
            return of_floats(Op::TO_I32);
        } else if (!gives_floats) {
            return std::nullopt;
        } else if (is("SOFT_MAX") && is_of_row && float_parameter(node, 0) == 1) {
            return of_floats(Op::SOFT_MAX, 1);
        } else if (is("CUMSUM") && is_of_row) {
            return of_floats(Op::CUMSUM);
        } else if (is("SUM") || is("LOG")) {
            return of_floats(is("SUM") ? Op::SUM : Op::LOG);
        } else if (is("SCALE") || is("CLAMP")) {
            return of_floats(is("SCALE") ? Op::SCALE : Op::CLAMP, 2);
        } else if (is("STEP")) {
            return of_floats(Op::STEP, 1);
        } else if (is("ADD") || is("SUB")) {
            const bool fits = b && (b->n_element() == 1 || sizes_of(*b) == sizes_of(a));
            return fits ? instruction(is("ADD") ? Op::ADD : Op::SUB, node, {{0, F32}, {1, F32}}) : std::nullopt;
        }
        return std::nullopt;
    }

    bool gathers_kept_logits(const Tensor & node) {
        return nodes.is(node, "GET_ROWS") && has_only(node, 2, 0) && node.type == F32 && is_column(*node.src[0]) &&
               &nodes.base(*node.src[0]) == &nodes.base(logits) && is_reshape_of(*node.src[0], logits) &&
               register_of(node.src[1], I32) == KEPT_IDS;
    }

    bool add(int position) {
        const Tensor & node = nodes[position];
        Program & program = match.program;
        if (!node.src[0] || !is_whole(node) || (node.view_src && !find(node))) {
            return false;
        }
        if (gathers_kept_logits(node)) {
            assign(position, KEPT_LOGITS);
            return true;
        }
        const std::optional<Instruction> made = translate(node);
        if (!made || FIRST_COMPUTED + program.n_instruction == N_REGISTER) {
            return false;
        }
        scalar = made->b == SCALAR ? node.src[1] : scalar;
        assign(position, FIRST_COMPUTED + program.n_instruction);
        program.instructions[program.n_instruction++] = *made;
        return true;
    }

    std::vector<const Tensor *> at(const std::vector<int> & positions) const {
        std::vector<const Tensor *> found;
        for (const int position : positions) {
            found.push_back(&nodes[position]);
        }
        return found;
    }

    void read_inputs(int position) {
        const std::vector<int> bias = bias_before(nodes, position);
        std::vector<const Tensor *> with_bias = at(bias);
        with_bias.insert(with_bias.end(), members.begin(), members.end());
        const bool has_bias = !bias.empty() && &nodes.base(logits) == &nodes[bias.back()] &&
                              is_reshape_of(logits, nodes[bias.back()]) && nodes.are_private(at(bias), with_bias);
        first = has_bias ? bias.front() : position;
        const auto read = [&](const Tensor & tensor) {
            match.claim.reads(nodes.range(tensor), {first, last}, {READING, READING});
            return floats(tensor);
        };
        match.row.logits = read(has_bias ? *nodes[bias.back()].src[0] : logits);
        match.row.scalar = scalar ? read(*scalar) : nullptr;
        if (has_bias) {
            const Tensor & scatter = nodes[bias[1]];
            match.claim.add_nodes(bias, -1);
            match.program.n_bias = narrow(scatter.src[1]->ne[0]);
            match.row.biases = read(*scatter.src[0]);
            match.row.bias_ids = reinterpret_cast<const int32_t *>(read(*scatter.src[1]));
        }
    }

    void write_results() {
        Program & program = match.program;
        for (const Value & value : values) {
            const bool is_private = nodes.are_private(at(value.positions), members);
            for (const int position : value.positions) {
                is_private ? match.claim.add_intermediate(position) : match.claim.add_result(position);
            }
            if (!is_private) {
                expect(program.n_result < MOST_RESULTS, "too many of its nodes are read by others");
                match.claim.writes(nodes.range(*value.owner), {first, last}, {WRITING, WRITING});
                match.row.results[program.n_result] = value.owner->data;
                program.results[program.n_result++] = {value.held_in, uint8_t(value.owner->n_element())};
            }
        }
    }

    const Nodes & nodes;
    const Tensor &top, &logits;
    const Tensor * scalar = nullptr;
    std::vector<Value> values;
    std::vector<const Tensor *> members;
    int first = 0, last = 0; // positions
};

} // namespace

Match match_chain(const Nodes & nodes, int position) { return Reader(nodes, position).match; }

} // namespace ssd::sampler
