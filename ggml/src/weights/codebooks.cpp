#include "weights/codebooks.h"

#include "runtime/gpu.h"

#include <cmath>
#include <map>
#include <mutex>
#include <vector>

namespace ssd {
namespace {

constexpr uint8_t F16_ONE = 0x3c; // its high byte

// Where a block names its first entry. With a factor of 1 and all else zero, that entry's weights are `unit` times it.
struct Probe {
    int n_entry, entry_length;
    int low_byte, high_byte; // of the entry's number
    float unit;
    int origin; // added to each value
};

Probe probe_of(WeightType type) {
    using W = WeightType;
    return type == W::IQ2_XXS   ? Probe{256, 8, 2, 3, 1.0f / 8, 0}
           : type == W::IQ2_XS  ? Probe{512, 8, 2, 3, 1.0f / 8, 0}
           : type == W::IQ2_S   ? Probe{1024, 8, 2, 66, 1.0f / 8, 0}
           : type == W::IQ3_XXS ? Probe{256, 4, 2, 3, 1.0f / 4, 0}
           : type == W::IQ3_S   ? Probe{512, 4, 2, 66, 1, 0}
           : type == W::IQ1_S   ? Probe{2048, 8, 2, 34, 1.0f / 8, 64}
                                : Probe{2048, 8, 0, 32, 1.0f / 8, 64};
}

std::vector<uint8_t> read_codebook(const WeightFormat & format, Dequantize dequantize) {
    const Probe probe = probe_of(format.type);
    std::vector<uint8_t> block(format.block_bytes), codebook;
    std::vector<float> values(format.block_length);
    if (format.type == WeightType::IQ1_M) {
        block[53] = F16_ONE << 4 & 0xf0;
        block[55] = F16_ONE & 0xf0;
    } else {
        block[1] = F16_ONE;
    }
    for (int entry = 0; entry < probe.n_entry; ++entry) {
        block[probe.low_byte] = uint8_t(entry);
        block[probe.high_byte] = uint8_t(entry >> 8);
        dequantize(block.data(), values.data(), format.block_length);
        for (int i = 0; i < probe.entry_length; ++i) {
            const float value = values[i] / probe.unit;
            require(value == std::round(value) && std::abs(value) < 64 && value + probe.origin > 0,
                    "the host's codebook for its type of weights is not of the known kind");
            codebook.push_back(uint8_t(value + probe.origin));
        }
    }
    return codebook;
}

} // namespace

const void * codebook_on_device(const WeightFormat & format, Dequantize dequantize, int ordinal) {
    if (!format.has_codebook) {
        return nullptr;
    }
    static auto & known = *new std::map<std::pair<WeightType, int>, const void *>;
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    const auto found = known.find({format.type, ordinal});
    if (found != known.end()) {
        return found->second;
    }
    const std::vector<uint8_t> codebook = read_codebook(format, dequantize);
    return known[{format.type, ordinal}] =
               ordinal < 0 ? nullptr : cuda::upload(codebook.data(), codebook.size(), ordinal);
}

} // namespace ssd
