"""The tolerance of a layer of experts, as an NMSE derived from the roundings made. See docs/internals/experts.md."""

from ggml_ssd.ops.moe.shapes import ALONE, Form
from ggml_ssd.precision.products import INT8_ROUNDING, projection_bound
from ggml_ssd.precision.roundings import round_up, worst_rounding
from ggml_ssd.weight_types import BF16, F32, WeightType

# A quantized weight is rounded twice: its scale, and the product with its code. The errors that the weights of a block
# with a minimum share count as six more, as in a projection.
WEIGHT_ROUNDINGS = 2
WEIGHT_ROUNDINGS_WITH_MINIMA = 8

# The NMSE of the hidden values for each unit of that of normal products. For the square of u > 0 it is
# E[(2u)^2] E[u^2] / E[u^4]. A gate passes on the up product's error, and 1.07 times its own.
UNGATED_GAIN = 4 / 3
GATED_GAIN = 2.1

PEER_EXPERTS = 1e-2


def experts_bound(weights: WeightType, activation: str = ALONE) -> float:
    """Each rounding is to BF16, which holds BF16 and F8_E4M3 weights exactly, and is taken at its worst."""
    in_blocks = WEIGHT_ROUNDINGS_WITH_MINIMA if weights.has_minima else WEIGHT_ROUNDINGS
    in_weights = in_blocks if weights.is_quantized else int(weights == F32)
    roundings: float = 1 + in_weights
    if activation != ALONE:
        gain, in_hidden = (GATED_GAIN, 2) if Form(activation).is_gated else (UNGATED_GAIN, 1)
        in_outputs = 0 if weights == BF16 else 1
        roundings = gain * roundings + in_hidden + in_weights + in_outputs
    return round_up(roundings * worst_rounding("bfloat16"))


def int8_experts_bound(activation: str = ALONE) -> float:
    """The weights are exact. The hidden values pass through BF16, as does a gate."""
    if activation == ALONE:
        return round_up(INT8_ROUNDING)
    gain, in_bf16 = (GATED_GAIN, 2) if Form(activation).is_gated else (UNGATED_GAIN, 1)
    return round_up((gain + 1) * INT8_ROUNDING + in_bf16 * worst_rounding("bfloat16"))


def skinny_experts_bound(weights: WeightType, form: Form) -> float:
    """What passes between its products is F32."""
    passed_on = 0 if form.activation == ALONE else GATED_GAIN if form.is_gated else UNGATED_GAIN
    return (passed_on + 1) * projection_bound(weights, "mma")
