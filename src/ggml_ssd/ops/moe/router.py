"""A router: its inputs, its results in float64, llama.cpp's nodes for it, and its workload."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.precision.compare import mismatch, nmse
from ggml_ssd.spec.workload import Arrays, Workload, refuse

Floats = NDArray[np.float64]

ROUTER_BOUND = 1e-10  # an NMSE. Every step is in F32, which gives about 1e-13.
PEER_ROUTER = 1e-4  # stock may multiply in TF32
EPSILON = 0.25  # of the norm; large, so that one without it shows
LEAST_SUM, SUM_OFFSET = 4.0, 0.5  # the same

PATH = "top-k"
DESCENDING = 1
_CANDIDATES, _DISTINCT_TOKENS = 512, 7


class Sizes(NamedTuple):
    n_expert: int
    n_used: int
    n_column: int
    n_token: int


@dataclass(frozen=True)
class Form:
    """The default is Nemotron's."""

    norm: bool = True
    logit_bias: bool = False
    gating: Literal["sigmoid", "soft_max", "after"] = "sigmoid"  # the last is a softmax of the chosen logits
    choice_bias: bool = True
    divisor: Literal["clamp", "offset", "sum", "none"] = "clamp"
    scale: float = 2.5


class Choice(NamedTuple):
    rows: NDArray[Any]  # what the experts read
    ids: NDArray[Any]  # [token, slot]
    weights: NDArray[Any]


def _softmax(values: Floats) -> Floats:
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    shares: Floats = powers / powers.sum(axis=-1, keepdims=True)
    return shares


@dataclass(frozen=True)
class Router:
    form: Form
    n_used: int
    x: NDArray[np.float32]
    factors: NDArray[np.float32]
    weights: NDArray[np.float32]
    biases: NDArray[np.float32]  # of the logits, and of the choice

    def scores(self) -> tuple[Floats, Floats, Floats]:
        """The rows, the experts' scores, and the keys that they are sorted by."""
        form, rows = self.form, self.x.astype(np.float64)
        if form.norm:
            rows = rows / np.sqrt((rows**2).mean(axis=-1, keepdims=True) + EPSILON) * self.factors
        scores = rows @ self.weights.T + form.logit_bias * self.biases[0]
        if form.gating != "after":
            scores = _softmax(scores) if form.gating == "soft_max" else (1 + np.tanh(scores / 2)) / 2
        return rows, scores, scores + form.choice_bias * self.biases[1]

    def exact(self) -> Choice:
        rows, scores, keys = self.scores()
        ids = np.argsort(-keys, kind="stable")[:, : self.n_used]
        chosen = np.take_along_axis(scores, ids, axis=1)
        chosen = _softmax(chosen) if self.form.gating == "after" else chosen
        total = chosen.sum(axis=1, keepdims=True)
        divisors = {"clamp": np.maximum(total, LEAST_SUM), "offset": total + SUM_OFFSET, "sum": total, "none": 1}
        return Choice(rows, ids, chosen / divisors[self.form.divisor] * self.form.scale)


