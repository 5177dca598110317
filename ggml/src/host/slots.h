// Finds where the host's objects keep a function, by seeing which marker in a dummy object gets called.

#pragma once

#include "host/abi.h"
#include "runtime/error.h"

#include <array>
#include <numeric>
#include <utility>

namespace ssd::host {

inline thread_local int called_marker;

template <int INDEX> intptr_t marker() {
    called_marker = INDEX;
    return 0;
}

template <int... INDEX> auto markers(std::integer_sequence<int, INDEX...>) { return std::array{marker<INDEX>...}; }

// Where `call` reaches several markers, the last one counts.
template <class Function, class Call> void find_slot(Slot<Function> & slot, const char * what, Call call) {
    auto dummy = markers(std::make_integer_sequence<int, MAX_SLOTS>());
    called_marker = -1;
    call(dummy.data());
    require(called_marker >= 0, format("it has no slot for %s", what).c_str());
    slot.index = called_marker;
}

// Where an object keeps the pointer that `get` returns.
template <class Get> int place_of(Get get) {
    std::array<intptr_t, MAX_SLOTS> numbered;
    std::iota(numbered.begin(), numbered.end(), 0);
    return int(intptr_t(get(numbered.data())));
}

} // namespace ssd::host
