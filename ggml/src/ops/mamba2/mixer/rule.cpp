// The rule for a whole Mamba-2 mixer: everything between its input and output projections.
//
// A mixer runs as a scan, which has the convolution and the gate folded in, and a finish. Other layers' nodes lie
// between its own, so the rule looks for a schedule whose claim the core accepts.

#include "ops/mamba2/mixer/rule.h"

#include "graph/tuned.h"
#include "ops/mamba2/mixer/pattern.h"
#include "ops/mamba2/proofs.h"
#include "ops/mamba2/scan/cpu/scan.h"
#include "ops/mamba2/scan/rule.h"
#include "recurrent/kernels.h"
#include "runtime/settings.h"

#include <utility>

namespace ssd::mixer {
namespace {

bool is_wanted() {
    static const bool on = read_choice("GGML_SSD_MIXER", {"1", "0"}) == "1";
    return on;
}

// Who puts the states in the cache.
enum class StateRoute { SCAN, FINISH, HOST };

// The history and its slots are read before anything but the next history is written.
enum Phase { STAGING, SCANNING, FINISHING };

struct Schedule {
    StateRoute route;
    int finish_position;
    const Tensor * y; // the member whose memory holds the gated y until the finish
};

// On a GPU the scan's own kernels stage the history.
struct StagingStep {
    ScanProblem problem;

    void run(const Resources & r) const { cpu::start_mixer(problem, r.scratch, r.thread, r.n_thread); }
};

struct FinishStep {
    FinishProblem problem;

    void run(const Resources & r) const {
        r.ordinal < 0 ? cpu::finish_mixer(problem, r.thread, r.n_thread)
                      : cuda::finish_mixer(problem, r.ordinal, r.stream);
    }
};

class Planner {
  public:
    Planner(const Survey & survey, int position)
        : survey(survey), nodes(survey.nodes), m(nodes, position), at_scan(position), at_last(m.last_position()) {}

    // Left open, it saves a pass over y.
    static Offer offer(std::shared_ptr<const Planner> self) {
        const auto open = [self](int) {
            const Schedule schedule = self->find_schedule(true);
            return OpenTake{self->take(schedule, true), self->m.before_norm(*schedule.y)};
        };
        return {self->m.output, self->at_last, self->m.finish.weights && self->m.can_leave_norm(), open,
                [self] { return self->take(self->find_schedule(false), false); }};
    }

  private:
    // The first is the cheapest: no copy of the states, one cut, and the norm in place.
    Schedule find_schedule(bool must_finish_last) const {
        const char * reason = nullptr;
        for (const StateRoute route : {StateRoute::SCAN, StateRoute::FINISH, StateRoute::HOST}) {
            for (const int finish_position : {must_finish_last ? at_last : at_scan, at_last}) {
                for (const Tensor * y : {m.output, m.scan, m.z_copy, m.sum, m.skip, m.active}) {
                    const Schedule schedule{route, finish_position, y};
                    const char * obstacle =
                        is_aligned(y->data, 16) ? survey.obstacle(claim(schedule, false)) : UNALIGNED_ROWS;
                    if (!obstacle) {
                        return schedule;
                    }
                    reason = reason ? reason : obstacle;
                }
            }
        }
        throw Mismatch(reason);
    }

    // One sequence reads each part of its state before it writes that part of any row. Several may cross.
    bool can_scan_in_place() const {
        const ScanProblem & p = m.problem;
        const int64_t row = p.n_head * p.head_state_size();
        return p.n_seq == 1 && (m.finish.cache - p.state_in) % row == 0 && m.finish.cache_stride_snapshot % row == 0;
    }

    // Returns the number of the access to the first states.
    int claim_inputs(Claim & claim, int at_finish) const {
        int first_states = -1;
        for (const Tensor * member : m.members) {
            for (const Tensor * input : member->src) {
                if (m.is_input(member, input)) {
                    const bool in_finish = member == m.output && m.finish.weights;
                    const bool is_staged = input == m.window->src[0] || member == m.history_store;
                    const int access = claim.reads(nodes.range(*input),
                                                   Span::of({m.position_of(member), in_finish ? at_finish : at_scan}),
                                                   {STAGING, is_staged   ? STAGING
                                                             : in_finish ? FINISHING
                                                                         : SCANNING});
                    first_states = input == m.scan->src[scan::STATE] ? access : first_states;
                }
            }
        }
        return first_states;
    }

