// The convolution's history. The host's allocator frees it before the scan, so y may lie over it: a mixer first stages
// a copy in scratch. The same step stores the next history.

#pragma once

#include "ops/mamba2/scan/problem.h"

namespace ssd {

SSD_ANYWHERE void stage_history(const ScanProblem & p, int seq, int channel, float * staged) {
    stage_history(p.conv, p.next_history, p.x, p.n_token, seq, channel,
                  staged + (int64_t(seq) * p.n_channel() + channel) * CONV_HISTORY);
}

inline ScanProblem with_staged_history(ScanProblem p, const char * staged) {
    if (p.is_mixer()) {
        p.conv.history = reinterpret_cast<const float *>(staged);
        p.conv.history_stride_seq = int64_t(p.n_channel()) * CONV_HISTORY;
    }
    return p;
}

} // namespace ssd
