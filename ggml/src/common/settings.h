// The GGML_SSD* environment variables, read once. docs/backend.md describes them.

#pragma once

#include "ggml-ssd.h"

#include <string>
#include <string_view>

namespace ssd {

struct Settings {
    bool enabled;
    bool log;
    bool mixer;
    int min_tokens; // a sequence must be longer
    std::string_view scan;
    std::string_view precision;
    std::string_view projection;
    std::string_view decode_attention;
    std::string_view indexer;
    std::string_view cpu;
    std::string stats_file;

    ggml_ssd_scan_options cuda_options() const;
};

const Settings & settings();

} // namespace ssd
