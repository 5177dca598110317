"""The rule's verdicts on small graphs, for cards that are only described."""

import experts_graphs as graphs
import pytest
from host_process import CPU, Child

from ggml_ssd.explain import CARDS
from ggml_ssd.ops.moe.samples import FORMS, NEAR_MISSES, TYPES
from ggml_ssd.ops.moe.shapes import ALONE, MERGED, SQUARED_RELU, Shape
from ggml_ssd.weight_types import BF16, F32, find_weight_type

Q8_0, F16 = map(find_weight_type, ("q8_0", "f16"))
USUAL = Shape(4, 2, 64, 64, 40)
FOLDED = TYPES | FORMS


def described(host, setting="on", card="h100"):
    return Child(host, CPU, GGML_SSD_EXPLAIN=str(CARDS[card]), GGML_SSD_EXPERTS=setting, GGML_SSD_LOG="1")


def lines_when_folded(sample, path):
    shape, form = sample.shape, sample.form
    extras = ", with scales" * (form.scales or sample.kind.is_scaled) + ", with biases" * form.biases

    def line(n_row, n_column, ending):
        sizes = f"{shape.n_expert} of {n_row} x {n_column} {sample.kind.name}, T tokens x {shape.n_used}"
        return f"{path}: {sizes}{extras}{ending}"

    if form.activation == ALONE:
        return [line(shape.n_ff, shape.n_embd, "")]
    down = line(shape.n_embd, shape.n_ff, ", then the sum")
    if sample.kind == BF16 and form.activation != SQUARED_RELU:  # its gate would be rounded, and stock's is not
        return sorted([line(shape.n_ff * (2 if form.activation == MERGED else 1), shape.n_embd, ""), down])
    functions = ["a squared ReLU"] if form.activation == SQUARED_RELU else ["a SiLU", "the gate"]
    ups = (line(shape.n_ff, shape.n_embd, f", then {function}") for function in functions)
    return sorted([*ups, down])


@pytest.mark.parametrize("name", FOLDED)
def test_what_is_folded_in(host, name):
    verdict = described(host)(graphs.describe, FOLDED[name])
    assert (verdict.counts.paths, verdict.counts.declined) == ({"wgmma": verdict.n_product}, {})
    assert verdict.lines == lines_when_folded(FOLDED[name], "wgmma")


NOT_FOLDED = {
    "another activation": ["then a", "then the gate"],
    "a width of 32": ["then a"],
    "a gate of 32": ["then a", "then the gate"],
    "130 outputs": ["then the sum"],
    "the squares are read": ["then a"],
    "the gated values are read": ["then the gate"],
    "the outputs are read": ["then the sum"],
    "slots in place of ids": ["with scales", "with biases"],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_each_product_of_a_near_miss_is_taken(host, name):
    verdict = described(host)(graphs.describe, NEAR_MISSES[name])
    assert verdict.counts.paths == {"wgmma": verdict.n_product}
    assert len(verdict.lines) >= 2
    assert [line for line in verdict.lines if any(words in line for words in NOT_FOLDED[name])] == []


@pytest.mark.parametrize(("setting", "card"), [("mma", "h100"), ("on", "a100"), ("on", "rtx-3090"), ("on", "rtx-5090")])
def test_the_mma_path(host, setting, card):
    verdict = described(host, setting, card)(graphs.describe, FORMS["gate with both"])
    assert (verdict.counts.paths, verdict.lines) == ({"mma": 3}, lines_when_folded(FORMS["gate with both"], "mma"))


@pytest.mark.parametrize(
    ("kind", "shape", "reason"),
    [
        (F16, USUAL, "type"),
        (BF16, USUAL._replace(n_embd=48), "multiples of 32"),
        (Q8_0, USUAL._replace(n_ff=63), "even number of rows"),
        (Q8_0, USUAL._replace(n_expert=4096), "4095 experts"),
        (Q8_0, Shape(1, 1, 16384, 2, 7800), "255 MB"),
    ],
    ids=["f16", "48 columns", "63 rows", "4096 experts", "scratch"],
)
def test_what_is_declined(host, kind, shape, reason):
    counts = described(host)(graphs.describe_sizes, kind, shape).counts
    assert (counts.paths, [reason in each for each in counts.declined]) == ({}, [True])


@pytest.mark.parametrize(("n_token", "paths"), [(8, {}), (9, {"wgmma": 1})])
def test_it_takes_more_than_8_tokens(host, n_token, paths):
    assert described(host)(graphs.describe_sizes, Q8_0, USUAL._replace(n_token=n_token)).counts.paths == paths


def test_turing_is_declined(host):
    counts = described(host, card="t4")(graphs.describe_sizes, Q8_0, USUAL).counts
    assert (counts.paths, ["Ampere" in each for each in counts.declined]) == ({}, [True])


@pytest.mark.parametrize(("name", "n_ff", "least"), [("q4_0", 1024, 32), ("q4_0", 512, 128), ("iq4_nl", 1024, 256)])
def test_auto_takes_a_product_from_where_it_gains(host, name, n_ff, least):
    shapes = [Shape(64, 6, 2048, n_ff, n_token) for n_token in (least - 1, least)]
    below, at = (described(host, "auto")(graphs.describe_sizes, find_weight_type(name), each).counts for each in shapes)
    assert (below.declined, at.paths) == ({"the host is faster for so few tokens": 1}, {"wgmma": 1})


def test_auto_leaves_f32_weights_to_the_host(host):
    on, auto = (described(host, setting)(graphs.describe_sizes, F32, USUAL).counts for setting in ("on", "auto"))
    assert (on.paths, auto.declined) == ({"wgmma": 1}, {"the host is more precise for this type of weights": 1})


def test_off_takes_nothing(host):
    paths = [described(host, setting)(graphs.describe_sizes, Q8_0, USUAL).counts.paths for setting in ("on", "off")]
    assert paths == [{"wgmma": 1}, {}]
