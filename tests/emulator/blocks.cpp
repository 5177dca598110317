// Runs a grid, one cluster of blocks at a time.

#include "barriers.h"
#include "emulator.h"

#include <algorithm>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <ucontext.h>
#include <utility>
#include <vector>

namespace ssd::cuda {
alignas(1024) thread_local char shared[emulator::MOST_RANKS * emulator::SHARED_BYTES]; // see block_shared()
}

namespace emulator {
namespace {

constexpr int STACK_BYTES = 64 * 1024, MAX_THREADS = 1024, PIECE_BYTES = 16;

enum class State { READY, AT_MEETING, AT_BARRIER, WAITING, ENDED };

struct Copy {
    char * to;
    const void * from;
    int bytes, group;
};

struct Fibre {
    jmp_buf place;
    std::unique_ptr<char[]> stack;
    State state;
    const std::function<bool()> * awaited;
    std::deque<Copy> copies;
    int n_group;
};

struct Meeting {
    void * operands[LANES];
    void (*step)(void * const *);
    int n_present;
};

Fibre fibres[MAX_THREADS];
jmp_buf scheduler;
Meeting meetings[MAX_THREADS / LANES];
const std::function<void()> * kernel;
int shared_bytes, n_fibre, running;
unsigned first_block; // of the cluster
bool some_flag, last_flag;
std::exception_ptr failure;

Fibre & own() { return fibres[running]; }

void turn_to(int fibre) {
    running = fibre;
    threadIdx = {fibre % blockDim.x, 0, 0};
    blockIdx.x = first_block + fibre / blockDim.x;
}

[[gnu::noinline]] void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) {
        _longjmp(to, 1);
    }
}

void pause_in(State state) {
    own().state = state;
    jump(own().place, scheduler);
}

void live() {
    for (;;) {
        pause_in(State::ENDED);
        try {
            (*kernel)();
            expect(own().copies.empty(), "a thread ended with copies in flight");
        } catch (const std::exception &) {
            failure = std::current_exception();
        }
    }
}

// ucontext only gives a fibre its stack: switching with it would cost a system call each time.
[[gnu::noinline]] void give_birth() {
    ucontext_t context;
    getcontext(&context);
    own().stack.reset(new char[STACK_BYTES]);
    context.uc_stack = {own().stack.get(), 0, STACK_BYTES};
    makecontext(&context, live, 0);
    if (!_setjmp(scheduler)) {
        setcontext(&context);
    }
}

// Until all its lanes wait for other warps or have ended. Returns whether any ran.
bool run_warp(int warp) {
    bool has_run = false;
    Fibre * const lanes = fibres + warp * LANES;
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (int lane = 0; lane < LANES; ++lane) {
            if (const Fibre & f = lanes[lane];
                f.state == State::READY || (f.state == State::WAITING && (*f.awaited)())) {
                turn_to(warp * LANES + lane);
                jump(scheduler, lanes[lane].place);
                has_run = has_moved = true;
            }
            if (failure) {
                std::rethrow_exception(failure);
            }
        }
    }
    return has_run;
}

int count(State state) {
    return std::count_if(fibres, fibres + n_fibre, [&](const Fibre & f) { return f.state == state; });
}

void run_cluster() {
    const int n_warp = n_fibre / LANES;
    for (int rank = 0; rank < n_rank(); ++rank) {
        std::memset(block_shared(rank), 0xff, shared_bytes);
    }
    forget_barriers();
    for (running = 0; running < n_fibre; ++running) {
        if (!own().stack) {
            give_birth();
        }
        own().state = State::READY;
    }
    for (bool is_alive = true; is_alive;) {
        for (bool has_run = true; std::exchange(has_run, false);) {
            // Clusters differ in which warp runs ahead.
            for (int i = 0; i < n_warp; ++i) {
                has_run |= run_warp(first_block / n_rank() % 2 ? n_warp - 1 - i : i);
            }
        }
        expect(count(State::WAITING) == 0, "the block is in a deadlock");
        expect(count(State::AT_MEETING) == 0, "only some lanes reached an instruction for the whole warp");
        last_flag = std::exchange(some_flag, false);
        const int n_waiting = count(State::AT_BARRIER);
        is_alive = n_waiting > 0;
        expect(!is_alive || n_waiting == n_fibre, "only some threads reached a barrier");
        std::for_each(fibres, fibres + n_waiting, [](Fibre & f) { f.state = State::READY; });
    }
    expect_barriers_at_rest();
}

} // namespace

