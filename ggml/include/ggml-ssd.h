// The C API of ggml-ssd: the Mamba-2 scan on raw pointers, its plans, and the backend's counters.
//
// Every function is thread-safe and none aborts. One that fails returns a status other than GGML_SSD_OK and leaves the
// cause in ggml_ssd_last_error(). Zero-initialise each struct before filling it in: zero is every field's default.

#pragma once

#include <stddef.h>
#include <stdint.h>

#define GGML_SSD_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ggml_ssd_status {
    GGML_SSD_OK = 0,
    GGML_SSD_INVALID = 1,     // an argument is wrong
    GGML_SSD_UNSUPPORTED = 2, // the path that was asked for cannot run this problem on this device
    GGML_SSD_UNAVAILABLE = 3, // no CUDA in this build, no driver, no such device, or no cuBLAS
    GGML_SSD_FAILED = 4,      // CUDA, cuBLAS or the system reported an error
} ggml_ssd_status;

typedef enum ggml_ssd_type {
    GGML_SSD_F32 = 0,
    GGML_SSD_F16 = 1,
    GGML_SSD_BF16 = 2,
} ggml_ssd_type;

typedef enum ggml_ssd_path {
    GGML_SSD_PATH_AUTO = 0,
    GGML_SSD_PATH_FUSED = 1, // CUDA: the state stays in registers across chunks
    GGML_SSD_PATH_GEMM = 2,  // CUDA: cuBLAS and a masked MMA kernel, for any shape
    GGML_SSD_PATH_CPU = 3,
    GGML_SSD_PATH_FUSED_MMA = 4, // an option only: FUSED as cards other than Hopper run it, with mma.sync and cp.async
} ggml_ssd_path;

typedef enum ggml_ssd_precision {
    GGML_SSD_PRECISION_FAST = 0,   // tensor-core operands are scaled F16
    GGML_SSD_PRECISION_STRICT = 1, // each operand is the sum of two F16 values; the CPU computes in F32 either way
} ggml_ssd_precision;

// A tensor with one row per token. A row is contiguous and aligned to its element type. Strides count elements.
typedef struct ggml_ssd_rows {
    void * data;
    int64_t stride_token;
    int64_t stride_seq; // unused in a ragged batch
    int32_t type;       // ggml_ssd_type
} ggml_ssd_rows;

// For each sequence and head h, with g = h / (n_head / n_group), for each token t:
//
//     d = softplus(dt[t, h])     S = exp(d A[h]) S + d x[t, h, :] B[t, g, :]^T     y[t, h, :] = S C[t, g, :]
//
// Shapes are written outermost first. Every pointer is in the memory of the device that runs the scan. Inputs may
// overlap each other; outputs overlap nothing.
typedef struct ggml_ssd_scan_params {
    int32_t n_head;
    int32_t head_dim;
    int32_t n_group;
    int32_t d_state;
    int32_t n_seq;
    int32_t n_token;    // of each sequence; in a ragged batch, of all sequences together
    int32_t n_slot;     // rows of state_in
    int32_t n_snapshot; // K; 0 means 1

    ggml_ssd_rows x;  // [n_seq][n_token][n_head][head_dim]
    ggml_ssd_rows dt; // [n_seq][n_token][n_head], before softplus
    ggml_ssd_rows B;  // [n_seq][n_token][n_group][d_state]
    ggml_ssd_rows C;  // [n_seq][n_token][n_group][d_state]
    ggml_ssd_rows y;  // [n_seq][n_token][n_head][head_dim], written

    const float * A; // [n_head], at most zero

    // [n_slot][n_head][head_dim][d_state]. NULL starts every sequence from zero.
    const float * state_in;
    // [n_seq], each sequence's row of state_in. NULL means 0, 1, 2... An id outside [0, n_slot) starts from zero.
    const int32_t * ids;
    // [n_seq + 1], ascending: sequence i is the tokens cu_seqlens[i] to cu_seqlens[i + 1], and the tensors above have
    // no n_seq axis. Entries are clamped to [0, n_token]. NULL means that all sequences have n_token tokens.
    const int32_t * cu_seqlens;
    // [K][n_seq][n_head][head_dim][d_state], written. Snapshot k is the state before a sequence's last k tokens.
    // A sequence of n tokens writes its first max(1, min(K, n)) snapshots.
    float * state_out;
} ggml_ssd_scan_params;

typedef struct ggml_ssd_scan_options {
    int32_t path;      // ggml_ssd_path
    int32_t precision; // ggml_ssd_precision
} ggml_ssd_scan_options;

// What a plan needs to know of a device. Fill it in by hand to plan for a card that is not there.
typedef struct ggml_ssd_device {
    int32_t compute_capability; // 90 for 9.0; 0 for the CPU
    int32_t n_processor;        // SMs, or CPU threads
    int64_t shared_bytes;       // the most shared memory that one block may ask for
} ggml_ssd_device;

typedef struct ggml_ssd_plan {
    int32_t path; // FUSED, GEMM or CPU
    int64_t scratch_bytes;
    char text[256]; // the plan in one line
} ggml_ssd_plan;

// The cause of this thread's last failure.
GGML_SSD_API const char * ggml_ssd_last_error(void);

GGML_SSD_API ggml_ssd_status ggml_ssd_cuda_device(int ordinal, ggml_ssd_device * device);

// A pure function of the sizes in `params`, of whether cu_seqlens is set, and of the other arguments. It reads no
// tensor and needs no GPU. `options` may be NULL, here and below.
GGML_SSD_API ggml_ssd_status ggml_ssd_scan_plan(const ggml_ssd_scan_params * params,
                                                const ggml_ssd_scan_options * options, const ggml_ssd_device * device,
                                                ggml_ssd_plan * plan);

// Queues the scan on `stream`, a cudaStream_t of device `ordinal`. It neither allocates scratch nor synchronises, so it
// may be captured in a CUDA graph. `scratch` has the plan's size and belongs to the scan until that has run.
GGML_SSD_API ggml_ssd_status ggml_ssd_scan_cuda(const ggml_ssd_scan_params * params,
                                                const ggml_ssd_scan_options * options, void * scratch,
                                                int64_t scratch_bytes, int ordinal, void * stream);

// Computes share `thread` of `n_thread` on the calling thread. The scan is complete when every share has returned; the
// shares may run at once or in any order. All get the same `scratch`, sized by a plan for n_thread processors.
GGML_SSD_API ggml_ssd_status ggml_ssd_scan_cpu(const ggml_ssd_scan_params * params, void * scratch,
                                               int64_t scratch_bytes, int thread, int n_thread);

// JSON texts, valid until this thread's next call of the same function; docs/backend.md gives their fields.
GGML_SSD_API const char * ggml_ssd_stats(void);    // the counters that GGML_SSD_STATS writes
GGML_SSD_API const char * ggml_ssd_describe(void); // the build, the GPUs, the host and the settings

#ifdef __cplusplus
}
#endif
