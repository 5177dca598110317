"""The projections' trials for `ggml-ssd tune`, one for each type of weights. Their size is the tokens."""

import functools

from ggml_ssd.check.jobs import HOPPER, Card
from ggml_ssd.check.trials import STOCK_TOLERANCE, Build, Rank, Trial, Work
from ggml_ssd.ggml import Graph, draw_weights
from ggml_ssd.ops.projection.graph import add_product, draw_activations
from ggml_ssd.weight_types import WEIGHT_TYPES, WeightType

TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048)
SHAPES = ((4096, 4096), (12288, 4096))  # rows and columns, as in a model of 8B parameters

_draw = functools.lru_cache(maxsize=len(SHAPES))(draw_weights)
_draw_activations = functools.lru_cache(maxsize=len(TOKENS))(draw_activations)


def _product(kind: WeightType, shape: tuple[int, int], graph: Graph, n_token: int) -> Work:
    weights, x = _draw(graph.api, kind, *shape), _draw_activations(n_token, shape[1])
    return Work([graph.output(add_product(graph, weights, graph.input(x)))], weights.encoded.nbytes + x.nbytes)


def products_of(kind: WeightType) -> list[Build]:
    return [functools.partial(_product, kind, shape) for shape in SHAPES]


def rank_of(kind: WeightType) -> Rank:
    """The common types are those of a Q4_K_M or Q8_0 file."""
    return Rank.COMMON if kind.name in ("q4_K", "q5_0", "q6_K", "q8_0") else Rank.OTHER


def tolerance_of(kind: WeightType) -> float:
    """On Blackwell, stock rounds the activations of FP4 weights to 4 bits."""
    return 20 * STOCK_TOLERANCE if kind.name.endswith("fp4") else STOCK_TOLERANCE


def for_card(card: Card) -> list[Trial]:
    """Hopper's defaults for the unquantized types count the neighbours that are folded in, which are not timed here."""
    settings = {"GGML_SSD_PROJECTION": "on"}
    return [
        Trial("projection", products_of(kind), TOKENS, rank_of(kind), kind.name, settings, tolerance=tolerance_of(kind))
        for kind in WEIGHT_TYPES
        if kind.is_quantized or card.compute_capability != HOPPER
    ]
