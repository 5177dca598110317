"""The chunked delta rule in float64, but for the operands that the kernels round, which get a number format.

It shows what a format costs without a kernel for it. The letters are those of docs/internals/delta-net.md.
"""

import numpy as np

from ggml_ssd.ops.delta_net import bounds
from ggml_ssd.ops.delta_net.problems import Problem
from ggml_ssd.ops.delta_net.reference import Outputs
from ggml_ssd.precision.formats import Doubles, Format, formats

CHUNK = 32
FORMATS = formats(bounds.operand_bound, bounds.RECURRENT)
_LOG_DECAY_FLOOR = -200  # of one token: its decay is zero in F32, and a running sum of these keeps its digits


def _chunk(
    form: Format, S: Doubles, q: Doubles, k: Doubles, v: Doubles, g: Doubles, beta: Doubles
) -> tuple[Doubles, Doubles]:
    """One head's outputs, before their scale, and its next state. The inputs have a row for each token."""
    running = np.cumsum(np.maximum(g, _LOG_DECAY_FLOOR), axis=0)
    gamma, decayed_k = np.exp(running), np.exp(np.minimum(running[:, None] - running, 0)) * k
    A, P = np.tril(beta * np.einsum("tc,tsc->ts", k, decayed_k), -1), np.tril(np.einsum("tc,tsc->ts", q, decayed_k))
    system = (np.eye(len(A)) + A).T
    W, M = np.linalg.solve(system, decayed_k[-1]), np.linalg.solve(system, P.T).T
    rounded_S, high_W = form.operand(S), form.round(W)
    R = form.operand((beta * (v - form.operand(gamma * k) @ rounded_S.T)).T).T
    out = form.operand(gamma * q) @ rounded_S.T + form.operand(M) @ R
    return out, gamma[-1] * S + R.T @ (high_W + form.round(W - high_W))


def emulate(problem: Problem, form: Format) -> Outputs:
    """The outputs and the last states, shaped as the reference's. It takes no earlier snapshots, and no mixer."""
    shape, keys = problem.shape, problem.key_heads()
    rows = (problem.q[:, :, keys], problem.k[:, :, keys], problem.v, problem.g, problem.beta[..., None])
    out, states = np.empty(problem.v.shape), problem.first_states().astype(np.float64)
    for seq, head in np.ndindex(shape.n_seq, shape.n_head):
        for start in range(0, shape.n_token, CHUNK):
            own = (seq, slice(start, start + CHUNK), head)
            with np.errstate(over="ignore", invalid="ignore"):  # unscaled F16 overflows, which is the point of it
                out[own], states[seq, head] = _chunk(form, states[seq, head], *(x[own].astype(float) for x in rows))
    return Outputs(problem.scale * out, states[None])
