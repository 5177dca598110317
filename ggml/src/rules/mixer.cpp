// A mixer runs as a scan, which has the convolution and the gate folded in, and a finish. The host's allocator reuses
// memory as if nodes ran one by one, and other layers' nodes lie between the mixer's. So the rule looks for a schedule
// under which no read or write passes another that touches the same bytes.

#include "rules/mixer.h"

#include "common/settings.h"
#include "cpu/mixer.h"
#include "cuda/cuda.h"
#include "rules/mixer_pattern.h"
#include "rules/scan.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace ssd::rules {
namespace {

// Who puts the states in the cache.
enum class StateRoute { SCAN, FINISH, HOST };

struct Schedule {
    StateRoute route;
    int finish_position;
    const Tensor * y; // the member whose memory holds the gated y until the finish
};

class Scheduler {
  public:
    Scheduler(const Nodes & nodes, const MixerPattern & mixer, int position)
        : nodes(nodes), m(mixer), at_scan(position) {
        for (const Tensor * member : m.members) {
            positions.push_back(where(member));
        }
        std::sort(positions.begin(), positions.end());
    }

    // The first is the cheapest: no copy of the states, one cut, and the norm in place.
    std::optional<Schedule> find(bool must_finish_last) const {
        for (const StateRoute route : {StateRoute::SCAN, StateRoute::FINISH, StateRoute::HOST}) {
            for (const int finish_position : {must_finish_last ? positions.back() : at_scan, positions.back()}) {
                for (const Tensor * y : {m.output, m.scan, m.z_copy, m.sum, m.skip, m.active}) {
                    if (const Schedule schedule{route, finish_position, y}; is_safe(schedule)) {
                        return schedule;
                    }
                }
            }
        }
        return std::nullopt;
    }

    std::vector<int> taken_positions(const Schedule & schedule) const {
        std::vector<int> taken = positions;
        if (schedule.route == StateRoute::HOST) {
            taken.erase(std::find(taken.begin(), taken.end(), where(m.state_store)));
        }
        return taken;
    }

  private:
    int where(const Tensor * member) const { return nodes.position_of(*member, at_scan); }

    // Whether the host's nodes from the least to the greatest of `span` leave `range` alone. They may read it unless
    // we write it.
    bool is_undisturbed(const Schedule & s, const Range & range, bool written, std::initializer_list<int> span) const {
        for (int i = std::min(span); i <= std::max(span); ++i) {
            const Tensor & node = nodes[i];
            const bool is_ours = std::binary_search(positions.begin(), positions.end(), i) &&
                                 !(s.route == StateRoute::HOST && &node == m.state_store);
            if (is_ours || !nodes.does_work(node)) {
                continue;
            }
            const auto touches = [&](const Tensor * tensor) { return tensor && nodes.range(*tensor).overlaps(range); };
            if (touches(&node) || (written && std::any_of(std::begin(node.src), std::end(node.src), touches))) {
                return false;
            }
        }
        return true;
    }

    // One sequence reads each part of its state before it writes that part of any row. Several may cross.
    bool can_scan_into_cache() const {
        const ScanProblem & p = m.problem;
        const int64_t row = p.n_head * p.head_state_size();
        return !nodes.range(*m.state_store).overlaps(nodes.range(*m.scan->src[SCAN_STATE])) ||
               (p.n_seq == 1 && (m.finish.cache - p.state_in) % row == 0 && m.finish.cache_stride_snapshot % row == 0);
    }

