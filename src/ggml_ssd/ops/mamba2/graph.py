"""A problem as an SSM_SCAN node."""

import math

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.errors import UserError
from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.ops.mamba2.problems import Problem
from ggml_ssd.ops.mamba2.reference import Outputs


def split_outputs(flat: NDArray[np.float32], shape: Shape) -> Outputs:
    """The node has all of y, and then the snapshots."""
    y_axes = (*shape.token_axes, shape.n_head, shape.head_dim)
    y, state = np.split(flat, [math.prod(y_axes)])
    return Outputs(y.reshape(y_axes), state.reshape(shape.n_snapshot, shape.n_seq, *shape.state_axes))


def scan_node(graph: Graph, shape: Shape, *sources: Tensor) -> Tensor:
    """`sources` are the states, x, dt, A, B, C and the ids."""
    node = graph.op("ssm_scan", *sources, shape.n_snapshot)
    if graph.size(node) != graph.size(sources[1]) + shape.n_snapshot * shape.n_seq * math.prod(shape.state_axes):
        raise UserError("this llama.cpp's scan takes no rollback snapshots")
    return node


def add_scan(graph: Graph, problem: Problem, **tensors: Tensor) -> Tensor:
    """`tensors` stand in for the problem's x, dt, B or C. An A of [n_head, d_state] makes it Mamba-1's scan."""
    shape = problem.shape
    if shape.ragged or problem.state is None:
        raise ValueError("SSM_SCAN needs a first state and sequences of one length")
    arrays = {
        "state": problem.state,
        "x": problem.x,
        "dt": problem.dt,
        "A": problem.A.reshape(shape.n_head, -1),
        "B": problem.B,
        "C": problem.C,
        "ids": np.arange(shape.n_seq, dtype=np.int32) if problem.ids is None else problem.ids,
    }
    sources = [tensors.get(name) or graph.input(values) for name, values in arrays.items()]
    return graph.output(scan_node(graph, shape, *sources))
