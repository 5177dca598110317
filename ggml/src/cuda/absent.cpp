// cuda.h for a build without CUDA.

#include "common/error.h"
#include "common/json.h"
#include "cuda/cuda.h"

namespace ssd::cuda {
namespace {

constexpr const char * CAUSE = "this build of ggml-ssd has no CUDA";

[[noreturn]] void refuse() { throw Error(GGML_SSD_UNAVAILABLE, CAUSE); }

} // namespace

ggml_ssd_device device_facts(int) { refuse(); }
void require(const ScanPlan &, int) { refuse(); }
void scan(const ScanProblem &, const ScanPlan &, void *, int, void *) { refuse(); }
void finish_mixer(const FinishProblem &, int, void *) { refuse(); }
bool can_project(const Activations &, const Product &, const projection::Plan &, int) { refuse(); }
void project(const Activations &, bool, const Product &, const projection::Plan &, void *, int, void *) { refuse(); }
void attend(const AttentionProblem &, const attention::Plan &, void *, int, void *) { refuse(); }
void index_pages(const IndexProblem &, const indexer::Plan &, void *, int, void *) { refuse(); }
void gather_keys(const KeyGather &, int, void *) { refuse(); }
void score_masked(const MaskedScores &, const indexer::Plan &, int, void *) { refuse(); }
std::unique_ptr<Queue> Queue::on_current_device() { refuse(); }

std::string problem() { return CAUSE; }

std::string describe() {
    return json::object({{"toolkit", "null"},
                         {"architectures", "[]"},
                         {"driver", "null"},
                         {"problem", json::string(CAUSE)},
                         {"gpus", "[]"}});
}

} // namespace ssd::cuda