    bool is_safe(const Schedule & s) const {
        const Range output = nodes.range(*m.output), cache = nodes.range(*m.state_store);
        const Range next_history = nodes.range(*m.history_store);
        const Range y{s.y->data, s.y->data + (output.end - output.begin)};
        const bool direct = s.route == StateRoute::SCAN;
        const Range states = direct ? cache : Range{m.state_store->src[0]->data, nodes.range(*m.scan).end};
        const int at_finish = s.finish_position, at_store = where(m.state_store);

        if (!is_aligned(y.begin, 16) || y.overlaps(states) || y.overlaps(next_history) ||
            states.overlaps(next_history) || (y.begin != output.begin && y.overlaps(output)) ||
            output.overlaps(cache) || output.overlaps(next_history) ||
            !is_undisturbed(s, y, true, {at_scan, at_finish, where(s.y)}) ||
            !is_undisturbed(s, output, true, {at_finish, where(m.output)}) ||
            !is_undisturbed(s, next_history, true, {at_scan, where(m.history_store)})) {
            return false;
        }
        if (direct && !(can_scan_into_cache() && is_undisturbed(s, cache, true, {at_scan, at_store}))) {
            return false;
        }
        if (s.route == StateRoute::FINISH &&
            (states.overlaps(output) || !is_undisturbed(s, states, false, {at_scan, at_finish}) ||
             !is_undisturbed(s, cache, true, {at_finish, at_store}))) {
            return false;
        }

        for (const Tensor * member : m.members) {
            for (const Tensor * input : member->src) {
                if (!input || is_member(nodes.base(*input)) || is_destination(member, input)) {
                    continue;
                }
                const Range range = nodes.range(*input);
                const bool in_finish = member == m.output && m.finish.weights;
                // The history and its slots are read before anything but the next history is written.
                const bool is_staged = input == m.window->src[0] || member == m.history_store;
                const bool is_first_state = input == m.scan->src[SCAN_STATE];
                if (!is_undisturbed(s, range, false, {where(member), in_finish ? at_finish : at_scan}) ||
                    range.overlaps(next_history) || (in_finish && range.overlaps(output)) ||
                    (!is_staged && (range.overlaps(y) || (range.overlaps(states) && !(direct && is_first_state))))) {
                    return false;
                }
            }
        }
        return true;
    }

    bool is_member(const Tensor & node) const { return std::count(m.members.begin(), m.members.end(), &node); }

    // A store has its destination as an operand too.
    bool is_destination(const Tensor * member, const Tensor * operand) const {
        return (member == m.history_store || member == m.state_store) && operand->data == member->data;
    }

    const Nodes & nodes;
    const MixerPattern & m;
    int at_scan;
    std::vector<int> positions;
};

} // namespace

Take take_mixer(const Nodes & nodes, int position, int first_free, Target & target, Activations * handed) {
    expect(settings().mixer, "GGML_SSD_MIXER is 0");
    const MixerPattern mixer(nodes, position);
    const Scheduler scheduler(nodes, mixer, position);
    const std::optional<Schedule> schedule = scheduler.find(handed != nullptr);
    expect(schedule.has_value(), "other nodes use its memory while it runs");

    ScanProblem problem = mixer.problem;
    FinishProblem finish = mixer.finish;
    problem.y.data = schedule->y->data;
    finish.in = floats(*schedule->y);
    if (schedule->route == StateRoute::SCAN) {
        problem.state_out = finish.cache;
        problem.stride_snapshot = finish.cache_stride_snapshot;
    }
    if (schedule->route != StateRoute::FINISH) {
        finish.n_snapshot = 0;
    }
    if (handed) {
        const int row = finish.n_group * finish.length;
        expect(finish.weights && (finish.n_group == 1 || finish.length % NORM_SEGMENT == 0),
               "a projection cannot apply its norm");
        *handed = {
            finish.in,     row,           finish.n_row / finish.n_group, row, Activations::NORM, finish.weights, 0,
            finish.length, finish.epsilon};
    }
    if (handed || (!finish.weights && finish.in == finish.out)) {
        finish.n_row = 0;
    }

    Take take = plan_take(problem, position, target);
    take.counts.push_back({"mixer", take.counts.front().path, std::exchange(take.counts.front().plan, "")});
    take.positions = scheduler.taken_positions(*schedule);
    expect(take.positions.front() >= first_free, "its nodes are interleaved with another mixer's");
    if (finish.n_row > 0 || finish.n_snapshot > 0) {
        take.steps.push_back({schedule->finish_position, [finish](const Resources & r) {
                                  r.ordinal < 0 ? cpu::finish_mixer(finish, r.thread, r.n_thread)
                                                : cuda::finish_mixer(finish, r.ordinal, r.stream);
                              }});
    }
    if (settings().log) {
        constexpr const char * STORERS[] = {"the scan", "the finish", "the host"};
        take.counts.back().plan += std::string("; ") + STORERS[int(schedule->route)] + " stores the states";
    }
    return take;
}

} // namespace ssd::rules
