"""A layer of experts as the nodes that llama.cpp makes for it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.glu import add_glu
from ggml_ssd.ggml.graph import PRECISION_BF16, Graph, Tensor
from ggml_ssd.ops.moe.problems import Ids, Layer, Matrices
from ggml_ssd.ops.moe.shapes import GELU, SQUARED_RELU
from ggml_ssd.weight_types import NVFP4

_GARBAGE = 0xFF  # as a float of any width, NaN
_STRAY_ID = 1 << 30


@dataclass(frozen=True)
class Layout:
    """How a layer lies in memory. None of it changes the result."""

    computed: bool = True  # the operands are nodes, as in a model, so the allocator reuses their memory
    first_id: int | None = 0  # where a token's ids start in a longer row, as in the router's ranking; None: no view
    spare_rows: int = 0  # of garbage after each expert, which a view leaves out
    garbage: bool = False  # fills the experts that no id names, as when the host copies them to the card
    slots: bool = (
        False  # the products find their experts by other ids than scales and biases do, as in the host's cache
    )


USUAL_LAYOUT = Layout()


@dataclass(frozen=True)
class ExpertNodes:
    out: Tensor
    hidden: Tensor | None = None  # what the down product reads
    outputs: Tensor | None = None  # of each expert, before the router's weights


class Operands(NamedTuple):
    x: Tensor
    ids: Tensor
    router_weights: Tensor


class Routed:
    """A layer's nodes, of which none joins the graph before `add_sum`. By default its operands are the layer's own."""

    def __init__(
        self, graph: Graph, layer: Layer, layout: Layout = USUAL_LAYOUT, operands: Operands | None = None
    ) -> None:
        self._graph, self._layer, self._layout = graph, layer, layout
        self._n_expert = len(layer.up.rows)
        self.x, self._ids, self._router_weights = operands or (
            graph.reshape(self._operand(layer.x.reshape(len(layer.x), -1)), *layer.x.shape),
            self._ids_node(layer.ids),
            self._operand(layer.router_weights),
        )
        self._slots = self._ids_node(self._n_expert - 1 - layer.ids) if layout.slots else self._ids

    def _operand(self, values: NDArray[Any]) -> Tensor:
        tensor = self._graph.input(values)
        if self._layout.computed:
            self._graph.expand(tensor := self._graph.op("cont", tensor))
        return tensor

    def _ids_node(self, ids: Ids) -> Tensor:
        if (first := self._layout.first_id) is None:
            return self._operand(ids)
        ranking = np.pad(ids, ((0, 0), (first, max(self._n_expert - ids.shape[1], 0))), constant_values=_STRAY_ID)
        return self._graph.view(self._operand(ranking), ids.shape, ranking.shape[1:], first)

    def _weights(self, matrices: Matrices) -> Tensor:
        layout, kind, data = self._layout, matrices.pool.type, matrices.encoded
        n_row, n_column = matrices.rows.shape[1], matrices.pool.shape[1]
        if layout.garbage:
            data = data.copy()
            data[~np.isin(np.arange(self._n_expert), self._layer.ids)] = _GARBAGE
        if layout.spare_rows:
            data = np.pad(data, ((0, 0), (0, layout.spare_rows), (0, 0)), constant_values=_GARBAGE)
        stored = self._graph.encoded_input(
            data[::-1] if layout.slots else data, kind.number, (*data.shape[:2], n_column)
        )
        if not layout.spare_rows:
            return stored
        n_block = n_column // kind.block_length
        return self._graph.view(stored, (self._n_expert, n_row, n_column), (data.shape[1] * n_block, n_block))

    def product(self, matrices: Matrices, x: Tensor) -> Tensor:
        graph, op = self._graph, self._graph.op
        node = op("mul_mat_id", self._weights(matrices), x, self._slots)
        if matrices.pool.type == NVFP4:
            graph.amend("prec_set_acc", node, PRECISION_BF16)
        if matrices.scales is not None:
            scales = graph.reshape(graph.input(matrices.scales), self._n_expert, 1)
            repeated = op("repeat_4d", scales, 1, self._n_expert, len(self._layer.ids), 1)
            node = op("mul", node, op("get_rows", repeated, self._ids))
        if matrices.biases is not None:
            node = op("add_id", node, graph.input(matrices.biases), self._ids)
        return node

    @cached_property
    def hidden(self) -> Tensor:
        layer, op = self._layer, self._graph.op
        up = self.product(layer.up, self.x)
        if layer.activation == SQUARED_RELU:
            return op("sqr", op("relu", up))
        if layer.activation == GELU:
            return op("gelu", up)
        if layer.gate:
            return add_glu(self._graph, layer.activation, self.product(layer.gate, self.x), up)
        (n_token, n_used), n_row = layer.ids.shape, layer.up.rows.shape[1]
        shape, strides = (n_token, n_used, n_row // 2), (n_used * n_row, n_row)
        return op("swiglu_split", *(self._graph.view(up, shape, strides, first) for first in (0, n_row // 2)))

    @cached_property
    def outputs(self) -> Tensor:
        assert self._layer.down
        return self.product(self._layer.down, self.hidden)

    def add_sum(self) -> Tensor:
        assert self._layer.down
        n_token, n_used = self._layer.ids.shape
        weighted = self._graph.op("mul", self.outputs, self._router_weights)
        return _sum_slots(self._graph, weighted, n_token, n_used, self._layer.down.rows.shape[1])


def _sum_slots(graph: Graph, weighted: Tensor, n_token: int, n_used: int, n_row: int) -> Tensor:
    graph.expand(weighted)
    views = [graph.view(weighted, (n_token, n_row), (n_used * n_row,), slot * n_row) for slot in range(n_used)]
    for view in views:
        graph.expand(view)
    total = views[0]
    for view in views[1:]:
        graph.expand(total := graph.op("add", total, view))
    return total if n_used > 1 else graph.op("cont", total)


def add_experts(graph: Graph, layer: Layer, layout: Layout = USUAL_LAYOUT) -> ExpertNodes:
    routed = Routed(graph, layer, layout)
    if not layer.down:
        return ExpertNodes(graph.output(routed.product(layer.up, routed.x)))
    return ExpertNodes(graph.output(routed.add_sum()), routed.hidden, routed.outputs)
