"""Number formats for the operands of matrix products, emulated in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.precision.roundings import MANTISSA_BITS, round_mantissa

Doubles = NDArray[np.float64]

_SCALED_EXPONENT = 14  # a scaled row's largest value lies just under 2^14, and F16 ends at 2^16


def _f16(values: Doubles) -> Doubles:
    return values.astype(np.float16).astype(np.float64)


def _two_f16(values: Doubles) -> Doubles:
    high = _f16(values)
    return high + _f16(values - high)


@dataclass(frozen=True)
class Format:
    """A way to round operands."""

    round: Callable[[Doubles], Doubles]
    scaled: bool = False  # each row is first brought into F16's range by a power of two
    bound: float = math.inf  # of the NMSE that it gives an op

    def scale(self, rows: Doubles) -> Doubles:
        if not self.scaled:
            return np.ones((*rows.shape[:-1], 1))
        exponents = np.frexp(np.abs(rows).max(axis=-1, keepdims=True))[1] - _SCALED_EXPONENT
        return np.asarray(np.maximum(np.ldexp(1.0, exponents), np.finfo(np.float64).smallest_subnormal))

    def operand(self, rows: Doubles) -> Doubles:
        scale = self.scale(rows)
        return self.round(rows / scale) * scale


def formats(operand_bound: Callable[[str], float], split_bound: float) -> dict[str, Format]:
    """Those that a study compares, each with an op's bound for it."""
    return {
        "f16": Format(_f16, scaled=True, bound=operand_bound("float16")),
        "f16-unscaled": Format(_f16, bound=operand_bound("float16")),  # only while the operands stay in range
        "tf32": Format(partial(round_mantissa, bits=MANTISSA_BITS["tf32"]), bound=operand_bound("tf32")),
        "bf16": Format(partial(round_mantissa, bits=MANTISSA_BITS["bfloat16"]), bound=operand_bound("bfloat16")),
        "f16-split": Format(_two_f16, scaled=True, bound=split_bound),
    }
