// A short mixer's launches.

#include "ops/mamba2/short_mixer/cuda/recurrence.cuh"
#include "ops/mamba2/short_mixer/kernels.h"
#include "recurrent/kernels.h"
#include "runtime/cuda/launching.h"
#include "runtime/scratch.h"

namespace ssd::short_mixer {

void mix(const Problem & p, const Plan & plan, void * scratch, unsigned * tickets, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    char * const base = align_scratch(scratch);
    Job job{p,
            plan,
            p.is_lone() ? p.lone_output : reinterpret_cast<float *>(base + plan.gated),
            reinterpret_cast<float *>(base + plan.histories),
            reinterpret_cast<int *>(base + plan.crossed),
            tickets};
    (p.has_one_token() ? mix_one_token : mix_tokens)(job, stream);
    if (!p.is_lone()) {
        job.finish.in = job.gated;
        commit_mixer({job.finish, p.scan.next_history, job.histories, job.crossed, p.scan.n_seq, p.history_size(),
                      p.state_size(), p.norms_last},
                     plan.committing, ordinal, stream);
    }
}

} // namespace ssd::short_mixer
