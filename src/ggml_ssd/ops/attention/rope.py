"""Rotary position embeddings, as a ROPE node and in float64."""

import ctypes
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ops.attention.reference import Floats

# ggml's modes. The last two are M-RoPE, which pairs the channels as HALVES does and has four positions for a token.
INTERLEAVED, HALVES, AXES_IN_RUNS, AXES_IN_TURN = 0, 2, 8, 40
_TRAINED_LENGTH, _FAST_TURNS, _SLOW_TURNS = 4096, 32, 1  # YaRN's


@dataclass(frozen=True)
class Rope:
    n_rotated: int
    mode: int = INTERLEAVED
    base: float = 1e4
    sections: tuple[int, ...] = ()  # M-RoPE's pairs for each axis
    yarn_factor: float = 1
    has_divisors: bool = False  # of the frequencies

    def draw(self, positions: NDArray[np.intp], rng: np.random.Generator) -> dict[str, NDArray[Any]]:
        """The node's other operands. M-RoPE's axes differ, as in an image."""
        axes = [positions // (1 + axis) + axis for axis in range(len(self.sections) or 1)]
        inputs: dict[str, NDArray[Any]] = {"positions": np.concatenate(axes).astype(np.int32)}
        if self.has_divisors:
            inputs["divisors"] = rng.uniform(1, 8, self.n_rotated // 2).astype(np.float32)
        return inputs

    def add_to(self, graph: Graph, node: Tensor, given: Mapping[str, Tensor]) -> Tensor:
        operands = node, given["positions"], given.get("divisors"), self.n_rotated
        yarn = 1 / self.yarn_factor, self.yarn_factor != 1, 1, _FAST_TURNS, _SLOW_TURNS
        if self.sections:
            sections = (ctypes.c_int * 4)(*self.sections)
            address = ctypes.addressof(sections)
            return graph.op("rope_multi", *operands, address, self.mode, _TRAINED_LENGTH, self.base, *yarn)
        return graph.op("rope_ext", *operands, self.mode, _TRAINED_LENGTH, self.base, *yarn)

    def _axes(self) -> NDArray[np.intp]:
        """Of each pair."""
        cycle = np.repeat(np.arange(4), self.sections or (1, 0, 0, 0))
        if self.mode == AXES_IN_TURN:
            cycle = np.full_like(cycle, 3)
            for axis in range(3):
                cycle[axis : 3 * self.sections[axis] : 3] = axis
        return np.resize(cycle, self.n_rotated // 2)

    def _frequencies(self) -> Floats:
        pairs = np.arange(self.n_rotated // 2)
        fast, slow = (
            len(pairs) * math.log(_TRAINED_LENGTH / (2 * math.pi * turns), self.base)
            for turns in (_FAST_TURNS, _SLOW_TURNS)
        )
        ends = max(math.floor(fast), 0), min(math.ceil(slow), self.n_rotated - 1)
        frequencies: Floats = self.base ** (-pairs / len(pairs)) * np.interp(pairs, ends, (1, 1 / self.yarn_factor))
        return frequencies

    def rotate(self, values: Floats, inputs: Mapping[str, NDArray[Any]]) -> Floats:
        """`values` are [token, head, channel]."""
        n, positions = self.n_rotated, inputs["positions"].reshape(-1, len(values))
        angles = positions[self._axes()].T * self._frequencies() / inputs.get("divisors", 1)
        first, second = (
            (np.s_[:n:2], np.s_[1:n:2]) if self.mode == INTERLEAVED else (np.s_[: n // 2], np.s_[n // 2 : n])
        )
        factors = (1 + 0.1 * math.log(self.yarn_factor)) * np.exp(1j * angles[:, None])
        turned, rotated = (values[..., first] + 1j * values[..., second]) * factors, values.copy()
        rotated[..., first], rotated[..., second] = turned.real, turned.imag
        return rotated
