// The functions of ggml-ssd.h that report on the library and the machine.

#include "api/arguments.h"
#include "common/counters.h"
#include "common/json.h"
#include "common/settings.h"
#include "cpu/scan.h"
#include "cuda/cuda.h"
#include "host/attach.h"

using namespace ssd;
using namespace ssd::api;

namespace {

std::string describe_all() {
    const Settings & s = settings();
    const json::Members chosen = {{"enabled", json::boolean(s.enabled)},
                                  {"min_tokens", json::number(s.min_tokens)},
                                  {"scan", json::string(std::string(s.scan))},
                                  {"precision", json::string(std::string(s.precision))},
                                  {"projection", json::string(std::string(s.projection))},
                                  {"mixer", json::boolean(s.mixer)},
                                  {"decode_attention", json::string(std::string(s.decode_attention))},
                                  {"indexer", json::string(std::string(s.indexer))}};
    return json::object({{"version", json::string(SSD_VERSION)},
                         {"cpu", json::string(cpu::instruction_set())},
                         {"cuda", cuda::describe()},
                         {"host", host::describe()},
                         {"settings", json::object(chosen)}});
}

template <std::string (*MAKE)()> const char * report() {
    thread_local std::string text;
    return guarded([] { text = MAKE(); }) == GGML_SSD_OK ? text.c_str() : "{}";
}

} // namespace

const char * ggml_ssd_last_error(void) { return last_error; }
const char * ggml_ssd_stats(void) { return report<counters::json>(); }
const char * ggml_ssd_describe(void) { return report<describe_all>(); }

ggml_ssd_status ggml_ssd_cuda_device(int ordinal, ggml_ssd_device * device) {
    return guarded([&] { required("device", device) = cuda::device_facts(ordinal); });
}
