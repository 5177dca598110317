"""The scan as it is defined: token by token, in float64. It shares no idea with the chunked kernels."""

from typing import NamedTuple

import numpy as np

from ggml_ssd.interop.frameworks import Array, Framework, NumPy
from ggml_ssd.ops.mamba2.problems import Problem

Y_AXES = ("seq", "token", "head", "channel")
STATE_AXES = ("snapshot", "seq", "head", "channel", "column")


class Outputs(NamedTuple):
    y: Array  # shaped as x
    state: Array  # [n_snapshot, n_seq, n_head, head_dim, d_state]


def reference(problem: Problem, framework: Framework | None = None) -> Outputs:
    """The exact outputs, as float64 arrays of `framework` (NumPy by default). What no scan writes is zero."""
    framework = framework or NumPy()
    shape = problem.shape
    n_group, per_group = shape.n_group, shape.n_head // shape.n_group

    def widened(array: Array, *axes: int) -> Array:
        wide = framework.empty(array.shape, "float64")
        wide[...] = framework.upload(array)
        return wide.reshape(axes)

    y = framework.empty(problem.x.shape, "float64")
    snapshots = framework.empty((shape.n_snapshot, shape.n_seq, *shape.state_axes), "float64")
    y[...] = 0
    snapshots[...] = 0

    for seq, tokens in enumerate(problem.sequences()):
        step = np.logaddexp(0, problem.dt[tokens].astype(np.float64))
        n_token = len(step)
        # Every operand has the axes [token,] group, head of the group, channel, state column.
        heads = (n_token, n_group, per_group)
        decay = widened(np.exp(step * problem.A), *heads, 1, 1)
        u = widened(problem.x[tokens], *heads, shape.head_dim, 1) * widened(step, *heads, 1, 1)
        B = widened(problem.B[tokens], n_token, n_group, 1, 1, shape.d_state)
        C = widened(problem.C[tokens], n_token, n_group, shape.d_state, 1)
        state = widened(problem.first_state(seq), n_group, per_group, shape.head_dim, shape.d_state)
        state_by_group = state.reshape(n_group, -1, shape.d_state)  # a view, as is the next
        y_by_group = y[tokens].reshape(n_token, n_group, per_group * shape.head_dim, 1)

        snapshots[0, seq] = state.reshape(shape.state_axes)  # an empty sequence keeps its first state
        for t in range(n_token):
            state *= decay[t]
            state += u[t] * B[t]
            y_by_group[t] = state_by_group @ C[t]
            if (tokens_left := n_token - 1 - t) < shape.n_snapshot:
                snapshots[tokens_left, seq] = state.reshape(shape.state_axes)
    return Outputs(y, snapshots)
