"""The tolerances of the scan, as an NMSE derived from the roundings made. docs/internals/scan.md derives them."""

import math

from ggml_ssd.precision.roundings import MANTISSA_BITS, round_up, rounding, worst_rounding

# Operands rounded on the way from an input to y: u and B into the state, then the state and C out of it.
# The state itself, and the part of y that comes from within a chunk, see two.
Y_ROUNDINGS = 4


LOG2_DECAY_FLOOR = -150  # of one token; 2^-150 is zero in F32
EXPONENT_ROUNDINGS = 8  # in softplus (3), times A, times log2(e), the sum, the difference, the exponential


def operand_bound(number_format: str) -> float:
    """For a scan whose tensor-core operands are rounded to `number_format` and never leave its range."""
    return round_up(Y_ROUNDINGS * rounding(MANTISSA_BITS[number_format]))


def _f32_bound() -> float:
    """exp turns a relative error of its argument into one that is as many times larger as the argument is long."""
    longest_exponent = -LOG2_DECAY_FLOOR * math.log(2)
    exponents = EXPONENT_ROUNDINGS * longest_exponent**2 * rounding(MANTISSA_BITS["float32"])
    split_operands = Y_ROUNDINGS * rounding(2 * MANTISSA_BITS["float16"])
    return float(f"1e{math.ceil(math.log10(exponents + split_operands))}")


FAST = operand_bound("float16")
STRICT = _f32_bound()
PEER_SCAN = 1e-3


def storage(stored_as: str) -> float:
    """Storing y in 16 bits adds one rounding, taken at its worst significand."""
    return 0.0 if stored_as == "float32" else worst_rounding(stored_as)


def bound(path: str, precision: str = "fast", stored_as: str = "float32") -> float:
    """For an output of `path`."""
    return (STRICT if path == "cpu" or precision == "strict" else FAST) + storage(stored_as)


GATED_ROUNDINGS = 4  # to x's type: y, its sum with D x, silu(z), and their product


def gated_bound(path: str, stored_as: str) -> float:
    """For the output of `mamba_chunk_scan_combined`, where D x does not cancel y."""
    return bound(path) + GATED_ROUNDINGS * worst_rounding(stored_as)
