"""The chunked scan in float64, but for the operands of its matrix products, which are rounded to a number format.

It shows what a format costs without a kernel for it. The operands rounded are those that the GPU paths round.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ops.mamba2.bounds import FAST, LOG2_DECAY_FLOOR, STRICT, operand_bound
from ggml_ssd.ops.mamba2.problems import Problem
from ggml_ssd.ops.mamba2.reference import Outputs
from ggml_ssd.precision.roundings import MANTISSA_BITS, round_mantissa

Doubles = NDArray[np.float64]

CHUNK = 64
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
    bound: float = FAST  # of the NMSE that it gives

    def scale(self, rows: Doubles) -> Doubles:
        if not self.scaled:
            return np.ones((*rows.shape[:-1], 1))
        return np.asarray(np.ldexp(1.0, np.frexp(np.abs(rows).max(axis=-1, keepdims=True))[1] - _SCALED_EXPONENT))

    def operand(self, rows: Doubles) -> Doubles:
        scale = self.scale(rows)
        return self.round(rows / scale) * scale


FORMATS = {
    "f16": Format(_f16, scaled=True),
    "f16-unscaled": Format(_f16),  # its bound holds only while the operands stay in range
    "tf32": Format(partial(round_mantissa, bits=MANTISSA_BITS["tf32"]), bound=operand_bound("tf32")),
    "bf16": Format(partial(round_mantissa, bits=MANTISSA_BITS["bfloat16"]), bound=operand_bound("bfloat16")),
    "f16-split": Format(_two_f16, scaled=True, bound=STRICT),
}


def _chunk(
    form: Format, state: Doubles, u: Doubles, log_decay: Doubles, B: Doubles, C: Doubles
) -> tuple[Doubles, Doubles]:
    """y and the next state. Heads come first: u and y are [channel, token], B and C [token, column]."""
    B_scale = form.scale(B)
    B, u = B / B_scale, u * B_scale.swapaxes(1, 2)  # a sum over tokens cannot take a token's scale out afterwards
    running = np.cumsum(log_decay, axis=1)
    decay = np.tril(np.exp(np.minimum(running[:, :, None] - running[:, None, :], 0)))
    masked = decay * (C @ B.swapaxes(1, 2))
    y = form.operand(u) @ form.operand(masked).swapaxes(1, 2)
    y += form.operand(state) @ form.operand(C).swapaxes(1, 2) * np.exp(running)[:, None, :]
    return y, np.exp(running[:, -1, None, None]) * state + form.operand(u * decay[:, None, -1]) @ form.round(B)


def emulate(problem: Problem, form: Format) -> Outputs:
    """y and the final states, shaped as the reference's. It takes no earlier snapshots."""
    shape = problem.shape
    groups = np.arange(shape.n_head) // (shape.n_head // shape.n_group)
    y = np.zeros(problem.x.shape)
    final = np.zeros((1, shape.n_seq, *shape.state_axes))
    for seq, tokens in enumerate(problem.sequences()):
        state = problem.first_state(seq).astype(np.float64)
        for start in range(0, len(y[tokens]), CHUNK):
            x, dt, B, C = (
                rows[tokens][start : start + CHUNK].astype(np.float64).swapaxes(0, 1)
                for rows in (problem.x, problem.dt, problem.B, problem.C)
            )
            step = np.logaddexp(0, dt)
            log_decay = np.maximum(step * problem.A[:, None], LOG2_DECAY_FLOOR * np.log(2))
            u = x.swapaxes(1, 2) * step[:, None, :]
            with np.errstate(over="ignore", invalid="ignore"):  # unscaled F16 overflows, which is the point of it
                part, state = _chunk(form, state, u, log_decay, B[groups], C[groups])
            y[tokens][start : start + CHUNK] = part.transpose(2, 0, 1)
        final[0, seq] = state
    return Outputs(y, final)
