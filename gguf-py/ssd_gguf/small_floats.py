"""The value of each code of the 8-bit and 4-bit floats. The highest bit of a code is its sign."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_EXPONENT, _MANTISSA = np.divmod(np.arange(127), 8)

E4M3_LEVELS = np.ldexp(_MANTISSA + 8.0 * (_EXPONENT > 0), np.maximum(_EXPONENT, 1) - 10)  # they ascend to 448
E4M3_NAN = 0x7F
E4M3 = np.concatenate([E4M3_LEVELS, [np.nan], -E4M3_LEVELS, [np.nan]]).astype(np.float32)

E2M1_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1 = np.concatenate([E2M1_LEVELS, -E2M1_LEVELS]).astype(np.float32)


def to_e4m3(values: NDArray[Any]) -> NDArray[np.uint8]:
    nearest = np.searchsorted((E4M3_LEVELS[:-1] + E4M3_LEVELS[1:]) / 2, np.abs(values))
    return np.where(np.isnan(values), E4M3_NAN, nearest + 128 * (values < 0)).astype(np.uint8)
