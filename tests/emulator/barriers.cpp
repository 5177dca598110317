#include "barriers.h"

#include <map>
#include <utility>

namespace emulator {
namespace {

struct Barrier {
    int n_arrival, n_missing;
    int missing_bytes = 0, phase = 0;
    std::vector<std::pair<int, std::function<void()>>> transfers = {};

    void end_phase_if_complete() {
        if (n_missing == 0 && missing_bytes == 0) {
            n_missing = n_arrival;
            ++phase;
        }
    }
};

struct Named {
    int n_present, phase;
};

std::map<uint32_t, Barrier> barriers;
std::map<int, Named> named;

uint32_t key_of(uint32_t address) { return address ^ own_rank() << 24; }

Barrier & barrier_at(uint32_t address) {
    const auto found = barriers.find(key_of(address));
    expect(found != barriers.end(), "a barrier was not initialised");
    return found->second;
}

} // namespace

void init_barrier(uint32_t barrier, int n_arrival) {
    shared_piece(barrier % 16 == 8 ? barrier - 8 : barrier);
    barriers[key_of(barrier)] = {n_arrival, n_arrival};
}

void arrive(uint32_t barrier, int expected_bytes) {
    Barrier & b = barrier_at(barrier);
    expect(b.n_missing-- > 0, "a barrier's phase got too many arrivals");
    b.missing_bytes += expected_bytes;
    b.end_phase_if_complete();
}

void expect_bytes(uint32_t barrier, int bytes) { barrier_at(barrier).missing_bytes += bytes; }

void await_phase(uint32_t barrier, int parity) {
    await([&b = barrier_at(barrier), parity] {
        while (b.phase % 2 == parity && !b.transfers.empty()) {
            b.transfers.back().second();
            b.missing_bytes -= b.transfers.back().first;
            b.transfers.pop_back();
            b.end_phase_if_complete();
        }
        return b.phase % 2 != parity;
    });
}

void start_transfer(uint32_t barrier, int bytes, std::function<void()> copy) {
    barrier_at(barrier).transfers.emplace_back(bytes, std::move(copy));
}

void arrive_at_named(int name, int n_thread, bool waits) {
    expect(name > 0 && name < 16, "a named barrier is out of range");
    Named & b = named[key_of(name)];
    const int phase = b.phase;
    if (++b.n_present == n_thread) {
        b = {0, phase + 1};
    }
    await([&] { return !waits || b.phase != phase; });
}

void forget_barriers() {
    barriers.clear();
    named.clear();
}

void expect_barriers_at_rest() {
    for (const auto & [address, barrier] : barriers) {
        expect(barrier.transfers.empty(), "a block ended with TMA copies in flight");
    }
    for (const auto & [name, barrier] : named) {
        expect(barrier.n_present == 0, "a block ended with arrivals at a named barrier");
    }
}

} // namespace emulator
