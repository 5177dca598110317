"""Graphs of products among other nodes, each with what the rule must fold into its products, in their order.

No two products of a graph have the same shape, and each graph has a number of tokens of its own, so that every log
line is a new one.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from projection_graphs import Value, silu

from ggml_ssd.weight_types import find_weight_type

WIDTH, WIDE = 512, 768
ALONE, NORM, RELU, GATE, RESIDUAL = "", "after a norm", "after a squared ReLU", "after a gate", "with a residual"


@dataclass(frozen=True)
class Scene:
    build: object
    folds: list
    gain: int  # how many products' errors reach an output. A square doubles a relative error, so it counts four.
    n_token: int


SCENES = {}


def scene(*folds, gain=1, name=None):
    def register(build):
        SCENES[name or build.__name__] = Scene(build, list(folds), gain, 131 + len(SCENES))
        return build

    return register


@scene(NORM)
def norm(b, n):
    b.output(b.product(WIDE, b.norm(b.computed(n, WIDTH))))


@scene(NORM)
def norm_of_long_rows(b, n):
    b.output(b.product(WIDTH, b.norm(b.computed(n, 6400 if b.kind.block_length > 32 else 6432))))


@scene(RELU)
def squared_relu(b, n):
    b.output(b.product(WIDTH, b.sqr(b.relu(b.computed(n, WIDE)))))


@scene(GATE)
def split_gate(b, n):
    b.output(b.product(WIDTH, b.swiglu(b.computed(n, WIDE), b.computed(n, WIDE))))


@scene(GATE)
def fused_gate(b, n):
    both = b.computed(n, 2 * WIDE)
    b.output(b.product(WIDTH, b.op("swiglu", silu(both.exact[:, :WIDE]) * both.exact[:, WIDE:], both)))


@scene(GATE)
def swapped_gate(b, n):
    both = b.computed(n, 2 * WIDE)
    b.output(b.product(WIDTH, b.op("swiglu_swapped", silu(both.exact[:, WIDE:]) * both.exact[:, :WIDE], both)))


@scene(RESIDUAL)
def residual(b, n):
    b.output(b.add(b.product(WIDTH, b.normal(n, WIDE)), b.normal(n, WIDTH)))


@scene(RESIDUAL)
def sum_in_the_memory_of_the_residual(b, n):
    b.output(b.add(b.computed(n, WIDTH), b.product(WIDTH, b.normal(n, WIDE))))


@scene(RESIDUAL)
def sum_in_the_memory_of_the_activations(b, n):
    x = b.computed(n, WIDTH)
    b.output(b.add(x, b.product(WIDTH, x)))


@scene(f"{NORM}, {RESIDUAL}")
def norm_scale_and_residual(b, n):
    """Only FP8 weights have a scale. The residual is not the next node unless that is folded too."""
    x = b.computed(n, WIDTH)
    b.output(b.add(b.product(WIDTH, b.norm(x), scaled=True), x))


@scene(NORM, f"{RELU}, {RESIDUAL}", gain=5)
def nemotron_mlp(b, n):
    x = b.computed(n, WIDTH)
    up = b.product(WIDE, b.norm(x), scaled=True)
    b.output(b.add(b.product(WIDTH, b.sqr(b.relu(up)), scaled=True), x))


@scene(NORM, NORM)
def shared_norm(b, n):
    x = b.norm(b.computed(n, WIDTH))
    b.output(b.product(WIDE, x))
    b.output(b.product(272, x))


@scene(NORM, NORM, f"{GATE}, {RESIDUAL}", gain=5)
def llama_mlp(b, n):
    """The second product has spare rows, only so that its log line differs."""
    x = b.computed(n, WIDTH)
    normed = b.norm(x)
    gate, up = b.product(WIDE, normed), b.product(WIDE + 16, normed)
    part = Value(b.graph.view(up.tensor, (n, WIDE), (WIDE + 16,)), up.exact[:, :WIDE])
    b.output(b.add(b.product(WIDTH, b.swiglu(gate, part)), x))


@scene(ALONE, ALONE)
def shared_norm_with_a_host_node_between(b, n):
    x = b.norm(b.computed(n, WIDTH))
    b.output(b.relu(b.product(WIDE, x)))
    b.output(b.product(272, x))


@scene(ALONE, ALONE, ALONE)
def other_activations_between(b, n):
    x = b.computed(n, WIDTH)
    for n_row, source in ((WIDE, x), (272, b.normal(n, WIDTH)), (528, x)):
        b.output(b.product(n_row, source))


@scene(ALONE, ALONE)
def activations_overwritten_between(b, n):
    x = b.computed(n, WIDTH)
    b.output(b.product(WIDE, x))
    other = b.normal(n, WIDTH)
    b.graph.expand(b.graph.op("cpy", other.tensor, x.tensor))
    b.output(b.product(272, Value(x.tensor, other.exact)))


def _needed_elsewhere(functions, place, use, b, n):
    """Two nodes come before the product. The one at `place` is an output, or has another reader."""
    first = getattr(b, functions[0])(b.computed(n, WIDTH))
    nodes = first, getattr(b, functions[1])(first)
    if use == "output":
        b.output(nodes[place])
    b.output(b.product(WIDE, nodes[1]))
    if use == "reader":
        b.output(b.relu(nodes[place]))


for _pair, _place, _use in itertools.product([("rms_norm", "weigh"), ("relu", "sqr")], [0, 1], ["output", "reader"]):
    scene(ALONE, name=f"{_pair[_place]}_{_use}")(functools.partial(_needed_elsewhere, _pair, _place, _use))


@scene(ALONE)
def gate_as_output(b, n):
    b.output(b.product(WIDTH, b.output(b.swiglu(b.computed(n, WIDE), b.computed(n, WIDE)))))


@scene(ALONE)
def norm_with_weights_for_each_token(b, n):
    factors = b.input(b.rng.uniform(0.5, 1.5, (n, WIDTH)))
    b.output(b.product(WIDE, b.mul(b.rms_norm(b.computed(n, WIDTH)), factors)))


@scene(ALONE)
def product_as_output_before_its_residual(b, n):
    b.output(b.add(b.output(b.product(WIDTH, b.normal(n, WIDE))), b.normal(n, WIDTH)))


@scene(ALONE)
def product_with_a_reader_after_its_residual(b, n):
    product = b.product(WIDTH, b.normal(n, WIDE))
    b.output(b.add(product, b.normal(n, WIDTH)))
    b.output(b.relu(product))


@scene(ALONE)
def product_added_to_itself(b, n):
    product = b.product(WIDTH, b.normal(n, WIDE))
    b.output(b.add(product, product))


@scene(ALONE)
def bias_for_each_token(b, n):
    b.output(b.add(b.product(WIDTH, b.normal(n, WIDE)), b.normal(n, 1)))


@scene(ALONE)
def scale_for_each_row(b, n):
    b.output(b.add(b.weigh(b.product(WIDTH, b.normal(n, WIDE))), b.normal(n, WIDTH)))


@scene(ALONE)
def scale_of_an_output(b, n):
    b.output(b.mul(b.output(b.product(WIDTH, b.normal(n, WIDE))), b.input(np.array([0.3]))))


def two_sums(b, n, place, factor):
    """A shared expert's end. The result takes the memory of the first or second residual, or the inner sum is seen."""
    first, second = (b.computed(n, 48) if place == each else b.normal(n, 48) for each in ("first", "second"))
    for residual in (first, second):
        b.graph.expand(residual.tensor)
    inner = b.add(first, b.product(48, b.normal(n, WIDTH), scaled=True))
    if place == "output":
        b.output(inner)
    b.output(b.add(second, b.op("scale", factor * inner.exact, inner, factor) if factor else inner))


def gated_mlp(b, n, twist):
    x = b.computed(n, WIDTH)
    normed = b.norm(x)
    gate = b.product(WIDE, normed)
    b.kind = find_weight_type("q8_0") if twist == "two types" else b.kind
    up = b.product(WIDE, normed)
    if twist == "up first":
        b.graph.expand(up.tensor)
    elif twist == "the gate is an output":
        b.output(gate)
    b.output(b.add(b.product(WIDTH, b.swiglu(gate, up)), x))


def beside_nan(b, n):
    """Only the tokens before the last are held to their exact values."""
    values = b.rng.standard_normal((n, WIDTH))
    values[-1, 7] = np.nan
    product = b.product(48, b.norm(b.input(values)))
    b.output(Value(b.graph.op("cont", b.graph.view(product.tensor, (n - 1, 48), (48,))), product.exact[:-1]))


def several_types(b, n, kinds):
    x = b.norm(b.computed(n, WIDTH))
    for i, kind in enumerate(kinds):
        b.kind = kind
        b.output(b.product(16 * (i + 1), x))


def with_precision(b, precisions):
    b.output(b.set_precision(b.product(WIDTH, b.normal(100, WIDE)), **precisions))
