"""The skinny experts' cases for tools/gpu-check and tools/sanitize."""

from dataclasses import replace
from functools import partial

from ggml_ssd.check.jobs import AMPERE, Card, Case, Check, Job, Timing
from ggml_ssd.ops.experts import samples
from ggml_ssd.ops.experts.check import run_sample
from ggml_ssd.ops.experts.graph import Layout
from ggml_ssd.ops.experts.problems import one, skewed
from ggml_ssd.ops.experts.samples import Sample
from ggml_ssd.ops.experts.shapes import GATE, SQUARED_RELU, Form, Shape
from ggml_ssd.ops.skinny.check import SKINNY_TYPES
from ggml_ssd.ops.skinny_experts.bounds import skinny_experts_bound
from ggml_ssd.weight_types import find_weight_type

_RELU, _GATE, _GARBAGE = Form(SQUARED_RELU), Form(GATE), Layout(garbage=True)
_SMALL = Shape(8, 3, 96, 32, 9)  # on tensor cores

_ROUTED = {
    "one token": (_SMALL._replace(n_token=1), skewed),
    "17 tokens on each of three": (_SMALL._replace(n_token=17), one),
    "one token with ids out of range": (_SMALL._replace(n_token=1), samples.out_of_range),
    "one token of 40 wide experts": (Shape(40, 40, 32, 800, 1), skewed),
    "repeated ids": (Shape(2, 2, 96, 32, 12), samples.with_replacement),
    "some ids of -1": (_SMALL, samples.some_skipped),
    "ids out of range": (_SMALL, samples.out_of_range),
    "512 experts, top 22": (Shape(512, 22, 32, 32, 2), skewed),
    "8 tokens": (_SMALL._replace(n_token=8), skewed),
    "long rows": (Shape(3, 2, 8224, 32, 1), skewed),
}

SAMPLES = {
    **{
        f"{kind.name} among garbage, {n_token} tokens": Sample(
            samples.fitted(Shape(5, 2, 288, 48, n_token), kind), kind=kind, routing=samples.odd_experts, layout=_GARBAGE
        )
        for kind in SKINNY_TYPES
        for n_token in (2, 9)
    },
    **{
        f"{name}, {n_token} tokens": replace(sample, shape=sample.shape._replace(n_token=n_token))
        for n_token in (1, 9)
        for name, sample in (samples.FORMS | samples.NEAR_MISSES).items()
        if sample.kind.name == "q5_0" and not sample.layout.spare_rows and not sample.shape.n_out
    },
    **{name: Sample(shape, _RELU, routing=routing, layout=_GARBAGE) for name, (shape, routing) in _ROUTED.items()},
    "1e-14 to 1e14": Sample(_SMALL._replace(n_used=1, n_token=29), _GATE, most_exponent=14),
    "the 30B's experts": Sample(Shape(16, 6, 2688, 1856, 1), _RELU, beside_stock=True, large=True),
    "the 30B's experts, 127 tokens": Sample(Shape(16, 6, 2688, 1856, 127), _RELU, beside_stock=True, large=True),
    "Granite's experts": Sample(
        Shape(18, 10, 4096, 768, 4), _GATE, find_weight_type("q4_K"), beside_stock=True, large=True
    ),
}


def _case(name: str, sample: Sample) -> Case:
    limit = skinny_experts_bound(sample.kind, sample.form)
    path = "matvec" if sample.shape.n_token <= 8 else "mma"
    return Case(name, partial(run_sample, sample, path, rule="skinny_experts", limit=limit), sample.large)


def for_card(card: Card) -> Check:
    if card.compute_capability < AMPERE:
        return Check()
    cases = [_case(name, sample) for name, sample in SAMPLES.items()]
    job = Job("skinny-experts", cases, {"GGML_SSD_SKINNY_EXPERTS": "on"}, in_host=True)
    return Check([job], [job], Timing("--skinny-experts --tokens 1 32", "{shape} {type}, {n_token} tokens"))
