#include "ops/delta_net/mixer.h"

namespace ssd::delta_net {
namespace {

std::optional<Gather> unless_needed(std::optional<Gather> gather) {
    return gather && !gather->is_needed ? std::move(gather) : std::nullopt;
}

const int32_t * ids_of(const Gather & gather) { return reinterpret_cast<const int32_t *>(gather.ids().data); }

} // namespace

Mixer::Mixer(const Nodes & nodes, int position, bool takes_copy)
    : Pattern(nodes, position, takes_copy),
      histories(unless_needed(gather_of(nodes, *this, *first_histories, position))),
      states(unless_needed(gather_of(nodes, *this, *node->src[STATE], position))) {
    const HistoryStore & store = problem.q.next_history;
    if (histories && states && !store.slots && (problem.n_seq == 1 || store.stride_seq == histories->cache().ne[0])) {
        const auto fill = [&](const Gather & gather, const float * stored) {
            const Tensor & cache = gather.cache();
            return fill_before(nodes, gather.position, floats(cache), cache.ne[0], stored, problem.n_seq);
        };
        history_fill = fill(*histories, store.data);
        state_fill = fill(*states, problem.state_out);
    }
}

std::vector<CacheWork> Mixer::choices() const {
    std::vector<CacheWork> all;
    if (history_fill && state_fill) {
        all.push_back({true, true, true});
    }
    if (histories || states) {
        all.push_back({histories.has_value(), states.has_value(), false});
    }
    all.push_back({false, false, false});
    return all;
}

Problem Mixer::problem_with(const CacheWork & work) const {
    Problem p = problem;
    if (work.gathers_histories) {
        for (Input * input : {&p.q, &p.k, &p.v}) {
            input->conv.history = floats(histories->cache()) + (input->conv.history - problem.q.conv.history);
            input->conv.history_stride_seq = histories->cache().ne[0];
        }
        p.history_ids = ids_of(*histories);
        p.n_history_row = int(histories->cache().ne[1]);
    }
    if (work.gathers_states) {
        p.state_in = floats(states->cache());
        p.ids = ids_of(*states);
        p.n_slot = int(states->cache().ne[1]);
        const int64_t size = states->cache().ne[0], offset = p.state_out - p.state_in;
        expect(offset >= 0 && offset % size == 0 && offset / size < p.n_slot && p.stride_snapshot % size == 0,
               "its states are not stored as rows of the cache that it reads");
    }
    if (work.takes_fills) {
        p.zero_history_row = history_fill->row;
        p.zero_state_row = state_fill->row;
    }
    return p;
}

// Calls visit(input, the node that reads it, that node's position) for all that the kernels read.
template <class Visit> void Mixer::for_inputs(const CacheWork & work, Visit visit) const {
    for (const Tensor * member : members) {
        for (const Tensor * input : member->src) {
            const bool is_gathered = work.gathers_histories && input && &nodes.base(*input) == histories->node;
            if (!is_input(member, input) || (is_gathered && member != windows[0])) {
                continue;
            }
            const Gather * const gather = is_gathered                                        ? &*histories
                                          : work.gathers_states && input == node->src[STATE] ? &*states
                                                                                             : nullptr;
            if (gather) {
                visit(gather->cache(), gather->node, gather->position);
                visit(gather->ids(), gather->node, gather->position);
            } else {
                visit(*input, member, position_of(member));
            }
        }
    }
}

std::pair<Claim, int> Mixer::claim(const CacheWork & work, Phase last_of_z) const {
    Claim claim;
    for (const Tensor * member : members) {
        if (is_store(member)) {
            claim.add_result(position_of(member));
        } else if (member != output) {
            claim.add_intermediate(position_of(member));
        }
    }
    if (work.gathers_histories) {
        histories->elide_in(claim);
    }
    if (work.gathers_states) {
        states->elide_in(claim);
    }
    Span of_history = until_last(history_store), of_states = until_last(state_store);
    for (const Tensor * store : history_stores) {
        of_history.first = lesser(of_history.first, position_of(store));
    }
    if (work.takes_fills) {
        claim.add_result(of_history.first = history_fill->position);
        claim.add_result(of_states.first = state_fill->position);
    }

    const int last = last_position();
    int history_cache = -1, state_cache = -1, z = -1;
    for_inputs(work, [&](const Tensor & input, const Tensor * reader, int at) {
        const Phase phase = reader == gate                                  ? last_of_z
                            : reader == weighted || reader == history_store ? NORMING
                                                                            : RECURRING;
        const int access = claim.reads(nodes.range(input), {at, last}, {RECURRING, phase});
        history_cache = histories && &input == &histories->cache() ? access : history_cache;
        state_cache = states && &input == &states->cache() ? access : state_cache;
        z = reader == gate ? access : z;
    });
    claim.writes({history_stores[0]->data, nodes.range(*history_store).end}, of_history, {RECURRING, LAST_PHASE},
                 history_cache);
    claim.writes(nodes.range(*state_store), of_states, {RECURRING, LAST_PHASE}, state_cache);
    return {std::move(claim), z};
}

bool Mixer::is_settled(const CacheWork & work) const {
    const Problem & p = problem;
    std::vector<const Tensor *> bases;
    for_inputs(work, [&](const Tensor & input, const Tensor * reader, int) {
        const float * const data = floats(input);
        const std::array fresh{p.q.data, p.k.data, p.v.data, p.g.data, p.beta.data};
        if (!std::count(fresh.begin(), fresh.end(), data) && reader != gate && reader != history_store) {
            bases.push_back(&nodes.base(input));
        }
    });
    return work.gathers_histories && work.gathers_states && are_settled(nodes, bases, last_position(), [&](int i) {
               return std::count(history_stores.begin(), history_stores.end(), &nodes[i]) || &nodes[i] == state_store ||
                      (work.takes_fills && (i == history_fill->position || i == state_fill->position));
           });
}

} // namespace ssd::delta_net
