// For each input, the scheduler waits for the backend and then makes a blocking copy into its compute buffer. We keep
// those bytes instead, and queue them on the backend's stream when it gets its graph. A large input is queued at
// once, and we wait for it only when the graph has been queued too.
//
// Nothing else can tell, because every other way to them is *guarded*: each function of each hooked backend, and while
// bytes are staged, each function of their buffer. A guard knows nothing of the function that it stands for. It first
// *settles*, which makes the host's own blocking copies, and then passes the call on. The process stages for one buffer
// at a time.

#include "host/input_hooks.h"

#include "host/events.h"
#include "host/input_abi.h"
#include "host/small_tensors.h"
#include "host/staged_inputs.h"
#include "runtime/arithmetic.h"
#include "runtime/counters.h"
#include "runtime/log.h"
#include "runtime/settings.h"

#include <array>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

namespace ssd::host {
namespace {

// Any of the host's functions. None takes more than eight words yet, and each returns a word or nothing.
#define SSD_WORDS(X) X a, X b, X c, X d, X e, X f, X g, X h, X i, X j, X k
using AnyFunction = intptr_t(void * object, SSD_WORDS(intptr_t));
using Functions = std::array<AnyFunction *, MAX_SLOTS>;

AnyFunction ** functions_of(void * object) { return static_cast<AnyFunction **>(object); }

struct Stager {
    Backend backend;
    OwnedEvent has_copied; // the large inputs; NULL if the host has no events
    BufferType buffer_type;
    std::string prefix; // of the names of the scheduler's copies
    std::unique_ptr<char[]> memory{new char[StagedInputs::CAPACITY]};
    StagedInputs inputs{memory.get()};
    struct {
        int64_t staged, skipped_waits, queued_copies, settled_copies;
    } counts{};

    // Once the card has its work.
    void report() {
        if (const auto since = std::exchange(counts, {}); since.staged > 0) {
            counters::inputs("staged", since.staged);
            counters::inputs("skipped_waits", since.skipped_waits);
            counters::inputs("queued_copies", since.queued_copies);
            counters::inputs("settled_copies", since.settled_copies);
        }
    }
};

struct Hooks {
    std::mutex mutex;
    const Abi * abi = nullptr;
    InputAbi more{};
    bool is_on = false;
    Functions of_backends{}; // the functions behind the guards, which all hooked backends share
    void (*set)(Buffer, Tensor *, const void *, size_t, size_t) = nullptr;
    std::map<Backend, Stager> stagers;

    // The last that happened to any backend is that this thread waited for this one.
    Stager * idle = nullptr;
    std::thread::id waiter;

