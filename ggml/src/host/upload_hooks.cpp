// As the scheduler places a graph's nodes, it asks the device about each one whose weights are on the CPU. It then lets
// the backend reorder each split, by which time the whole list is known. Before each split it copies that split's
// weights: a whole tensor as from one backend to another, or the experts in use as ranges of bytes.

#include "host/upload_hooks.h"

#include "host/events.h"
#include "host/offloading.h"
#include "host/upload_abi.h"
#include "runtime/error.h"
#include "runtime/log.h"
#include "uploads/options.h"
#include "uploads/uploader.h"

#include <optional>
#include <utility>

namespace ssd::host {
namespace {

class HookedBackend;

// The host's own functions, by the object that had them.
struct Hooks {
    std::mutex mutex;
    const Abi * abi = nullptr;
    std::optional<UploadAbi> more;
    std::map<Device, bool (*)(Device, const Tensor *)> offloads;
    std::map<BufferType, Buffer (*)(BufferType, size_t)> allocate;
    std::map<Buffer, void (*)(Buffer)> free;
    std::map<Backend, std::unique_ptr<HookedBackend>> backends;
};

Hooks & hooks() {
    static Hooks & all = *new Hooks;
    return all;
}

template <class Map> const auto & entry_of(const Map & map, void * object) {
    const std::lock_guard lock(hooks().mutex);
    return map.find(object)->second;
}

// Of the graph that this thread's scheduler is splitting. A device that has declined every node has an empty list.
thread_local std::map<Device, std::vector<uploads::Weights>> accepted;
constexpr size_t MOST_ACCEPTED = 1 << 16; // a backend that is older than the hooks never collects its list

bool holds_cpu_weights(Buffer buffer) {
    return buffer && hooks().abi->ggml.backend_buffer_get_usage(buffer) == WEIGHTS_USAGE &&
           hooks().more->backend_buffer_is_host(buffer);
}

// A model frees its buffers before it unmaps its files.
void free_buffer(Buffer buffer) {
    uploads::remove_buffer(buffer);
    std::unique_lock lock(hooks().mutex);
    const auto stock = hooks().free.extract(buffer).mapped();
    lock.unlock();
    if (stock) {
        stock(buffer);
    }
}

void watch(Buffer buffer) {
    std::unique_lock lock(hooks().mutex);
    auto & free = hooks().more->buffer_free.in(buffer);
    if (hooks().free.emplace(buffer, free).second) {
        free = free_buffer;
        lock.unlock();
        uploads::add_buffer(buffer, static_cast<const char *>(hooks().abi->ggml.backend_buffer_get_base(buffer)),
                            hooks().more->backend_buffer_get_size(buffer));
    }
}

// While --fit measures a model, its weights have no data.
bool offloads(Device device, const Tensor * node) {
    const bool does = entry_of(hooks().offloads, device)(device, node);
    try {
        const Abi & abi = *hooks().abi;
        std::vector<uploads::Weights> & list = accepted[device];
        for (const Tensor * source : node->src) {
            if (does && list.size() < MOST_ACCEPTED && source && source->data && holds_cpu_weights(source->buffer)) {
                watch(source->buffer);
                list.push_back({source->data, int64_t(abi.ggml.nbytes(source)), batch_of(abi.words, *node),
                                tokens_of_expert(abi.words, *node, *source)});
            }
        }
    } catch (const std::exception &) {
        // The host copies what is not listed.
    }
    return does;
}

Buffer allocate(BufferType type, size_t bytes) {
    uploads::make_room(std::min<size_t>(bytes, INT64_MAX));
    return entry_of(hooks().allocate, type)(type, bytes);
}

class HookedBackend : uploads::HostStream {
  public:
    HookedBackend(Device device, Backend backend)
        : abi(*hooks().abi), more(*hooks().more), device(device), backend(backend),
          event(nullptr, abi.ggml.backend_event_free), uploader(*this) {}

    void install() {
        stock_set = std::exchange(more.backend_set.in(backend), set);
        stock_copy = std::exchange(more.backend_copy.in(backend), copy);
        stock_optimize = std::exchange(abi.backend_optimize.in(backend), optimize);
        stock_compute = std::exchange(abi.backend_compute.in(backend), compute);
        stock_free = std::exchange(abi.backend_free.in(backend), free);
    }

  private:
    static HookedBackend & of(Backend backend) { return *entry_of(hooks().backends, backend); }

