#include "host/hooks.h"

#include "host/executor.h"
#include "host/input_hooks.h"
#include "host/upload_hooks.h"
#include "runtime/log.h"
#include "runtime/settings.h"

#include <cstring>
#include <map>
#include <mutex>

namespace ssd::host {
namespace {

struct HookedDevice {
    Backend (*init)(Device, const char *);
    bool is_cuda;
};

struct Hooks {
    std::mutex mutex;
    const Abi * abi = nullptr;
    std::map<Device, HookedDevice> devices;
    void * (*find_cpu_function)(Registry, const char *) = nullptr;
    void (*mark_reference)(Backend, bool) = nullptr;
};

Hooks & hooks() {
    static Hooks & all = *new Hooks;
    return all;
}

std::unique_ptr<Executor> executor_for(const Stock & stock, bool is_cuda) {
    return is_cuda                             ? Executor::for_cuda(stock)
           : settings().explained_card.empty() ? Executor::for_cpu(stock)
                                               : Executor::for_described_card(stock);
}

Backend init_backend(Device device, const char * params) {
    std::unique_lock lock(hooks().mutex);
    const HookedDevice hooked = hooks().devices.find(device)->second;
    const Abi & abi = *hooks().abi;
    lock.unlock();
    const Backend backend = hooked.init(device, params);
    try {
        if (backend) {
            Executor::install(executor_for({abi, device, backend, abi.backend_compute.in(backend)}, hooked.is_cuda));
            hook_uploads_of_backend(device, backend);
        }
    } catch (const std::exception & error) {
        warn("%s, so the host runs as stock", error.what());
    }
    if (backend && hooked.is_cuda) {
        hook_inputs_of_backend(abi, device, backend);
    }
    return backend;
}

void mark_reference(Backend backend, bool is_reference) {
    Executor::bypass(backend, is_reference);
    hooks().mark_reference(backend, is_reference);
}

constexpr const char * MARK_REFERENCE = "ggml_backend_cpu_set_use_ref";

void * find_cpu_function(Registry registry, const char * name) {
    return std::strcmp(name, MARK_REFERENCE) == 0 ? reinterpret_cast<void *>(mark_reference)
                                                  : hooks().find_cpu_function(registry, name);
}

} // namespace

void hook_device(const Abi & abi, Device device, bool is_cuda) {
    const std::lock_guard lock(hooks().mutex);
    hooks().abi = &abi;
    if (auto & init = abi.device_init.in(device); init != init_backend) {
        hooks().devices[device] = {init, is_cuda};
        init = init_backend;
        if (is_cuda) {
            hook_uploads_of_device(abi, device);
        }
    }
}

void hook_reference_mark(const Abi & abi, Registry cpu) {
    void * mark = abi.ggml.backend_reg_get_proc_address(cpu, MARK_REFERENCE);
    if (auto & find_function = abi.registry_function.in(cpu); mark && find_function != find_cpu_function) {
        hooks().mark_reference = reinterpret_cast<void (*)(Backend, bool)>(mark);
        hooks().find_cpu_function = find_function;
        find_function = find_cpu_function;
    }
}

} // namespace ssd::host
