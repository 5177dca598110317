"""What one rounding to a number format costs, as an NMSE. Each op's bound counts its own."""

import math

import numpy as np
from numpy.typing import NDArray

MANTISSA_BITS = {"float32": 23, "float16": 10, "tf32": 10, "bfloat16": 7, "e4m3": 3}


def rounding(bits: int) -> float:
    """The mean squared relative error of rounding to nearest, for significands spread evenly on a log scale."""
    return 4.0**-bits / 12 * 3 / (8 * math.log(2))


def worst_rounding(number_format: str) -> float:
    """The same for significands near 1, where it is largest."""
    return 4.0 ** -MANTISSA_BITS[number_format] / 12


def round_up(value: float) -> float:
    """To one significant digit. That is the room left for the scatter of a measured mean about its expectation."""
    exponent = math.floor(math.log10(value))
    return float(f"{math.ceil(value / 10.0**exponent)}e{exponent}")


def round_mantissa(values: NDArray[np.float64], bits: int) -> NDArray[np.float64]:
    """To the nearest number with `bits` bits after the point, ties to even, with no limit on the exponent."""
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fraction, bits + 1)), exponent - bits - 1))
