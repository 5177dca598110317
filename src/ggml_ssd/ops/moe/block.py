"""A whole block of a mixture of experts: its norm, router, routed and shared experts, and its residual."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.glu import CLAMPED_GATE, GATE, GELU_GATE, add_glu, glu_reference
from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ggml.weights import Weights, draw_weights, stored_bytes
from ggml_ssd.ops.moe import router
from ggml_ssd.ops.moe.bounds import PEER_EXPERTS, experts_bound, skinny_experts_bound
from ggml_ssd.ops.moe.graph import Operands, Routed
from ggml_ssd.ops.moe.problems import Layer, draw_layer
from ggml_ssd.ops.moe.reference import experts_reference
from ggml_ssd.ops.moe.shapes import MERGED, SQUARED_RELU, Form, Shape
from ggml_ssd.spec.workload import Arrays, Workload, hold
from ggml_ssd.weight_types import WeightType, find_weight_type

_Q4_K, _Q5_0, _Q6_K, _Q8_0, _MXFP4 = map(find_weight_type, ("q4_K", "q5_0", "q6_K", "q8_0", "mxfp4"))


class Shared(NamedTuple):
    n_ff: int
    up: WeightType  # and the gate's type
    down: WeightType
    has_token_gate: bool = False


@dataclass(frozen=True)
class Design:
    """The default is Qwen's."""

    shape: Shape
    kind: WeightType = _Q5_0
    form: Form = field(default_factory=lambda: Form(GATE))
    routing: router.Form = field(
        default_factory=lambda: router.Form(gating="soft_max", choice_bias=False, divisor="sum", scale=1)
    )
    shared: Shared | None = None
    factor: float = 1  # before the residual
    interleaved: bool = False  # the shared expert starts amid the routed nodes, as the host's CUDA backend has it
    read: str = ""  # an intermediate result that is an output too: "rows", "order", "shared" or "sum"


