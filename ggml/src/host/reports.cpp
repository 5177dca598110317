// The functions of ggml-ssd.h that report on the library and the machine.

#include "graph/rules.h"
#include "host/attach.h"
#include "host/input_hooks.h"
#include "runtime/arguments.h"
#include "runtime/counters.h"
#include "runtime/cpu.h"
#include "runtime/gpu.h"
#include "runtime/json.h"
#include "runtime/settings.h"
#include "uploads/options.h"

using namespace ssd;
using namespace ssd::api;

const char * const host::VERSION = SSD_VERSION;

namespace {

std::string describe_all() {
    json::Members chosen = graph::rule_settings();
    chosen.insert(chosen.begin(), {"enabled", json::boolean(settings().enabled)});
    chosen.push_back({"early_start", json::boolean(settings().starts_early)});
    chosen.push_back({"stage_inputs", json::boolean(host::stages_inputs())});
    chosen.push_back({"uploads", json::string(uploads::options().mode)});
    chosen.push_back({"prefetch_mib", json::number(uploads::options().prefetch_mib)});
    return json::object({{"version", json::string(host::VERSION)},
                         {"cpu", json::string(cpu_vectors())},
                         {"cuda", cuda::describe()},
                         {"host", host::describe()},
                         {"settings", json::object(chosen)}});
}

std::string describe_counters() { return counters::read().json(); }

template <std::string (*MAKE)()> const char * report() {
    thread_local std::string text;
    return guarded([] { text = MAKE(); }) == GGML_SSD_OK ? text.c_str() : "{}";
}

} // namespace

const char * ggml_ssd_last_error(void) { return last_error; }
const char * ggml_ssd_stats(void) { return report<describe_counters>(); }
const char * ggml_ssd_describe(void) { return report<describe_all>(); }

ggml_ssd_status ggml_ssd_cuda_device(int ordinal, ggml_ssd_device * device) {
    return guarded([&] { required("device", device) = cuda::device_facts(ordinal); });
}
