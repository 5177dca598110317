"""The workloads of the two rules: the host's node, and a whole mixer on its caches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ggml_ssd.ggml.caches import Cells
from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ops.delta_net import bounds
from ggml_ssd.ops.delta_net.graph import add_delta_net, add_mixer, split_outputs
from ggml_ssd.ops.delta_net.problems import (
    CONV_WIDTH,
    HEAD_DIM,
    Floats,
    Mapping,
    Mixer,
    Problem,
    Shape,
    draw,
    draw_mixer,
)
from ggml_ssd.ops.delta_net.reference import Outputs, reference
from ggml_ssd.spec.workload import Arrays, Workload, hold, refuse

_OUT_AXES = ("seq", "token", "head", "channel")
_STATE_AXES = ("snapshot", "seq", "head", "value channel", "key channel")


def hold_outputs(out: Floats, states: Floats, exact: Outputs, bound: float) -> float:
    return max(
        hold("output", out.reshape(exact.out.shape), exact.out, bound, _OUT_AXES),
        hold("state", states, exact.states, bound, _STATE_AXES),
    )


@dataclass
class _InHost(Workload):
    shape: Shape
    n_snapshot: int = 1

    peer_bound = bounds.PEER

    def bound(self, path: str) -> float:
        return bounds.RECURRENT if path == "recurrent" else bounds.CHUNKED

    def moved_bytes(self) -> int:
        """q, k, v, the output, the first states and the snapshots."""
        shape, n_state = self.shape, 1 + min(self.n_snapshot, self.shape.n_token)
        row = shape.n_head * HEAD_DIM
        return 4 * shape.n_seq * (shape.n_token * (shape.n_channel + row) + n_state * row * HEAD_DIM)


@dataclass
class Node(_InHost):
    @cached_property
    def problem(self) -> Problem:
        return replace(draw(self.shape), n_snapshot=self.n_snapshot)

    @cached_property
    def exact(self) -> Outputs:
        return reference(self.problem)

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        return [add_delta_net(graph, self.problem)]

    def error(self, outputs: Arrays, bound: float) -> float:
        out, states, _ = split_outputs(outputs[0], self.problem)
        return hold_outputs(out, states, self.exact, bound)


@dataclass
class Mixing(_InHost):
    """Sequence s starts from the row ids[s] of both caches, which by default is that of the cell that it writes."""

    mapping: Mapping = "tiled"
    ids: Sequence[int] = ()
    first_cell: int = 0
    n_cell: int = 0  # by default the fewest
    v_scale: float = 1  # of the convolution's input and the first states
    g_scale: float = 1

    @property
    def cells(self) -> Cells:
        shape = self.shape
        n_cell = self.n_cell or self.first_cell + shape.n_seq
        return Cells(shape.n_seq, shape.n_token, self.n_snapshot, n_cell, self.first_cell)

    @cached_property
    def drawn(self) -> tuple[Problem, Mixer, Floats]:
        """The problem, with its mixer and its cache of states."""
        problem = draw_mixer(self.shape, self.n_snapshot * self.cells.n_cell)
        assert problem.mixer is not None
        assert problem.state is not None
        mixer, states = replace(problem.mixer, A=problem.mixer.A * self.g_scale), problem.state * self.v_scale
        ids = np.array(self.ids or self.cells.written_rows[0], np.int32)
        problem = replace(problem, v=problem.v * self.v_scale, state=states, ids=ids, mixer=mixer)
        return replace(problem, n_snapshot=self.n_snapshot, mapping=self.mapping), mixer, states

    @cached_property
    def exact(self) -> Outputs:
        return reference(self.drawn[0])

    def _next_histories(self) -> Floats:
        problem, mixer, _ = self.drawn
        shape, histories = self.shape, mixer.history.copy()
        rows = np.concatenate((problem.q, problem.k, problem.v), axis=2).reshape(shape.n_seq, shape.n_token, -1)
        window = np.concatenate((problem.first_rows(mixer.history), rows.swapaxes(1, 2)), axis=2)
        for back, written in enumerate(self.cells.written_rows):
            histories[written] = window[..., shape.n_token - back :][..., : CONV_WIDTH - 1]
        return histories

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        return add_mixer(graph, *self.drawn[:2], self.cells)

    def error(self, outputs: Arrays, bound: float) -> float:
        """Histories are copies, so they must be exact, as must the states that are not written."""
        (out, histories, states), before, written = outputs, self.drawn[2], self.cells.written_rows
        states, others = states.reshape(before.shape), np.setdiff1d(np.arange(len(before)), written)
        refuse(None if np.array_equal(histories, self._next_histories().ravel()) else "the histories are wrong")
        refuse(None if np.array_equal(states[others], before[others]) else "another cell's state has changed")
        return hold_outputs(out, states[written], self.exact, bound)

    def moved_bytes(self) -> int:
        """It also reads z, and reads and writes the histories."""
        shape = self.shape
        z = math.prod((shape.n_token, shape.n_head, HEAD_DIM))
        return super().moved_bytes() + 4 * shape.n_seq * (z + 2 * shape.n_channel * (CONV_WIDTH - 1))
