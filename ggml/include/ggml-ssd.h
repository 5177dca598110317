// The C API of ggml-ssd: the Mamba-2 scan, decode attention, the page indexer and the gated delta rule on raw pointers,
// their plans, and the backend's counters.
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
    GGML_SSD_E4M3 = 3, // for the indexer alone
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
    // [n_seq], each sequence's row of state_in, under n_slot. NULL means 0, 1, 2... A negative id starts from zero.
    const int32_t * ids;
    // [n_seq + 1], ascending: sequence i is the tokens cu_seqlens[i] to cu_seqlens[i + 1], and the tensors above have
    // no n_seq axis. Entries are from 0 to n_token, and y is zero for a token that is in no sequence.
    // NULL means that all sequences have n_token tokens.
    const int32_t * cu_seqlens;
    // [K][n_seq][n_head][head_dim][d_state], written. Snapshot k is the state before a sequence's last k tokens.
    // If K is above 1, every sequence must have at least K tokens.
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

// Returns INVALID unless A, ids and cu_seqlens hold what is said of them above. Here those three are in the CPU's
// memory, and no other tensor is read. ggml_ssd_scan_cpu() makes this check itself. The functions for a GPU cannot, as
// they never wait for it: with wrong values they stay within the tensors, but their result means nothing.
GGML_SSD_API ggml_ssd_status ggml_ssd_check_scan(const ggml_ssd_scan_params * params);

// Queues the scan on `stream`, a cudaStream_t of device `ordinal`. It neither allocates scratch nor synchronises, so it
// may be captured in a CUDA graph. `scratch` has the plan's size and belongs to the scan until that has run.
GGML_SSD_API ggml_ssd_status ggml_ssd_scan_cuda(const ggml_ssd_scan_params * params,
                                                const ggml_ssd_scan_options * options, void * scratch,
                                                int64_t scratch_bytes, int ordinal, void * stream);

// What a BF16 layer adds to a scan: d = softplus(dt + dt_bias), and y becomes (y + D x) silu(z). Any data may be NULL.
typedef struct ggml_ssd_scan_gate {
    ggml_ssd_rows dt_bias, D; // [n_head], of any type; their strides are unused
    ggml_ssd_rows z;          // as x
} ggml_ssd_scan_gate;

// ggml_ssd_scan_cuda() with a gate, and the same scratch. It returns UNSUPPORTED unless the plan is the fused path in
// fast precision, d_state is 128, and x, B, C, y and z are BF16 with rows that are aligned to 16 bytes.
GGML_SSD_API ggml_ssd_status ggml_ssd_gated_scan_cuda(const ggml_ssd_scan_params * params,
                                                      const ggml_ssd_scan_gate * gate,
                                                      const ggml_ssd_scan_options * options, void * scratch,
                                                      int64_t scratch_bytes, int ordinal, void * stream);

// Computes share `thread` of `n_thread` on the calling thread. The scan is complete when every share has returned; the
// shares may run at once or in any order. All get the same `scratch`, sized by a plan for n_thread processors.
GGML_SSD_API ggml_ssd_status ggml_ssd_scan_cpu(const ggml_ssd_scan_params * params, void * scratch,
                                               int64_t scratch_bytes, int thread, int n_thread);

// A tensor with 128 contiguous values for each head of each token. Strides count elements.
typedef struct ggml_ssd_heads {
    void * data;
    int64_t stride_head;
    int64_t stride_token;
    int64_t stride_seq; // in a paged cache, from one page to the next
    int32_t type;       // ggml_ssd_type
} ggml_ssd_heads;

// F16 values, contiguous over keys. Sequence s and head h read entry [s % n_seq][h % n_head]. Strides count elements.
typedef struct ggml_ssd_mask {
    const void * data; // [n_seq][n_head][n_query][n_key], or NULL
    int64_t stride_query;
    int64_t stride_head;
    int64_t stride_seq;
    int32_t n_head; // 0 means 1, here and below
    int32_t n_seq;
} ggml_ssd_mask;

