"""Products in the host: alone, between the nodes that a rule folds in, and in chains."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.glu import GLUS, add_glu, glu_reference
from ggml_ssd.ggml.graph import PRECISION_BF16, Graph, Tensor
from ggml_ssd.ggml.weights import Weights, draw_weights, stored_bytes
from ggml_ssd.precision.products import PEER_PROJECTION, beside_stock, projection_bound
from ggml_ssd.spec.workload import Arrays, Measured, Work, Workload, hold, hold_finite, hold_to_stock
from ggml_ssd.weight_types import NVFP4, WeightType

FOLDS = ("norm", "relu", *GLUS)
_EPSILON = 0.25  # large, so that a norm without it shows

_draw_weights = functools.lru_cache(maxsize=2)(draw_weights)  # a trial keeps them for all its sizes


def add_product(graph: Graph, weights: Weights, activations: Tensor) -> Tensor:
    """Each call gives the graph another copy of the weights."""
    matrix = graph.encoded_input(weights.encoded, weights.type.number, weights.shape)
    product = graph.op("mul_mat", matrix, activations)
    if weights.type == NVFP4:
        graph.amend("prec_set_acc", product, PRECISION_BF16)
    return graph.op("mul", product, graph.input(np.array([weights.scale], np.float32))) if weights.scale else product


@functools.lru_cache(maxsize=32)
def draw_activations(n_token: int, n_column: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((n_token, n_column), np.float32)


def _add_norm(graph: Graph, node: Tensor, x: NDArray[Any], rng: np.random.Generator) -> tuple[Tensor, NDArray[Any]]:
    """With its exact values."""
    factors = rng.uniform(0.5, 1.5, x.shape[-1:]).astype(np.float32)
    normed = graph.op("mul", graph.op("rms_norm", node, _EPSILON), graph.input(factors))
    return normed, x / np.sqrt((x**2).mean(-1, keepdims=True) + _EPSILON) * factors


class Sizes(NamedTuple):
    n_row: int
    n_column: int
    n_token: int


@dataclass
class Product(Workload):
    kind: WeightType
    sizes: Sizes
    row_step: int = 1  # between the rows that are held to float64

    peer_bound = PEER_PROJECTION

    @cached_property
    def weights(self) -> Weights:
        return _draw_weights(self.place.api, self.kind, self.sizes.n_row, self.sizes.n_column)

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        self.x: NDArray[Any] = draw_activations(self.sizes.n_token, self.sizes.n_column)  # what the product reads
        return [graph.output(add_product(graph, self.weights, graph.input(self.x)))]

    def exact(self, matrix: NDArray[np.float64]) -> NDArray[Any]:
        return np.asarray(self.x @ matrix.T)

    def bound(self, path: str) -> float:
        return projection_bound(self.kind, path)

    def error(self, outputs: Arrays, bound: float) -> float:
        actual, rows = outputs[0].reshape(self.sizes.n_token, -1), slice(None, None, self.row_step)
        error = hold("the product's", actual[:, rows], self.exact(self.weights.values(rows)), bound, ("token", "row"))
        hold_finite(actual)
        return error

    def moved_bytes(self) -> int:
        n_row, n_column, n_token = self.sizes
        return stored_bytes(self.place.api, self.kind, n_row * n_column) + 4 * n_token * (n_row + n_column)

    def flops(self) -> int:
        return 2 * self.sizes.n_row * self.sizes.n_column * self.sizes.n_token

    def has_path(self, path: str) -> bool:
        return path in self.kind.paths


@dataclass
class FoldedProduct(Product):
    """It has one of `FOLDS` before it, and a residual after it."""

    fold: str = FOLDS[0]

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        (n_row, n_column, n_token), rng = self.sizes, np.random.default_rng(0)
        drawn, other = rng.standard_normal((2, n_token, n_column), np.float32)
        node, x = graph.input(drawn), drawn.astype(np.float64)
        if self.fold == "norm":
            node, self.x = _add_norm(graph, node, x, rng)
        elif self.fold == "relu":
            node, self.x = graph.op("sqr", graph.op("relu", node)), np.maximum(x, 0) ** 2
        else:
            node, self.x = add_glu(graph, self.fold, node, graph.input(other)), glu_reference(self.fold, x, other)
        self._residual = np.random.default_rng(1).standard_normal((n_token, n_row), np.float32)
        return [graph.output(graph.op("add", add_product(graph, self.weights, node), graph.input(self._residual)))]

    def exact(self, matrix: NDArray[np.float64]) -> NDArray[Any]:
        return np.asarray(super().exact(matrix) + self._residual)


@dataclass
class BesideStock(Product):
    """Its error is held to stock's too. One channel in 200 is `outliers` times as large as the others."""

    outliers: float = 1

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        self.x = draw_activations(self.sizes.n_token, self.sizes.n_column).copy()
        self.x[:, ::200] *= self.outliers
        return [graph.output(add_product(graph, self.weights, graph.input(self.x)))]

    def review(self, graph: Graph, tensors: Sequence[Tensor], measured: Measured) -> Measured:
        if self.place.sanitized:
            return measured
        graph.reset()
        graph.compute(self.place.stock)
        stock = self.error([graph.read(tensors[0])], PEER_PROJECTION)
        return hold_to_stock(measured, stock, beside_stock(measured.detail))


