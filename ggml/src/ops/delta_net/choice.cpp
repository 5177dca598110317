#include "ops/delta_net/choice.h"

#include "graph/tuned.h"
#include "runtime/settings.h"

namespace ssd::delta_net {
namespace {

using namespace graph;

std::string_view read(const char * variable) { return read_choice(variable, {"auto", "on", "off"}); }

} // namespace

const char * Choice::why_not(Target & target, int64_t n_token) const {
    return is_forced() ? nullptr : why_not_faster(target, rule, "", n_token);
}

bool Choice::may_take(Target & target) const {
    if (!is_on()) {
        return false;
    }
    const Finding * const found = finding_for(target, rule);
    return !why_not(target, found ? found->least() : 1);
}

const Choice & prompt_choice() {
    static const Choice choice{"delta_net", read("GGML_SSD_DELTA_NET")};
    return choice;
}

const Choice & short_choice() {
    static const Choice choice{"short_delta_net", read("GGML_SSD_SHORT_DELTA_NET")};
    return choice;
}

} // namespace ssd::delta_net
