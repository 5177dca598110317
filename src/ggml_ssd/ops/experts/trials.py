"""The experts' trials for `ggml-ssd tune`, one for each type of weights.

Their size is the tokens that an expert gets on average, which lets a part of a layer stand for the whole.
"""

import math
from functools import lru_cache, partial

from ggml_ssd.check.jobs import AMPERE, Card
from ggml_ssd.check.trials import Trial, Work
from ggml_ssd.ggml import Graph
from ggml_ssd.ops.experts.graph import Layout, add_experts
from ggml_ssd.ops.experts.problems import draw_layer
from ggml_ssd.ops.experts.samples import EXPERT_TYPES
from ggml_ssd.ops.experts.shapes import SQUARED_RELU, Form, Shape
from ggml_ssd.ops.projection.trials import rank_of, tolerance_of
from ggml_ssd.weight_types import WeightType

_LAYER = Shape(32, 6, 2560, 1792, 512)  # a quarter of one of the 30B's, in rows that every type fits
_TOKENS_OF_EXPERT = (3, 6, 12, 24, 96)  # the last is all the layer's tokens

_draw = lru_cache(maxsize=1)(draw_layer)


def layer_work(kind: WeightType, graph: Graph, n_token: int) -> Work:
    layer = _draw(graph.api, kind, _LAYER, Form(SQUARED_RELU)).of_tokens(slice(n_token))
    expert_bytes = 2 * _LAYER.n_ff * graph.api.ggml_row_size(kind.number, _LAYER.n_embd)
    return Work([add_experts(graph, layer, Layout(computed=False)).out], len(set(layer.ids.flat)) * expert_bytes)


def _by_tokens_of_expert(kind: WeightType, graph: Graph, size: int) -> Work:
    return layer_work(kind, graph, math.ceil(size * _LAYER.n_expert / _LAYER.n_used))


def for_card(card: Card) -> list[Trial]:
    settings = {"GGML_SSD_EXPERTS": "on"}
    return [
        Trial(
            "experts",
            [partial(_by_tokens_of_expert, kind)],
            _TOKENS_OF_EXPERT,
            rank_of(kind),
            kind.name,
            settings,
            tolerance=tolerance_of(kind),
        )
        for kind in EXPERT_TYPES
        if card.compute_capability >= AMPERE and kind.name != "iq1_m"  # the host is more precise for that
    ]