void expect(bool holds, const char * otherwise) {
    if (!holds) {
        throw std::runtime_error(otherwise);
    }
}

void queue(const std::function<void()> & work) {
    if (capture) {
        capture->push_back(work);
    }
    work();
}

void launch(dim3 blocks, int cluster, int n_thread, int bytes, const std::function<void()> & body) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    expect(blocks.x > 0 && blocks.y > 0 && blocks.z == 1 && n_thread > 0 && n_thread * cluster <= MAX_THREADS &&
               cluster <= MOST_RANKS && blocks.x % cluster == 0 && n_thread % LANES == 0 && bytes <= SHARED_BYTES,
           "the launch has an invalid configuration");
    gridDim = blocks;
    blockDim = n_thread;
    n_fibre = n_thread * cluster;
    shared_bytes = bytes;
    kernel = &body;
    try {
        for (unsigned block = 0; block < blocks.x * blocks.y; block += cluster) {
            first_block = block % blocks.x;
            blockIdx = {first_block, block / blocks.x, 0};
            run_cluster();
        }
    } catch (const std::exception &) {
        for (Fibre & fibre : fibres) {
            fibre = {};
        }
        std::fill(std::begin(meetings), std::end(meetings), Meeting{});
        failure = nullptr;
        throw;
    }
}

int n_rank() { return n_fibre / blockDim.x; }
int own_rank() { return running / blockDim.x; }
int own_fibre() { return running; }

void sync_cluster() { pause_in(State::AT_BARRIER); }

bool sync_block(bool flag) {
    expect(n_rank() == 1, "a block's own barrier is not emulated in a cluster");
    some_flag |= flag;
    pause_in(State::AT_BARRIER);
    return last_flag;
}

void await(const std::function<bool()> & holds) {
    own().awaited = &holds;
    if (!holds()) {
        pause_in(State::WAITING);
    }
}

void meet(void * operands, void (*step)(void * const *)) {
    Meeting & meeting = meetings[running / LANES];
    expect(meeting.n_present == 0 || meeting.step == step, "a warp's lanes are at different instructions");
    meeting.operands[threadIdx.x % LANES] = operands;
    meeting.step = step;
    if (++meeting.n_present < LANES) {
        return pause_in(State::AT_MEETING);
    }
    step(meeting.operands);
    meeting.n_present = 0;
    std::for_each_n(fibres + running / LANES * LANES, LANES, [](Fibre & f) { f.state = State::READY; });
}

char * block_shared(int rank) { return ssd::cuda::shared + rank * SHARED_BYTES; }

uint32_t shared_address(const void * pointer) {
    return uint32_t(static_cast<const char *>(pointer) - block_shared(own_rank()));
}

char * shared_piece(uint32_t address, int rank) {
    expect(address % PIECE_BYTES == 0 && int64_t(address) + PIECE_BYTES <= shared_bytes,
           "an address in shared memory is unaligned or out of range");
    return block_shared(rank) + address;
}

void start_copy(uint32_t to, const void * from, int bytes) {
    expect((uintptr_t(from) | to) % bytes == 0, "a copy is unaligned");
    own().copies.push_back({shared_piece(to - to % PIECE_BYTES) + to % PIECE_BYTES, from, bytes, own().n_group});
    std::memset(own().copies.back().to, 0xff, bytes);
}

void commit_copies() { ++own().n_group; }

void finish_copies(int n_group_left) {
    static const char zeros[PIECE_BYTES] = {};
    for (auto & copies = own().copies; !copies.empty() && copies.front().group < own().n_group - n_group_left;
         copies.pop_front()) {
        std::memcpy(copies.front().to, copies.front().from ? copies.front().from : zeros, copies.front().bytes);
    }
}

} // namespace emulator
