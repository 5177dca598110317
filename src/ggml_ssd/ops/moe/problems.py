"""Random layers of experts: their sizes, forms, routings and values."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.glu import GLUS
from ggml_ssd.ggml.weights import Weights, draw_weights
from ggml_ssd.ops.moe.shapes import ALONE, MERGED, Form, Shape
from ggml_ssd.weight_types import WeightType

Ids = NDArray[np.int32]  # [token, slot]
Routing = Callable[[Shape], Ids]

# A layer can have billions of weights. So its rows are picked from a few, which keeps the reference small too.
_POOL_ROWS = 509


@dataclass(frozen=True)
class Matrices:
    """An expert's product is its scale times that of its rows, plus its biases."""

    pool: Weights
    rows: NDArray[np.int64]  # [expert, row], in the pool
    scales: NDArray[np.float32] | None  # [expert]
    biases: NDArray[np.float32] | None  # [expert, row]

    @functools.cached_property
    def pool_values(self) -> NDArray[np.float64]:
        return self.pool.values()

    @functools.cached_property
    def encoded(self) -> NDArray[np.uint8]:
        """[expert, row, byte]"""
        return self.pool.encoded.reshape(_POOL_ROWS, -1).take(self.rows, axis=0)


@dataclass(frozen=True)
class Layer:
    activation: str
    x: NDArray[np.float32]  # [token, 1 or slot, column]
    ids: Ids
    router_weights: NDArray[np.float32]  # [token, slot, 1]
    up: Matrices  # where they are merged, the gate's rows and then its own
    gate: Matrices | None
    down: Matrices | None

    @property
    def matrices(self) -> list[Matrices]:
        """One for each MUL_MAT_ID."""
        return [each for each in (self.gate, self.up, self.down) if each]

    def of_tokens(self, tokens: slice) -> "Layer":
        return replace(self, x=self.x[tokens], ids=self.ids[tokens], router_weights=self.router_weights[tokens])


def _top(shape: Shape, favour: NDArray[np.float64]) -> Ids:
    """Draws without replacement, at odds of exp(favour)."""
    scores = favour + np.random.default_rng(0).gumbel(size=(shape.n_token, shape.n_expert))
    return np.argsort(-scores)[:, : shape.n_used].astype(np.int32)


def even(shape: Shape) -> Ids:
    return _top(shape, np.zeros(shape.n_expert))


def skewed(shape: Shape) -> Ids:
    """By Zipf's law."""
    return _top(shape, -np.log(1.0 + np.random.default_rng(1).permutation(shape.n_expert)))


def one(shape: Shape) -> Ids:
    """Every token makes the same choice."""
    return np.tile(even(shape)[0], (shape.n_token, 1))


ROUTINGS: dict[str, Routing] = {"even": even, "skewed": skewed, "one": one}


def draw_layer(api: ctypes.CDLL, kind: WeightType, shape: Shape, form: Form, routing: Routing = even) -> Layer:
    """Each product about keeps the variance of its input. A type that models scale always has scales."""
    rng = np.random.default_rng(0)

    def matrices(n_row: int, n_column: int) -> Matrices:
        pool = draw_weights(api, kind, _POOL_ROWS, n_column, seed=int(rng.integers(1 << 30)))
        scales = (rng.uniform(0.5, 1.5, shape.n_expert) * (pool.scale or 1)).astype(np.float32)
        return Matrices(
            replace(pool, scale=None),
            rng.integers(_POOL_ROWS, size=(shape.n_expert, n_row)),
            scales if form.scales or kind.is_scaled else None,
            rng.normal(0, 0.5, (shape.n_expert, n_row)).astype(np.float32) if form.biases else None,
        )

    router_weights = rng.uniform(0.5, 1.5, (shape.n_token, shape.n_used, 1)) / shape.n_used
    return Layer(
        form.activation,
        rng.standard_normal((shape.n_token, shape.n_used if form.input_by_slot else 1, shape.n_embd), np.float32),
        routing(shape),
        router_weights.astype(np.float32),
        up=matrices(shape.n_ff * (2 if form.activation == MERGED else 1), shape.n_embd),
        gate=matrices(shape.n_ff, shape.n_embd) if form.activation in GLUS else None,
        down=None if form.activation == ALONE else matrices(shape.n_out or shape.n_embd, shape.n_ff),
    )
