"""Inputs that break chunked delta rules. Each stands for a kind of fault."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ggml_ssd.ops.delta_net import bounds
from ggml_ssd.ops.delta_net.problems import HEAD_DIM, Floats, Mapping, Problem, Shape, draw, unit_length
from ggml_ssd.ops.delta_net.reference import Outputs

_USUAL = Shape(1, 2, 130)
_REPEATS = Shape(1, 2, 256)
_KDA = Shape(1, 1, 130, gates_channels=True)


class HardInput(NamedTuple):
    problem: Problem
    bound: float = bounds.CHUNKED
    judged: Callable[[Outputs], Outputs] = lambda outputs: outputs  # what is compared, of a run and of the reference


def _normal(*axes: int) -> Floats:
    return np.random.default_rng(1).standard_normal(axes, np.float32)


def _powers_of_ten(limit: int, *axes: int) -> Floats:
    return np.asarray(10 ** np.random.default_rng(2).uniform(-limit, limit, axes), np.float32)


def _repeated_key(beta: float, spread: float, shape: Shape = _REPEATS) -> HardInput:
    """I + A is full of ones or twos, and the powers of A reach 1e8 and more."""
    problem = draw(shape, g=(0, 0))
    k = unit_length(problem.k[:, :1] + np.float32(spread) * problem.k)
    bound = bounds.CHUNKED if beta <= 1 else bounds.reflecting(shape.n_token)
    state = np.zeros_like(problem.first_states())
    return HardInput(replace(problem, k=k, beta=np.full_like(problem.beta, beta), state=state), bound)


def few_directions(shape: Shape) -> HardInput:
    """Nothing decays, and nothing erases what lies outside the keys' 8 dims."""
    problem = draw(shape, g=(0, 0))
    return HardInput(replace(problem, k=unit_length(problem.k[..., :8] @ _normal(8, HEAD_DIM))))


def _resets(g: float, shape: Shape = _USUAL) -> HardInput:
    problem = draw(shape, g=(-0.01, 0))
    problem.g[:, 5::10] = g
    return HardInput(problem)


def _unlike_gates(shape: Shape) -> HardInput:
    problem = draw(replace(shape, gates_channels=True), g=(0, 0))
    problem.g[..., ::2] = -20
    return HardInput(problem)


def _mixed_steps(shape: Shape) -> HardInput:
    """A rounded running sum of these log-decays can step upwards, and its exponential then overflows."""
    problem = draw(shape, g=(np.log(1e-6), np.log(33)))
    return HardInput(replace(problem, g=np.float32(-1e7) * np.exp(problem.g)))


def _spikes(shape: Shape) -> HardInput:
    """Three tokens in ten wipe out the state, and write next to nothing."""
    problem = _scaled(shape, (-0.6, -0.1), state=1e-4).problem
    spikes = np.random.default_rng(1).random(problem.v.shape[:2]) < 0.3
    problem.g[spikes] = -5200 * 33.5
    problem.v[spikes] *= np.float32(3e-6)
    return HardInput(problem)


def _scaled(shape: Shape = _USUAL, g: tuple[float, float] = (-0.2, 0), **factors: float) -> HardInput:
    problem = draw(shape, g)
    for name, factor in factors.items():
        getattr(problem, name)[...] *= np.float32(factor)
    return HardInput(problem)


def _forgotten_state(shape: Shape, size: float = 1e12, token: int = 32) -> HardInput:
    """Only what follows the reset is judged."""
    problem = _scaled(shape, state=size).problem
    problem.g[:, token] = -80
    return HardInput(problem, judged=lambda outputs: outputs._replace(out=outputs.out[:, token:]))


def _silent_key_head(n_head: int, mapping: Mapping) -> HardInput:
    problem = replace(draw(Shape(16, n_head, 33)), state=None, mapping=mapping)
    problem.k[:, :, 5] = 0
    return HardInput(problem)