// For each sequence, query i and head h, with g = h / (n_head / n_kv_head), over the keys j that the query sees:
//
//     s[j] = cap(scale q[i, h] . k[j, g]) + slope[h] mask[i, j]     out[i, h] = softmax(s, sinks[h]) v[:, g]
//
// A query sees no key that is past the sequence's length, on no page, outside its window or masked by -inf. If it sees
// none, its output is zero. Keys that are past the length or on no page are not read. The others' values must be
// finite.
typedef struct ggml_ssd_attention_params {
    int32_t n_seq;
    int32_t n_query; // of each sequence
    int32_t n_head;
    int32_t n_kv_head;
    int32_t n_key;     // the most that a sequence has
    int32_t n_page;    // in a paged cache
    int32_t page_size; // its keys on a page; 1 makes page_table ggml's kv_rows
    int32_t causal;    // the queries are a sequence's last tokens, and each sees no later key
    int32_t window;    // if above 0, and causal, a query sees only this many keys, ending with its own

    float scale;    // usually 1 / sqrt(128)
    float soft_cap; // if not 0, cap(x) = soft_cap tanh(x / soft_cap)
    float max_bias; // if above 0, the slopes are ALiBi's, as in ggml; or else they are 1

    ggml_ssd_heads q;   // [n_seq][n_query][n_head][128]
    ggml_ssd_heads k;   // [n_seq][n_key][n_kv_head][128], or paged, [n_page][page_size][n_kv_head][128]
    ggml_ssd_heads v;   // as k. Both are F16 or both BF16, with each head aligned to 16 bytes.
    ggml_ssd_heads out; // as q, written; it overlaps nothing
    ggml_ssd_mask mask;

    const int32_t * lengths; // [n_seq], from 0 to n_key. NULL means n_key.
    // [n_seq][ceil(n_key / page_size)], or NULL if the cache is not paged. A negative entry is no page. The others are
    // under n_page, but for those past a sequence's length, which may hold anything.
    const int32_t * page_table;
    const float * sinks; // [n_head], or NULL: one more logit, whose value is zero
} ggml_ssd_attention_params;

// The planner's constants, in units of the time that a block takes for 128 keys. See docs/internals/attention.md.
typedef struct ggml_ssd_attention_costs {
    double block;         // what a block costs besides its keys
    double combine_wave;  // for each split, a wave of the combining kernel
    double combine_floor; // for each split, the least that combining costs
    int32_t least_tiles;  // of 128 keys, that a split must leave each block; 0 means 2
    int32_t any_split;    // not only the powers of two; a block then needs 64 keys, whatever least_tiles says
} ggml_ssd_attention_costs;

typedef struct ggml_ssd_attention_options {
    int32_t n_split;                        // blocks that share a sequence's keys, up to 1024; 0 leaves it to the plan
    const ggml_ssd_attention_costs * costs; // NULL for the library's own
} ggml_ssd_attention_options;

typedef struct ggml_ssd_attention_plan {
    int32_t tile_rows; // pairs of a query and a head that one block takes
    int32_t n_unit;    // blocks when unsplit
    int32_t n_split;
    int32_t longest_first; // the order of the blocks; 0 is natural
    double cost;           // by the model
    int64_t scratch_bytes; // 0 when unsplit
    char text[256];
} ggml_ssd_attention_plan;

// A pure function of the sizes in `params`, of `causal` and `window`, and of the other arguments.
GGML_SSD_API ggml_ssd_status ggml_ssd_plan_attention(const ggml_ssd_attention_params * params,
                                                     const ggml_ssd_attention_options * options,
                                                     const ggml_ssd_device * device, ggml_ssd_attention_plan * plan);

// As ggml_ssd_check_scan(), for `lengths` and `page_table`.
GGML_SSD_API ggml_ssd_status ggml_ssd_check_attention(const ggml_ssd_attention_params * params);

// Queues it as ggml_ssd_scan_cuda() does a scan.
GGML_SSD_API ggml_ssd_status ggml_ssd_attention_cuda(const ggml_ssd_attention_params * params,
                                                     const ggml_ssd_attention_options * options, void * scratch,
                                                     int64_t scratch_bytes, int ordinal, void * stream);

