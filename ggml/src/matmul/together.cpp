// Plans products that share their launches, or run side by side. Pure.

#include "matmul/plan.h"
#include "runtime/scratch.h"

namespace ssd::matmul {
namespace {

// What an H100 reads in the 3 microseconds that a dependent launch costs.
constexpr int64_t LAUNCH_BYTES = 7'500'000;

// A matvec's part of a launch.
struct Share {
    const Problem * problem;
    matvec::Layout layout;

    // Bytes stand for time. Exact weights need no decoding, and experts that a block chooses are not fetched early.
    int64_t row_bytes() const {
        const int64_t bytes = layout.n_segment * problem->weights.row_bytes * (1 + problem->is_paired());
        return layout.is_exact ? bytes / 2 : problem->routing.logits ? bytes * 3 / 2 : bytes;
    }
    int64_t bytes() const { return row_bytes() * problem->weights.n_row * layout.n_output; }
    int64_t block_bytes() const { return row_bytes() * ceil_div(problem->weights.n_row, layout.n_block); }
    bool can_grow(int n_free) const {
        return layout.n_output <= n_free && layout.n_block < ceil_div(problem->weights.n_row, matvec::PASS_ROWS);
    }

    bool resize(int n_block, const Card & card) {
        const std::optional<matvec::Layout> resized = matvec::lay_out(*problem, layout.n_segment, n_block, card);
        layout = resized.value_or(layout);
        return resized.has_value();
    }
};

// Shares one wave of blocks, so that the block with the most bytes has few. Empty where launches of their own would be
// faster.
std::vector<Share> share_a_wave(std::vector<Share> shares, const Card & card) {
    const int wave = matvec::wave(shares[0].problem->n_token(), card);
    int n_free = wave;
    int64_t bytes = 0;
    for (Share & share : shares) {
        if (!share.resize(1, card) || (share.problem->epilogue.is_summed && share.layout.n_segment == 1)) {
            return {};
        }
        n_free -= share.layout.n_block * share.layout.n_output;
        bytes += share.bytes();
    }
    const auto slowest = [&](auto is_eligible) {
        Share * found = nullptr;
        for (Share & share : shares) {
            found = is_eligible(share) && (!found || share.block_bytes() > found->block_bytes()) ? &share : found;
        }
        return found;
    };
    while (Share * const share = slowest([&](const Share & each) { return each.can_grow(n_free); })) {
        ++share->layout.n_block;
        n_free -= share->layout.n_output;
    }
    const int64_t most_bytes = slowest([](const Share &) { return true; })->block_bytes();
    if (n_free < 0 || most_bytes * wave > bytes + LAUNCH_BYTES * int64_t(shares.size() - 1)) {
        return {};
    }
    for (Share & share : shares) {
        if (!share.resize(share.layout.n_block, card)) {
            return {};
        }
    }
    return shares;
}

// From `first` on, as many as gain by it. Returns how many.
size_t join_matvecs(const std::vector<Problem> & problems, std::vector<Plan> & plans, size_t first, const Card & card) {
    std::vector<Share> wanted;
    for (size_t i = first; i < lesser(problems.size(), first + MOST_PARTS); ++i) {
        wanted.push_back({&problems[i], std::get<matvec::Layout>(plans[i].layout)});
    }
    for (; wanted.size() > 1; wanted.pop_back()) {
        const std::vector<Share> shares = share_a_wave(wanted, card);
        int n_block = 0;
        for (size_t i = 0; i < shares.size(); ++i) {
            plans[first + i].layout = shares[i].layout;
            plans[first + i].joins = i > 0;
            n_block += shares[i].layout.all_blocks();
        }
        if (!shares.empty()) {
            plans[first].link = Link::for_blocks(card, problems[first].n_token(), n_block);
            break;
        }
    }
    return wanted.size();
}

// Each gets partials of its own, and operands of its own unless it has the activations of the one before.
void join_split_ks(const std::vector<Problem> & problems, std::vector<Plan> & plans) {
    int64_t end = 0, operands = 0;
    for (size_t i = 0; i < problems.size(); ++i) {
        auto & l = std::get<split_k::Layout>(plans[i].layout);
        const int64_t partial_bytes = plans[i].scratch_bytes - SCRATCH_ALIGNMENT - l.partials;
        if (i == 0 || problems[i].activations.data != problems[i - 1].activations.data) {
            operands = end;
            end += l.partials;
        }
        l.token_scales += operands;
        l.activations += operands;
        l.partials = end;
        end += partial_bytes;
        l.leads = i == 0 && problems.size() > 1;
        l.follows = plans[i].joins = i > 0;
        plans[i].scratch_bytes = end + SCRATCH_ALIGNMENT;
    }
}

// The two take halves of the flags and of the room for partials.
bool put_side_by_side(const Problem * problems, Plan * plans) {
    constexpr double LATE_START = 3;   // microseconds, as the second is launched only once the first has its operands
    constexpr double MOST_SHARE = 0.8; // of their time apart. The costs are too rough to promise a smaller gain.
    if (plans[0].path != Path::WGMMA || plans[1].path != Path::WGMMA) {
        return false;
    }
    gemm::Layout &first = std::get<gemm::Layout>(plans[0].layout), &second = std::get<gemm::Layout>(plans[1].layout);
    const int half = first.n_processor / (2 * gemm::CLUSTER) * gemm::CLUSTER, n_token = problems[0].n_token();
    const auto time = [&](int i, int n_own) {
        return gemm::tile(Path::WGMMA, problems[i].weights.n_row, problems[i].weights.n_column, n_token, n_own).time;
    };
    if (half == 0 || first.slab_tokens < n_token || first.slab_rows < problems[0].weights.n_row ||
        second.slab_rows < problems[1].weights.n_row ||
        greater(time(0, half), time(1, half)) + LATE_START >
            MOST_SHARE * (time(0, first.n_own) + time(1, second.n_own))) {
        return false;
    }
    first.n_own = second.n_own = half;
    second.flags += half * gemm::CONSUMER_WARPS * 4;
    second.workspace += int64_t(half) * gemm::PARTIAL_BYTES;
    return first.leads = second.follows = plans[1].joins = true;
}

// For the paths on which up to MOST_PARTS products are one launch.
template <class Layout>
std::vector<Plan> plan_launches(const std::vector<Problem> & problems, const Card & card,
                                std::vector<Layout> (*lay_out)(const std::vector<Problem> &, const Card &)) {
    std::vector<Plan> plans;
    for (auto first = problems.begin(); first != problems.end(); first = problems.begin() + plans.size()) {
        const std::vector<Problem> parts(first, first + lesser<int64_t>(problems.end() - first, MOST_PARTS));
        for (Plan & plan : plans_of(lay_out(parts, card), first->n_token(), card)) {
            plan.scratch_bytes = greater(plan.scratch_bytes, plans.empty() ? 0 : plans.back().scratch_bytes);
            plans.push_back(plan);
        }
    }
    return plans;
}

} // namespace

// From the last on, as models put their narrow products there.
std::vector<Plan> plan_side_by_side(const std::vector<Problem> & problems, std::vector<Plan> plans) {
    for (int first = int(plans.size()) - 2; first >= 0;) {
        first -= put_side_by_side(&problems[first], &plans[first]) ? 2 : 1;
    }
    return plans;
}

std::vector<Plan> plans_of(const std::vector<few::Layout> & layouts, int n_token, const Card & card) {
    int n_block = 0;
    for (const few::Layout & l : layouts) {
        n_block += l.n_block();
    }
    std::vector<Plan> plans;
    for (const few::Layout & l : layouts) {
        const int64_t bytes = l.scratch_bytes() ? l.scratch + l.scratch_bytes() + SCRATCH_ALIGNMENT : 0;
        plans.push_back(
            {Path::FEW, Encoding::NONE, n_token, bytes, Link::for_each_sm(card, n_block), l, !plans.empty()});
    }
    return plans;
}

std::vector<Plan> plans_of(const std::vector<batch::Layout> & layouts, int n_token, const Card & card) {
    std::vector<Plan> plans;
    for (const batch::Layout & l : layouts) {
        const Encoding encoding = l.operands[1] ? Encoding::F16_INTERLEAVED : Encoding::F16_PANELS;
        plans.push_back({Path::BATCH, encoding, n_token, l.scratch_end() + SCRATCH_ALIGNMENT, Link::of_any_size(card),
                         l, !plans.empty()});
    }
    return plans;
}

std::vector<Plan> plan_together(const std::vector<Problem> & problems, Path path, const Card & card) {
    if (path == Path::FEW || path == Path::BATCH) {
        return path == Path::FEW ? plan_launches(problems, card, few::lay_out)
                                 : plan_launches(problems, card, batch::lay_out);
    }
    std::vector<Plan> plans;
    for (const Problem & problem : problems) {
        plans.push_back(plan(problem, Regime::GENERATION, path_name(path), card));
    }
    if (path == Path::SPLIT_K) {
        join_split_ks(problems, plans);
    }
    for (size_t first = 0; path == Path::MATVEC && first < problems.size();) {
        first += join_matvecs(problems, plans, first, card);
    }
    return plans;
}

} // namespace ssd::matmul
