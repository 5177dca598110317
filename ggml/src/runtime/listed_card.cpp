#include "runtime/listed_card.h"

#include "runtime/error.h"
#include "runtime/settings.h"

#include <sstream>

namespace ssd {

ListedCard described_card() {
    ggml_ssd_device facts{};
    std::string name;
    std::istringstream words(settings().explained_card);
    words >> facts.compute_capability >> facts.n_processor >> facts.shared_bytes >> std::ws;
    if (!std::getline(words, name) || facts.compute_capability < 1 || facts.n_processor < 1) {
        throw Error(GGML_SSD_INVALID,
                    "GGML_SSD_EXPLAIN is not a compute capability, SMs, bytes of shared memory and a name");
    }
    return {name, facts};
}

} // namespace ssd