#define GGML_SSD_PAGE_KEYS 128
#define GGML_SSD_SELECTED_PAGES 16

// What the indexer finds wrong on the device.
typedef enum ggml_ssd_index_fault {
    GGML_SSD_INDEX_SOUND = 0,
    GGML_SSD_INDEX_BAD_QUERIES = 1, // cu_queries does not ascend from 0 to n_token
    GGML_SSD_INDEX_BAD_LENGTH = 2,  // a length is under its sequence's queries, or over max_keys
    GGML_SSD_INDEX_BAD_PAGE = 3,    // a page that holds some of a sequence's keys is outside [0, n_page)
} ggml_ssd_index_fault;

// Chooses pages of keys for block-sparse attention. Query i of a sequence is at position length - queries + i, on the
// local page position / 128. For each page p before that one:
//
//     scores[h, i, p] = the largest q[i, h] . key, over the page's keys
//
// The selection is the 15 best of those pages, best first and a tie to the lower, and then the local page. Up to local
// page 15 it is every page in order, and then -1. Pages are numbered within their sequence.
typedef struct ggml_ssd_index_params {
    int32_t n_seq;
    int32_t n_token;  // the queries of all sequences together
    int32_t n_head;   // 1, 2 or 4
    int32_t max_keys; // the most that a sequence has
    int32_t n_page;
    int32_t type; // of q and keys: GGML_SSD_E4M3 or GGML_SSD_F16

    const void * q;             // [n_token][n_head][128], aligned to 16 bytes
    const void * keys;          // [n_page][128][128], aligned to 16 bytes
    const int32_t * cu_queries; // [n_seq + 1]: sequence s has the tokens cu_queries[s] to cu_queries[s + 1]
    const int32_t * lengths;    // [n_seq], the keys of each sequence, with those of its queries
    const int32_t * page_table; // [n_seq][ceil(max_keys / 128)]

    // [n_head][n_token][score_pitch], written only for p before the local page. NULL keeps the scores in scratch.
    float * scores;
    int64_t score_pitch; // at least ceil(max_keys / 128)
    int32_t * selected;  // [n_token][n_head][16], written. NULL skips the selection.
    // Written: a ggml_ssd_index_fault. After a fault no key is read, no score is written, and all selections are -1.
    int32_t * fault;
} ggml_ssd_index_params;

typedef struct ggml_ssd_index_plan {
    int32_t run_pages; // in one task
    int32_t n_block;
    int64_t scratch_bytes;
    char text[256];
} ggml_ssd_index_plan;

// A pure function of the sizes and the type in `params`, of whether `scores` is set, and of the other arguments.
// `run_pages` is 8 to 128, or 0 to have it chosen.
GGML_SSD_API ggml_ssd_status ggml_ssd_plan_index(const ggml_ssd_index_params * params, int run_pages,
                                                 const ggml_ssd_device * device, ggml_ssd_index_plan * plan);

// Queues it as ggml_ssd_scan_cuda() does a scan. A plan serves any call that its scratch is large enough for.
GGML_SSD_API ggml_ssd_status ggml_ssd_index_cuda(const ggml_ssd_index_params * params, const ggml_ssd_index_plan * plan,
                                                 void * scratch, int64_t scratch_bytes, int ordinal, void * stream);