@dataclass
class GatedProducts(Product):
    """A norm, a gate and up, and one of `GLUS`."""

    glu: str = GLUS[0]

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        n_row, n_column, n_token = self.sizes
        drawn = draw_activations(n_token, n_column)
        node, self.x = _add_norm(graph, graph.input(drawn), drawn.astype(np.float64), np.random.default_rng(0))
        self._up = draw_weights(graph.api, self.kind, n_row, n_column, seed=1)
        gate, up = (add_product(graph, each, node) for each in (self.weights, self._up))
        return [graph.output(add_glu(graph, self.glu, gate, up))]

    def exact(self, matrix: NDArray[np.float64]) -> NDArray[Any]:
        return glu_reference(self.glu, super().exact(matrix), super().exact(self._up.values()))

    def bound(self, path: str) -> float:
        return 5 * super().bound(path)  # as for a square

    def n_take(self) -> int:
        return 2


class HandedOver(Product):
    """Another product and a squared ReLU come first. The tokens reach far outside F16's range on both sides."""

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        first, n_token = draw_weights(graph.api, self.kind, self.sizes.n_column, 256), self.sizes.n_token
        self._magnitudes = np.logspace(-8, 8, n_token)[:, None]
        x = (np.random.default_rng(0).standard_normal((n_token, 256)) * self._magnitudes).astype(np.float32)
        self.x = np.maximum(x.astype(np.float64) @ first.values().T, 0) ** 2
        between = graph.op("sqr", graph.op("relu", add_product(graph, first, graph.input(x))))
        return [graph.output(add_product(graph, self.weights, between))]

    def exact(self, matrix: NDArray[np.float64]) -> NDArray[Any]:
        return np.asarray(super().exact(matrix) / self._magnitudes**2)

    def bound(self, path: str) -> float:
        return 5 * super().bound(path)  # the square doubles the first product's relative error

    def error(self, outputs: Arrays, bound: float) -> float:
        return super().error([outputs[0].reshape(self.sizes.n_token, -1) / self._magnitudes**2], bound)

    def n_take(self) -> int:
        return 2


@dataclass
class Siblings(Workload):
    """Products of one norm's result, each with biases."""

    matrices: Sequence[tuple[WeightType, int]]  # with their rows
    n_column: int
    n_token: int

    peer_bound = PEER_PROJECTION

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        rng, drawn = np.random.default_rng(0), draw_activations(self.n_token, self.n_column)
        node, x = _add_norm(graph, graph.input(drawn), drawn.astype(np.float64), rng)
        self._exact, outputs = [], []
        for seed, (kind, n_row) in enumerate(self.matrices):
            weights, biases = (
                draw_weights(graph.api, kind, n_row, self.n_column, seed=seed),
                rng.normal(0, 0.5, n_row).astype(np.float32),
            )
            outputs.append(graph.output(graph.op("add", add_product(graph, weights, node), graph.input(biases))))
            self._exact.append(x @ weights.values().T + biases)
        return outputs

    def bound(self, path: str) -> float:
        return max(projection_bound(kind, path) for kind, _ in self.matrices if kind.is_quantized)

    def error(self, outputs: Arrays, bound: float) -> float:
        pairs = enumerate(zip(outputs, self._exact, strict=True))
        return max(
            hold(f"product {i}'s", each.reshape(exact.shape), exact, bound, ("token", "row"))
            for i, (each, exact) in pairs
        )

    def moved_bytes(self) -> int:
        return sum(stored_bytes(self.place.api, kind, n_row * self.n_column) for kind, n_row in self.matrices)

    def n_take(self) -> int:
        return len(self.matrices)


@dataclass
class FeedForwards(Work):
    """Whole blocks in a row, as the rule gains by the nodes that it folds in, and a model's layers share a waypoint."""

    kind: WeightType
    n_token: int
    n_block: int = 4
    n_embd: int = 4096  # as in a model of 8B parameters
    n_ff: int = 12288

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        up = _draw_weights(graph.api, self.kind, self.n_ff, self.n_embd)
        down = _draw_weights(graph.api, self.kind, self.n_embd, self.n_ff)
        x = graph.input(draw_activations(self.n_token, self.n_embd))
        for _ in range(self.n_block):
            normed = graph.op("mul", graph.op("rms_norm", x, 1e-5), graph.input(np.ones(self.n_embd, np.float32)))
            hidden = graph.op("sqr", graph.op("relu", add_product(graph, up, normed)))
            x = graph.op("add", add_product(graph, down, hidden), x)
        return [graph.output(x)]

    def moved_bytes(self) -> int:
        return 2 * self.n_block * stored_bytes(self.place.api, self.kind, self.n_embd * self.n_ff)


def named_product(kind: WeightType, sizes: Sizes, fold: str = "") -> tuple[str, Product]:
    """At the next number of columns that the type allows."""
    fitted = sizes._replace(n_column=sizes.n_column + -sizes.n_column % kind.column_unit)
    name = "{} {}x{}, {} tokens".format(kind.name, *fitted)
    workload = FoldedProduct(kind, fitted, fold=fold) if fold else Product(kind, fitted)
    return name + (fold and f", after a {fold}"), workload
