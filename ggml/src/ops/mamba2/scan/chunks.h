// How every path cuts a batch into chunks.
//
// A sequence is a body of full chunks, the last of which may be short or empty, then one chunk for each of the K - 1
// tokens that may be rolled back. So every snapshot is the state at the end of a chunk.
//
// The chunks of a batch are numbered in order. A ragged batch leaves gaps in the numbers, so that a sequence finds its
// own from two entries of cu_seqlens, and the host can bound them without reading device memory.

#pragma once

#include "ops/mamba2/scan/problem.h"

namespace ssd {

struct Chunk {
    int start; // within the sequence
    int n_token;
    int snapshot; // which one the state after this chunk is, or -1
};

struct Sequence {
    int index;
    int batch;       // position on the tensors' n_seq axis
    int first_token; // position on their token axis
    int first_chunk; // number within the batch
    int chunk_length;
    int n_body_token;
    int n_body_chunk;
    int n_chunk;

    SSD_ANYWHERE Chunk chunk(int c) const {
        const int snapshot = c >= n_body_chunk - 1 ? n_chunk - 1 - c : -1;
        return c < n_body_chunk
                   ? Chunk{c * chunk_length, lesser(chunk_length, n_body_token - c * chunk_length), snapshot}
                   : Chunk{n_body_token + c - n_body_chunk, 1, snapshot};
    }

    // In elements, from rows.data.
    SSD_ANYWHERE int64_t offset(const ggml_ssd_rows & rows, int token) const {
        return batch * rows.stride_seq + int64_t(first_token + token) * rows.stride_token;
    }
};

// The chunks numbered [begin, end). A batch whose scratch would be too large runs as several segments.
struct Segment {
    int begin;
    int end;
    int first_seq; // the sequences that may have a chunk in it
    int n_seq;
};

class Chunking {
  public:
    SSD_ANYWHERE Chunking(const ScanProblem & problem, int chunk_length)
        : cu_seqlens(problem.cu_seqlens), n_seq(problem.n_seq), n_token(problem.n_token), length(chunk_length),
          max_tail(lesser(problem.n_snapshot - 1, greater(problem.n_token - 1, 0))) {}

    SSD_ANYWHERE int64_t n_number() const {
        return cu_seqlens ? n_token / length + int64_t(n_seq) * (1 + max_tail) : int64_t(n_seq) * chunks_per_seq();
    }

    SSD_ANYWHERE Sequence sequence(int i) const {
        const int first = cu_seqlens ? boundary(i) : 0;
        const int n = cu_seqlens ? greater(boundary(i + 1) - first, 0) : n_token;
        const int tail = lesser(max_tail, greater(n - 1, 0));
        const int n_body_chunk = greater(ceil_div(n - tail, length), 1);
        return {i, cu_seqlens ? 0 : i, first, first_chunk(i), length, n - tail, n_body_chunk, n_body_chunk + tail};
    }

    // The last sequence that starts at or before chunk `number`, which may lie in the gap after it.
    SSD_ANYWHERE Sequence owner(int number) const {
        if (!cu_seqlens) {
            return sequence(number / chunks_per_seq());
        }
        int low = 0;
        for (int high = n_seq; high - low > 1;) {
            const int middle = low + (high - low) / 2;
            (first_chunk(middle) <= number ? low : high) = middle;
        }
        return sequence(low);
    }

    // Reads no tensor.
    Segment segment(int begin, int max_chunks) const {
        const int end = int(lesser(int64_t(begin) + max_chunks, n_number()));
        if (cu_seqlens) {
            return {begin, end, 0, n_seq};
        }
        const int first = begin / chunks_per_seq();
        return {begin, end, first, (end - 1) / chunks_per_seq() + 1 - first};
    }

  private:
    SSD_ANYWHERE int boundary(int i) const { return lesser(greater(cu_seqlens[i], 0), n_token); }
    SSD_ANYWHERE int chunks_per_seq() const { return greater(ceil_div(n_token - max_tail, length), 1) + max_tail; }
    SSD_ANYWHERE int first_chunk(int i) const {
        return cu_seqlens ? boundary(i) / length + i * (1 + max_tail) : i * chunks_per_seq();
    }

    const int32_t * cu_seqlens;
    int n_seq;
    int n_token;
    int length;
    int max_tail;
};

} // namespace ssd
