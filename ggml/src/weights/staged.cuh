// A step of a row in shared memory: each of its pieces, as the aligned 16-byte units that cover it.

#pragma once

#include "weights/formats.cuh"

namespace ssd::cuda {

template <class Format> struct StagedRow {
    static constexpr int UNITS = first_unit<Format>(Format::N_PIECE);

    // Where one of those units comes from.
    struct Unit {
        int piece = 0, within;

        SSD_DEVICE explicit Unit(int unit) : within(unit) {
            SSD_UNROLL
            for (int i = 1; i < Format::N_PIECE; ++i) {
                if (unit >= first_unit<Format>(i)) {
                    piece = i;
                    within = unit - first_unit<Format>(i);
                }
            }
        }

        // From the row's start, and before it is rounded down to a whole unit.
        SSD_DEVICE int offset(int step) const { return Format::piece(piece, step).offset + within * 16; }

        // A piece's last unit may hold none of it. `address` has the low bits of where offset() points.
        SSD_DEVICE bool is_needed(uint32_t address) const {
            return Format::ALIGNMENT == 16 || int(address % 16) > within * 16 - Format::piece(piece, 0).bytes;
        }
    };

    // `address` has the low bits of the row's own. Weights past its end are zero.
    template <class T> SSD_DEVICE static auto decode(const char * staged, uint32_t address, int n_column, Place place) {
        const char * pieces[Format::N_PIECE];
        SSD_UNROLL
        for (int i = 0; i < Format::N_PIECE; ++i) {
            const int within = Format::ALIGNMENT == 16 ? 0 : (address + Format::piece(i, place.step).offset) % 16;
            pieces[i] = staged + first_unit<Format>(i) * 16 + within;
        }
        auto codes = Format::template decode<T>(pieces, place);
        if (Format::N_PIECE == 1 && (place.step * 4 + place.quarter) * QUARTER >= n_column) {
            codes.clear();
        }
        return codes;
    }
};

} // namespace ssd::cuda
