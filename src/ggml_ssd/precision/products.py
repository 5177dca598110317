"""The tolerance of a product, as an NMSE derived from the roundings made. docs/internals/projections.md derives it."""

from ggml_ssd.precision.roundings import round_up, worst_rounding
from ggml_ssd.weight_types import BF16, F8_E4M3, FP8_PATHS, WeightType

# A projection rounds the activation, a quantized weight's scale, and the weight. A block with a minimum also has an
# offset. Its 32 weights share the errors of offset and scale, which count about three times each for one-signed inputs.
F16_PRODUCT_ROUNDINGS = 3
F16_PRODUCT_ROUNDINGS_WITH_MINIMA = 9

# An int8 activation is rounded to a 127th of the largest among its 32. At worst that one has all their power, and the
# other 31 have the error. The weights are exact.
INT8_ROUNDING = 31 / 127**2 / 12


EXACT_PRODUCT = 1e-12  # nothing is rounded but sums in F32


def projection_bound(weights: WeightType, path: str) -> float:
    """For one product. A token with a few large activations has few significands, so each is taken at its worst."""
    if path == "few" and not weights.is_quantized:
        return EXACT_PRODUCT
    if path in FP8_PATHS:
        return round_up((1 if weights == F8_E4M3 else 2) * worst_rounding("e4m3"))
    if path == "int8":
        return round_up(INT8_ROUNDING + weights.has_minima * 2 * worst_rounding("float16"))
    if weights == BF16:
        return round_up(worst_rounding("bfloat16"))
    roundings = F16_PRODUCT_ROUNDINGS_WITH_MINIMA if weights.has_minima else F16_PRODUCT_ROUNDINGS
    return round_up(roundings * worst_rounding("float16"))


def beside_stock(path: str) -> float:
    """How many times stock's NMSE ours may be, for quantized weights. The int8 path rounds activations as it does."""
    return 1.1 if path == "int8" else 1


PEER_PROJECTION = 1e-2
