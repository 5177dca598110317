// What to pin and what to fetch ahead, and how much of the card that may take. These are pure functions.

#pragma once

#include <cstdint>

namespace ssd::uploads {

constexpr int64_t MIB = 1 << 20, GIB = 1 << 30;

// The machine's, or its container's where that is less.
struct Memory {
    int64_t total;
    int64_t available; // with the pages of files, pinned or not
};

enum class Method {
    PIN,   // the card reads the file's own pages
    STAGE, // threads copy the bytes to a small pinned ring first
    HOST,  // llama.cpp copies them as it does alone
};

// The counter of the bytes that go that way.
constexpr const char * counter_of(Method method) {
    return method == Method::PIN ? "pinned_bytes" : method == Method::STAGE ? "staged_bytes" : "host_bytes";
}

// For all the mapped weights that the host uploads. Those that are pinned stay so on half the reserve.
Method method_for(int64_t mapped_bytes, const Memory & memory, bool is_pinned);

// Whether staging has by now saved more time than pinning a buffer will take.
bool repays_pinning(int64_t moved_bytes, int64_t buffer_bytes);

// The bytes that a pass may pin on account of one of its tensors, and still be faster than the host's would be.
int64_t pinning_allowance(int64_t tensor_bytes, double tokens_of_expert);

// The card keeps page tables for pinned memory.
bool card_can_map(int64_t buffer_bytes, int64_t free_bytes);

// A smaller tensor is neither staged nor fetched ahead. The host copies it sooner than a thread wakes.
constexpr int64_t LEAST_TENSOR_BYTES = 128 << 10;

// With fewer tokens for each expert, which of them a batch uses is too much a matter of chance.
constexpr double LEAST_TOKENS_OF_EXPERT = 16;

// Whether to fetch all of a tensor before the host says which parts it needs. Last time it left `unused_share` out.
bool is_worth_fetching(double tokens_of_expert, double unused_share);

// The host allocates as it computes, and aborts if it cannot. On a card with this much free, that is taken to be safe
// even for a graph whose needs are not known yet.
constexpr int64_t ROOMY_BYTES = 4 * GIB;

// The size that a window of `present` bytes should have, with `free_bytes` beside it. `is_rehearsed` says that the host
// has run a batch this large, and so already holds what it needs for one.
int64_t window_bytes(int64_t present, int64_t free_bytes, int64_t limit, bool is_rehearsed);

// Of each of a window's slots.
int64_t slot_bytes(int64_t window_bytes);

int staging_threads(int n_cpu);

} // namespace ssd::uploads
