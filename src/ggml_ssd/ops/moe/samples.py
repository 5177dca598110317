"""The layers on which the rules are checked, by tools/gpu-check and by the tests."""

import ctypes
from dataclasses import dataclass, field, replace

import numpy as np

from ggml_ssd.ggml.glu import GATE, GLUS
from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ops.moe.graph import USUAL_LAYOUT, Layout, add_experts
from ggml_ssd.ops.moe.problems import Ids, Layer, Routing, draw_layer, even, one, skewed
from ggml_ssd.ops.moe.shapes import GELU, MERGED, SQUARED_RELU, Form, Shape
from ggml_ssd.weight_types import BF16, F8_E4M3, F32, NVFP4, SKINNY_TYPES, WEIGHT_TYPES, WeightType, find_weight_type

EXPERT_TYPES = tuple(kind for kind in WEIGHT_TYPES if kind.name != "f16")
_Q5_0, _Q5_1, _Q8_0, _Q4_K, _IQ1_M, _IQ2_XS, _MXFP4 = map(
    find_weight_type, ("q5_0", "q5_1", "q8_0", "q4_K", "iq1_m", "iq2_xs", "mxfp4")
)


@dataclass(frozen=True)
class Sample:
    shape: Shape
    form: Form = field(default_factory=Form)
    kind: WeightType = _Q5_0
    routing: Routing = even
    layout: Layout = USUAL_LAYOUT
    most_exponent: int = 0  # the tokens' magnitudes run through the powers of ten from minus this to this
    read: str = ""  # an intermediate result that is an output too: "hidden" or "outputs"
    beside_stock: bool = False  # our error must be no greater than stock's
    large: bool = False

    def draw(self, api: ctypes.CDLL) -> Layer:
        layer = draw_layer(api, self.kind, self.shape, self.form, self.routing)
        exponents = np.arange(self.shape.n_token) % (2 * self.most_exponent + 1) - self.most_exponent
        return replace(layer, x=(layer.x * 10.0 ** exponents[:, None, None]).astype(np.float32))

    def build(self, graph: Graph, layer: Layer) -> dict[str, Tensor]:
        """The outputs, by their names in `ExpertNodes`."""
        nodes = add_experts(graph, layer, self.layout)
        return {name: graph.output(getattr(nodes, name)) for name in ("out", self.read) if name}


def odd_experts(shape: Shape) -> Ids:
    """Each one that is used lies between two that are not."""
    return 2 * even(shape._replace(n_expert=shape.n_expert // 2)) + 1


def with_replacement(shape: Shape) -> Ids:
    return np.random.default_rng(0).integers(shape.n_expert, size=(shape.n_token, shape.n_used), dtype=np.int32)


def _all_the_last(shape: Shape) -> Ids:
    return np.full((shape.n_token, shape.n_used), shape.n_expert - 1, np.int32)


def _replaced(shape: Shape, strays: list[int]) -> Ids:
    """A third of the ids, and all of the first token's."""
    rng, ids = np.random.default_rng(0), even(shape)
    is_stray = rng.random(ids.shape) < 1 / 3
    is_stray[0] = True
    return np.where(is_stray, rng.choice(strays, ids.shape), ids).astype(np.int32)


def some_skipped(shape: Shape) -> Ids:
    return _replaced(shape, [-1])


def _all_skipped(shape: Shape) -> Ids:
    return np.full((shape.n_token, shape.n_used), -1, np.int32)


def out_of_range(shape: Shape) -> Ids:
    """ggml defines only -1, so stock must not run these."""
    return _replaced(shape, [-2, shape.n_expert, shape.n_expert + 1, 4096, 65536, 2**31 - 1, -(2**31)])


_COUNTS = [0, 1, 7, 8, 9, *(edge + step for edge in (16, 32, 48, 64, 96, 128, 144, 288) for step in (-1, 0, 1))]
_COUNTED = Shape(len(_COUNTS), 1, 96, 160, sum(_COUNTS))


def _counted(_: Shape) -> Ids:
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(_COUNTS), dtype=np.int32), _COUNTS))[:, None]


def fitted(shape: Shape, kind: WeightType, is_block: bool = False) -> Shape:
    """The next sizes that the type allows."""
    n_embd, n_ff = (size + -size % kind.column_unit for size in (shape.n_embd, shape.n_ff))
    return shape._replace(n_embd=n_embd, n_ff=n_ff if is_block else shape.n_ff)


_SMALL = Shape(8, 3, 160, 96, 70)
_RELU, _GATE, _MERGED = Form(SQUARED_RELU), Form(GATE), Form(MERGED)
_GARBAGE = Layout(garbage=True)

# Stock multiplies IQ1_M weights in F16, which is finer than BF16. It rounds activations to 8 bits for the rest.
TYPES = {
    kind.name: Sample(Shape(6, 2, 1024, 272, 150), kind=kind, beside_stock=kind != _IQ1_M) for kind in EXPERT_TYPES
}

