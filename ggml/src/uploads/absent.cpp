// bus.h for a build without CUDA.

#include "runtime/gpu.h"
#include "uploads/bus.h"

namespace ssd::uploads::bus {

using cuda::refuse_without_cuda;

int current_ordinal() { refuse_without_cuda(); }
void make_current(int) { refuse_without_cuda(); }
int64_t free_bytes(int) { refuse_without_cuda(); }
Owned card_memory(int, int64_t) { refuse_without_cuda(); }
Owned pinned_memory(int, int64_t) { refuse_without_cuda(); }
Owned new_stream(int) { refuse_without_cuda(); }
Owned new_event(int) { refuse_without_cuda(); }
Owned pin_read_only(int, const void *, int64_t) { refuse_without_cuda(); }
bool is_pinned(int, const void *) { refuse_without_cuda(); }
void copy(void *, const void *, int64_t, void *) { refuse_without_cuda(); }
void record(void *, void *) { refuse_without_cuda(); }
void follow(void *, void *) { refuse_without_cuda(); }
void finish_event(void *) { refuse_without_cuda(); }
void finish_stream(void *) { refuse_without_cuda(); }

} // namespace ssd::uploads::bus
