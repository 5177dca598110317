// The rule for a whole Mamba-2 mixer of short sequences, with the host's gathers from its caches. It is one step, which
// a decode can replay.

#include "ops/mamba2/scan/rule.h"
#include "graph/patterns/gathers.h"
#include "graph/tuned.h"
#include "ops/mamba2/mixer/pattern.h"
#include "ops/mamba2/mixer/rule.h"
#include "ops/mamba2/proofs.h"
#include "ops/mamba2/short_mixer/kernels.h"
#include "runtime/settings.h"

namespace ssd::short_mixer {
namespace {

using namespace patterns;

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_SHORT_MIXER", {"auto", "on", "off"});
    return read;
}

bool is_on() { return setting() == "on" || (setting() == "auto" && mixer::is_on()); }

enum Phase { MIXING, COMMITTING, NORMING };

struct Schedule {
    int position; // of the step
    bool gathers_histories, norms_last;
    bool takes_fills;
    const Tensor * lone_output; // the member whose memory holds a lone mixer's result, or NULL
};

constexpr double SAVING = 15; // the host has a dozen launches

struct MixerStep {
    Problem problem;
    Plan plan;

    void run(const Resources & r) const { mix(problem, plan, r.scratch, r.ticket, r.ordinal, r.stream); }
};

class Planner {
  public:
    Planner(const Survey & survey, int position)
        : survey(survey), nodes(survey.nodes), m(nodes, position), at_scan(position),
          histories(gather_of(nodes, m, *m.window->src[0], position)),
          states(gather_after(nodes, m, m.problem.state_in, position)), fills(find_fills()) {}

    // Only a lone mixer is left open. Its result may lie in the memory of any of four members.
    static Offer offer(std::shared_ptr<const Planner> self) {
        const mixer::Pattern & m = self->m;
        const std::array places{m.output, m.scan, m.z_copy, m.active};
        const auto open = [self, places](int way) {
            expect(is_aligned(places[way]->data, 16), UNALIGNED_ROWS);
            return OpenTake{self->take(self->find_schedule(places[way])), self->m.before_norm(*places[way])};
        };
        const bool is_lone = m.problem.n_seq == 1 && self->in_place().has_one_token() && m.can_leave_norm();
        return {m.output, m.last_position(), is_lone ? int(places.size()) : 0, open,
                [self] { return self->take(self->find_schedule(nullptr)); }};
    }

  private:
    struct Fills {
        Fill history, state;
    };

    std::optional<Fills> find_fills() const {
        const Problem p{{}, m.problem, m.finish};
        const HistoryStore & store = m.problem.next_history;
        const int n_seq = m.problem.n_seq;
        if (!histories || store.slots || (n_seq > 1 && store.stride_seq != p.history_size())) {
            return std::nullopt;
        }
        const auto history =
            fill_before(nodes, histories->position, floats(histories->cache()), p.history_size(), store.data, n_seq);
        const auto state = fill_before(nodes, at_scan, m.problem.state_in, p.state_size(), m.finish.cache, n_seq);
        return history && state ? std::optional(Fills{*history, *state}) : std::nullopt;
    }

    Take take(const Schedule & schedule) const {
        Problem problem = in_place();
        if (schedule.gathers_histories) {
            problem.scan.conv.history = floats(histories->cache());
            problem.scan.conv.history_stride_seq = problem.history_size();
            problem.history_ids = reinterpret_cast<const int32_t *>(histories->ids().data);
            problem.n_history_row = int(histories->cache().ne[1]);
        }
        if (schedule.takes_fills) {
            problem.zero_history_row = fills->history.row;
            problem.zero_state_row = fills->state.row;
        }
        problem.norms_last = schedule.norms_last;
        problem.lone_output = schedule.lone_output ? floats(*schedule.lone_output) : nullptr;
        problem.is_settled = is_settled(schedule);
        const Plan chosen = plan(problem, survey.target.card());
        survey.target.require_scratch(chosen.scratch_bytes);
        prove(survey.target, problem);
        const Count count{"short_mixer", "recurrent", settings().log ? describe(problem, chosen) : ""};
        return {claim(schedule, problem.is_lone()),
                {{schedule.position, MixerStep{problem, chosen}}},
                {count},
                true,
                setting() == "on" ? INFINITY : SAVING};
    }

    Problem in_place() const {
        Problem problem{{}, m.problem, m.finish};
        const HistoryStore & store = m.problem.next_history;
        const int64_t size = problem.state_size(), offset = m.finish.cache - m.problem.state_in;
        expect(offset >= 0 && offset % size == 0 && m.finish.cache_stride_snapshot % size == 0,
               "its states are not stored as rows of the cache that it reads");
        expect(is_aligned(store.data, 16) &&
                   (problem.history_size() | store.stride_slot | (m.problem.n_seq > 1 ? store.stride_seq : 0)) % 4 == 0,
               UNALIGNED_ROWS);
        problem.n_history_row = m.problem.n_seq;
        problem.first_row = narrow(offset / size);
        problem.snapshot_rows = narrow(m.finish.cache_stride_snapshot / size);
        return problem;
    }

    // Where rows move, the states' gather must see the cache before the step, and its copy must come after. Where
    // other layers' nodes lie inside the mixer, its output may be free only at the end.
    Schedule find_schedule(const Tensor * lone_output) const {
        const char * reason = nullptr;
        for (const int position : {states && states->is_needed ? states->position + 1 : at_scan, m.last_position()}) {
            for (const bool gathers_histories : {histories && !histories->is_needed, false}) {
                const bool may_fill = fills && gathers_histories && !(states && states->is_needed);
                for (int choice = may_fill ? 0 : 2; choice < 4; ++choice) {
                    const Schedule schedule{position, gathers_histories, choice % 2 == 1, choice < 2, lone_output};
                    if (!(reason = survey.obstacle(claim(schedule, false)))) {
                        return schedule;
                    }
                }
            }
        }
        throw Mismatch(reason);
    }

