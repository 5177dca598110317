// The order of the launches. Between segments the states wait in the newest snapshot.

#include "ops/delta_net/chunked/cuda/job.h"
#include "ops/delta_net/chunked/kernels.h"
#include "runtime/scratch.h"

namespace ssd::delta_net::chunked {

void run(const Problem & problem, const Plan & plan, void * scratch, int ordinal, void * stream) {
    const cuda::OnDevice device(ordinal);
    const auto queue = static_cast<cudaStream_t>(stream);
    char * const base = align_scratch(scratch);
    const auto floats = [&](int64_t offset) { return offset < 0 ? nullptr : reinterpret_cast<float *>(base + offset); };

    Job job{problem,
            Chunks(problem),
            0,
            0,
            reinterpret_cast<KeyOperands *>(base + plan.key_operands),
            reinterpret_cast<HeadOperands *>(base + plan.head_operands),
            floats(plan.value_history),
            floats(plan.first_states)};
    if (plan.output >= 0) {
        const int64_t row = int64_t(job.n_head) * HEAD_DIM;
        job.out = {floats(plan.output), HEAD_DIM, row, row * job.n_token};
    }
    for (; job.first_chunk < job.chunks.count(); job.first_chunk += job.n_chunk) {
        job.n_chunk = lesser(plan.segment_chunks, job.chunks.count() - job.first_chunk);
        (job.gates_channels ? prepare_channel_gates : prepare_head_gates)(job, queue);
        recur(job, plan, queue);
    }
    if (job.norm.weights) {
        normalise(job, plan, queue);
    }
}

} // namespace ssd::delta_net::chunked
