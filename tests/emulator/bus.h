// The emulated card's memory, as bus.cpp and posed_cards.cpp share it.

#pragma once

#include <cstdint>

namespace emulator {

// Of GGML_SSD_CARD_MIB, which is 8192 by default.
int64_t free_card_bytes();

// Fails if there is too little. A negative size gives memory back.
bool claim_card_bytes(int64_t bytes);

// Copies at once, as the card would: from pinned memory it gets the pages that were pinned.
void copy_over_bus(void * to, const void * from, int64_t bytes);

} // namespace emulator