    static void set(Backend backend, Tensor * to, const void * from, size_t offset, size_t bytes) {
        if (HookedBackend & own = of(backend); !own.take(to, from, offset, bytes)) {
            own.stock_set(backend, to, from, offset, bytes);
        }
    }

    static bool copy(Backend other, Backend backend, const Tensor * from, Tensor * to) {
        HookedBackend & own = of(backend);
        return (holds_cpu_weights(from->buffer) && own.take(to, from->data, 0, own.abi.ggml.nbytes(from))) ||
               (own.stock_copy && own.stock_copy(other, backend, from, to));
    }

    static void optimize(Backend backend, Graph * graph, void * parameters) {
        HookedBackend & own = of(backend);
        if (const auto list = accepted.extract(own.device)) {
            own.uploader.announce(list.mapped());
        }
        if (own.stock_optimize) {
            own.stock_optimize(backend, graph, parameters);
        }
    }

    static int compute(Backend backend, Graph * graph) {
        HookedBackend & own = of(backend);
        own.uploader.before_graph();
        return own.stock_compute(backend, graph);
    }

    static void free(Backend backend) {
        std::unique_lock lock(hooks().mutex);
        std::unique_ptr<HookedBackend> own = std::move(hooks().backends.extract(backend).mapped());
        lock.unlock();
        const auto stock = own->stock_free;
        own.reset();
        stock(backend);
    }

    bool take(Tensor * to, const void * from, size_t offset, size_t bytes) noexcept try {
        const Functions & ggml = abi.ggml;
        return to->buffer && ggml.backend_buffer_get_type(to->buffer) == ggml.backend_dev_buffer_type(device) &&
               uploader.take({to->data + offset, static_cast<const char *>(from), int64_t(bytes), int64_t(offset),
                              int64_t(ggml.nbytes(to)), ggml.backend_buffer_get_usage(to->buffer) == COMPUTE_USAGE,
                              [=] { stock_set(backend, to, from, offset, bytes); }});
    } catch (const std::bad_alloc &) {
        return false;
    }

    int ordinal() override {
        if (card < 0) {
            event = new_event(abi, device);
            card = uploads::bus::current_ordinal();
        }
        return card;
    }

    void finish() override { abi.ggml.backend_synchronize(backend); }

    void follow(void * stream) override {
        uploads::bus::record(event->cuda_event, stream);
        abi.ggml.backend_event_wait(backend, event.get());
    }

    void lead(void * stream) override {
        abi.ggml.backend_event_record(event.get(), backend);
        uploads::bus::follow(event->cuda_event, stream);
    }

    const Abi & abi;
    const UploadAbi & more;
    const Device device;
    const Backend backend;
    void (*stock_set)(Backend, Tensor *, const void *, size_t, size_t) = nullptr;
    bool (*stock_copy)(Backend, Backend, const Tensor *, Tensor *) = nullptr;
    void (*stock_optimize)(Backend, Graph *, void *) = nullptr;
    int (*stock_compute)(Backend, Graph *) = nullptr;
    void (*stock_free)(Backend) = nullptr;
    int card = -1;
    OwnedEvent event;
    uploads::Uploader uploader;
};

} // namespace

void hook_uploads_of_device(const Abi & abi, Device device) noexcept try {
    if (uploads::options().is_off()) {
        return;
    }
    Hooks & all = hooks();
    const std::lock_guard lock(all.mutex);
    if (!all.more) {
        all.abi = &abi;
        all.more = check_uploads(abi);
    }
    const BufferType type = abi.ggml.backend_dev_buffer_type(device);
    auto & of_type = all.more->buffer_type_allocate.in(type);
    auto & of_device = all.more->device_offloads.in(device);
    if (of_device && all.allocate.emplace(type, of_type).second) {
        of_type = allocate;
        all.offloads.emplace(device, of_device);
        of_device = offloads;
    }
} catch (const std::exception & error) {
    warn("the self-check of the host's uploads failed: %s; it keeps them", error.what());
}

void hook_uploads_of_backend(Device device, Backend backend) noexcept try {
    std::unique_lock lock(hooks().mutex);
    if (!hooks().offloads.count(device)) {
        return;
    }
    require(hooks().abi->can_optimize(backend, device) && hooks().more->backend_set.in(backend),
            "the host's backends have an unknown layout");
    lock.unlock();
    auto own = std::make_unique<HookedBackend>(device, backend);
    lock.lock();
    (hooks().backends[backend] = std::move(own))->install();
} catch (const std::exception & error) {
    warn("%s, so the host uploads weights itself", error.what());
}

} // namespace ssd::host
