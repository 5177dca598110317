// kernels.h for a build without CUDA.

#include "recurrent/kernels.h"
#include "runtime/gpu.h"

namespace ssd::cuda {

void finish_mixer(const FinishProblem &, int, void *) { refuse_without_cuda(); }
void commit_mixer(const CommitProblem &, const Link &, int, void *) { refuse_without_cuda(); }

} // namespace ssd::cuda