# Rows end within a step of the kernel where the type allows it, and NaN lies on both sides of each expert.
RAGGED = {
    f"{kind.name} among garbage": Sample(
        fitted(Shape(5, 2, 288, 130, 37), kind), kind=kind, routing=odd_experts, layout=_GARBAGE
    )
    for kind in (*EXPERT_TYPES, F32)
}

_EXTRAS = {"": (False, False), " with scales": (True, False), " with biases": (False, True), " with both": (True, True)}
FORMS = {
    f"{form.activation}{name}": Sample(_SMALL, replace(form, scales=scales, biases=biases), beside_stock=True)
    for form in (Form(), _RELU, _GATE, _MERGED)
    for name, (scales, biases) in _EXTRAS.items()
}
FORMS |= {
    f"{form.activation} in {kind.name}": Sample(fitted(_SMALL, kind, is_block=True), form, kind)
    for form in (_RELU, _GATE, _MERGED)
    for kind in (F32, BF16, F8_E4M3, NVFP4, _MXFP4, _Q5_1, _Q4_K, _IQ2_XS)
}
FORMS |= {f"{glu} with biases": Sample(_SMALL, Form(glu, biases=True)) for glu in GLUS if glu != GATE}
FORMS |= {
    "one expert a token": Sample(_SMALL._replace(n_used=1), _RELU),
    "one expert a token, with a gate": Sample(_SMALL._replace(n_used=1), _GATE),
    "an input for each slot": Sample(_SMALL, Form(input_by_slot=True)),
    "an input for each slot of a block": Sample(_SMALL, Form(GATE, input_by_slot=True)),
    "dense ids": Sample(_SMALL, _RELU, layout=Layout(first_id=None)),
    "offset ids": Sample(_SMALL, Form(GATE, scales=True, biases=True), layout=Layout(first_id=3)),
    "strided experts": Sample(_SMALL, _RELU, layout=Layout(spare_rows=3)),
    "strided experts, merged": Sample(_SMALL, _MERGED, _Q8_0, layout=Layout(spare_rows=1)),
    "operands that are inputs": Sample(_SMALL, _RELU, layout=Layout(computed=False)),
}

# The rule takes each product, and folds in less.
NEAR_MISSES = {
    "another activation": Sample(_SMALL, Form(GELU)),
    "a width of 32": Sample(_SMALL._replace(n_ff=32), _RELU),
    "a gate of 32": Sample(_SMALL._replace(n_ff=32), _GATE),
    "130 outputs": Sample(_SMALL._replace(n_out=130), _RELU),
    "the squares are read": Sample(_SMALL, _RELU, read="hidden"),
    "the gated values are read": Sample(_SMALL, _GATE, read="hidden"),
    "the outputs are read": Sample(_SMALL, Form(SQUARED_RELU, biases=True), read="outputs"),
    "slots in place of ids": Sample(_SMALL, Form(GATE, scales=True, biases=True), layout=Layout(slots=True)),
}

_ROUTED = {
    "empty experts": (Shape(64, 2, 160, 96, 9), even),
    "garbage in unused experts": (_SMALL, odd_experts),
    "skewed": (Shape(32, 4, 160, 96, 300), skewed),
    "all on one": (Shape(8, 1, 160, 96, 700), one),
    "every slot on the last": (_SMALL, _all_the_last),
    "repeated ids": (_SMALL._replace(n_expert=4), with_replacement),
    "some ids of -1": (_SMALL, some_skipped),
    "only ids of -1": (_SMALL, _all_skipped),
    "ids out of range": (_SMALL, out_of_range),
    "counts at the edges of tiles": (_COUNTED, _counted),
    "those counts among empty experts": (_COUNTED._replace(n_expert=64), _counted),  # which get narrow tiles in int8
    "512 experts, top 22": (Shape(512, 22, 128, 96, 130), even),
    "4095 experts": (Shape(4095, 4, 32, 64, 300), even),
    "a single expert": (Shape(1, 1, 160, 96, 70), even),
}
ROUTINGS = {
    f"{name}, {form.activation}": Sample(shape, form, routing=routing, layout=_GARBAGE)
    for name, (shape, routing) in _ROUTED.items()
    for form in (Form(), _RELU, _GATE)
}

SIZES = {
    "2 rows": Sample(Shape(8, 3, 96, 2, 200)),
    "32 columns": Sample(Shape(8, 3, 32, 258, 70)),
    "1856 x 96": Sample(Shape(4, 2, 96, 1856, 70), _RELU),
    "96 x 1856": Sample(Shape(4, 2, 1856, 96, 70), _MERGED, _Q8_0),
    "a width of 64, and 4 outputs": Sample(Shape(8, 3, 96, 64, 200, n_out=4), _MERGED),
    "9 tokens": Sample(_SMALL._replace(n_token=9), _GATE),
    "long rows": Sample(Shape(3, 2, 16416, 66, 40)),
    "many tokens": Sample(Shape(16, 4, 64, 64, 8200), _RELU, large=True),
    "the 30B's experts": Sample(Shape(16, 6, 2688, 1856, 260), _RELU, beside_stock=True, large=True),
    "Granite's experts": Sample(Shape(18, 10, 4096, 768, 130), _GATE, _Q4_K, beside_stock=True, large=True),
}

