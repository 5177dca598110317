"""The router's trial for `ggml-ssd tune`. Its size is the tokens."""

import functools

from ggml_ssd.check.jobs import Card
from ggml_ssd.check.trials import Rank, Trial, Work
from ggml_ssd.ggml import Graph
from ggml_ssd.ops.router.graph import FORCED, RULE, add_router
from ggml_ssd.ops.router.reference import Form, Sizes, draw_router

_IN_A_ROW = 8

_draw = functools.lru_cache(maxsize=1)(draw_router)


def _router(graph: Graph, n_token: int) -> Work:
    """Several in a row, as a router shares its waypoint with the experts."""
    router = _draw(Sizes(128, 6, 2688, n_token), Form())
    *_, nodes = (add_router(graph, router) for _ in range(_IN_A_ROW))
    return Work([nodes.rows, nodes.ids, nodes.weights], _IN_A_ROW * (router.weights.nbytes + router.x.nbytes))


def for_card(_: Card) -> list[Trial]:
    return [Trial(RULE, [_router], (1, 8, 42), Rank.COMMON_FEW_TOKENS, settings=FORCED, has_most=True)]
