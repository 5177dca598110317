"""Inputs of a scan as NumPy arrays, and seeded ways to draw them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.console import parse_shape
from ggml_ssd.errors import require
from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.spec.workload import Arguments

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

# Scans in use, as (n_head, head_dim, n_group, d_state).
MODELS = {
    "nano-9b": (128, 80, 8, 128),
    "mamba2-2.7b": (80, 64, 1, 128),
    "nano-4b": (96, 80, 8, 128),
    "nano-30b": (64, 64, 8, 128),
    "super-120b": (128, 64, 8, 128),
    "mamba2-130m": (24, 64, 1, 128),
    "granite-h-small": (128, 64, 1, 128),
    "falcon-h1-7b": (24, 128, 1, 256),
    "falcon-h1-tiny": (24, 32, 1, 64),
    "zamba2": (112, 64, 2, 64),
    "nemotron-puzzle": (128, 64, 8, 96),
}
SHAPE_FORM = "HEADSxDIMxGROUPSxSTATE"

ROW_INPUTS = ("x", "dt", "B", "C")  # those with one row a token


@dataclass(frozen=True)
class Problem(Arguments):
    """The arguments of `ggml_ssd.scan`, under its names."""

    x: Floats
    dt: Floats
    A: Floats
    B: Floats
    C: Floats
    state: Floats | None = None
    ids: Ints | None = None
    cu_seqlens: Ints | None = None
    n_snapshot: int = 1

    @property
    def shape(self) -> Shape:
        *_, n_token, n_head, head_dim = self.x.shape
        n_group, d_state = self.B.shape[-2:]
        n_seq = len(self.x) if self.cu_seqlens is None else len(self.cu_seqlens) - 1
        return Shape(n_head, head_dim, n_group, d_state, n_token, n_seq, self.n_snapshot, self.cu_seqlens is not None)

    def sequences(self) -> list[int | slice]:
        """For each sequence, the index that picks its tokens out of x, dt, B, C or y."""
        if self.cu_seqlens is None:
            return list(range(len(self.x)))
        return [slice(start, stop) for start, stop in itertools.pairwise(self.cu_seqlens.clip(0, len(self.x)).tolist())]

    def first_state(self, seq: int) -> Floats:
        slot = seq if self.ids is None else int(self.ids[seq])
        if self.state is None or not 0 <= slot < len(self.state):
            return np.zeros(self.shape.state_axes, np.float32)
        return np.asarray(self.state[slot])

    def heads(self, chosen: slice) -> "Problem":
        """The same scan for some of the heads, each in a group of its own."""
        shape = self.shape
        groups = np.arange(shape.n_head)[chosen] // (shape.n_head // shape.n_group)
        return replace(
            self,
            x=self.x[..., chosen, :],
            dt=self.dt[..., chosen],
            A=self.A[chosen],
            B=self.B[..., groups, :],
            C=self.C[..., groups, :],
            state=None if self.state is None else self.state[:, chosen],
        )


@dataclass(frozen=True)
class Ranges:
    """A and dt (before softplus) are uniform in their ranges. The rest are normal, with these deviations."""

    A: tuple[float, float] = (-16, -1)
    dt: tuple[float, float] = (-6.9, -2.3)
    x: float = 1
    B: float = 1
    C: float = 1
    state: float = 1


USUAL = Ranges()  # what Mamba-2 is initialised to


def draw(
    shape: Shape,
    ranges: Ranges = USUAL,
    *,
    seed: int = 0,
    lengths: Sequence[int] | None = None,
    ids: Sequence[int] | None = None,
    n_slot: int | None = None,
) -> Problem:
    """A random problem. `lengths` makes it a ragged batch, and overrides the shape's n_seq and n_token."""
    if lengths is not None:
        shape = replace(shape, n_seq=len(lengths), n_token=sum(lengths), ragged=True)
    rng = np.random.default_rng(seed)

    def normal(deviation: float, *axes: int) -> Floats:
        values = rng.standard_normal(axes, np.float32)
        values *= np.float32(deviation)
        return values

    return Problem(
        A=rng.uniform(*ranges.A, shape.n_head).astype(np.float32),
        dt=rng.uniform(*ranges.dt, (*shape.token_axes, shape.n_head)).astype(np.float32),
        x=normal(ranges.x, *shape.token_axes, shape.n_head, shape.head_dim),
        B=normal(ranges.B, *shape.token_axes, shape.n_group, shape.d_state),
        C=normal(ranges.C, *shape.token_axes, shape.n_group, shape.d_state),
        state=normal(ranges.state, n_slot or shape.n_seq, *shape.state_axes),
        ids=None if ids is None else np.array(ids, np.int32),
        cu_seqlens=None if lengths is None else np.cumsum([0, *lengths], dtype=np.int32),
        n_snapshot=shape.n_snapshot,
    )


def inverse_softplus(step: float | NDArray[Any]) -> Floats:
    """The dt whose softplus is `step`."""
    return np.asarray(step + np.log(-np.expm1(-step)), np.float32)


def _draw_spikes(shape: Shape) -> Problem:
    """Tiny steps between huge ones, as in a Nemotron-H head with |A| near 5,400 and a dt bias of 33.5."""
    problem = draw(shape, Ranges(A=(-5400, -5000), dt=(-11, -9), state=1e-4))
    spikes = np.random.default_rng(1).random(shape.token_axes) < 0.3
    problem.dt[spikes] = 33.5
    problem.x[spikes] *= np.float32(3e-6)
    return problem


def _draw_mixed_steps(shape: Shape) -> Problem:
    """A rounded running sum of these log-decays can step upwards, and its exponential then overflows."""
    problem = draw(shape, Ranges(A=(-1e7, -1e7)))
    steps = np.exp(np.random.default_rng(1).uniform(np.log(1e-6), np.log(33), problem.dt.shape))
    return replace(problem, dt=inverse_softplus(steps))


# Value ranges by name. Most break some chunked scan; docs/internals/scan.md says what each tests.
VALUE_RANGES: dict[str, Callable[[Shape], Problem]] = {
    "usual": draw,
    "slow-decay": lambda shape: draw(shape, Ranges(A=(-0.02, -0.005), state=0.01)),
    "fast-decay": lambda shape: draw(shape, Ranges(A=(-2000, -100), dt=(-15.8, 14.4), x=5, B=5, C=5)),
    "spikes": _draw_spikes,
    "mixed-steps": _draw_mixed_steps,
    "large-x": lambda shape: draw(shape, Ranges(dt=(-1, 1), x=1e5)),
    "small-x": lambda shape: draw(shape, Ranges(x=1e-6, state=1e-7)),
    "large-BC": lambda shape: draw(shape, Ranges(B=300, C=300)),
}


def parse_sizes(text: str) -> tuple[int, int, int, int]:
    n_head, head_dim, n_group, d_state = parse_shape(text, SHAPE_FORM, MODELS)
    require(n_head % n_group == 0, f"in the shape {text}, {n_group} groups do not divide {n_head} heads")
    return n_head, head_dim, n_group, d_state
