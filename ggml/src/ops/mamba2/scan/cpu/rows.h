// Moves parts of rows between a tensor of any type and F32.

#pragma once

#include "ops/mamba2/scan/chunks.h"

namespace ssd::cpu {

// Reads `n_column` values from `column` on, for each token of a chunk, through `conv` if that is set.
void read_rows(const ggml_ssd_rows & rows, const Convolution & conv, const Sequence & seq, const Chunk & chunk,
               int column, int n_column, float * out, int out_pitch);

void write_rows(const ggml_ssd_rows & rows, const Sequence & seq, const Chunk & chunk, int column, int n_column,
                const float * in, int in_pitch);

} // namespace ssd::cpu
