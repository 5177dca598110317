"""A mixer, all that lies between a layer's projections: its inputs, its results in float64, and llama.cpp's nodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.caches import Cells
from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.interop.frameworks import Framework, NumPy
from ggml_ssd.ops.mamba2.graph import scan_node
from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.ops.mamba2.problems import Floats, Ints, Problem, draw
from ggml_ssd.ops.mamba2.reference import STATE_AXES, Y_AXES, reference
from ggml_ssd.precision.compare import mismatch

NORM_EPSILON = 1e-5


class MixerOutputs(NamedTuple):
    out: NDArray[Any]  # [n_seq, n_token, n_head, head_dim]
    histories: NDArray[Any]  # the whole cache, as is the next
    states: NDArray[Any]


@dataclass(frozen=True)
class Mixer:
    """Row k * n_cell + c of either cache is snapshot k of cell c.

    Sequence s starts from row ids[s], and writes the cell first_cell + s.
    """

    shape: Shape
    projected: Floats  # [n_seq, n_token, z | x | B | C | dt]
    conv_weights: Floats  # [channels of x | B | C, width]
    conv_bias: Floats
    dt_bias: Floats
    A: Floats
    D: Floats
    norm_weights: Floats | None  # [n_group, d_inner / n_group]
    histories: Floats  # [rows, channels, width - 1], the convolution's last inputs
    states: Floats  # [rows, n_head, head_dim, d_state]
    ids: Ints
    first_cell: int

    @property
    def n_cell(self) -> int:
        return len(self.states) // self.shape.n_snapshot

    @property
    def cells(self) -> Cells:
        return Cells(self.shape.n_seq, self.shape.n_token, self.shape.n_snapshot, self.n_cell, self.first_cell)

    @property
    def written_rows(self) -> NDArray[np.intp]:
        return self.cells.written_rows

    def shaped(self, out: NDArray[Any], histories: NDArray[Any], states: NDArray[Any]) -> MixerOutputs:
        out = out.reshape(*self.shape.token_axes, self.shape.n_head, self.shape.head_dim)
        return MixerOutputs(out, histories.reshape(self.histories.shape), states.reshape(self.states.shape))


def draw_mixer(
    shape: Shape,
    values: Callable[[Shape], Problem] = draw,
    *,
    seed: int = 0,
    ids: Sequence[int] | None = None,
    first_cell: int = 0,
    n_cell: int | None = None,
    conv_width: int = 4,
    norm: bool = True,
) -> Mixer:
    """A random mixer whose scan gets the magnitudes that `values` draws. By default each sequence keeps its cell."""
    scan, rng = values(shape), np.random.default_rng([seed, 1])

    def normal(deviation: float | Floats, *axes: int) -> Floats:
        return np.asarray(rng.standard_normal(axes, np.float32) * deviation, np.float32)

    convolved = [part.reshape(*shape.token_axes, -1) for part in (scan.x, scan.B, scan.C)]
    deviations = np.concatenate([np.full(part.shape[2], part[:, :8].std()) for part in convolved])
    n_channel, n_row = len(deviations), shape.n_snapshot * (n_cell or first_cell + shape.n_seq)
    dt_bias = normal(1, shape.n_head)
    d_inner = shape.n_head * shape.head_dim
    return Mixer(
        shape=shape,
        projected=np.concatenate([normal(1, *shape.token_axes, d_inner), *convolved, scan.dt - dt_bias], axis=2),
        conv_weights=normal(conv_width**-0.5, n_channel, conv_width),
        conv_bias=normal(deviations / 4, n_channel),
        dt_bias=dt_bias,
        A=scan.A,
        D=normal(0.5, shape.n_head),
        histories=normal(deviations[:, None], n_row, n_channel, conv_width - 1),
        states=normal(float(scan.first_state(0).std()), n_row, *shape.state_axes),
        norm_weights=1 + normal(0.25, shape.n_group, d_inner // shape.n_group) if norm else None,
        ids=np.array(first_cell + np.arange(shape.n_seq) if ids is None else ids, np.int32),
        first_cell=first_cell,
    )


def _silu(values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.asarray(values / (1 + np.exp(-values)))


def grouped_norm(gated: NDArray[Any], weights: Floats) -> NDArray[np.float64]:
    groups = gated.astype(np.float64).reshape(-1, *weights.shape)
    groups /= np.sqrt(np.mean(groups**2, axis=2, keepdims=True) + NORM_EPSILON)
    return (groups * weights).reshape(gated.shape)


def mixer_reference(mixer: Mixer, framework: Framework | None = None) -> MixerOutputs:
    """The exact outputs, as NumPy arrays. `framework` runs the scan."""
    framework = framework or NumPy()
    shape, rows = mixer.shape, mixer.written_rows
    tokens, n_token = shape.token_axes, shape.n_token
    d_inner, (n_channel, width) = shape.n_head * shape.head_dim, mixer.conv_weights.shape
    z, raw, dt = np.split(mixer.projected, [d_inner, d_inner + n_channel], axis=2)

    window = np.concatenate([mixer.histories[mixer.ids].swapaxes(1, 2), raw], axis=1)
    taps = mixer.conv_weights.T.astype(np.float64)
    active = _silu(sum(window[:, tap : tap + n_token] * taps[tap] for tap in range(width)) + mixer.conv_bias)
    x = active[..., :d_inner].reshape(*tokens, shape.n_head, shape.head_dim)
    B, C = (part.reshape(*tokens, shape.n_group, shape.d_state) for part in np.split(active[..., d_inner:], 2, axis=2))

    steps: NDArray[Any] = dt.astype(np.float64) + mixer.dt_bias
    scan = Problem(x, steps, mixer.A, B, C, mixer.states, mixer.ids, n_snapshot=shape.n_snapshot)
    y, snapshots = map(framework.download, reference(scan, framework))
    out = _silu(z.astype(np.float64)).reshape(x.shape) * (y + x * mixer.D[:, None])

    histories, states = mixer.histories.copy(), mixer.states.astype(np.float64)
    for k, cells in enumerate(rows):
        histories[cells] = window[:, n_token - k :][:, : width - 1].swapaxes(1, 2)
        states[cells] = snapshots[k]
    return MixerOutputs(out if mixer.norm_weights is None else grouped_norm(out, mixer.norm_weights), histories, states)


def mixer_mismatch(mixer: Mixer, actual: MixerOutputs, wanted: MixerOutputs, bound: float) -> str | None:
    """None, or where `actual` is wrong. Histories are copies, so they must be exact, as must the states not written."""
    rows = mixer.written_rows
    others = np.setdiff1d(np.arange(len(mixer.states)), rows)
    faults = [
        mismatch("output", actual.out, wanted.out.astype(np.float64), bound, Y_AXES),
        mismatch("state", actual.states[rows], wanted.states[rows].astype(np.float64), bound, STATE_AXES),
        mismatch("history", actual.histories, wanted.histories.astype(np.float64), 0, ("row", "channel", "tap")),
        mismatch("other states", actual.states[others], wanted.states[others].astype(np.float64), 0, STATE_AXES),
    ]
    return " | ".join(filter(None, faults)) or None


def _columns(graph: Graph, base: Tensor, axes: tuple[int, ...], first: int, *row: int) -> Tensor:
    """Part of each token's row of a dense tensor with the `axes` [n_seq, n_token, length]."""
    n_seq, n_token, length = axes
    return graph.view(base, (n_seq, n_token, *row), (n_token * length, length, *row[1:]), first)


