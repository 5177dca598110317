"""The router's trial for `ggml-ssd tune`. Its size is the tokens."""

import functools

from ggml_ssd.check.jobs import Card
from ggml_ssd.check.trials import Rank, Trial, Work
from ggml_ssd.ggml import Graph
from ggml_ssd.ops.router.graph import FORCED, RULE, add_router
from ggml_ssd.ops.router.reference import Form, Sizes, draw_router

_draw = functools.lru_cache(maxsize=1)(draw_router)


def _router(graph: Graph, n_token: int) -> Work:
    router = _draw(Sizes(128, 6, 2688, n_token), Form())
    nodes = add_router(graph, router)
    return Work([nodes.rows, nodes.ids, nodes.weights], router.weights.nbytes + router.x.nbytes)


def for_card(_: Card) -> list[Trial]:
    return [Trial(RULE, [_router], (1, 8, 127), Rank.COMMON_FEW_TOKENS, settings=FORCED, has_most=True)]
