"""The projection's cases for tools/gpu-check and tools/sanitize."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.check.jobs import ADA, HOPPER, Card, Case, Check, Job, Measured, Timing, hold
from ggml_ssd.check.place import Place
from ggml_ssd.ggml import Graph, draw_weights
from ggml_ssd.ggml.graph import Tensor
from ggml_ssd.ops.projection.bounds import projection_bound
from ggml_ssd.ops.projection.graph import add_product
from ggml_ssd.weight_types import F8_E4M3, WEIGHT_TYPES, WeightType, find_weight_type


class Sizes(NamedTuple):
    n_row: int
    n_column: int
    n_token: int


# The wgmma kernel's tiles have 256 rows and 128 or 256 tokens, and its steps 128 columns.
_RAGGED = Sizes(516, 288, 129)
_STREAM_K = Sizes(132, 4096, 129)  # so few tiles, of so many steps, that several blocks share each
_LONG_STREAM_K = Sizes(132, 16416, 129)
_SEVERAL_WAVES = Sizes(9220, 544, 900)
_FOLDED = Sizes(512, 768, 131)
_HANDED_OVER = Sizes(132, 544, 301)

# A type only decides how blocks are decoded, which small products show. So the large ones are for these types alone.
COMMON_TYPES = tuple(
    map(
        find_weight_type,
        ("q4_0", "q5_0", "q5_1", "q8_0", "q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs", "f16", "bf16", "f8_e4m3"),
    )
)

FOLDS = ("norm", "relu", "gate")
_EPSILON = 0.25  # large, so that a norm without it shows
_Q8_0 = find_weight_type("q8_0")


def _activations(graph: Graph, sizes: Sizes, fold: str) -> tuple[Tensor, NDArray[Any]]:
    """The node that the product reads, and its exact values."""
    rng = np.random.default_rng(0)
    drawn, other = rng.standard_normal((2, sizes.n_token, sizes.n_column), np.float32)
    node, x = graph.input(drawn), drawn.astype(np.float64)
    if fold == "norm":
        factors = rng.uniform(0.5, 1.5, sizes.n_column).astype(np.float32)
        normed = x / np.sqrt((x**2).mean(-1, keepdims=True) + _EPSILON)
        return graph.op("mul", graph.op("rms_norm", node, _EPSILON), graph.input(factors)), normed * factors
    if fold == "relu":
        return graph.op("sqr", graph.op("relu", node)), np.maximum(x, 0) ** 2
    if fold == "gate":
        return graph.op("swiglu_split", node, graph.input(other)), x / (1 + np.exp(-x)) * other
    return node, x


def _in_host(rule: str, path: str, kind: WeightType, sizes: Sizes, fold: str, place: Place) -> Measured:
    """A product that has a function before it also has a residual after it."""
    with place.graph() as graph:
        weights = draw_weights(place.backend.api, kind, sizes.n_row, sizes.n_column)
        node, x = _activations(graph, sizes, fold)
        node, exact = add_product(graph, weights, node), x @ weights.values().T
        if fold:
            residual = np.random.default_rng(1).standard_normal(exact.shape, np.float32)
            node, exact = graph.op("add", node, graph.input(residual)), exact + residual
        graph.output(node)
        graph.allocate()
        place.compute(graph, rule, path)
        actual = graph.read(node).reshape(exact.shape)
    limit = projection_bound(kind, path)
    return Measured(hold("the product's", actual, exact, limit, ("token", "row")), limit, path)


def _handed_over(kind: WeightType, sizes: Sizes, place: Place) -> Measured:
    """Two products with a squared ReLU between. The tokens' magnitudes reach far outside F16's range on both sides."""
    with place.graph() as graph:
        first = draw_weights(place.backend.api, kind, sizes.n_column, 256)
        second = draw_weights(place.backend.api, kind, sizes.n_row, sizes.n_column)
        magnitudes = np.logspace(-8, 8, sizes.n_token)[:, None]
        x = (np.random.default_rng(0).standard_normal((sizes.n_token, 256)) * magnitudes).astype(np.float32)
        between = graph.op("sqr", graph.op("relu", add_product(graph, first, graph.input(x))))
        node = graph.output(add_product(graph, second, between))
        exact = np.maximum(x.astype(np.float64) @ first.values().T, 0) ** 2 @ second.values().T
        graph.allocate()
        place.compute(graph, "projection", "wgmma", 2)
        actual = graph.read(node).reshape(exact.shape)
    limit = 5 * projection_bound(kind, "wgmma")  # the square doubles the first product's relative error
    error = hold("the products'", actual / magnitudes**2, exact / magnitudes**2, limit, ("token", "row"))
    return Measured(error, limit, "wgmma")


def product_case(rule: str, path: str, kind: WeightType, sizes: Sizes, fold: str = "", large: bool = False) -> Case:
    """At the next number of columns that the type allows."""
    fitted = sizes._replace(n_column=sizes.n_column + -sizes.n_column % kind.column_unit)
    name = "{} {}x{}, {} tokens".format(kind.name, *fitted) + (fold and f", after a {fold}")
    return Case(name, partial(_in_host, rule, path, kind, fitted, fold), large)


def _case(path: str, kind: WeightType, sizes: Sizes, fold: str = "") -> Case:
    """cuBLAS's FP8, which stock uses too, needs rows in multiples of 16."""
    row_unit = 16 if path == "fp8-cublas" or kind == F8_E4M3 else 4
    fitted = sizes._replace(n_row=sizes.n_row + -sizes.n_row % row_unit)
    return product_case("projection", path, kind, fitted, fold, sizes == _SEVERAL_WAVES)


def _job(
    path: str, each_type: tuple[Sizes, ...], common: tuple[Sizes, ...] = (), one_type: tuple[Sizes, ...] = ()
) -> Job:
    cases = [_case(path, kind, sizes) for sizes in each_type for kind in WEIGHT_TYPES if path in kind.paths]
    cases += [_case(path, kind, sizes) for sizes in common for kind in COMMON_TYPES if path in kind.paths]
    cases += [_case(path, _Q8_0, _FOLDED, fold) for fold in FOLDS]
    cases += [_case(path, _Q8_0, sizes) for sizes in one_type]
    if path == "wgmma":
        cases.append(Case("q8_0 handed over", partial(_handed_over, _Q8_0, _HANDED_OVER)))
    return Job(f"projection {path}", cases, {"GGML_SSD_PROJECTION": path}, in_host=True, uses_cublas="cublas" in path)


def for_card(card: Card) -> Check:
    if not card.is_gpu:
        return Check()
    is_hopper, has_fp8 = card.compute_capability == HOPPER, card.compute_capability >= ADA
    usable = {"wgmma": is_hopper, "cublas": True, "fp8-cublas": is_hopper, "fp8-mma": has_fp8}
    paths = [path for path in usable if usable[path]]
    return Check(
        [_job(path, (_RAGGED, _STREAM_K), (_LONG_STREAM_K, _SEVERAL_WAVES)) for path in paths],
        [_job(path, (_RAGGED,), one_type=(_SEVERAL_WAVES, _STREAM_K) if path == "wgmma" else ()) for path in paths],
        Timing(
            "--projection --types q4_K q8_0 f16 --shapes 10240x5120 --tokens 2048",
            "{type} {n_row}x{n_column}, {n_token} tokens",
            ours="on",
        ),
    )
