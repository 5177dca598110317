// What the processor can do.

#pragma once

#include <string_view>

// Compiles a function for each vector width, and picks one when the library is loaded.
#ifdef __x86_64__
#define SSD_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SSD_VECTORISED
#endif

namespace ssd {

// The widest vectors that it has and GGML_SSD_CPU allows: "avx512", "avx2" or "baseline".
std::string_view cpu_vectors();

} // namespace ssd