MAGNITUDES = {
    f"{form.activation} in {kind.name}, 1e-{most} to 1e{most}": Sample(
        Shape(8, 3, 512, 512, 70), form, kind, most_exponent=most
    )
    for kind in (_Q4_K, BF16)
    for form, most in ((Form(), 30), (_RELU, 14), (_GATE, 14))
}

GROUPS = {
    "types": TYPES | RAGGED,
    "forms": FORMS | NEAR_MISSES,
    "routings": ROUTINGS,
    "sizes": SIZES | MAGNITUDES,
}

_FEW = Shape(8, 3, 96, 32, 9)  # on the tensor cores of skinny_experts
_FEW_ROUTED = {
    "one token": (_FEW._replace(n_token=1), skewed),
    "17 tokens on each of two": (_FEW._replace(n_token=17), one),
    "one token with ids out of range": (_FEW._replace(n_token=1), out_of_range),
    "one token of 40 wide experts": (Shape(40, 40, 32, 800, 1), skewed),
    "repeated ids": (Shape(2, 2, 96, 32, 12), with_replacement),
    "some ids of -1": (_FEW, some_skipped),
    "ids out of range": (_FEW, out_of_range),
    "512 experts, top 22": (Shape(512, 22, 32, 32, 2), skewed),
    "8 tokens": (_FEW._replace(n_token=8), skewed),
    "long rows": (Shape(3, 2, 8224, 32, 1), skewed),
}

SKINNY = {
    **{
        f"{kind.name} among garbage, {n_token} tokens": Sample(
            fitted(Shape(5, 2, n_embd, 48, n_token), kind), kind=kind, routing=odd_experts, layout=_GARBAGE
        )
        for kind in SKINNY_TYPES
        for n_token, n_embd in ((1, 288), (9, 288 if kind.column_unit == 32 else 4352))
    },
    **{
        f"{name}, {n_token} tokens": replace(sample, shape=sample.shape._replace(n_token=n_token))
        for n_token in (1, 9)
        for name, sample in (FORMS | NEAR_MISSES).items()
        if sample.kind.name == "q5_0" and not sample.layout.spare_rows and not sample.shape.n_out
    },
    **{name: Sample(shape, _RELU, routing=routing, layout=_GARBAGE) for name, (shape, routing) in _FEW_ROUTED.items()},
    "1e-14 to 1e14": Sample(_FEW._replace(n_used=1, n_token=29), _GATE, most_exponent=14),
    "several row tiles in a block": Sample(Shape(16, 8, 64, 588, 64), routing=with_replacement),
    "the 30B's experts": Sample(Shape(16, 6, 2688, 1856, 1), _RELU, beside_stock=True, large=True),
}

_PANELS = Shape(6, 2, 256, 320, 9)  # its rows are long enough for the path `few`, and the down's end within a panel
_Q6_K = find_weight_type("q6_K")
_ROUTED_ON_FEW = {
    "17 tokens on each of three": (_PANELS._replace(n_token=17), one),
    "every slot on the last": (_PANELS, _all_the_last),
    "repeated ids": (_PANELS._replace(n_expert=3, n_token=12), with_replacement),
    "some ids of -1": (_PANELS, some_skipped),
    "only ids of -1": (_PANELS, _all_skipped),
    "ids out of range": (_PANELS, out_of_range),
}

ON_FEW = {
    **{
        f"{kind.name} among garbage": Sample(
            fitted(Shape(5, 2, 320, 40, 9), kind), kind=kind, routing=odd_experts, layout=_GARBAGE
        )
        for kind in SKINNY_TYPES
    },
    **{
        name: replace(sample, shape=_PANELS._replace(n_used=min(sample.shape.n_used, 2)))
        for name, sample in FORMS.items()
        if sample.kind.name == "q5_0" and not sample.layout.spare_rows and not name.endswith(("scales", "ReLU", GATE))
    },
    **{
        name: Sample(shape, _RELU, routing=routing, layout=_GARBAGE)
        for name, (shape, routing) in _ROUTED_ON_FEW.items()
    },
    "ids out of range, alone": Sample(_PANELS, routing=out_of_range, layout=_GARBAGE),
    "1e-14 to 1e14": Sample(_PANELS._replace(n_used=1, n_token=29), _GATE, most_exponent=14),
    "1000 small experts, top 8": Sample(Shape(1000, 8, 256, 2, 127)),
    "rows with a copy each": Sample(Shape(3, 1, 1024, 512, 9, n_out=40), _GATE, _Q8_0),
    "rows of 16 panels": Sample(Shape(3, 2, 4096, 40, 9), kind=_Q4_K),
    "a down that is split": Sample(
        Shape(2, 2, 256, 4352, 9, n_out=40), Form(SQUARED_RELU, biases=True), _Q6_K, some_skipped
    ),
    "the 30B's experts, 127 tokens": Sample(Shape(16, 6, 2688, 1856, 127), _RELU, beside_stock=True, large=True),
    "Granite's experts": Sample(Shape(18, 10, 4096, 768, 9), _GATE, _Q4_K, beside_stock=True, large=True),
}
