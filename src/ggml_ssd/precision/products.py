"""The tolerance of a product, as an NMSE derived from the roundings made. docs/internals/projections.md derives it."""

from ggml_ssd.precision.roundings import round_up, worst_rounding
from ggml_ssd.weight_types import BF16, F8_E4M3, FP8_PATHS, WeightType

# A projection rounds the activation, a quantized weight's scale, and the weight. A block with a minimum also has an
# offset. Its 32 weights share the errors of offset and scale, which count about three times each for one-signed inputs.
F16_PRODUCT_ROUNDINGS = 3
F16_PRODUCT_ROUNDINGS_WITH_MINIMA = 9


def projection_bound(weights: WeightType, path: str) -> float:
    """For one product. A token with a few large activations has few significands, so each is taken at its worst."""
    if path in FP8_PATHS:
        return round_up((1 if weights == F8_E4M3 else 2) * worst_rounding("e4m3"))
    if weights == BF16:
        return round_up(worst_rounding("bfloat16"))
    roundings = F16_PRODUCT_ROUNDINGS_WITH_MINIMA if weights.has_minima else F16_PRODUCT_ROUNDINGS
    return round_up(roundings * worst_rounding("float16"))


PEER_PROJECTION = 1e-2
