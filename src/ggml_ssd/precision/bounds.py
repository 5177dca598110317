"""Every tolerance of the backend, as an NMSE derived from the roundings made. docs/precision.md derives them."""

import math

from ggml_ssd.weight_types import BF16, F8_E4M3, FP8_PATHS, WeightType

MANTISSA_BITS = {"float32": 23, "float16": 10, "tf32": 10, "bfloat16": 7, "e4m3": 3}

# Operands rounded on the way from an input to y: u and B into the state, then the state and C out of it.
# The state itself, and the part of y that comes from within a chunk, see two.
Y_ROUNDINGS = 4

# A projection rounds the activation, a quantized weight's scale, and the weight. A block with a minimum also has an
# offset. Its 32 weights share the errors of offset and scale, which count about three times each for one-signed inputs.
F16_PRODUCT_ROUNDINGS = 3
F16_PRODUCT_ROUNDINGS_WITH_MINIMA = 9

LOG2_DECAY_FLOOR = -150  # of one token; 2^-150 is zero in F32
EXPONENT_ROUNDINGS = 8  # in softplus (3), times A, times log2(e), the sum, the difference, the exponential


def rounding(bits: int) -> float:
    """The mean squared relative error of rounding to nearest, for significands spread evenly on a log scale."""
    return 4.0**-bits / 12 * 3 / (8 * math.log(2))


def worst_rounding(number_format: str) -> float:
    """The same for significands near 1, where it is largest."""
    return 4.0 ** -MANTISSA_BITS[number_format] / 12


def _round_up(value: float) -> float:
    """To one significant digit. That is the room left for the scatter of a measured mean about its expectation."""
    exponent = math.floor(math.log10(value))
    return float(f"{math.ceil(value / 10.0**exponent)}e{exponent}")


def operand_bound(number_format: str) -> float:
    """For a scan whose tensor-core operands are rounded to `number_format` and never leave its range."""
    return _round_up(Y_ROUNDINGS * rounding(MANTISSA_BITS[number_format]))


def _f32_bound() -> float:
    """exp turns a relative error of its argument into one that is as many times larger as the argument is long."""
    longest_exponent = -LOG2_DECAY_FLOOR * math.log(2)
    exponents = EXPONENT_ROUNDINGS * longest_exponent**2 * rounding(MANTISSA_BITS["float32"])
    split_operands = Y_ROUNDINGS * rounding(2 * MANTISSA_BITS["float16"])
    return float(f"1e{math.ceil(math.log10(exponents + split_operands))}")


FAST = operand_bound("float16")
STRICT = _f32_bound()


def bound(path: str, precision: str = "fast", stored_as: str = "float32") -> float:
    """For an output of `path`. Storing y in 16 bits adds one rounding, taken at its worst significand."""
    storage = 0.0 if stored_as == "float32" else worst_rounding(stored_as)
    return (STRICT if path == "cpu" or precision == "strict" else FAST) + storage


def projection_bound(weights: WeightType, path: str) -> float:
    """For one product. A token with a few large activations has few significands, so each is taken at its worst."""
    if path in FP8_PATHS:
        return _round_up((1 if weights == F8_E4M3 else 2) * worst_rounding("e4m3"))
    if weights == BF16:
        return _round_up(worst_rounding("bfloat16"))
    roundings = F16_PRODUCT_ROUNDINGS_WITH_MINIMA if weights.has_minima else F16_PRODUCT_ROUNDINGS
    return _round_up(roundings * worst_rounding("float16"))


# A peer's error is reported, not judged. This limit only shows that it computes the same product.
PEER_PROJECTION = 1e-2