    Stager * holder = nullptr; // of staged bytes
    Buffer buffer = nullptr;   // for which they are
    Functions of_buffer{};
};

Hooks & hooks() {
    static Hooks & all = *new Hooks;
    return all;
}

template <class Function> Function * behind_guard(Slot<Function> slot) { return slot.in(hooks().of_backends.data()); }

// These need the mutex.

template <class Copy> void send(const Stager & stager, Buffer buffer, Copy copy) {
    for (const StagedInputs::Range & range : stager.inputs.ranges()) {
        Tensor tensor = SmallTensors::floats_at(buffer, range.to, ceil_div(range.bytes, sizeof(float)));
        copy(&tensor, range.from, range.bytes);
    }
}

void release_buffer() {
    Hooks & all = hooks();
    for (int slot = 0; slot < all.more.n_buffer_slot; ++slot) {
        functions_of(all.buffer)[slot] = all.of_buffer[slot];
    }
    all.holder = nullptr;
}

void settle() {
    if (Hooks & all = hooks(); all.holder) {
        send(*all.holder, all.buffer,
             [&](Tensor * to, const void * from, size_t bytes) { all.set(all.buffer, to, from, 0, bytes); });
        if (all.holder->inputs.has_queued()) {
            behind_guard(all.more.backend_finish)(all.holder->backend);
        }
        all.holder->counts.settled_copies += all.holder->inputs.ranges().size();
        release_buffer();
    }
}

// These take it.

template <class Call> auto guarded(Call call) {
    std::unique_lock lock(hooks().mutex);
    settle();
    hooks().idle = nullptr;
    lock.unlock();
    const auto result = call();
    lock.lock();
    hooks().idle = nullptr; // it may have waited, and then queued more
    return result;
}

// The host knows its CUDA buffers by their function for freeing. So while that is guarded, it reads this one only
// through its other guards, also for a copy that another buffer makes.
template <int SLOT> intptr_t buffer_guard(void * buffer, SSD_WORDS(intptr_t)) {
    std::unique_lock lock(hooks().mutex);
    settle();
    lock.unlock();
    return functions_of(buffer)[SLOT](buffer, SSD_WORDS());
}

template <int SLOT> intptr_t backend_guard(void * backend, SSD_WORDS(intptr_t)) {
    return guarded([&] { return hooks().of_backends[SLOT](backend, SSD_WORDS()); });
}

template <int... SLOT> constexpr std::pair<Functions, Functions> guards(std::integer_sequence<int, SLOT...>) {
    return {{buffer_guard<SLOT>...}, {backend_guard<SLOT>...}};
}

constexpr auto GUARDS = guards(std::make_integer_sequence<int, MAX_SLOTS>());

// These two need the mutex too. The first gives the backend that this write is an input of, if it is known to be idle.
Stager * stager_for(Buffer buffer, const Tensor & to, size_t offset, size_t bytes) {
    Hooks & all = hooks();
    Stager * const stager = all.idle;
    if (!all.is_on || !stager || all.waiter != std::this_thread::get_id() || to.view_src || offset != 0 ||
        bytes != all.abi->ggml.nbytes(&to) || all.abi->ggml.backend_buffer_get_type(buffer) != stager->buffer_type ||
        std::strncmp(to.name, stager->prefix.c_str(), stager->prefix.size()) != 0) {
        return nullptr;
    }
    if (all.holder != stager || all.buffer != buffer) {
        settle();
        stager->inputs.clear();
    }
    return stager;
}

void hold(Stager & stager, Buffer buffer) {
    Hooks & all = hooks();
    for (int slot = 0; !all.holder && slot < all.more.n_buffer_slot; ++slot) {
        AnyFunction *& function = functions_of(buffer)[slot];
        all.of_buffer[slot] = function;
        function = function && slot != all.more.buffer_set.index ? GUARDS.first[slot] : function;
    }
    all.holder = &stager;
    all.buffer = buffer;
    ++stager.counts.staged;
}

// Uploads hook the queued copy, and call the backend under a lock of their own. So the mutex is free during it, and
// if another thread has called a backend meanwhile, the copy becomes a blocking one.
void set(Buffer buffer, Tensor * to, const void * from, size_t offset, size_t bytes) {
    Hooks & all = hooks();
    std::unique_lock lock(all.mutex);
    if (all.holder && all.holder->inputs.overlaps(to->data + offset, bytes)) {
        settle();
    }
    Stager * const stager = stager_for(buffer, *to, offset, bytes);
    if (stager && stager->inputs.add(to->data, from, bytes, all.more.backend_buffer_get_alignment(buffer))) {
        return hold(*stager, buffer);
    }
    lock.unlock();
    if (!stager || !stager->has_copied) {
        return all.set(buffer, to, from, offset, bytes);
    }
    behind_guard(all.more.backend_set)(stager->backend, to, from, 0, bytes);
    lock.lock();
    if (stager_for(buffer, *to, offset, bytes) == stager && stager->inputs.add_queued(to->data, bytes)) {
        ++stager->counts.queued_copies;
        return hold(*stager, buffer);
    }
    lock.unlock();
    behind_guard(all.more.backend_finish)(stager->backend);
}

// A backend was idle when it staged its first bytes, and has been asked for nothing as long as it holds them.
void finish(Backend backend) {
    Hooks & all = hooks();
    std::unique_lock lock(all.mutex);
    Stager & stager = all.stagers.find(backend)->second;
    if (all.holder == &stager) {
        ++stager.counts.skipped_waits;
    } else {
        lock.unlock();
        behind_guard(all.more.backend_finish)(backend);
        lock.lock();
    }
    all.idle = &stager;
    all.waiter = std::this_thread::get_id();
}

// The scheduler offers the backend what the CPU has computed. If that is declined, it copies it as it does an input.
bool copy(Backend other, Backend backend, const Tensor * from, Tensor * to) {
    Hooks & all = hooks();
    std::unique_lock lock(all.mutex);
    if (all.holder == &all.stagers.find(backend)->second && from->buffer &&
        all.more.backend_buffer_is_host(from->buffer) &&
        all.abi->ggml.backend_buffer_get_usage(from->buffer) != WEIGHTS_USAGE) {
        return false;
    }
    lock.unlock();
    const auto stock = behind_guard(all.more.backend_copy);
    return stock && guarded([&] { return stock(other, backend, from, to); });
}

// This needs the mutex.
void watch(Buffer buffer) {
    auto & own = hooks().more.buffer_set.in(buffer);
    if (!hooks().set || own == hooks().set) {
        hooks().set = std::exchange(own, set);
    }
}

// Our memory is next written after a wait for the backend. Returns whether large inputs are on their way.
bool deliver(Backend backend) {
    Hooks & all = hooks();
    std::unique_lock lock(all.mutex);
    Stager & stager = all.stagers.find(backend)->second;
    all.idle = nullptr;
    if (all.holder != &stager) {
        settle();
        return false;
    }
    stager.counts.queued_copies += stager.inputs.ranges().size();
    const Buffer buffer = all.buffer;
    release_buffer();
    lock.unlock();
    send(stager, buffer, [&](Tensor * to, const void * from, size_t bytes) {
        behind_guard(all.more.backend_set)(backend, to, from, 0, bytes);
    });
    if (stager.inputs.has_queued()) {
        all.abi->ggml.backend_event_record(stager.has_copied.get(), backend);
    }
    return stager.inputs.has_queued();
}

int compute(Backend backend, Graph * graph) {
    Hooks & all = hooks();
    const bool is_copying = deliver(backend);
    const int status = behind_guard(all.abi->backend_compute)(backend, graph);

    std::unique_lock lock(all.mutex);
    Stager & stager = all.stagers.find(backend)->second;
    all.idle = nullptr;
    stager.report();
    Tensor ** const end = graph->nodes + graph->n_node;
    Tensor ** const result = std::find_if(graph->nodes, end, [&](const Tensor * node) {
        return node->buffer && all.abi->ggml.backend_buffer_get_usage(node->buffer) == COMPUTE_USAGE &&
               all.abi->ggml.backend_buffer_get_type(node->buffer) == stager.buffer_type;
    });
    if (result != end) {
        watch((*result)->buffer);
    }
    lock.unlock();
    if (is_copying) { // the host may now write its next inputs
        all.more.backend_event_synchronize(stager.has_copied.get());
    }
    return status;
}

void free_backend(Backend backend) {
    Hooks & all = hooks();
    behind_guard(all.more.backend_finish)(backend); // a copy may still read our memory
    std::unique_lock lock(all.mutex);
    settle();
    all.idle = nullptr;
    all.stagers.extract(backend).mapped().report();
    lock.unlock();
    // Its other hooks may wait for it as they end.
    all.more.backend_finish.in(backend) = behind_guard(all.more.backend_finish);
    behind_guard(all.abi->backend_free)(backend);
}

void install(const Abi & abi, Device device, Backend backend) {
    Hooks & all = hooks();
    const std::lock_guard lock(all.mutex);
    require(abi.can_optimize(backend, device) && all.more.backend_set.in(backend) &&
                all.more.backend_finish.in(backend),
            "its backends have an unknown layout");
    const int first = abi.backend_free.index, end = abi.backend_optimize.index + 1;
    AnyFunction ** const functions = functions_of(backend);
    if (!all.of_backends[first]) {
        std::copy(functions + first, functions + end, &all.of_backends[first]);
    }
    require(std::equal(functions + first, functions + end, &all.of_backends[first]), "its backends are not alike");
    all.stagers.emplace(backend, Stager{backend,
                                        {abi.ggml.backend_event_new(device), abi.ggml.backend_event_free},
                                        abi.ggml.backend_dev_buffer_type(device),
                                        std::string(all.more.backend_name(backend)) + "#"});
    for (int slot = first; slot < end; ++slot) {
        functions[slot] = functions[slot] ? GUARDS.second[slot] : nullptr;
    }
    abi.backend_free.in(backend) = free_backend;
    abi.backend_compute.in(backend) = compute;
    all.more.backend_finish.in(backend) = finish;
    all.more.backend_copy.in(backend) = copy;
}

// A staged value must be seen by a read, by a copy to another buffer, and on the backend's stream.
void prove(const Abi & abi, Device device, Backend backend) {
    const SmallTensors memory(abi, device, 1), other_memory(abi, device, 1);
    Tensor input = memory.leaf(0, 1), other = other_memory.leaf(0, 1);
    std::unique_lock lock(hooks().mutex);
    Stager & stager = hooks().stagers.at(backend);
    stager.prefix.copy(input.name, sizeof input.name - 1);
    watch(input.buffer);
    hooks().is_on = true;
    lock.unlock();

    const auto expect = [&](float value, const Tensor & seen, auto between) {
        abi.ggml.backend_synchronize(backend);
        abi.ggml.backend_tensor_set(&input, &value, 0, sizeof value);
        const bool is_staged = hooks().holder != nullptr;
        between();
        float found = 0;
        abi.ggml.backend_tensor_get(&seen, &found, 0, sizeof found);
        stager.counts = {};
        require(is_staged && found == value, "a staged value was not seen");
    };
    expect(1, input, [] {});
    expect(2, other, [&] { hooks().more.backend_tensor_copy(&input, &other); });
    expect(3, input, [&] {
        deliver(backend);
        abi.ggml.backend_synchronize(backend);
    });
}

} // namespace

bool stages_inputs() {
    static const bool does = read_choice("GGML_SSD_STAGE_INPUTS", {"1", "0"}) == "1";
    return does;
}

void hook_inputs_of_backend(const Abi & abi, Device device, Backend backend) noexcept {
    static std::mutex one_at_a_time;
    static bool has_failed = false;
    const std::lock_guard turn(one_at_a_time);
    if (has_failed || !stages_inputs()) {
        return;
    }
    Hooks & all = hooks();
    try {
        const bool is_first = !all.abi;
        if (is_first) {
            all.more = check_inputs(abi);
            all.abi = &abi;
        }
        install(abi, device, backend);
        if (is_first) {
            prove(abi, device, backend);
        }
    } catch (const std::exception & error) {
        has_failed = true;
        const std::lock_guard lock(all.mutex);
        settle();
        all.is_on = false;
        warn("the self-check of the host's inputs failed: %s; it copies them itself", error.what());
    }
}

} // namespace ssd::host
