"""Prefill attention's cases for tools/gpu-check and tools/sanitize."""

from dataclasses import replace
from functools import partial

import numpy as np

from ggml_ssd.check.jobs import HOPPER, Card, Case, Check, Job, Measured, Timing, refuse
from ggml_ssd.check.place import Place
from ggml_ssd.ops.attention.reference import attention_reference
from ggml_ssd.ops.prefill_attention.forms import FORMS
from ggml_ssd.ops.prefill_attention.problems import (
    CACHE_TYPES,
    FIRST_PATH,
    FORCED,
    HEAD_DIMS,
    RULE,
    Prompt,
    add_prompt,
    draw_prompt,
    spread_queries,
    with_queries,
)
from ggml_ssd.precision.compare import nmse

# A tile has 128 pairs of a query and a head, and 128 or 64 keys. A ring has up to three tiles.
_FEW_ROWS = Prompt(5, 1, 27, 1154)  # so that the keys are split
_MANY_ROWS = Prompt(4, 2, 70, 514, 2)
_SMALL = [
    *((prompt, "f16", form) for prompt in (_FEW_ROWS, _MANY_ROWS) for form in FORMS),
    *((replace(_FEW_ROWS, n_key=770, head_dim=dim), kind, "slots") for dim in HEAD_DIMS for kind in CACHE_TYPES),
    *((replace(_MANY_ROWS, n_key=300, head_dim=dim), "f16", "sinks") for dim in (64, 256)),
    *((Prompt(3, 3, 17, 200, head_dim=64), kinds, "holes") for kinds in ("q8_0 q4_0", "q4_0 f16", "f16 bf16")),
    # With eight tiles of rows, a cache that is not F16 is expanded first.
    (Prompt(16, 2, 114, 258, 2, 64), "bf16", "slots"),
    *((Prompt(16, 2, 114, 258, 2, 64), kinds, form) for kinds, form in (("q8_0", "slots"), ("f16 q4_0", "sinks"))),
    (Prompt(1, 1, 300, 300), "f16", "causal"),
    (Prompt(2, 1, 33, 77), "f16", "no mask"),
    (Prompt(2, 1, 17, 33 * 128, 1, 64), "bf16", "window"),
]
# These fill an H100 with no split, and go round the rings many times.
_LARGE = [
    *((Prompt(16, 2, 1024, 4608, head_dim=dim), "f16", "causal") for dim in HEAD_DIMS),
    *((Prompt(40, 8, 200, 4608, 2), kind, "slots") for kind in CACHE_TYPES),
    *((Prompt(32, 2, 512, 4608), "f16", form) for form in ("window", "alibi", "soft cap", "shuffled rows")),
    (Prompt(16, 4, 256, 70016), "q8_0", "alibi"),  # in two slabs
    (Prompt(32, 2, 32, 32768), "f16", "causal"),
]
_MOST_QUERIES = {False: 300, True: 8}  # that are held to float64, by whether the case is large
_RUNS = {False: 1, True: 3}


def _in_host(prompt: Prompt, cache_type: str, form: str, is_large: bool, place: Place) -> Measured:
    with place.graph() as graph:
        node, problem = add_prompt(graph, FORMS[form](draw_prompt(prompt)), cache_type)
        graph.allocate()
        outs = []
        for _ in range(_RUNS[is_large]):
            graph.reset()
            place.compute(graph, RULE, FIRST_PATH)
            outs.append(graph.read(node).reshape(problem.q.shape))
    queries = spread_queries(prompt.n_query, _MOST_QUERIES[is_large])
    wanted, actual = attention_reference(with_queries(problem, queries)), outs[0][:, queries]
    refuse(wanted.mismatch(actual))
    refuse(None if all(np.array_equal(out, outs[0]) for out in outs) else "its result has NaN, or does not repeat")
    return Measured(nmse(actual, wanted.exact), detail=FIRST_PATH)


def for_card(card: Card) -> Check:
    if card.compute_capability != HOPPER:
        return Check()
    cases = [
        Case(
            f"{prompt}, {prompt.n_key} keys, {kind}, {form}", partial(_in_host, prompt, kind, form, is_large), is_large
        )
        for given, is_large in ((_SMALL, False), (_LARGE, True))
        for prompt, kind, form in given
    ]
    job = Job("prefill-attention", cases, FORCED, in_host=True)
    timing = Timing(
        "--prefill-attention --shapes 40x8x512 --tokens 16384 --columns stock host", "{shape}, {n_token} keys"
    )
    return Check([job], [job], timing)
