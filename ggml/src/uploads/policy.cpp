#include "uploads/policy.h"

#include <algorithm>

namespace ssd::uploads {
namespace {

constexpr int64_t REHEARSED_MARGIN = 256 * MIB; // for what still grows: with the cache's depth, or in other processes
constexpr int64_t SLACK = 64 * MIB;             // that a margin may lose before the window is made again
constexpr int64_t LEAST_WINDOW = 32 * MIB;

} // namespace

Method method_for(int64_t mapped_bytes, const Memory & memory, bool is_pinned) {
    const int64_t reserve = std::max(memory.total / 8, 4 * GIB) / (is_pinned ? 2 : 1);
    return mapped_bytes > memory.total                  ? Method::HOST
           : memory.available - mapped_bytes >= reserve ? Method::PIN
                                                        : Method::STAGE;
}

// Beside an H100, a gigabyte takes the host 128 ms, staging 26 and pinning 43.
bool repays_pinning(int64_t moved_bytes, int64_t buffer_bytes) { return 2 * moved_bytes >= buffer_bytes; }

// Few tokens use few of the experts, and so save little.
int64_t pinning_allowance(int64_t tensor_bytes, double tokens_of_expert) {
    return int64_t(2 * tensor_bytes * std::min(tokens_of_expert / 8, 1.0));
}

// An entry has 8 bytes for a page of 4096. This allows twice that.
bool card_can_map(int64_t buffer_bytes, int64_t free_bytes) { return free_bytes - buffer_bytes / 256 >= 128 * MIB; }

// Overlap saves the time of computing, which grows with the tokens, and costs that of copying what is not used.
bool is_worth_fetching(double tokens_of_expert, double unused_share) {
    return tokens_of_expert >= LEAST_TOKENS_OF_EXPERT && unused_share <= std::min(tokens_of_expert / 256, 0.3);
}

int64_t window_bytes(int64_t present, int64_t free_bytes, int64_t limit, bool is_rehearsed) {
    const int64_t spare = present + free_bytes - (is_rehearsed ? REHEARSED_MARGIN : ROOMY_BYTES);
    const int64_t best = std::min(limit, spare / MIB * MIB);
    if (present > 0 && present <= spare + SLACK && 2 * present > best && present < 2 * limit) {
        return present;
    }
    return best >= std::min(limit, LEAST_WINDOW) ? best : 0;
}

// The host's own copies to the card may wait for two slots.
int64_t slot_bytes(int64_t window_bytes) { return std::min(window_bytes / 8, 16 * MIB); }

// Beside an H100, 2, 4 and 8 threads move 14, 23 and 39 GB/s.
int staging_threads(int n_cpu) { return std::clamp(n_cpu / 2, 2, 8); }

} // namespace ssd::uploads
