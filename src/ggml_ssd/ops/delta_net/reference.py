"""The gated delta rule and its mixer, token by token in float64."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggml_ssd.ops.delta_net.problems import CONV_WIDTH, Floats, Mixer, Problem


class Outputs(NamedTuple):
    out: Floats  # as v
    states: Floats  # [min(n_snapshot, n_token), n_seq, n_head, 128, 128], newest first
    history: Floats | None = None  # of a mixer: [n_seq, n_channel, 3], after the last token


def reference(problem: Problem) -> Outputs:
    if (mixer := problem.mixer) is None:
        return _recurrence(problem)
    bare, history = before_recurrence(problem, mixer)
    y, states, _ = _recurrence(bare)
    return Outputs(gated_norm(y, mixer), states, history)


def before_recurrence(problem: Problem, mixer: Mixer) -> tuple[Problem, Floats]:
    """The bare rule's inputs, and the next history."""
    shape = problem.shape
    rows = np.concatenate((problem.q, problem.k, problem.v), axis=2).reshape(shape.n_seq, shape.n_token, -1)
    rows = np.concatenate((problem.first_rows(mixer.history).swapaxes(1, 2), rows), axis=1, dtype=np.float64)
    sums = np.sum([rows[:, tap : tap + shape.n_token] * mixer.conv_weights[:, tap] for tap in range(CONV_WIDTH)], 0)
    heads = (sums * _sigmoid(sums)).reshape(shape.n_seq, shape.n_token, -1, problem.v.shape[3])
    q, k, v = np.split(heads, (shape.n_key_head, 2 * shape.n_key_head), axis=2)
    q, k = (x / np.sqrt(np.sum(x**2, -1, keepdims=True) + mixer.epsilon) for x in (q, k))
    g = np.logaddexp(0, problem.g.astype(np.float64) + mixer.dt_bias.reshape(shape.n_head, -1)) * mixer.A[:, None]
    bare = replace(problem, q=q, k=k, v=v, g=g, beta=_sigmoid(problem.beta), mixer=None)
    return bare, rows[:, shape.n_token :].swapaxes(1, 2)


def gated_norm(y: Floats, mixer: Mixer) -> Floats:
    gate = _sigmoid(mixer.z) * (1 if mixer.gate_is_sigmoid else mixer.z)
    return np.asarray(y / np.sqrt(np.mean(y**2, -1, keepdims=True) + mixer.epsilon) * mixer.norm_weights * gate)


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -x.astype(np.float64))))


def _recurrence(problem: Problem) -> Outputs:
    q, k = (x.astype(np.float64)[:, :, problem.key_heads()] for x in (problem.q, problem.k))
    decay, n_token = np.exp(problem.g.astype(np.float64)), problem.v.shape[1]
    state = problem.first_states().astype(np.float64)
    out, states = np.empty(problem.v.shape), []
    for t in range(n_token):
        state *= decay[:, t, :, None]
        update = problem.beta[:, t, :, None, None] * (problem.v[:, t, ..., None] - state @ k[:, t, ..., None])
        state += update * k[:, t, :, None]
        out[:, t] = problem.scale * (state @ q[:, t, ..., None])[..., 0]
        if n_token - t <= problem.n_snapshot:
            states.append(state.copy())
    return Outputs(out, np.stack(states[::-1]))
