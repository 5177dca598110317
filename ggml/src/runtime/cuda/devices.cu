// What the library knows of the driver and the cards.

#include "runtime/card.h"
#include "runtime/cuda/launching.h"
#include "runtime/gpu.h"
#include "runtime/json.h"
#include "runtime/listed_card.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

namespace ssd::cuda {
namespace {

std::vector<const void *> & listed_kernels() {
    static auto & all = *new std::vector<const void *>;
    return all;
}

std::string version_text(int version) { return format("%d.%d", version / 1000, version % 1000 / 10); }

int driver_version() {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

int count_devices() {
    const int driver = driver_version();
    if (driver == 0) {
        throw Error(GGML_SSD_UNAVAILABLE, "no CUDA driver");
    }
    if (driver / 1000 < CUDART_VERSION / 1000) {
        throw Error(GGML_SSD_UNAVAILABLE, "the CUDA driver is for " + version_text(driver) + ", and this build needs " +
                                              version_text(CUDART_VERSION / 1000 * 1000));
    }
    int count = 0;
    check(cudaGetDeviceCount(&count), "the CUDA driver cannot be used", GGML_SSD_UNAVAILABLE);
    return count;
}

int attribute(cudaDeviceAttr which, int ordinal) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, ordinal), "reading a device attribute");
    return value;
}

int compute_capability(int ordinal) {
    return 10 * attribute(cudaDevAttrComputeCapabilityMajor, ordinal) +
           attribute(cudaDevAttrComputeCapabilityMinor, ordinal);
}

ggml_ssd_device read_facts(int ordinal) {
    if (const int count = count_devices(); ordinal < 0 || ordinal >= count) {
        throw Error(GGML_SSD_UNAVAILABLE, format("there is no CUDA device %d among %d", ordinal, count));
    }
    ggml_ssd_device facts{compute_capability(ordinal), attribute(cudaDevAttrMultiProcessorCount, ordinal),
                          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal)};
    if (Card(facts).has_mma()) {
        const OnDevice device(ordinal);
        cudaFuncAttributes code{};
        check(cudaFuncGetAttributes(&code, empty_kernel), "this build has no code for the card", GGML_SSD_UNAVAILABLE);
        if (code.ptxVersion < 90) {
            facts.compute_capability = code.ptxVersion;
            facts.shared_bytes = std::min(facts.shared_bytes, Card(facts).generation_shared_bytes());
        }
#ifdef SSD_POSED_CAPABILITY
        facts.compute_capability = SSD_POSED_CAPABILITY;
        facts.n_processor = std::min(facts.n_processor, SSD_POSED_CAPABILITY == 121 ? 48 : 170);
        facts.shared_bytes = std::min(facts.shared_bytes, Card(facts).generation_shared_bytes());
#endif
    }
    return facts;
}

} // namespace

Card device_facts(int ordinal) {
    static auto & known = *new std::map<int, ggml_ssd_device>;
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    const auto found = known.find(ordinal);
    return found != known.end() ? found->second : known.emplace(ordinal, read_facts(ordinal)).first->second;
}

std::vector<ListedCard> list_cards() {
    std::vector<ListedCard> cards;
    for (int ordinal = 0, count = count_devices(); ordinal < count; ++ordinal) {
        cudaDeviceProp card{};
        check(cudaGetDeviceProperties(&card, ordinal), "reading a device's properties");
        const int own = 10 * card.major + card.minor;
        int code = 0;
        std::istringstream built(SSD_CUDA_ARCHITECTURES);
        for (std::string name; built >> name;) {
            int number = 0;
            const bool is_ptx = name.rfind("sm_", 0) != 0;
            if (std::sscanf(name.c_str(), "%*[^0-9]%d", &number) == 1 && number <= own &&
                (is_ptx || number / 10 == card.major)) {
                code = std::max(code, number);
            }
        }
#ifdef SSD_POSED_CAPABILITY
        cards.push_back({card.name, ggml_ssd_device{SSD_POSED_CAPABILITY, 0, 0}});
#else
        cards.push_back({card.name, ggml_ssd_device{code < 90 ? code : own, 0, 0}});
#endif
    }
    return cards;
}

bool list_kernel(const void * kernel) { return listed_kernels().emplace_back(kernel); }

// PTX would be compiled first, which takes far too long for kernels that may never be used.
void load_kernels(int ordinal) {
    const OnDevice device(ordinal);
    const bool has_machine_code =
        std::strstr(SSD_CUDA_ARCHITECTURES, format("sm_%d", compute_capability(ordinal) / 10).c_str());
    for (size_t i = 0; has_machine_code && i < listed_kernels().size(); ++i) {
        cudaFuncAttributes code{};
        check(cudaFuncGetAttributes(&code, listed_kernels()[i]), "loading kernels");
    }
}

void allow_shared_memory(const void * kernel, bool shares_sms) {
    static auto & allowed = *new std::set<std::pair<int, const void *>>;
    static std::mutex mutex;
    int ordinal = 0;
    check(cudaGetDevice(&ordinal), "finding the device");
    const std::lock_guard lock(mutex);
    if (!allowed.count({ordinal, kernel})) {
        cudaFuncAttributes code{};
        check(cudaFuncGetAttributes(&code, kernel), "asking for shared memory");
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   int(device_facts(ordinal).shared_bytes - code.sharedSizeBytes)),
              "asking for shared memory");
        if (shares_sms) {
            check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                       cudaSharedmemCarveoutMaxShared),
                  "asking for shared memory");
        }
        allowed.insert({ordinal, kernel});
    }
}

int current_device() {
    count_devices();
    int ordinal = 0;
    check(cudaGetDevice(&ordinal), "finding the device", GGML_SSD_UNAVAILABLE);
    return ordinal;
}

std::string problem() {
    try {
        count_devices();
        return "";
    } catch (const Error & error) {
        return error.what();
    }
}

std::string describe() {
    std::vector<std::string> architectures, gpus;
    std::istringstream built(SSD_CUDA_ARCHITECTURES);
    for (std::string name; built >> name;) {
        architectures.push_back(json::string(name));
    }
    const std::string cause = problem();
    for (int ordinal = 0; cause.empty() && ordinal < count_devices(); ++ordinal) {
        cudaDeviceProp card{};
        check(cudaGetDeviceProperties(&card, ordinal), "reading a device's properties");
        gpus.push_back(json::object({{"name", json::string(card.name)},
                                     {"compute_capability", json::number(compute_capability(ordinal))},
                                     {"sm_count", json::number(card.multiProcessorCount)}}));
    }
    const int driver = driver_version();
    return json::object({{"toolkit", json::string(version_text(CUDART_VERSION))},
                         {"architectures", json::array(architectures)},
                         {"driver", json::string_or_null(driver ? version_text(driver) : "")},
                         {"problem", json::string_or_null(cause)},
                         {"gpus", json::array(gpus)}});
}

} // namespace ssd::cuda
