"""The skinny products' trials for `ggml-ssd tune`, one for each type of weights. Their size is the tokens."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ggml_ssd.check.jobs import AMPERE, Card
from ggml_ssd.check.trials import Rank, Trial, Work
from ggml_ssd.ggml import Graph, draw_weights
from ggml_ssd.ops.projection.graph import add_product, draw_activations
from ggml_ssd.ops.projection.trials import rank_of, tolerance_of
from ggml_ssd.weight_types import WEIGHT_TYPES, WeightType

_HIDDEN, _WIDTH = 4096, 12288  # as in a model of 8B parameters
_IN_A_ROW = 4

_draw = functools.lru_cache(maxsize=2)(draw_weights)


def _feed_forward(kind: WeightType, graph: Graph, n_token: int) -> Work:
    """Whole blocks in a row, as the rule gains by the nodes that it folds in, and a model's layers share a waypoint."""
    up, down = _draw(graph.api, kind, _WIDTH, _HIDDEN), _draw(graph.api, kind, _HIDDEN, _WIDTH)
    x = graph.input(draw_activations(n_token, _HIDDEN))
    for _ in range(_IN_A_ROW):
        normed = graph.op("mul", graph.op("rms_norm", x, 1e-5), graph.input(np.ones(_HIDDEN, np.float32)))
        hidden = graph.op("sqr", graph.op("relu", add_product(graph, up, normed)))
        x = graph.op("add", add_product(graph, down, hidden), x)
    return Work([graph.output(x)], _IN_A_ROW * (up.encoded.nbytes + down.encoded.nbytes))


def skinny_trials(
    card: Card, rule: str, build: Callable[[WeightType, Graph, int], Work], tokens: Sequence[int], suffix: str = ""
) -> list[Trial]:
    def trial(kind: WeightType) -> Trial:
        rank = Rank.COMMON_FEW_TOKENS if rank_of(kind) == Rank.COMMON else Rank.OTHER_FEW_TOKENS
        builds, settings = [functools.partial(build, kind)], {f"GGML_SSD_{rule.upper()}": "on"}
        return Trial(rule, builds, tokens, rank, kind.name + suffix, settings, True, tolerance_of(kind))

    return [trial(kind) for kind in WEIGHT_TYPES if kind.is_quantized and card.compute_capability >= AMPERE]


def for_card(card: Card) -> list[Trial]:
    """One token has a kernel of its own, and so a case of its own."""
    matvecs = skinny_trials(card, "skinny", _feed_forward, (1,), "/1")
    return matvecs + skinny_trials(card, "skinny", _feed_forward, (2, 5, 9, 32, 127))
