"""The specs of the rules for a mixture of experts."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ggml_ssd.console import positive_int
from ggml_ssd.ggml.glu import GATE
from ggml_ssd.interop.device import SHARED_KIB
from ggml_ssd.ops.moe import problems, router
from ggml_ssd.ops.moe.block import BLOCKS, LARGE_BLOCKS, PARTED_BLOCKS, WIDE_BLOCKS, Block, SkinnyBlock
from ggml_ssd.ops.moe.graph import Layout
from ggml_ssd.ops.moe.router import PATH, Routing
from ggml_ssd.ops.moe.samples import EXPERT_TYPES, FORMS, GROUPS, ON_FEW, RAGGED, ROUTINGS, SIZES, SKINNY, Sample
from ggml_ssd.ops.moe.shapes import SQUARED_RELU, Form, Shape
from ggml_ssd.ops.moe.workload import Experts, SkinnyExperts, grouped_products
from ggml_ssd.spec import Card, Case, Column, Job, Option, Row, Spec, Trial, require
from ggml_ssd.spec.benchmark import ANY_DEVICE, GPU, HOST, STOCK, needing, types_option
from ggml_ssd.spec.jobs import ADA, AMPERE, HOPPER, HOST_RUNS
from ggml_ssd.weight_types import BF16, F8_E4M3, F32, SKINNY_TYPES, WeightType, find_weight_type

SETTINGS = {"wgmma": "on", "mma": "mma", "int8": "int8"}  # the value of GGML_SSD_EXPERTS for each path

# racecheck is slow, and the types differ only in how they are decoded. So it gets these, and memcheck the rest too.
_RACED = (
    *(f"{name} among garbage" for name in ("q5_0", "q6_K", "iq2_xs", "bf16")),
    "squared ReLU with both",
    "merged gate with both",
    "ids out of range, gate",
    "all on one, squared ReLU",
)

_AS_INPUTS = Layout(computed=False)
_TUNED = Shape(32, 6, 2560, 1792, 1536)  # a quarter of one of the 30B's layers, in rows that every type fits
_TUNED_TOKENS_OF_EXPERT = (3, 6, 12, 24, 48, 96, 288)  # the 30B has 24 at 512 tokens, and 96 at 2048
_CHECKED_TOKENS = 32

_COLUMNS = {
    "stock": STOCK,
    "host": replace(HOST, usual_on=GPU, setting="on"),
    "mma": Column("ours on mma.sync, as cards other than Hopper run it", usual_on=GPU, setting="mma"),
    "int8": Column("ours in int8, which suits a GeForce", usual_on=GPU, setting="int8", path="int8"),
    "auto": Column("ours only where it is on by default", usual_on=(), setting="auto"),
    "torch": Column("the two products alone, by _grouped_mm in BF16", needing("torch", grouped_products), usual_on=GPU),
    "floor": Column("the weights' bytes at the measured copy rate, or the products at --tflops", usual_on=GPU),
}
_ROUTING_HELP = "at random, by Zipf's law, or one choice for every token"


def _suited(samples: Mapping[str, Sample], card: Card, path: str) -> dict[str, Sample]:
    """On a card with no FP8, stock multiplies such weights in F16, which is finer than BF16. F32 weights need more
    shared memory than most cards have, and BF16 weights more than a GeForce has."""
    capability = card.compute_capability
    lacks_fp8 = capability < ADA
    too_wide = () if capability == HOPPER else (F32, BF16) if SHARED_KIB.get(capability) == 99 else (F32,)
    return {
        name: replace(sample, beside_stock=False) if lacks_fp8 and sample.kind == F8_E4M3 else sample
        for name, sample in samples.items()
        if sample.kind not in too_wide and Experts(sample).has_path(path)
    }


def paths_of(card: Card) -> list[str]:
    """Each is a value of GGML_SSD_EXPERTS."""
    capability = card.compute_capability
    return ["wgmma"] * (capability == HOPPER) + ["mma", "int8"] * (capability >= AMPERE)


def _engines(kind: WeightType, card: Card) -> list[str]:
    """That the tuner chooses among. The first wins a tie."""
    tries_int8 = kind.suits_int8 and card.compute_capability != HOPPER
    return [path for path in paths_of(card) if path != "int8" or tries_int8]


def _tuned(kind: WeightType, n_token: int) -> Experts:
    return Experts(Sample(_TUNED, Form(SQUARED_RELU), kind, layout=_AS_INPUTS), n_token)


def _by_tokens_of_expert(kind: WeightType, size: int) -> Experts:
    return _tuned(kind, math.ceil(size * _TUNED.n_expert / _TUNED.n_used))


class _LayerSpec(Spec):
    layer = Experts
    shape_form = "EXPERTSxUSEDxINPUTSxWIDTH"
    models = {
        "nano-30b": (128, 6, 2688, 1856),
        "granite-h-small": (72, 10, 4096, 768),
        "super-120b": (512, 22, 1024, 2688),
    }
    shapes = ("nano-30b",)
    options = (
        types_option("q5_0"),
        Option("--routing", _ROUTING_HELP, ("even",), {"nargs": "+", "choices": list(problems.ROUTINGS)}, "routing"),
        Option("--tflops", "the floor's rate, like an H100's in BF16", 989, {"type": positive_int, "metavar": "N"}),
    )

    def workload(self, row: Row) -> Experts:
        (n_expert, n_used, n_embd, n_ff), kind = self.parse(row.shape), find_weight_type(row.choices["type"])
        most, unit = min(n_expert, 256), kind.column_unit
        require(n_used <= most, f"a token of {row.shape} can use at most {most} experts")
        require(math.gcd(n_embd, n_ff) % unit == 0, f"{kind.name} needs columns in multiples of {unit}")
        fits = n_expert * n_embd * n_ff < 1 << 32 and row.size * max(n_expert, n_used * max(n_embd, n_ff)) < 1 << 31
        require(fits, f"{row.shape} at {row.size} tokens is too large: the limits are 2^32 weights and 2^31 results")
        shape, routing = Shape(n_expert, n_used, n_embd, n_ff, row.size), problems.ROUTINGS[row.choices["routing"]]
        form = Form(GATE if row.shape.lower() == "granite-h-small" else SQUARED_RELU)
        return self.layer(Sample(shape, form, kind, routing, _AS_INPUTS), token_step=row.size // _CHECKED_TOKENS | 1)


class ExpertsSpec(_LayerSpec):
    rule, rival = "experts", "skinny_experts"
    subject = "one layer's routed experts"
    columns = _COLUMNS
    sizes = {"cuda": (512, 2048), "cpu": (16,)}
    example = "--tokens 512 2048"

    def _job(self, path: str, suffix: str, samples: Mapping[str, Sample], sanitized: bool) -> Job:
        n_run = 1 if sanitized else HOST_RUNS
        cases = [
            self.case(path, name, Experts(sample), name not in _RACED if sanitized else sample.large, n_run)
            for name, sample in samples.items()
        ]
        return Job(f"experts {path}{suffix}", cases, {"GGML_SSD_EXPERTS": SETTINGS[path]}, in_host=True)

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        small = {name: sample for name, sample in (RAGGED | FORMS | ROUTINGS | SIZES).items() if not sample.large}
        groups = {"": small} if sanitized else {f" {group}": samples for group, samples in GROUPS.items()}
        jobs = [
            self._job(path, suffix, _suited(samples, card, path), sanitized)
            for path in paths_of(card)
            for suffix, samples in groups.items()
        ]
        return jobs + [self._blocks(path, sanitized) for path in paths_of(card)[:1]]

    def _blocks(self, path: str, sanitized: bool) -> Job:
        designs = {"Qwen's": BLOCKS["Qwen's"]} if sanitized else BLOCKS | PARTED_BLOCKS | LARGE_BLOCKS
        cases = [
            self.case(path, f"{name} block", Block(design, 70), name in LARGE_BLOCKS, 1 if sanitized else HOST_RUNS)
            for name, design in designs.items()
        ]
        # The rule for projections gets any shared expert that this one leaves, as the host's would be less precise.
        settings = {"GGML_SSD_EXPERTS": SETTINGS[path], "GGML_SSD_PROJECTION": "on"}
        return Job(f"experts {path} blocks", cases, settings, in_host=True)

    def trials(self, card: Card) -> list[Trial]:
        """Their size is the tokens that an expert gets on average, which lets a part of a layer stand for the whole."""
        kinds = [kind for kind in EXPERT_TYPES if kind.name != "iq1_m"]  # the host is more precise for that
        return [
            self.trial_of_type(
                kind, [partial(_by_tokens_of_expert, kind)], _TUNED_TOKENS_OF_EXPERT, engines=_engines(kind, card)
            )
            for kind in kinds
        ]


class SkinnyExpertsSpec(_LayerSpec):
    rule, rival = "skinny_experts", "experts"
    has_few_tokens = True
    layer = SkinnyExperts
    subject = "one layer's routed experts, for few tokens"
    columns = {name: _COLUMNS[name] for name in ("stock", "host", "auto")}
    columns["floor"] = replace(_COLUMNS["floor"], usual_on=())
    sizes = {"cuda": (1, 4, 8, 32), "cpu": (1,)}
    example = "--tokens 1 32"

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        n_run = 1 if sanitized else HOST_RUNS
        cases = [
            self.case("matvec" if each.shape.n_token <= 8 else "mma", name, SkinnyExperts(each), each.large, n_run)
            for name, each in SKINNY.items()
        ]
        on_few = [self.case("few", name, SkinnyExperts(each), each.large, n_run) for name, each in ON_FEW.items()]
        steps = (
            (BLOCKS | PARTED_BLOCKS, (("matvec", 1), ("matvec", 3), ("mma", 9))),
            (WIDE_BLOCKS | LARGE_BLOCKS, (("matvec", 1), ("few", 11))),
        )
        blocks = [
            self.case(
                path, f"{name} block, {n_token} tokens", SkinnyBlock(design, n_token), name in LARGE_BLOCKS, n_run
            )
            for designs, paths in steps
            for name, design in designs.items()
            for path, n_token in paths
        ]
        # The host's own router and shared expert would be less precise than the bound.
        settings = self.forced | {"GGML_SSD_ROUTER": "on", "GGML_SSD_SKINNY": "on"}
        return [
            self.job(cases),
            Job(f"{self.name} few", on_few, self.forced, in_host=True),
            Job(f"{self.name} blocks", blocks, settings, in_host=True),
        ]

    def trials(self, card: Card) -> list[Trial]:
        """Their size is the tokens. The last gives each expert two, which is the most that the rule takes."""
        return [self.trial_of_type(kind, [partial(_tuned, kind)], (1, 4, 10)) for kind in SKINNY_TYPES]


ROUTER_FORMS = {
    "Nemotron's": router.Form(),
    "Granite's": router.Form(gating="soft_max", choice_bias=False, scale=1),
    "gpt-oss's": router.Form(logit_bias=True, gating="after", choice_bias=False, divisor="none", scale=1),
    "no norm, an offset": router.Form(norm=False, divisor="offset"),
    "two biases, a plain sum": router.Form(logit_bias=True, divisor="sum"),
    "no division": router.Form(gating="soft_max", divisor="none"),
}
# A block of the first launch has one expert and one token, or four of each. In the second a thread has an expert.
_EACH_FORM = [(72, 10, 100, 1), (37, 6, 1100, 5)]
_ONE_FORM = [(128, 6, 2688, 2), (512, 22, 64, 3), (1024, 40, 32, 3), (3, 3, 6400, 9)]
_LARGE = [(128, 6, 2688, 127), (512, 22, 4096, 32)]


class RouterSpec(Spec):
    rule = "router"
    least_capability = 1
    has_few_tokens = True
    subject = "one router, with its norm"
    shape_form = "EXPERTSxUSEDxCOLUMNS"
    shapes = ("128x6x2688", "512x22x4096")  # the 30B's and Super's
    sizes = dict.fromkeys(ANY_DEVICE, (1, 4, 32, 127))
    example = "--shapes 128x6x2688 --tokens 1 32"

    def workload(self, row: Row) -> Routing:
        n_expert, n_used, n_column = self.parse(row.shape)
        require(n_used <= n_expert, f"in the shape {row.shape}, more experts are used than there are")
        n_value = max(n_expert * n_column, row.size * max(n_expert, n_column))
        require(n_value <= 1 << 24, f"{row.shape} at {row.size} tokens is too large: a tensor has 2^24 values at most")
        return Routing(router.Sizes(n_expert, n_used, n_column, row.size))

    def _case(self, sizes: tuple[int, int, int, int], form: str) -> Case:
        name = "{} experts, top {}, rows of {}, {} tokens, {}".format(*sizes, form)
        return self.case(PATH, name, Routing(router.Sizes(*sizes), ROUTER_FORMS[form]), sizes in _LARGE, HOST_RUNS)

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        cases = [self._case(sizes, form) for sizes in _EACH_FORM for form in ROUTER_FORMS]
        return [self.job(cases + [self._case(sizes, "Nemotron's") for sizes in _ONE_FORM + _LARGE])]

    def trials(self, card: Card) -> list[Trial]:
        """Its size is the tokens. It has several routers in a row, as one shares its waypoint with the experts."""
        return [self.trial([lambda n_token: Routing(router.Sizes(128, 6, 2688, n_token), in_a_row=8)], (1, 8, 42))]
