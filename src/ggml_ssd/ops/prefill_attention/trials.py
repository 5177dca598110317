"""Prefill attention's trials for `ggml-ssd tune`, by head dim and type of cache. Their size is the queries."""

import functools

from ggml_ssd.check.jobs import HOPPER, Card
from ggml_ssd.check.trials import Rank, Trial, Work
from ggml_ssd.ggml import Graph
from ggml_ssd.ops.prefill_attention.problems import (
    CACHE_TYPES,
    FORCED,
    HEAD_DIMS,
    RULE,
    Prompt,
    add_prompt,
    draw_prompt,
)

_QUERIES = (32, 128, 512, 2048)
_DEPTHS = (0, 8192)  # the keys before the prompt's own
_PADDING = 256  # of the keys, as in llama.cpp

_draw = functools.lru_cache(maxsize=1)(draw_prompt)


def _attention(head_dim: int, cache_type: str, depth: int, graph: Graph, n_query: int) -> Work:
    prompt = Prompt(32, 4, n_query, depth + max(n_query, _PADDING), head_dim=head_dim)
    node, problem = add_prompt(graph, _draw(prompt), cache_type)
    return Work([node], 2 * (problem.q.nbytes + problem.k.nbytes + n_query * prompt.n_key))


def for_card(card: Card) -> list[Trial]:
    return [
        Trial(
            RULE,
            [functools.partial(_attention, head_dim, cache_type, depth) for depth in _DEPTHS],
            _QUERIES,
            Rank.OTHER,
            f"{head_dim}/{cache_type}",
            FORCED,
        )
        for head_dim in HEAD_DIMS
        for cache_type in CACHE_TYPES
        if card.compute_capability == HOPPER
    ]
