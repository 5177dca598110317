"""A scan, in the host or through the C API, and a whole mixer in the host."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ggml_ssd import library
from ggml_ssd.bench import replay
from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.interop.frameworks import cuda_framework
from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.ops.mamba2.graph import add_scan, split_outputs
from ggml_ssd.ops.mamba2.hard_inputs import HardInput
from ggml_ssd.ops.mamba2.mixer import Mixer, MixerOutputs, add_mixer, draw_mixer, mixer_mismatch, mixer_reference
from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.ops.mamba2.problems import VALUE_RANGES, Problem
from ggml_ssd.ops.mamba2.reference import STATE_AXES, Y_AXES, Outputs, reference
from ggml_ssd.precision.compare import nmse
from ggml_ssd.spec.workload import Arrays, Workload, hold, hold_finite, refuse

Source = Callable[[], HardInput]


@lru_cache(maxsize=1)
def _drawn(source: Source) -> HardInput:
    """The variants of one input run in a row, and share this and the next."""
    return source()


@lru_cache(maxsize=1)
def _exact(source: Source, head_step: int) -> Outputs:
    with np.errstate(invalid="ignore"):
        return reference(_drawn(source).problem.heads(slice(None, None, head_step)))


def _bound(path: str, precision: str) -> float:
    return bounds.bound(path, precision or library.describe()["settings"]["precision"])


@dataclass
class Scan(Workload):
    source: Source
    precision: str = ""  # by default the backend's setting
    ends_only: bool = False

    peer_bound = bounds.PEER_SCAN

    @property
    def problem(self) -> Problem:
        return _drawn(self.source).problem

    @property
    def head_step(self) -> int:
        """The reference is slow, so of many heads it covers some: every ninth, or the first and the last."""
        n_head = self.problem.shape.n_head
        return max(1, n_head - 1) if self.ends_only else 1 if n_head <= 8 else -9

    @cached_property
    def sets(self) -> list[replay.Arguments]:
        """Copies of the arguments of `scan`, with its outputs, on the place's framework."""
        framework, problem = self.place.framework, self.problem
        outputs = {"out": problem.x.shape, "state_out": (1, 1, *problem.shape.state_axes)}
        empty = {name: framework.empty(axes, "float32") for name, axes in outputs.items()}
        return replay.copies(framework, problem.arguments(framework.upload) | empty, self.n_call())

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        return [add_scan(graph, self.problem)]

    def bound(self, path: str) -> float:
        return _bound(path, self.precision)

    def error(self, outputs: Arrays, bound: float) -> float:
        """Of the host's one tensor, or of y and the state."""
        actual = split_outputs(outputs[0], self.problem.shape) if len(outputs) == 1 else Outputs(*outputs)
        return self.error_from(_exact(self.source, self.head_step), actual, bound)

    def error_from(self, exact: Outputs, actual: Outputs, bound: float) -> float:
        """`bound` is for F32 outputs. A y of 16 bits gets its rounding too."""
        judged, heads = _drawn(self.source).judged, slice(None, None, self.head_step)
        (y, state), exact = judged(actual), judged(exact)
        errors = (
            hold("y", y[..., heads, :], exact.y, bound + bounds.storage(y.dtype.name), Y_AXES),
            hold("state", state[:, :, heads], exact.state, bound, STATE_AXES),
        )
        hold_finite(y, state)
        return max(errors)

    def moved_bytes(self) -> int:
        """x, y, dt, B, C and both states, in F32."""
        problem = self.problem
        states = 4 * problem.shape.n_seq * math.prod(problem.shape.state_axes)
        return 2 * problem.x.nbytes + problem.dt.nbytes + problem.B.nbytes + problem.C.nbytes + 2 * states


@dataclass
class Mixing(Workload):
    shape: Shape
    values: str = "usual"
    options: Mapping[str, Any] = field(default_factory=dict)  # of `draw_mixer`
    precision: str = ""  # by default the backend's setting
    exact_on_gpu: bool = False  # for speed, if the place has one

    peer_bound = bounds.PEER_SCAN

    @cached_property
    def mixer(self) -> Mixer:
        return draw_mixer(self.shape, VALUE_RANGES[self.values], **self.options)

    @cached_property
    def exact(self) -> MixerOutputs:
        on_gpu = self.exact_on_gpu and self.place.device == "cuda"
        return mixer_reference(self.mixer, cuda_framework() if on_gpu else None)

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        return add_mixer(graph, self.mixer)

    def bound(self, path: str) -> float:
        return _bound(path, self.precision)

    def error(self, outputs: Arrays, bound: float) -> float:
        exact, rows = self.exact, self.mixer.written_rows
        actual = self.mixer.shaped(*outputs)
        refuse(mixer_mismatch(self.mixer, actual, exact, bound))
        return max(nmse(actual.out, exact.out), nmse(actual.states[rows], exact.states[rows]))

    def footprint(self) -> int:
        out = 4 * math.prod(self.shape.token_axes) * self.shape.n_head * self.shape.head_dim
        return self.mixer.projected.nbytes + out + self.mixer.histories.nbytes + self.mixer.states.nbytes

    def moved_bytes(self) -> int:
        """Both caches are read and written."""
        return self.footprint() + self.mixer.histories.nbytes + self.mixer.states.nbytes
