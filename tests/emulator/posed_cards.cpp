// Gives a host devices that pose as CUDA's, so that its own scheduler places a model on them and uploads the rest. Each
// is a copy of the CPU's device, with memory that the host takes to be a card's. They share the emulated card.
//
// GGML_SSD_FAULT may have:
//
//     hungry          a backend takes a MiB of the card for each token of the largest batch that it has met, in the
//                     middle of the first such graph, and fails if it cannot; llama.cpp's pool of memory grows like
//                     that
//     lazy-copies     a backend's stream makes a copy only once something waits for it
//     lazy-graphs     and so it computes; the graph's tensors must last until then
//     direct-copies   a buffer copies from any other without asking whether that is a card's

#include "bus.h"
#include "emulator.h"
#include "host/offloading.h"
#include "host/slots.h"
#include "host/small_tensors.h"
#include "host/upload_abi.h"
#include "runtime/loaded_libraries.h"
#include "uploads/bus.h"

#include <cstring>
#include <deque>
#include <map>
#include <mutex>

namespace ssd::host {
namespace {

constexpr int GPU_TYPE = 1, LEAST_OFFLOADED_BATCH = 32, PRODUCTS_BEFORE_GROWTH = 12;

struct Object {
    void * words[MAX_SLOTS];
};

struct PosedCard {
    Object device; // first, so that a Device points to its card
    Object buffer_type;
    std::string name;
};

struct Pool {
    int64_t n_token = 0;
    int n_larger = 0; // products of more tokens
};

Abi abi;
UploadAbi more;
Object registry;
std::deque<PosedCard> cards;
Device cpu;
Backend (*cpu_init)(Device, const char *);
int (*cpu_compute)(Backend, Graph *);
void (*cpu_free)(Backend), (*cpu_free_buffer)(Buffer);
std::mutex mutex;
std::map<Backend, Pool> pools;
std::map<Backend, std::vector<std::function<void()>>> streams;

template <class Result = intptr_t, class... Arguments> Result call(const char * name, Arguments... arguments) {
    static const LoadedLibraries libraries("libggml");
    return reinterpret_cast<Result (*)(Arguments...)>(libraries.find(name))(arguments...);
}

// Replaces the function that the host's `name` calls.
template <class Function> void put(void * object, const char * name, Function * function) {
    Slot<Function> slot;
    Object scratch{};
    find_slot(slot, name, [&](void * dummy) { call(name, dummy, &scratch, &scratch); });
    slot.in(object) = function;
}

// Replaces the pointer that the host's `name` returns.
void point(void * object, const char * name, void * target) {
    static_cast<void **>(object)[place_of([&](void * numbered) { return call(name, numbered); })] = target;
}

// The object ends with its context, which follows `last`.
void copy_object(Object & to, void * from, const char * last) {
    Object marked{};
    point(&marked, last, &marked);
    const auto n_word = std::find(marked.words, marked.words + MAX_SLOTS, &marked) - marked.words + 2;
    std::memcpy(&to, from, n_word * sizeof(void *));
}

PosedCard & card_of(Device device) { return *static_cast<PosedCard *>(device); }

void free_buffer(Buffer own) {
    emulator::claim_card_bytes(-more.backend_buffer_get_size(own));
    cpu_free_buffer(own);
}

// As CUDA's buffers do, it knows one of its kind by a function.
bool copy_within_card(Buffer, const Tensor * from, Tensor * to) {
    const bool can = more.buffer_free.in(from->buffer) == free_buffer || emulator::has_fault("direct-copies");
    return can && std::memcpy(to->data, from->data, abi.ggml.nbytes(from));
}

Buffer allocate(BufferType type, size_t bytes) {
    if (!emulator::claim_card_bytes(bytes)) {
        return nullptr;
    }
    const Buffer buffer = more.buffer_type_allocate.in(abi.ggml.backend_dev_buffer_type(cpu))(type, bytes);
    cpu_free_buffer = std::exchange(more.buffer_free.in(buffer), free_buffer);
    Slot<decltype(copy_within_card)> copy;
    find_slot(copy, "copying", [](void * dummy) {
        const Tensor tensor = SmallTensors::floats_at(dummy, nullptr, 1);
        call("ggml_backend_buffer_copy_tensor", &tensor, &tensor);
    });
    copy.in(buffer) = copy_within_card;
    return buffer;
}

void finish(Backend backend) {
    std::unique_lock lock(mutex);
    const auto queued = std::exchange(streams[backend], {});
    lock.unlock();
    for (const auto & work : queued) {
        work();
    }
}

void queue(Backend backend, bool is_lazy, std::function<void()> work) {
    std::unique_lock lock(mutex);
    streams[backend].push_back(std::move(work));
    lock.unlock();
    if (!is_lazy) {
        finish(backend);
    }
}

bool grow(Backend backend, const Graph & graph) {
    const std::lock_guard lock(mutex);
    Pool & pool = pools[backend];
    for (int i = 0; i < graph.n_node; ++i) {
        const Tensor & node = *graph.nodes[i];
        if (node.op == abi.words.mul_mat && node.ne[2] == 1 && node.ne[1] > pool.n_token &&
            ++pool.n_larger == PRODUCTS_BEFORE_GROWTH) {
            if (!emulator::claim_card_bytes((node.ne[1] - pool.n_token) << 20)) {
                return false;
            }
            pool = {node.ne[1], 0};
        }
    }
    return true;
}

Backend init(Device device, const char * parameters) {
    const Backend backend = cpu_init(cpu, parameters);
    point(backend, "ggml_backend_get_device", device);
    more.backend_set.in(backend) = [](Backend own, Tensor * to, const void * from, size_t offset, size_t bytes) {
        queue(own, emulator::has_fault("lazy-copies"),
              [=, data = to->data + offset] { emulator::copy_over_bus(data, from, bytes); });
    };
    Slot<void(Backend, const Tensor *, void *, size_t, size_t)>{more.backend_set.index + 1}.in(backend) =
        [](Backend own, const Tensor * from, void * to, size_t offset, size_t bytes) {
            queue(own, emulator::has_fault("lazy-copies"),
                  [=, data = from->data + offset] { std::memcpy(to, data, bytes); });
        };
    put(backend, "ggml_backend_synchronize", finish);
    abi.backend_wait.in(backend) = [](Backend, Event * event) { uploads::bus::finish_event(event->cuda_event); };
    Slot<void(Backend, Event *)>{abi.backend_wait.index - 1}.in(backend) = [](Backend own, Event *) { finish(own); };
    cpu_compute = std::exchange(abi.backend_compute.in(backend), [](Backend own, Graph * graph) {
        if (emulator::has_fault("hungry") && !grow(own, *graph)) {
            return STATUS_FAILED;
        }
        queue(own, emulator::has_fault("lazy-graphs"),
              [own, nodes = std::vector(graph->nodes, graph->nodes + graph->n_node),
               counts = graph->with_nodes(nullptr, 0)]() mutable {
                  Graph kept = counts.with_nodes(nodes.data(), nodes.size());
                  cpu_compute(own, &kept);
              });
        return STATUS_SUCCESS;
    });
    cpu_free = std::exchange(abi.backend_free.in(backend), [](Backend own) {
        const std::lock_guard lock(mutex);
        emulator::claim_card_bytes(-(std::exchange(pools[own], {}).n_token << 20));
        cpu_free(own);
    });
    return backend;
}

struct PosedEvent : Event {
    uploads::bus::Owned owner;
};

void pose_device(void * device) {
    point(device, "ggml_backend_dev_backend_reg", &registry);
    put(device, "ggml_backend_dev_name", +[](Device own) { return card_of(own).name.c_str(); });
    put(device, "ggml_backend_dev_type", +[](Device) { return GPU_TYPE; });
    put(
        device, "ggml_backend_dev_get_props",
        +[](Device own, const char ** names) { names[0] = names[1] = card_of(own).name.c_str(); });
    put(
        device, "ggml_backend_dev_memory",
        +[](Device, size_t * free, size_t * total) { *free = *total = emulator::free_card_bytes(); });
    put(device, "ggml_backend_dev_buffer_type", +[](Device own) { return &card_of(own).buffer_type; });
    put(device, "ggml_backend_dev_supports_op", +[](Device, const Tensor *) { return true; });
    put(
        device, "ggml_backend_dev_supports_buft",
        +[](Device own, BufferType type) { return type == &card_of(own).buffer_type; });
    abi.device_init.in(device) = init;
    more.device_offloads.in(device) = [](Device, const Tensor * node) {
        return batch_of(abi.words, *node) >= LEAST_OFFLOADED_BATCH;
    };
    Slot<Event *(Device)>{more.device_offloads.index + 1}.in(device) = [](Device own) -> Event * {
        const uploads::bus::Owned event = uploads::bus::new_event(0);
        return new PosedEvent{{own, event.get()}, event};
    };
    Slot<void(Device, Event *)>{more.device_offloads.index + 2}.in(device) = [](Device, Event * event) {
        delete static_cast<PosedEvent *>(event);
    };
    Slot<void(Device, Event *)>{more.device_offloads.index + 3}.in(device) = [](Device, Event *) {};
}

void pose_buffer_type(void * type, Device device) {
    point(type, "ggml_backend_buft_get_device", device);
    put(type, "ggml_backend_buft_is_host", +[](BufferType) { return false; });
    put(
        type, "ggml_backend_buft_name",
        +[](BufferType own) { return card_of(call<Device>("ggml_backend_buft_get_device", own)).name.c_str(); });
    more.buffer_type_allocate.in(type) = allocate;
}

} // namespace
} // namespace ssd::host