// For each sequence and head h, with the state S[value channel][key channel], for each token t:
//
//     S = S diag(exp(g[t, h]))     S = S + beta[t, h] (v[t, h] - S k) k^T     out[t, h] = scale S q
//
// q and k are those of h's key head. g is at most zero, and beta |k|^2 from 0 to 2, or else the rule itself diverges.
// q, k, v and out are all F32 or all BF16, with heads that are aligned to 16 bytes. The rest is F32. Outputs overlap
// nothing, but state_out may be state_in, and with ids may lie anywhere in it.
typedef struct ggml_ssd_delta_params {
    int32_t n_seq;
    int32_t n_token; // of each sequence
    int32_t n_key_head;
    int32_t n_head;
    int32_t n_slot;         // rows of state_in, and of a mixer's history
    int32_t n_snapshot;     // K; 0 means 1
    int32_t grouped;        // h's key head is h / (n_head / n_key_head), and not h % n_key_head as in ggml
    int32_t gates_channels; // g has a value for each key channel, as in KDA, and is aligned as k is
    int32_t normalises_qk;  // each head x of q and k stands for x / sqrt(sum(x^2) + qk_epsilon)
    float qk_epsilon;
    float scale; // usually 1 / sqrt(128)

    ggml_ssd_heads q, k; // [n_seq][n_token][n_key_head][128]
    ggml_ssd_heads v;    // [n_seq][n_token][n_head][128]
    ggml_ssd_heads g;    // [n_seq][n_token][n_head][1 or 128]
    ggml_ssd_heads beta; // [n_seq][n_token][n_head][1]
    ggml_ssd_heads out;  // as v, written

    // [n_slot][n_head][128][128], aligned to 16 bytes. NULL starts every sequence from zero.
    const float * state_in;
    // [n_seq], each sequence's slot. NULL means 0, 1, 2... An id that is no slot starts from zero.
    const int32_t * ids;
    // [K][n_seq][n_head][128][128], aligned to 16 bytes. Snapshot i is the state before a sequence's last i tokens.
    // Those from n_token on are not written.
    float * state_out;
} ggml_ssd_delta_params;

// What a layer adds around the rule, all in F32. q, k and v stand for the SiLU of their causal convolution, beta for
// its sigmoid, and g for softplus(g + dt_bias) A. Each head y of the output becomes y / sqrt(mean(y^2) + norm_epsilon)
// norm_weights silu(z). The channels are those of q, then of k, then of v. Sequences have at least 3 tokens.
typedef struct ggml_ssd_delta_mixer {
    const float * conv_weights; // [n_channel][4], aligned to 16 bytes
    const float * history;      // [n_slot][n_channel][3], the tokens before the first; NULL stands for zeros
    float * next_history;       // [n_seq][n_channel][3], written; it may lie in `history`
    const float * A;            // [n_head]
    const float * dt_bias;      // [n_head][1 or 128], as g
    const float * norm_weights; // [128], aligned to 16 bytes
    ggml_ssd_heads z;           // as v
    float norm_epsilon;
    int32_t gate_is_sigmoid; // sigmoid(z) takes the place of silu(z)
} ggml_ssd_delta_mixer;

typedef struct ggml_ssd_delta_plan {
    int32_t n_warp; // sets of 16 value channels in a block
    int64_t scratch_bytes;
    char text[256];
} ggml_ssd_delta_plan;

// A pure function that reads no tensor. Any pointer to one may be NULL, but `ids` counts if it is set. `mixer` may be
// NULL, here and below. An `n_warp` of 1, 2 or 4 asks for blocks of that many; 0 leaves the choice to the plan.
GGML_SSD_API ggml_ssd_status ggml_ssd_plan_delta(const ggml_ssd_delta_params * params,
                                                 const ggml_ssd_delta_mixer * mixer, int n_warp,
                                                 const ggml_ssd_device * device, ggml_ssd_delta_plan * plan);

// Queues it as ggml_ssd_scan_cuda() does a scan.
GGML_SSD_API ggml_ssd_status ggml_ssd_delta_cuda(const ggml_ssd_delta_params * params,
                                                 const ggml_ssd_delta_mixer * mixer, int n_warp, void * scratch,
                                                 int64_t scratch_bytes, int ordinal, void * stream);

// JSON texts, valid until this thread's next call of the same function; docs/internals/formats.md has their fields.
GGML_SSD_API const char * ggml_ssd_stats(void);    // the counters that GGML_SSD_STATS writes
GGML_SSD_API const char * ggml_ssd_describe(void); // the build, the GPUs, the host and the settings

#ifdef __cplusplus
}
#endif