    Claim claim(const Schedule & s, bool leaves_norm) const {
        Claim claim;
        for (const Tensor * member : m.members) {
            if (s.route == StateRoute::HOST && member == m.state_store) {
                continue;
            }
            const bool is_result =
                member == m.history_store || member == m.state_store || (member == m.output && !leaves_norm);
            is_result ? claim.add_result(m.position_of(member)) : claim.add_intermediate(m.position_of(member));
        }

        const int at_finish = s.finish_position, at_store = m.position_of(m.state_store);
        const int first_states = claim_inputs(claim, at_finish);
        claim.writes(nodes.range(*m.history_store), Span::of({at_scan, m.position_of(m.history_store)}),
                     {STAGING, LAST_PHASE});

        const Range output = nodes.range(*m.output), cache = nodes.range(*m.state_store);
        const int y = claim.writes({s.y->data, s.y->data + (output.end - output.begin)},
                                   Span::of({at_scan, at_finish, m.position_of(s.y)}), {SCANNING, FINISHING});
        claim.writes(output, Span::of({at_finish, m.position_of(m.output)}), {FINISHING, FINISHING},
                     s.y->data == output.begin ? y : -1);

        const Range states{m.state_store->src[0]->data, nodes.range(*m.scan).end};
        if (s.route == StateRoute::SCAN) {
            claim.writes(cache, {at_scan, at_store}, {SCANNING, LAST_PHASE}, can_scan_in_place() ? first_states : -1);
        } else if (s.route == StateRoute::FINISH) {
            claim.writes(states, {at_scan, at_finish}, {SCANNING, FINISHING});
            claim.writes(cache, Span::of({at_finish, at_store}), {FINISHING, LAST_PHASE});
        } else {
            claim.writes(states, {at_scan, at_scan}, {SCANNING, SCANNING});
            claim.left_to_host.push_back(at_store);
        }
        return claim;
    }

    Take take(const Schedule & schedule, bool leaves_norm) const {
        ScanProblem problem = m.problem;
        FinishProblem finish = m.finish;
        problem.y.data = schedule.y->data;
        finish.in = floats(*schedule.y);
        if (schedule.route == StateRoute::SCAN) {
            problem.state_out = finish.cache;
            problem.stride_snapshot = finish.cache_stride_snapshot;
        }
        if (schedule.route != StateRoute::FINISH) {
            finish.n_snapshot = 0;
        }
        if (leaves_norm || (!finish.weights && finish.in == finish.out)) {
            finish.n_row = 0;
        }

        Take take = scan::plan_take(problem, at_scan, survey.target);
        take.claim = claim(schedule, leaves_norm);
        take.counts.push_back({"mixer", take.counts.front().path, std::exchange(take.counts.front().plan, "")});
        if (!survey.target.is_gpu()) {
            take.steps.emplace(take.steps.begin(), at_scan, StagingStep{problem});
        }
        if (finish.n_row > 0 || finish.n_snapshot > 0) {
            prove(survey.target, finish);
            take.steps.emplace_back(schedule.finish_position, FinishStep{finish});
        }
        if (settings().log) {
            constexpr const char * STORERS[] = {"the scan", "the finish", "the host"};
            take.counts.back().plan += std::string("; ") + STORERS[int(schedule.route)] + " stores the states";
        }
        return take;
    }

    const Survey & survey;
    const Nodes & nodes;
    const Pattern m;
    const int at_scan, at_last;
};

// A scan that is left to the host is counted once, by its own rule.
Verdict examine(const Survey & survey, int position) {
    if (scan::obstacle(survey.nodes[position])) {
        return {};
    }
    if (!is_wanted()) {
        return "GGML_SSD_MIXER is 0";
    }
    if (scan::is_slower(survey.target, "mixer", survey.nodes[position])) {
        return FOUND_SLOWER;
    }
    return Planner::offer(std::make_shared<Planner>(survey, position));
}

} // namespace

bool is_on() { return is_wanted() && scan::is_on(); }

extern const Rule RULE{
    "mixer",
    true,
    {"SSM_SCAN", "SSM_CONV", "CONCAT", "CONT", "CPY", "ADD", "MUL", "UNARY", "GLU"},
    examine,
    [] { return json::Members{{"mixer", json::boolean(is_wanted())}}; },
    is_on,
};

} // namespace ssd::mixer