def add_mixer(graph: Graph, mixer: Mixer, projected: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the output and the two caches. `projected` stands in for the mixer's own."""
    shape, op, constant = mixer.shape, graph.op, graph.input
    heads, groups = (shape.n_head, shape.head_dim), (shape.n_group, shape.d_state)
    d_inner, (n_row, n_channel, n_kept) = math.prod(heads), mixer.histories.shape
    histories, states, ids = constant(mixer.histories), constant(mixer.states), constant(mixer.ids)

    graph.expand(history := op("get_rows", graph.reshape(histories, n_row, n_channel * n_kept), ids))
    projected = projected or constant(mixer.projected)
    z, raw, dt = (
        _columns(graph, projected, mixer.projected.shape, *part)
        for part in ((0, *heads), (d_inner, n_channel), (d_inner + n_channel, shape.n_head))
    )

    window = op("concat", graph.reshape(history, shape.n_seq, n_channel, n_kept), op("transpose", raw), 0)
    mixer.cells.store_histories(graph, window, histories, n_channel, n_kept)
    active = op("silu", op("add", op("ssm_conv", window, constant(mixer.conv_weights)), constant(mixer.conv_bias)))
    x, B, C = (
        _columns(graph, active, (*shape.token_axes, n_channel), *part)
        for part in ((0, *heads), (d_inner, *groups), (d_inner + math.prod(groups), *groups))
    )

    dt = op("add", op("cont", dt), constant(mixer.dt_bias))
    scan = scan_node(graph, shape, states, x, dt, constant(mixer.A[:, None]), B, C, ids)
    mixer.cells.store_states(graph, scan, states, math.prod(shape.state_axes))

    y = _columns(graph, scan, (*shape.token_axes, d_inner), 0, *heads)
    out = op("swiglu_split", op("cont", z), op("add", y, op("mul", x, constant(mixer.D[:, None]))))
    if mixer.norm_weights is not None:
        normed = op("rms_norm", graph.reshape(out, *shape.token_axes, *mixer.norm_weights.shape), NORM_EPSILON)
        out = op("mul", normed, constant(mixer.norm_weights))
    return graph.output(out), histories, states