// Before the backend is loaded.
extern "C" GGML_SSD_API void ggml_ssd_pose_cards(int count) {
    using namespace ssd::host;
    abi = self_check();
    more = check_uploads(abi);
    cpu = call<Device>("ggml_backend_dev_by_name", "CPU");
    cpu_init = abi.device_init.in(cpu);
    for (int i = 0; i < count; ++i) {
        PosedCard & card = cards.emplace_back();
        card.name = "CUDA" + std::to_string(i);
        copy_object(card.device, cpu, "ggml_backend_dev_backend_reg");
        copy_object(card.buffer_type, abi.ggml.backend_dev_buffer_type(cpu), "ggml_backend_buft_get_device");
        pose_device(&card.device);
        pose_buffer_type(&card.buffer_type, &card.device);
    }
    abi.registry_name.in(&registry) = [](Registry) { return "CUDA"; };
    abi.registry_device_count.in(&registry) = [](Registry) { return cards.size(); };
    put(&registry, "ggml_backend_reg_dev_get", +[](Registry, size_t i) { return &cards[i].device; });
    abi.registry_function.in(&registry) = [](Registry, const char * name) {
        const Registry of_cpu = call<Registry>("ggml_backend_dev_backend_reg", cpu);
        return std::strstr(name, "set_n_threads") ? abi.ggml.backend_reg_get_proc_address(of_cpu, name) : nullptr;
    };
    call("ggml_backend_register", &registry);
}
