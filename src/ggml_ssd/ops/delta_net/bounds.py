"""The tolerances of the delta rule, as an NMSE. docs/internals/delta-net.md derives them."""

from ggml_ssd.precision.roundings import MANTISSA_BITS, round_up, rounding

# Operands rounded on the way to the state: the state and k in the recall, and the residual. W has two terms.
STATE_ROUNDINGS = 3
# An output reads that state through two more, the state and q. The chunk's own tokens reach it through fewer.
OUT_ROUNDINGS = STATE_ROUNDINGS + 2


def operand_bound(number_format: str) -> float:
    """For tensor-core operands that are rounded to `number_format` and never leave its range."""
    return round_up(OUT_ROUNDINGS * rounding(MANTISSA_BITS[number_format]))


CHUNKED = operand_bound("float16")
RECURRENT = 1e-10  # every step of the short kernel is in F32, which gives about 1e-13
PEER = 1e-3  # on some cards the host has a chunked kernel of its own, and flash-linear-attention's operands are BF16


def reflecting(n_token: int) -> float:
    """For beta |k|^2 = 2 with no decay. Each token then reflects the state, and no error ever shrinks."""
    return round_up(n_token * 2**2 * rounding(MANTISSA_BITS["float16"]))
