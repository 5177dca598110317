// gpu.h for a build without CUDA.

#include "runtime/gpu.h"
#include "runtime/json.h"
#include "runtime/listed_card.h"

namespace ssd::cuda {

Card device_facts(int) { refuse_without_cuda(); }
void load_kernels(int) { refuse_without_cuda(); }
const void * upload(const void *, int64_t, int) { refuse_without_cuda(); }
std::unique_ptr<Queue> Queue::on_current_device() { refuse_without_cuda(); }

std::vector<ListedCard> list_cards() { return {}; }

std::string problem() { return NO_CUDA; }

std::string describe() {
    return json::object({{"toolkit", "null"},
                         {"architectures", "[]"},
                         {"driver", "null"},
                         {"problem", json::string(NO_CUDA)},
                         {"gpus", "[]"}});
}

} // namespace ssd::cuda
