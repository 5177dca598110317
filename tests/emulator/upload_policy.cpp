// The pure functions of uploads/, for tests/uploads/test_upload_policy.py.

#include "ggml-ssd.h"
#include "uploads/memory.h"

using namespace ssd::uploads;

extern "C" {

GGML_SSD_API const char * ggml_ssd_upload_method(int64_t bytes, int64_t total, int64_t available, bool is_pinned) {
    return counter_of(method_for(bytes, {total, available}, is_pinned));
}

GGML_SSD_API int64_t ggml_ssd_window_bytes(int64_t present, int64_t free, int64_t limit, bool is_rehearsed) {
    return window_bytes(present, free, limit, is_rehearsed);
}

GGML_SSD_API bool ggml_ssd_is_worth_fetching(double tokens, double unused) { return is_worth_fetching(tokens, unused); }

GGML_SSD_API void ggml_ssd_read_memory(const char * root, Memory * memory) { *memory = read_memory(root); }
}
