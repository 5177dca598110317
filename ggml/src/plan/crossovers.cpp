#include "plan/crossovers.h"

#include "common/error.h"
#include "common/log.h"
#include "plan/cards.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <sstream>

namespace ssd::projection {
namespace {

constexpr const char * HEADER = "ggml-ssd-tune 1";

// By `ggml-ssd tune` on an H100, quantized products gain 38% or more from 128 tokens on. The host's 16-bit and FP8
// products are cuBLAS's, like ours. Those gain by the neighbours that are folded in, so their figures are
// llama-bench's.
constexpr int QUANTIZED_TOKENS = 128, FP8_TOKENS = 256, F16_TOKENS = 512, BF16_TOKENS = 2048;
constexpr int64_t LEAST_WEIGHTS = 1 << 21;        // a smaller matrix leaves most SMs idle
constexpr int64_t LEAST_PRODUCTS = 4'000'000'000; // ours take 25 microseconds at the least, and a cut in the graph

std::string file_of(std::string name) {
    std::replace_if(name.begin(), name.end(), [](unsigned char c) { return !std::isalnum(c); }, '-');
    const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
    return (cache && *cache ? cache : std::string(home ? home : "") + "/.cache") + "/ggml-ssd/tune/" + name + ".txt";
}

} // namespace

Crossovers::Crossovers(const std::string & text, const std::string & origin, const ggml_ssd_device & device) {
    for (const WeightFormat & f : WEIGHT_FORMATS) {
        if (device.compute_capability == HOPPER) {
            least_tokens[f.type] = f.is_quantized()             ? QUANTIZED_TOKENS
                                   : f.type == WeightType::F16  ? F16_TOKENS
                                   : f.type == WeightType::BF16 ? BF16_TOKENS
                                                                : FP8_TOKENS;
        }
    }
    std::istringstream lines(text);
    std::string line;
    if (std::getline(lines, line) && line != HEADER) {
        warn(format("%s does not start with \"%s\"; ignoring it", origin.c_str(), HEADER));
        return;
    }
    for (int number = 2; std::getline(lines, line); ++number) {
        std::istringstream words(line);
        std::string name, rest;
        int tokens = -1;
        if (!(words >> name) || name[0] == '#') {
            continue;
        }
        const auto f = std::find_if(std::begin(WEIGHT_FORMATS), std::end(WEIGHT_FORMATS),
                                    [&](const WeightFormat & each) { return name == each.name; });
        if (f != std::end(WEIGHT_FORMATS) && words >> tokens && tokens >= 0 && !(words >> rest)) {
            least_tokens[f->type] = tokens;
        } else {
            warn(format("line %d of %s is not a weight type and a number of tokens; ignoring it", number,
                        origin.c_str()));
        }
    }
}

const char * Crossovers::obstacle(const WeightFormat & f, bool fp8, int64_t n_row, int64_t n_column,
                                  int64_t n_token) const {
    const auto found = least_tokens.find(f.type);
    if (!fp8 && found == least_tokens.end()) {
        return "it is not known to be faster on this card: run `ggml-ssd tune`";
    }
    const int least = fp8 ? FP8_TOKENS : found->second;
    if (least == 0) {
        return "the host is faster for this type of weights on this card";
    }
    if (n_token < least) {
        return "the host is faster for so few tokens";
    }
    return n_row * n_column < LEAST_WEIGHTS || n_row * n_column * n_token < LEAST_PRODUCTS
               ? "the host is faster for so small a product"
               : nullptr;
}

const Crossovers & crossovers(const std::string & name, const ggml_ssd_device & device) {
    static auto & known = *new std::map<std::string, Crossovers>;
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (const auto found = known.find(name); found != known.end()) {
        return found->second;
    }
    const std::string path = file_of(name);
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return known.try_emplace(name, text.str(), path, device).first->second;
}

} // namespace ssd::projection