def _unlike_channels() -> HardInput:
    """The outputs are scaled back, so that a small channel counts as much as a large one."""
    problem, scale = draw(_USUAL), _powers_of_ten(8, 2, HEAD_DIM)
    problem = replace(problem, v=problem.v * scale, state=_normal(1, 2, HEAD_DIM, HEAD_DIM) * scale[..., None])
    return HardInput(problem, judged=lambda outputs: Outputs(outputs.out / scale, outputs.states / scale[..., None]))


def _unlike_tokens() -> HardInput:
    """The same rule as with unit keys."""
    problem, scale = draw(_USUAL), _powers_of_ten(6, _USUAL.n_token, 1, 1)
    q, k, v, beta = problem.q * scale[::-1], problem.k * scale, problem.v * scale, problem.beta / scale[..., 0] ** 2
    problem = replace(problem, q=q, k=k, v=v, beta=beta)
    return HardInput(problem, judged=lambda outputs: outputs._replace(out=outputs.out / scale[::-1]))


def _runs_of_zeros(zeroed: str) -> HardInput:
    problem = replace(draw(replace(_USUAL, n_head=1, n_token=330)), state=None)
    getattr(problem, zeroed)[:, :270] = 0
    return HardInput(problem)


def _nan_in_one_sequence() -> HardInput:
    problem = draw(Shape(1, 1, 40, n_seq=3))
    for rows in (problem.q, problem.k, problem.v, problem.g, problem.beta):
        rows[1] = np.nan
    return HardInput(problem, judged=lambda outputs: Outputs(outputs.out[::2], outputs.states[:, ::2]))


# These take any shape, and are judged whole against the usual bound.
VALUE_RANGES: dict[str, Callable[[Shape], HardInput]] = {
    "usual": _scaled,
    "no-decay": partial(_scaled, g=(0, 0)),
    "steady-decay": partial(_scaled, g=(-3, -3)),  # the sum passes -88 within a chunk
    "fast-decay": partial(_scaled, g=(-20, 0)),
    "resets": partial(_resets, -80),
    "spikes": _spikes,
    "mixed-steps": _mixed_steps,
    "one-key-beta-1": partial(_repeated_key, 1, 0),
    "close-keys-beta-1": partial(_repeated_key, 1, 1e-3),
    "few-directions": few_directions,
    "large-v": partial(_scaled, v=1e5),
    "small-v": partial(_scaled, v=1e-6, state=1e-7),
    "large-state": partial(_scaled, state=1e6),
    "kda-unlike-gates": _unlike_gates,
}
_SHAPES = {
    "no-decay": Shape(1, 1, 600),
    "one-key-beta-1": _REPEATS,
    "close-keys-beta-1": _REPEATS,
    "few-directions": Shape(1, 1, 1024),
    "kda-unlike-gates": _KDA,
}

HARD_INPUTS: dict[str, Callable[[], HardInput]] = {
    **{name: partial(make, _SHAPES.get(name, _USUAL)) for name, make in VALUE_RANGES.items()},
    "few-directions-32768": partial(few_directions, Shape(1, 1, 32768)),
    "one-key-beta-2": partial(_repeated_key, 2, 0),
    "close-keys-beta-2": partial(_repeated_key, 2, 1e-3),
    "infinite-resets": partial(_resets, -np.inf),
    "first-state-alone": partial(_scaled, g=(-0.01, -0.01), beta=0),
    "forgotten-state": partial(_forgotten_state, _USUAL),
    "forgotten-within-a-chunk": partial(_forgotten_state, _USUAL, 1e4, 48),
    "silent-key-head": partial(_silent_key_head, 48, "tiled"),
    "silent-key-head-grouped": partial(_silent_key_head, 32, "grouped"),
    "channels-of-unlike-size": _unlike_channels,
    "tokens-of-unlike-size": _unlike_tokens,
    **{f"zeros-in-{name}": partial(_runs_of_zeros, name) for name in "qkv"},
    "nan-in-one-sequence": _nan_in_one_sequence,
    "kda-resets": partial(_resets, -80, _KDA),
    "kda-close-keys": partial(_repeated_key, 1, 1e-3, replace(_KDA, n_token=256)),
    "kda-forgotten-state": partial(_forgotten_state, _KDA),
}