@dataclass
class Block(Workload):
    design: Design
    n_token: int

    peer_bound = PEER_EXPERTS

    @cached_property
    def drawn(self) -> router.Router:
        n_expert, n_used, n_embd, *_ = self.design.shape
        return router.draw_router(router.Sizes(n_expert, n_used, n_embd, self.n_token), self.design.routing)

    @cached_property
    def layer(self) -> Layer:
        """With the router's exact results."""
        design, (rows, ids, weights) = self.design, self.drawn.exact()
        layer = draw_layer(self.place.api, design.kind, design.shape._replace(n_token=self.n_token), design.form)
        return replace(layer, x=rows[:, None], ids=ids, router_weights=weights[..., None])

    @cached_property
    def shared_weights(self) -> list[Weights]:
        """The gate, up and down."""
        if not (shared := self.design.shared):
            return []
        up = (shared.up, shared.n_ff, self.design.shape.n_embd)
        sizes = (up, up, (shared.down, self.design.shape.n_embd, shared.n_ff))
        return [draw_weights(self.place.api, *each, seed=seed, scaled=False) for seed, each in enumerate(sizes)]

    @cached_property
    def token_gate(self) -> NDArray[np.float32]:
        n_embd = self.design.shape.n_embd
        return np.random.default_rng(1).normal(0, n_embd**-0.5, (1, n_embd)).astype(np.float32)

    @property
    def _activation(self) -> str:
        return GATE if self.design.form.activation == MERGED else self.design.form.activation

    def _add_shared(self, graph: Graph, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Its hidden rows, and its result."""

        def product(weights: Weights, x: Tensor) -> Tensor:
            return graph.op("mul_mat", graph.encoded_input(weights.encoded, weights.type.number, weights.shape), x)

        gate, up, down = self.shared_weights
        if self._activation == SQUARED_RELU:
            hidden = graph.op("sqr", graph.op("relu", product(up, rows)))
        else:
            hidden = add_glu(graph, self._activation, product(gate, rows), product(up, rows))
        out = product(down, hidden)
        if self.design.shared and self.design.shared.has_token_gate:
            out = graph.op("mul", out, graph.op("sigmoid", graph.op("mul_mat", graph.input(self.token_gate), rows)))
        return hidden, out

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        design = self.design
        x = graph.op("cont", graph.input(self.drawn.x))
        choice = router.add_choice(graph, self.drawn, x)
        rows = graph.reshape(choice.rows, self.n_token, 1, design.shape.n_embd)
        routed = Routed(graph, self.layer, operands=Operands(rows, choice.ids, choice.weights))
        named = {"rows": choice.rows, "order": choice.order}
        if design.shared:
            hidden, named["shared"] = self._add_shared(graph, choice.rows)
            for node in (routed.hidden, hidden) if design.interleaved else ():
                graph.expand(node)
        out = routed.add_sum()
        named["sum"] = out = graph.op("add", out, named["shared"]) if design.shared else out
        out = graph.op("scale", out, design.factor) if design.factor != 1 else out
        out = graph.output(graph.op("add", out, x))
        if design.read:
            graph.output(named[design.read])
        return [out]

    def _exact_shared(self) -> NDArray[Any]:
        rows = self.layer.x[:, 0]
        gate, up, down = (each.values().T for each in self.shared_weights)
        is_gated = self._activation != SQUARED_RELU
        hidden = glu_reference(self._activation, rows @ gate, rows @ up) if is_gated else np.maximum(rows @ up, 0) ** 2
        has_token_gate = self.design.shared and self.design.shared.has_token_gate
        return np.asarray(hidden @ down / (1 + np.exp(-rows @ self.token_gate.T) if has_token_gate else 1))

    def _kinds(self) -> list[WeightType]:
        return [self.design.kind, *(each.type for each in self.shared_weights)]

    def bound(self, path: str) -> float:
        return max(experts_bound(kind, self.design.form.activation) for kind in self._kinds())

    def exact(self) -> NDArray[Any]:
        """The residual is left out, so that it hides nothing."""
        return self.design.factor * (
            experts_reference(self.layer) + (self._exact_shared() if self.design.shared else 0)
        )

    def error(self, outputs: Arrays, bound: float) -> float:
        actual = outputs[0].reshape(self.n_token, -1) - self.drawn.x.astype(np.float64)
        return hold("the block's", actual, self.exact(), bound, ("token", "row"))

    def moved_bytes(self) -> int:
        n_weight = sum(each.rows.shape[1] * each.pool.shape[1] for each in self.layer.matrices)
        routed = len(np.unique(self.layer.ids)) * stored_bytes(self.place.api, self.design.kind, n_weight)
        return routed + self.drawn.weights.nbytes + sum(each.encoded.nbytes for each in self.shared_weights)

    def n_take(self) -> int:
        return len(self.layer.matrices)


class SkinnyBlock(Block):
    def bound(self, path: str) -> float:
        return max(skinny_experts_bound(kind, self.design.form) for kind in self._kinds())


_SMALL = Shape(40, 3, 256, 64, 0)
_QWEN = Design(_SMALL, shared=Shared(96, _Q4_K, _Q8_0, has_token_gate=True))
_GPT_OSS = router.Form(logit_bias=True, gating="after", choice_bias=False, divisor="none", scale=1)

BLOCKS = {
    "Qwen's": _QWEN,
    "Qwen's, interleaved": replace(_QWEN, interleaved=True),
    "Qwen's, 10 of 300 experts": replace(_QWEN, shape=_SMALL._replace(n_expert=300, n_used=10)),
    "Kimi's": Design(_SMALL, routing=router.Form(divisor="sum"), shared=Shared(256, _Q5_0, _Q6_K)),
    "Nemotron's": Design(_SMALL, form=Form(SQUARED_RELU), routing=router.Form(), shared=Shared(160, _Q5_0, _Q8_0)),
    "Granite's": Design(_SMALL, form=Form(MERGED), shared=Shared(128, _Q8_0, _Q8_0), factor=0.25),
    "gpt-oss's": Design(Shape(32, 4, 288, 96, 0), _MXFP4, Form(CLAMPED_GATE, biases=True), _GPT_OSS),
    "GELU gates, and no norm": Design(
        _SMALL, form=Form(GELU_GATE, scales=True), routing=router.Form(norm=False), shared=Shared(32, _Q8_0, _Q5_0)
    ),
    "one expert a token": replace(_QWEN, shape=_SMALL._replace(n_used=1), routing=router.Form()),
}

# The rules fold in less of these.
PARTED_BLOCKS = {
    **{f"a reader of the {read}": replace(_QWEN, read=read) for read in ("rows", "order", "shared", "sum")},
    "a softmax with a bias": replace(_QWEN, routing=router.Form(gating="soft_max")),
    "600 experts": replace(_QWEN, shape=Shape(600, 2, 256, 64, 0)),
}

# The rows of these are long enough for the path `few`, as are those of the large ones.
_WIDE = Shape(3, 2, 256, 256, 0)
WIDE_BLOCKS = {
    "Qwen's, wide": Design(_WIDE, _Q4_K, shared=Shared(256, _Q8_0, _Q6_K, has_token_gate=True), interleaved=True),
    "Nemotron's, wide": replace(BLOCKS["Nemotron's"], shape=_WIDE, shared=Shared(4160, _Q5_0, _Q8_0)),
    "Granite's, wide": replace(BLOCKS["Granite's"], shape=_WIDE, shared=Shared(320, _Q8_0, _Q8_0)),
    "gpt-oss's, wide": replace(BLOCKS["gpt-oss's"], shape=Shape(3, 2, 320, 320, 0)),
}

LARGE_BLOCKS = {
    "the 35B's": Design(
        Shape(64, 8, 2048, 512, 0), _Q4_K, shared=Shared(512, _Q4_K, _Q6_K, has_token_gate=True), interleaved=True
    ),
    "the 30B's": replace(BLOCKS["Nemotron's"], shape=Shape(16, 6, 2688, 1856, 0), shared=Shared(3712, _Q5_0, _Q8_0)),
    "gpt-oss-20b's": Design(Shape(8, 4, 2880, 2880, 0), _MXFP4, Form(CLAMPED_GATE, biases=True), _GPT_OSS),
}
