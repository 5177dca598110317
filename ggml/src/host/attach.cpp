// The two functions that ggml calls when it loads a backend. Ours registers no device: it hooks the host's own.

#include "host/attach.h"

#include "graph/rules.h"
#include "host/hooks.h"
#include "host/input_hooks.h"
#include "host/readiness.h"
#include "runtime/counters_file.h"
#include "runtime/cpu.h"
#include "runtime/gpu.h"
#include "runtime/json.h"
#include "runtime/log.h"
#include "runtime/settings.h"
#include "uploads/options.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

namespace ssd::host {
namespace {

struct Attachment {
    std::mutex mutex;
    std::optional<Abi> abi;
    bool attached = false;
    std::string problem;
    std::map<std::string, std::string> devices; // by name: "CPU", "CUDA", or "" where it is not hooked
    void * registry[MAX_SLOTS] = {};
};

Attachment & attachment() {
    static Attachment & only = *new Attachment;
    return only;
}

bool passes_self_check(Attachment & a) {
    // A bad value is named now, whether or not a graph comes to need it.
    rule_settings();
    cpu_vectors();
    uploads::options();
    stages_inputs();
    counters::open_file();
    if (settings().enabled && !a.abi) {
        try {
            a.abi = self_check();
            a.problem.clear();
        } catch (const Error & error) {
            a.problem = format("the self-check of the host failed: %s", error.what());
            warn("%s; it runs as stock", a.problem.c_str());
        }
    }
    return a.abi.has_value();
}

void hook_devices(Attachment & a) {
    const Functions & ggml = a.abi->ggml;
    for (size_t r = 0; r < ggml.backend_reg_count(); ++r) {
        const Registry registry = ggml.backend_reg_get(r);
        const std::string family = ggml.backend_reg_name(registry);
        if (family == "CPU") {
            hook_reference_mark(*a.abi, registry);
        }
        for (size_t d = 0; d < ggml.backend_reg_dev_count(registry); ++d) {
            const Device device = ggml.backend_reg_dev_get(registry, d);
            const bool is_known = family == "CPU" || family == "CUDA";
            if (is_known) {
                hook_device(*a.abi, device, family == "CUDA");
            }
            a.devices[ggml.backend_dev_name(device)] = is_known ? family : "";
        }
    }
}

std::string device_problem(const std::string & family) {
    return family == "CPU" ? "" : family == "CUDA" ? cuda::problem() : "there are no kernels for it";
}

std::string listed(const std::vector<std::string> & names) { return names.empty() ? "none" : json::joined(names); }

// The cards that the rules will read graphs for. This makes no CUDA context.
std::vector<ListedCard> cards_of(const Attachment & a) try {
    if (!settings().explained_card.empty()) {
        return {described_card()};
    }
    const bool has_cuda =
        std::any_of(a.devices.begin(), a.devices.end(), [](const auto & device) { return device.second == "CUDA"; });
    return has_cuda ? cuda::list_cards() : std::vector<ListedCard>{};
} catch (const Error &) {
    return {}; // it is reported when a graph needs the card
}

// The end of the start line, if one of these cards has an old tuning record.
std::string note_on_age(const Abi & abi, const std::vector<ListedCard> & cards) {
    for (const ListedCard & card : cards) {
        if (const char * program = outdated_by(record_of(abi, card))) {
            return format("; the tuning record is from another version of %s: `ggml-ssd tune` renews it", program);
        }
    }
    return "";
}

// It is no warning, so it does not begin as those do.
void greet(const Attachment & a) noexcept try {
    std::vector<std::string> devices;
    for (const auto & [name, family] : a.devices) {
        if (!family.empty() && device_problem(family).empty()) {
            devices.push_back(name);
        }
    }
    const std::vector<ListedCard> cards = cards_of(a);
    const Readiness ready = readiness(*a.abi, cards);
    const std::string more = ready.untuned.empty() ? "" : "; `ggml-ssd tune` may add: " + listed(ready.untuned);
    std::fprintf(stderr, "ggml-ssd %s on %s; rules: %s%s%s\n", VERSION, listed(devices).c_str(),
                 listed(ready.rules).c_str(), more.c_str(), note_on_age(*a.abi, cards).c_str());
} catch (const std::exception &) {
    // The backend works without its line.
}

std::string json_names(std::vector<std::string> names) {
    for (std::string & name : names) {
        name = json::string(name);
    }
    return json::array(names);
}

std::vector<std::string> wrong_rules(const TuningRecord & record) {
    std::vector<std::string> rules;
    for (const auto & [key, finding] : record.findings) {
        if (finding.is_wrong) {
            rules.push_back(rule_of_key(key));
        }
    }
    return rules;
}

std::string describe_cards(const Attachment & a) {
    std::vector<std::string> cards;
    for (const ListedCard & card : a.attached ? cards_of(a) : std::vector<ListedCard>{}) {
        const Readiness ready = readiness(*a.abi, {card});
        const TuningRecord & record = record_of(*a.abi, card);
        const char * const program = outdated_by(record);
        cards.push_back(json::object({{"name", json::string(card.name)},
                                      {"code", json::number(card.facts.compute_capability)},
                                      {"rules", json_names(ready.rules)},
                                      {"untuned", json_names(ready.untuned)},
                                      {"wrong", json_names(wrong_rules(record))},
                                      {"records", json_names(record.files)},
                                      {"outdated_by", json::string_or_null(program ? program : "")},
                                      {"knows_this_build", json::boolean(record.knows_this_build)}}));
    }
    return json::array(cards);
}

Registry make_registry(Attachment & a) {
    std::memcpy(a.registry, &a.abi->api_version, sizeof(int));
    a.abi->registry_name.in(a.registry) = [](Registry) { return "SSD"; };
    a.abi->registry_device_count.in(a.registry) = [](Registry) { return size_t(0); };
    return a.registry;
}

} // namespace

std::string describe() {
    Attachment & a = attachment();
    const std::lock_guard lock(a.mutex);
    std::vector<std::string> devices;
    for (const auto & [name, family] : a.devices) {
        devices.push_back(
            json::object({{"name", json::string(name)}, {"problem", json::string_or_null(device_problem(family))}}));
    }
    return json::object({{"attached", json::boolean(a.attached)},
                         {"problem", json::string_or_null(a.problem)},
                         {"version", json::string_or_null(a.abi ? a.abi->version : "")},
                         {"api_version", a.abi ? json::number(a.abi->api_version) : "null"},
                         {"devices", json::array(devices)},
                         {"cards", describe_cards(a)}});
}

} // namespace ssd::host

using namespace ssd::host;

// With a score of zero, the host goes on without the backend.
extern "C" GGML_SSD_API int ggml_backend_score() try {
    const std::lock_guard lock(attachment().mutex);
    return passes_self_check(attachment());
} catch (const std::exception &) {
    return 0;
}

extern "C" GGML_SSD_API Registry ggml_backend_init() try {
    Attachment & a = attachment();
    const std::lock_guard lock(a.mutex);
    if (!passes_self_check(a)) {
        return nullptr;
    }
    hook_devices(a);
    if (!std::exchange(a.attached, true) && ssd::settings().greets) {
        greet(a);
    }
    return make_registry(a);
} catch (const std::exception &) {
    return nullptr;
}