    // Calls visit(input, the node that reads it) for all that the kernels read.
    template <class Visit> void for_inputs(const Schedule & s, Visit visit) const {
        if (s.gathers_histories) {
            visit(histories->cache(), histories->node);
            visit(histories->ids(), histories->node);
        }
        for (const Tensor * member : m.members) {
            for (const Tensor * input : member->src) {
                if (m.is_input(member, input) && !(s.gathers_histories && input == m.window->src[0])) {
                    visit(*input, member);
                }
            }
        }
    }

    bool is_taken_fill(const Schedule & s, int position) const {
        return s.takes_fills && (position == fills->history.position || position == fills->state.position);
    }

    bool is_settled(const Schedule & s) const {
        std::vector<const Tensor *> bases;
        for_inputs(s, [&](const Tensor & input, const Tensor * reader) {
            const bool is_row = reader == m.dt_copy || reader == m.z_copy || &input == m.window->src[1];
            if (!is_row && reader != m.history_store) {
                bases.push_back(&nodes.base(input));
            }
        });
        return are_settled(nodes, bases, s.position,
                           [&](int i) { return &nodes[i] == m.history_store || is_taken_fill(s, i); });
    }

    struct Caches {
        int states = -1, histories = -1; // the numbers of the accesses that read them
    };

    Caches claim_inputs(Claim & claim, const Schedule & s) const {
        Caches caches;
        for_inputs(s, [&](const Tensor & input, const Tensor * reader) {
            const bool is_gather = s.gathers_histories && reader == histories->node;
            const Phase last = reader == m.output ? NORMING : reader == m.history_store ? COMMITTING : MIXING;
            const int access = claim.reads(
                nodes.range(input), Span::of({is_gather ? histories->position : m.position_of(reader), s.position}),
                {MIXING, s.lone_output ? MIXING : last});
            caches.states = &input == m.scan->src[scan::STATE] ? access : caches.states;
            caches.histories = is_gather && &input == reader->src[0] ? access : caches.histories;
        });
        return caches;
    }

    Claim claim(const Schedule & s, bool leaves_output) const {
        Claim claim;
        for (const Tensor * member : m.members) {
            const bool is_result =
                member == m.history_store || member == m.state_store || (member == m.output && !leaves_output);
            is_result ? claim.add_result(m.position_of(member)) : claim.add_intermediate(m.position_of(member));
        }
        if (s.gathers_histories) {
            histories->elide_in(claim);
        }
        if (states && !states->is_needed) {
            states->elide_in(claim);
        }

        const Caches caches = claim_inputs(claim, s);
        const auto until = [&](const Tensor * member) {
            const Fill * const fill = !s.takes_fills              ? nullptr
                                      : member == m.state_store   ? &fills->state
                                      : member == m.history_store ? &fills->history
                                                                  : nullptr;
            return Span::of({s.position, m.position_of(member), fill ? fill->position : s.position});
        };
        if (s.takes_fills) {
            claim.add_result(fills->history.position);
            claim.add_result(fills->state.position);
        }
        const FinishProblem & f = m.finish;
        for (int k = 0; k < f.n_snapshot; ++k) { // rows that move lie between the snapshots
            const float * const rows = f.cache + k * f.cache_stride_snapshot;
            claim.writes({reinterpret_cast<const char *>(rows), reinterpret_cast<const char *>(rows + f.snapshot_size)},
                         until(m.state_store), {MIXING, LAST_PHASE}, caches.states);
        }
        if (m.problem.n_seq > 1) {
            claim.writes(nodes.range(*m.state_store->src[0]), until(m.scan), {MIXING, COMMITTING});
        }
        if (const Tensor * y = s.lone_output) {
            const Range output = nodes.range(*m.output);
            claim.writes(nodes.range(*m.history_store), until(m.history_store), {MIXING, LAST_PHASE}, caches.histories);
            claim.writes({y->data, y->data + (output.end - output.begin)},
                         Span::of({s.position, m.position_of(y), m.last_position()}), {MIXING, MIXING});
            return claim;
        }
        claim.writes(nodes.range(*m.history_store), until(m.history_store), {COMMITTING, LAST_PHASE});
        claim.writes(nodes.range(*m.output), until(m.output), {s.norms_last ? NORMING : COMMITTING, LAST_PHASE});
        return claim;
    }

    const Survey & survey;
    const Nodes & nodes;
    const mixer::Pattern m;
    const int at_scan;
    const std::optional<Gather> histories, states;
    const std::optional<Fills> fills;
};

// What is not of its kind gets its reason from the scan's rule.
Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (!is_on() || scan::unknown_kind(node) || node.src[scan::X]->ne[2] > MOST_TOKENS) {
        return {};
    }
    if (settings().host_forks_streams) {
        return FORKED_STREAMS;
    }
    if (setting() == "auto" && is_found_slower(survey.target, "short_mixer", node.src[scan::X]->ne[2])) {
        return FOUND_SLOWER;
    }
    return Planner::offer(std::make_shared<Planner>(survey, position));
}

} // namespace

extern const Rule RULE{
    "short_mixer", false,   {"SSM_SCAN", "SSM_CONV", "CONCAT", "CONT", "CPY", "ADD", "MUL", "UNARY", "GLU"},
    examine,       setting, is_on,
};

} // namespace ssd::short_mixer
