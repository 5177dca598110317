// What uploads ask of CUDA. Each function throws an Error when it fails. Streams and events are CUDA's own handles.

#pragma once

#include <cstdint>
#include <memory>

namespace ssd::uploads::bus {

// It frees or undoes what it stands for.
using Owned = std::shared_ptr<void>;

int current_ordinal();
void make_current(int ordinal);
int64_t free_bytes(int ordinal);

Owned card_memory(int ordinal, int64_t bytes);
Owned pinned_memory(int ordinal, int64_t bytes);
Owned new_stream(int ordinal);
Owned new_event(int ordinal);

// Every card may then read these bytes. CUDA refuses a copy that begins in them and ends past them.
Owned pin_read_only(int ordinal, const void * data, int64_t bytes);
bool is_pinned(int ordinal, const void * data);

// To the card, from its own memory or from pinned memory.
void copy(void * to, const void * from, int64_t bytes, void * stream);
void record(void * event, void * stream);
void follow(void * event, void * stream);

// These wait.
void finish_event(void * event);
void finish_stream(void * stream);

} // namespace ssd::uploads::bus
