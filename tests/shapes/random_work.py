"""Work of random sizes, types and forms. Which path takes it is the plan's choice."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from host_process import captured_stderr

from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ggml.glu import GLUS
from ggml_ssd.ops.attention.layer import MODELS, Layer
from ggml_ssd.ops.attention.prefill_problems import (
    FORMS,
    HEAD_DIMS,
    LATENT_FORMS,
    LATENT_HEAD_DIMS,
    STORED_TYPES,
    Prompt,
    draw_form,
)
from ggml_ssd.ops.attention.workload import Attention
from ggml_ssd.ops.linear.spec import COMMON_TYPES
from ggml_ssd.ops.linear.workload import FOLDS, FoldedProduct, GatedProducts, Product, Siblings, Sizes
from ggml_ssd.ops.moe.block import BLOCKS, Shared, SkinnyBlock
from ggml_ssd.ops.moe.problems import ROUTINGS
from ggml_ssd.ops.moe.router import Routing
from ggml_ssd.ops.moe.router import Sizes as RouterSizes
from ggml_ssd.ops.moe.samples import EXPERT_TYPES, Sample, out_of_range, some_skipped, with_replacement
from ggml_ssd.ops.moe.shapes import ALONE, MERGED, SQUARED_RELU, Form, Shape
from ggml_ssd.ops.moe.spec import ROUTER_FORMS
from ggml_ssd.ops.moe.workload import Experts, SkinnyExperts
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import digest_of
from ggml_ssd.weight_types import SKINNY_TYPES

_USUAL_TYPES = [kind for kind in SKINNY_TYPES if kind in COMMON_TYPES or kind.name == "mxfp4"]
_USUAL_EXPERT_TYPES = [kind for kind in _USUAL_TYPES if kind in EXPERT_TYPES]
_INT8_TYPES = [kind for kind in SKINNY_TYPES if kind.suits_int8]
_LEAST_RESULTS = 256  # for their mean error to stay under a bound


class Dice(random.Random):
    def size(self, least, most, unit=1):
        """As often small as large."""
        return max(round(least * (most / least) ** self.random() / unit), 1) * unit

    def flag(self):
        return self.random() < 0.5

    def kind(self):
        return self.choice(self.choice([_USUAL_TYPES, SKINNY_TYPES]))

    def columns(self, most, *kinds):
        unit = max(self.choice([32, 64, 64, 256]), *(kind.column_unit for kind in kinds))
        return self.size(min(200, most), most, unit)

    def few_tokens(self):
        return self.choice([1, self.randint(2, 8), self.randint(9, 32), self.randint(9, 127)])


def _products(dice, kinds, n_token, n_weight, row_unit):
    n_column = dice.columns(min(n_weight // 64, 32768), *kinds)

    def rows(share=1):
        least = -(-_LEAST_RESULTS // n_token)
        return dice.size(least, max(n_weight // n_column // share, least), row_unit)

    return dice.choice(
        [
            Product(kinds[0], Sizes(rows(), n_column, n_token)),
            FoldedProduct(kinds[0], Sizes(rows(), n_column, n_token), fold=dice.choice(FOLDS)),
            GatedProducts(kinds[0], Sizes(rows(2), n_column, n_token), glu=dice.choice(GLUS)),
            Siblings([(kind, rows(len(kinds))) for kind in kinds], n_column, n_token),
        ]
    )


def skinny_products(dice, n_weight):
    kinds = [dice.kind() for _ in range(dice.randint(2, 5))]
    return _products(dice, kinds, dice.few_tokens(), n_weight, dice.choice([1, 4, 16]))


def int8_products(dice, n_weight):
    return _products(dice, dice.choices(_INT8_TYPES, k=3), dice.size(16, 400), n_weight // 2, 4)


def prompt_products(dice, n_weight):
    return _products(dice, [dice.kind() for _ in range(3)], dice.size(16, 400), n_weight // 2, 4)


def _shape(dice, kind, n_token, n_weight):
    n_embd = dice.columns(n_weight // 256, kind)
    n_ff = dice.columns(max(n_weight // n_embd // 4, 64), kind)
    n_expert = dice.size(2, min(max(16 * n_weight // (n_embd * n_ff), 2), 300))
    return Shape(n_expert, dice.size(1, min(n_expert, 8)), n_embd, n_ff, n_token)


def _sample(dice, kind, n_token, n_weight):
    form = Form(dice.choice([ALONE, SQUARED_RELU, MERGED, *GLUS]), dice.flag(), dice.flag())
    routing = dice.choice([*ROUTINGS.values(), with_replacement, *[some_skipped, out_of_range] * (n_token > 8)])
    return Sample(_shape(dice, kind, n_token, n_weight), form, kind, routing)


def skinny_experts(dice, n_weight):
    return SkinnyExperts(_sample(dice, dice.kind(), min(dice.few_tokens(), 40), n_weight))


def int8_experts(dice, n_weight):
    return Experts(_sample(dice, dice.choice(_INT8_TYPES), dice.size(9, 200), n_weight // 2))


def prompt_experts(dice, n_weight):
    return Experts(_sample(dice, dice.choice(_USUAL_EXPERT_TYPES), dice.size(9, 200), n_weight // 4))


def router(dice, n_weight):
    n_expert = dice.size(2, 1024)
    sizes = RouterSizes(n_expert, dice.size(1, min(n_expert, 40)), dice.size(32, 6000, 4), dice.few_tokens())
    return Routing(sizes, dice.choice(list(ROUTER_FORMS.values())))


def skinny_block(dice, n_weight):
    design, (kind, up, down) = dice.choice(list(BLOCKS.values())), (dice.kind() for _ in range(3))
    shape = _shape(dice, kind, 0, n_weight)
    shape = shape._replace(n_embd=shape.n_embd + -shape.n_embd % up.column_unit)
    n_shared = dice.columns(max(n_weight // shape.n_embd, 64), down)
    shared = design.shared and Shared(n_shared, up, down, dice.flag())
    return SkinnyBlock(replace(design, shape=shape, kind=kind, shared=shared), min(dice.few_tokens(), 24))


def attention_layer(dice, n_weight):
    n_kv_head, n_query = dice.randint(1, 3), dice.size(1, 8)
    design = replace(dice.choice(list(MODELS.values())), n_head=n_kv_head * dice.size(1, 16), n_kv_head=n_kv_head)
    return Layer(design, n_query, dice.size(16, n_weight // 256), dice.size(1, 5), dice.flag(), dice.flag())


def prompt_attention(dice, n_weight):
    """The host takes latent heads only in groups, with a mask, and with 256 keys at a time."""
    dim, n_kv_head, n_query = dice.choice(HEAD_DIMS + LATENT_HEAD_DIMS), dice.randint(1, 2), dice.size(17, 100)
    n_key = 256 + dice.size(1, n_weight // 256, 256 if dim in LATENT_HEAD_DIMS else 2)
    prompt = Prompt(n_kv_head * dice.size(2, 8), n_kv_head, n_query, n_key, dice.randint(1, 2), dim)
    form = dice.choice(LATENT_FORMS if dim in LATENT_HEAD_DIMS else list(FORMS))
    return Attention(partial(draw_form, prompt, form), dice.choice(STORED_TYPES))


@dataclass(frozen=True)
class Family:
    draw: Callable  # from dice, and about how many weights a matrix may have
    rule: str
    settings: dict
    needs_hopper: bool = False


_SKINNY = {f"GGML_SSD_{rule}": "on" for rule in ("SKINNY", "SKINNY_EXPERTS", "ROUTER", "DECODE_ATTENTION")}
_PROMPT = {f"GGML_SSD_{rule}": "on" for rule in ("PROJECTION", "EXPERTS", "PREFILL_ATTENTION")}
_PROMPT |= dict.fromkeys(_SKINNY, "off")
_INT8 = _PROMPT | {"GGML_SSD_PROJECTION": "int8", "GGML_SSD_EXPERTS": "int8"}
FAMILIES = {
    family.draw.__name__: family
    for family in (
        Family(skinny_products, "skinny", _SKINNY),
        Family(skinny_experts, "skinny_experts", _SKINNY),
        Family(skinny_block, "skinny_experts", _SKINNY),
        Family(attention_layer, "decode_attention", _SKINNY),
        Family(router, "router", _SKINNY),
        Family(prompt_products, "projection", _PROMPT),
        Family(prompt_experts, "experts", _PROMPT),
        Family(prompt_attention, "prefill_attention", _PROMPT, needs_hopper=True),
        Family(int8_products, "projection", _INT8),
        Family(int8_experts, "experts", _INT8),
    )
}


def check(device, rule, workload):
    """In the child. The rule must take all of the work, within its bound, and repeat its bits. Returns the log."""
    place = Place("cuda")
    with captured_stderr() as log, device.ours() as backend, Graph(backend) as graph:
        place.stock, place.backend = device.stock, backend
        work = workload.at(place)
        tensors = work.add_to(graph)
        graph.allocate()
        counts = count_by_rule(lambda: graph.compute(backend))[rule]
        assert counts.paths.total() == work.n_take(), counts
        bound = max(map(work.bound, counts.paths))  # attention has one path, and None
        measured = work.measure([graph.read(each) for each in tensors], bound, "")
        graph.reset()
        graph.compute(backend)
        assert digest_of([graph.read(each) for each in tensors]) == measured.digest
    return log
