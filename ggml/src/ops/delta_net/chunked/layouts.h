// How a sequence is cut into chunks, and what the launches hand each other in scratch.

#pragma once

#include "ops/delta_net/problem.h"

namespace ssd::delta_net::chunked {

constexpr int CHUNK = 32;         // tokens
constexpr int WARP_CHANNELS = 16; // of v, whose rows of the state one warp holds
constexpr int HEAD_WARPS = HEAD_DIM / WARP_CHANNELS;
constexpr int MOST_WARPS = 4, MOST_STAGES = 4; // of a block

struct Span {
    int first, n_token;
};

// Each snapshot ends a chunk, so the last n_snapshot - 1 chunks have one token each.
struct Chunks {
    SSD_ANYWHERE explicit Chunks(const Problem & p)
        : n_single(lesser(p.n_snapshot, p.n_token) - 1), n_leading(p.n_token - n_single),
          n_long(ceil_div(n_leading, CHUNK)) {}

    SSD_ANYWHERE int count() const { return n_long + n_single; }

    SSD_ANYWHERE Span operator[](int chunk) const {
        return chunk < n_long ? Span{chunk * CHUNK, lesser(int(CHUNK), n_leading - chunk * CHUNK)}
                              : Span{n_leading + chunk - n_long, 1};
    }

    int n_single, n_leading, n_long;
};

// A product gives lane 4g + q the columns 2q and 2q + 1 of every eight. Tokens lie in the order that makes those the
// tokens 8q to 8q + 7, which share the taps of a convolution.
SSD_ANYWHERE constexpr int position_of(int token) { return token % 8 / 2 * 8 + token / 8 * 2 + token % 2; }
SSD_ANYWHERE constexpr int token_at(int position) { return position_of(position); }

// F16 values [panel][position][64 channels]. A line's pieces of 16 bytes are swizzled as wgmma reads them, so that
// eight lines share no bank.
struct alignas(16) TokenMatrix {
    static constexpr int LINE_BYTES = 128, PANEL_BYTES = CHUNK * LINE_BYTES;

    char bytes[CHUNK * HEAD_DIM * 2];

    SSD_ANYWHERE static constexpr int offset(unsigned position, unsigned channel) {
        return channel / 64 * PANEL_BYTES + position * LINE_BYTES + (channel % 64 * 2 ^ position % 8 * 16);
    }
};

// Of one chunk and key head. A token's k and scale q are its rows here times its units, which are kappa and rho.
struct KeyOperands {
    TokenMatrix k, q;
};

// Of one chunk and value head. gamma is the decay from the chunk's start to a token, with the token's own. Where each
// channel has a gate, each value head has its own KeyOperands, and gamma is in their rows and not in these factors.
struct alignas(128) HeadOperands {
    TokenMatrix W[2]; // what a token's residual adds to the state at the chunk's end, as a high and a low term
    // What it adds to each output. F16 [source / 16][target / 8][source / 8 % 2][target % 8][source % 8], by position.
    uint32_t M[2][CHUNK / 8][2][8][4];
    float of_v[CHUNK], of_recall[CHUNK];  // kappa beta, and kappa^2 beta gamma
    float of_new[CHUNK], of_carry[CHUNK]; // rho, and rho gamma
    float decays[HEAD_DIM];               // the last gamma of each key channel, where they differ
    float decay;                          // the last gamma, or the largest of them
};

SSD_ANYWHERE int n_key_operand(const Problem & p) { return p.gates_channels ? p.n_head : p.n_key_head; }

// A warp's channels of v, from CONV_HISTORY tokens before the chunk. Rows that are eight apart share no bank.
struct alignas(16) ValueRows {
    static constexpr int COUNT = CONV_HISTORY + CHUNK;

    float values[COUNT * WARP_CHANNELS + COUNT / 8 * 8];

    SSD_ANYWHERE static constexpr int offset(int row) { return row * WARP_CHANNELS + row / 8 * 8; }
};

// Shared memory holds the barriers and then the stages. A stage has both operands, and then each warp's rows.
constexpr int SWIZZLE_BYTES = 8 * TokenMatrix::LINE_BYTES, BARRIER_BYTES = SWIZZLE_BYTES;
constexpr int OPERAND_BYTES = sizeof(KeyOperands) + sizeof(HeadOperands);
constexpr int STAGE_BYTES = round_up(OPERAND_BYTES + MOST_WARPS * int(sizeof(ValueRows)), SWIZZLE_BYTES);

} // namespace ssd::delta_net::chunked
