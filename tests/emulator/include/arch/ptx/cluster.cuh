#pragma once

#include "arch/ptx/copy.cuh"

namespace ssd::ptx {

constexpr auto cluster_sync = emulator::sync_cluster;

inline void arrive_in_block(uint32_t barrier, int rank, bool wanted) {
    if (wanted) {
        emulator::arrive(emulator::in_block(barrier, rank), 0);
    }
}

inline int load_from_block(uint32_t address, int rank) {
    return reinterpret_cast<const int *>(emulator::shared_piece(address & ~15u, rank))[address % 16 / 4];
}

inline void copy_bulk_to_cluster(uint32_t to, const void * from, int bytes, uint32_t barrier) {
    for (int rank = 0; rank < emulator::n_rank(); ++rank) {
        start_bulk_copy(to, from, bytes, barrier, rank);
    }
}

} // namespace ssd::ptx