def draw_router(sizes: Sizes, form: Form) -> Router:
    """Its tokens are those of many whose choice is the clearest, so that no rounding changes it."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((_CANDIDATES, sizes.n_column), np.float32)
    weights = rng.standard_normal((sizes.n_expert, sizes.n_column), np.float32) / np.float32(sizes.n_column**0.5)
    factors = rng.uniform(0.5, 1.5, sizes.n_column).astype(np.float32)
    biases = rng.normal(0, 1 / 8, (2, sizes.n_expert)).astype(np.float32)
    many = Router(form, sizes.n_used, x, factors, weights, biases)
    best = -np.sort(-many.scores()[2])[:, : sizes.n_used + 1]
    clearest = np.argsort(-np.abs(np.diff(best) / best[:, 1:]).min(axis=1, initial=np.inf), kind="stable")
    return replace(many, x=x[clearest[np.arange(sizes.n_token) % _DISTINCT_TOKENS]])


def router_mismatch(actual: Choice, exact: Choice, bound: float) -> str | None:
    if wrong := np.flatnonzero((actual.ids != exact.ids).any(axis=1)).tolist():
        return f"token {wrong[0]} has the experts {actual.ids[wrong[0]]} for {exact.ids[wrong[0]]}"
    return mismatch("the weights'", actual.weights, exact.weights, bound, ("token", "slot")) or mismatch(
        "the rows'", actual.rows, exact.rows, bound, ("token", "column")
    )


class RouterNodes(NamedTuple):
    rows: Tensor
    ids: Tensor
    weights: Tensor
    order: Tensor


def _weigh(graph: Graph, router: Router, chosen: Tensor) -> Tensor:
    form, shape = router.form, (len(router.x), router.n_used)
    if form.gating == "after":
        chosen = graph.reshape(graph.op("soft_max", graph.reshape(chosen, *shape)), *shape, 1)
    if form.divisor != "none":
        chosen = graph.reshape(chosen, *shape)
        total = graph.op("sum_rows", chosen)
        if form.divisor == "clamp":
            total = graph.op("clamp", total, LEAST_SUM, math.inf)
        elif form.divisor == "offset":
            total = graph.op("scale_bias", total, 1, SUM_OFFSET)
        chosen = graph.reshape(graph.op("div", chosen, total), *shape, 1)
    return chosen if form.scale == 1 else graph.op("scale", chosen, form.scale)


def add_choice(graph: Graph, router: Router, rows: Tensor, order: int = DESCENDING) -> RouterNodes:
    form, n_token, n_expert = router.form, len(router.x), len(router.weights)
    if form.norm:
        rows = graph.op("mul", graph.op("rms_norm", rows, EPSILON), graph.input(router.factors))
    scores = graph.op("mul_mat", graph.input(router.weights), rows)
    if form.logit_bias:
        scores = graph.op("add", scores, graph.input(router.biases[0]))
    if form.gating != "after":
        scores = graph.op(form.gating, scores)
    keys = graph.op("add", scores, graph.input(router.biases[1])) if form.choice_bias else scores
    places = graph.op("argsort", keys, order)
    ids = graph.view(places, (n_token, router.n_used), (n_expert,))
    chosen = graph.op("get_rows", graph.reshape(scores, n_token, n_expert, 1), ids)
    graph.expand(weights := _weigh(graph, router, chosen))
    return RouterNodes(rows, ids, weights, places)


def add_router(graph: Graph, router: Router, *, order: int = DESCENDING) -> RouterNodes:
    """Its results are outputs. The ids are F32, through a node that reads them as the experts would."""
    n_token, n_expert = len(router.x), len(router.weights)
    rows, ids, weights, places = add_choice(graph, router, graph.input(router.x), order)
    if router.form.norm:
        graph.output(rows)
    numbers = graph.input(np.tile(np.arange(n_expert, dtype=np.float32)[:, None], (n_token, 1, 1)))
    ids, weights = (graph.output(each) for each in (graph.op("get_rows", numbers, ids), graph.op("cont", weights)))
    return RouterNodes(rows, ids, weights, places)


@dataclass
class Routing(Workload):
    sizes: Sizes
    form: Form = field(default_factory=Form)
    in_a_row: int = 1

    peer_bound = PEER_ROUTER

    @cached_property
    def drawn(self) -> Router:
        return draw_router(self.sizes, self.form)

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        *_, nodes = (add_router(graph, self.drawn) for _ in range(self.in_a_row))
        return nodes.rows, nodes.ids, nodes.weights

    def bound(self, path: str) -> float:
        return ROUTER_BOUND

    def error(self, outputs: Arrays, bound: float) -> float:
        actual, exact = Choice(*(each.reshape(self.sizes.n_token, -1) for each in outputs)), self.drawn.exact()
        refuse(router_mismatch(actual, exact, bound))
        return nmse(actual.weights, exact.weights)

    def moved_bytes(self) -> int:
        return self.in_a_row * (self.drawn.weights.nbytes + 2 * self.drawn.x.nbytes)

    def n_call(self) -> int:
        return 23  # the 30B's layers
