"""The gated linear units that the rules fold in, as nodes and in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.graph import Graph, Tensor

GATE = "gate"  # SwiGLU
GELU_GATE = "GELU gate"
QUICK_GATE = "quick GELU gate"
CLAMPED_GATE = "clamped gate"  # gpt-oss's
GLUS = (GATE, GELU_GATE, QUICK_GATE, CLAMPED_GATE)

_SLOPE = 1.702
_LIMIT = 1.5  # low, so that normal values reach it
_OPS = {GATE: "swiglu_split", GELU_GATE: "geglu_split", QUICK_GATE: "geglu_quick_split"}


def add_glu(graph: Graph, kind: str, gate: Tensor, up: Tensor) -> Tensor:
    return graph.op("swiglu_oai", gate, up, _SLOPE, _LIMIT) if kind == CLAMPED_GATE else graph.op(_OPS[kind], gate, up)


def glu_reference(kind: str, gate: NDArray[Any], up: NDArray[Any]) -> NDArray[np.float64]:
    if kind == CLAMPED_GATE:
        gate, up = np.minimum(gate, _LIMIT), np.clip(up, -_LIMIT, _LIMIT) + 1
    if kind == GELU_GATE:
        half = (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
    else:
        half = gate / 2 * (1 if kind == GATE else _SLOPE)
    return np.asarray(gate / 2 * (1 + np.tanh(half)) * up)  # a sigmoid, in a form that cannot overflow
