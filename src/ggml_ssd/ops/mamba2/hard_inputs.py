"""Inputs that break chunked scans. Each stands for a kind of fault that some implementation has had."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.ops.mamba2.problems import ROW_INPUTS, VALUE_RANGES, Floats, Problem, Ranges, draw, inverse_softplus
from ggml_ssd.ops.mamba2.reference import Outputs

_UNIT_STEP = (float(inverse_softplus(1.0)),) * 2
_SLOW = Ranges(A=(-0.1, -0.01))


class HardInput(NamedTuple):
    problem: Problem
    judged: Callable[[Outputs], Outputs] = lambda outputs: outputs  # what is compared, of a run and of the reference


def _usual(n_token: int = 512, **sizes: Any) -> Shape:
    return replace(Shape(8, 80, 2, 128, n_token), **sizes)


def _small(n_token: int, **sizes: Any) -> Shape:
    return replace(Shape(4, 48, 2, 64, n_token), **sizes)


def _powers_of_ten(limit: int, *axes: int) -> Floats:
    return np.asarray(10 ** np.random.default_rng(2).uniform(-limit, limit, axes), np.float32)


def of_values(shape: Shape, values: str = "usual") -> HardInput:
    return HardInput(VALUE_RANGES[values](shape))


def of_ranges(shape: Shape, ranges: Ranges, **options: Any) -> HardInput:
    return HardInput(draw(shape, ranges, **options))


def _slow_decay_after_a_reset() -> HardInput:
    """Small differences of large running sums."""
    problem, resets = draw(_usual(256), Ranges(A=(-30, -10), dt=(-9, -7))), np.arange(256) % 64 < 40
    problem.dt[:, resets] = 20
    problem.x[:, resets] *= np.float32(1e-5)
    return HardInput(replace(problem, state=None))


def _softplus(dt: tuple[float, float]) -> HardInput:
    return HardInput(replace(draw(_small(150), Ranges(A=(-0.1, -0.001), dt=dt)), state=None))


def _first_state_alone() -> HardInput:
    problem = draw(_usual(), Ranges(A=(-0.01, -0.01), dt=_UNIT_STEP, x=0))
    state = np.ones((1, *problem.shape.state_axes), np.float32)
    return HardInput(replace(problem, state=state, C=np.ones_like(problem.C)))


def _silent_group() -> HardInput:
    problem = replace(draw(_usual(n_head=4)), state=None)
    problem.B[:, :, 0] = 0
    return HardInput(problem)


def _last_channels(n_token: int) -> HardInput:
    return HardInput(draw(_usual(n_token)), lambda outputs: Outputs(outputs.y[..., 64:], outputs.state[..., 64:, :]))


def _unlike_channels() -> HardInput:
    """The outputs are scaled back, so that a small channel counts as much as a large one."""
    problem, scale = draw(_usual(300)), _powers_of_ten(8, 8, 80)
    problem = replace(problem, x=problem.x * scale, state=problem.first_state(0)[None] * scale[..., None])
    return HardInput(problem, lambda outputs: Outputs(outputs.y / scale, outputs.state / scale[..., None]))


def _unlike_tokens() -> HardInput:
    problem, B_scale = draw(_usual(300)), _powers_of_ten(6, 300, 1, 1)
    C_scale = B_scale[::-1]
    problem = replace(problem, x=problem.x / B_scale, B=problem.B * B_scale, C=problem.C * C_scale)
    return HardInput(problem, lambda outputs: Outputs(outputs.y / C_scale, outputs.state))


def _runs_of_zeros(zeroed: str) -> HardInput:
    """A scale taken from a tile's largest value must survive a tile of zeros."""
    problem = replace(draw(_small(400), Ranges(A=(-0.5, -0.1))), state=None)
    getattr(problem, zeroed)[:, :130] = getattr(problem, zeroed)[:, 250:390] = 0
    return HardInput(problem)


def _nan_in_one_sequence() -> HardInput:
    problem = draw(_small(0), lengths=(70, 100, 70))
    for name in ROW_INPUTS:
        getattr(problem, name)[70:170] = np.nan
    return HardInput(problem, lambda outputs: Outputs(outputs.y[np.r_[:70, 170:240]], outputs.state[:, ::2]))


_RAGGED = partial(of_ranges, _usual(), _SLOW, lengths=(500, 700, 900), n_slot=4)
HARD_INPUTS: dict[str, Callable[[], HardInput]] = {
    **{name: partial(of_values, _usual(2048 if name == "fast-decay" else 512), name) for name in VALUE_RANGES},
    "decay-past-f32-in-a-chunk": partial(of_ranges, _usual(), Ranges(A=(-2, -2), dt=_UNIT_STEP)),
    "slow-decay-after-a-reset": _slow_decay_after_a_reset,
    **{f"softplus-from-{dt[0]}": partial(_softplus, dt) for dt in ((-30, -20), (15, 25), (80, 200))},
    "first-state-alone": _first_state_alone,
    "ragged-with-ids": partial(_RAGGED, ids=(2, 0, 3)),
    "ragged-from-one-slot": partial(_RAGGED, ids=(1, 1, 1)),
    # For a caller that puts NaN after the last token.
    **{f"one-token-past-{chunk}": partial(of_ranges, _usual(chunk + 1), _SLOW) for chunk in (32, 64, 128)},
    "silent-group": _silent_group,
    "twelve-heads-a-group": partial(of_values, _small(130, n_head=96, n_group=8, head_dim=16)),
    **{f"last-channels-at-{n_token}": partial(_last_channels, n_token) for n_token in (127, 128, 129)},
    "channels-of-unlike-size": _unlike_channels,
    "tokens-of-unlike-size": _unlike_tokens,
    **{f"zeros-in-{name}": partial(_runs_of_zeros, name) for name in "xBC"},
    "nan-in-one-sequence": _nan_in_one_sequence,
}
