"""The chunked scan in float64, but for the operands of its matrix products, which are rounded to a number format.

It shows what a format costs without a kernel for it. The operands rounded are those that the GPU paths round.
"""

import numpy as np

from ggml_ssd.ops.mamba2.bounds import LOG2_DECAY_FLOOR, STRICT, operand_bound
from ggml_ssd.ops.mamba2.problems import Problem
from ggml_ssd.ops.mamba2.reference import Outputs
from ggml_ssd.precision.formats import Doubles, Format, formats

CHUNK = 64
FORMATS = formats(operand_bound, STRICT)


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
