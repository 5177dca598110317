// Chooses how to run a scan. Pure: it reads sizes and device facts, and no tensor.

#pragma once

#include "ops/mamba2/scan/problem.h"
#include "runtime/card.h"

#include <string>

namespace ssd {

// How a block runs each 16 channels. All but the first are Hopper's.
enum class FusedForm {
    LANES,       // one warp on mma.sync, whose lanes move x, z and y
    TMA,         // the same, but TMA moves them
    WGMMA,       // a scan alone: one warp of a group of four, on wgmma
    RELAY,       // the same, but two blocks share a sequence
    SPECIALISED, // a mixer: a token warp and a state warp, each of a group of four, on wgmma
};

struct FusedShape {
    FusedForm form;
    int n_warp;     // sets of 16 channels in a block
    int n_part;     // blocks that share a head's channels
    int n_stage;    // chunks of B and C in shared memory
    bool bulk_copy; // B and C arrive by TMA, not cp.async
    int shared_bytes;
    int n_preparer; // blocks that prepare B and C beside the main kernel, on SMs that it leaves idle; 0 prepares first
};

struct ScanPlan {
    ggml_ssd_path path; // FUSED, GEMM or CPU
    int n_term;         // F16 values in an operand: 1, or 2 in strict precision
    int segment_chunks; // the most chunks that scratch holds at once
    int n_segment;
    int64_t scratch_bytes;
    FusedShape fused;
};

// Throws an Error that is INVALID for a wrong argument and UNSUPPORTED where the device or the path cannot run it.
ScanPlan plan_scan(const ScanProblem & problem, const ggml_ssd_scan_options & options, const Card & card);

std::string describe(const ScanProblem & problem, const ScanPlan & plan);
const char * path_name(ggml_ssd_path path);

} // namespace ssd
