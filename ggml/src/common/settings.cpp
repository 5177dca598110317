#include "common/settings.h"

#include "common/error.h"
#include "common/log.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <initializer_list>

namespace ssd {
namespace {

std::string variable(const char * name) {
    const char * value = std::getenv(name);
    return value ? value : "";
}

void reject(const char * name, std::string value, const std::string & expected, const std::string & fallback) {
    std::replace_if(value.begin(), value.end(), [](unsigned char c) { return c < ' '; }, '?');
    warn(format("%s=%.80s is not %s; using %s", name, value.c_str(), expected.c_str(), fallback.c_str()));
}

// The first choice is the default.
std::string_view choice(const char * name, std::initializer_list<std::string_view> choices) {
    const std::string value = variable(name);
    std::string expected;
    for (const std::string_view candidate : choices) {
        if (value.empty() || value == candidate) {
            return candidate;
        }
        expected += (expected.empty() ? "one of " : ", ") + std::string(candidate);
    }
    reject(name, value, expected, std::string(*choices.begin()));
    return *choices.begin();
}

int count(const char * name, int fallback) {
    const std::string value = variable(name);
    int parsed = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), parsed);
    if (error == std::errc() && end == value.data() + value.size() && parsed >= 0) {
        return parsed;
    }
    if (!value.empty()) {
        reject(name, value, "a whole number of tokens", std::to_string(fallback));
    }
    return fallback;
}

} // namespace

ggml_ssd_scan_options Settings::cuda_options() const {
    const ggml_ssd_path path = scan == "fused"       ? GGML_SSD_PATH_FUSED
                               : scan == "fused-mma" ? GGML_SSD_PATH_FUSED_MMA
                               : scan == "gemm"      ? GGML_SSD_PATH_GEMM
                                                     : GGML_SSD_PATH_AUTO;
    return {path, precision == "strict" ? GGML_SSD_PRECISION_STRICT : GGML_SSD_PRECISION_FAST};
}

const Settings & settings() {
    static const Settings & read = *new Settings{
        choice("GGML_SSD", {"1", "0"}) == "1",
        choice("GGML_SSD_LOG", {"0", "1"}) == "1",
        choice("GGML_SSD_MIXER", {"1", "0"}) == "1",
        count("GGML_SSD_MIN_TOKENS", 64),
        choice("GGML_SSD_SCAN", {"auto", "fused", "fused-mma", "gemm", "off"}),
        choice("GGML_SSD_PRECISION", {"fast", "strict"}),
        choice("GGML_SSD_PROJECTION",
               {"auto", "fp8", "off", "on", "wgmma", "cublas", "fp8-cublas", "fp8-mma", "fp8-scalar"}),
        choice("GGML_SSD_DECODE_ATTENTION", {"auto", "on", "off"}),
        choice("GGML_SSD_INDEXER", {"auto", "1", "0"}),
        choice("GGML_SSD_CPU", {"auto", "avx512", "avx2", "baseline"}),
        variable("GGML_SSD_STATS"),
    };
    return read;
}

} // namespace ssd
