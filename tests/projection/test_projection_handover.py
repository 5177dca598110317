"""Two products with a squared ReLU between, of which the first writes the second's operands."""

import numpy as np
import pytest
from projection_handover import REFUSED, magnitudes, mlp, repeated_tokens
from projection_harness import each
from test_projection_described import described

from ggml_ssd.weight_types import WEIGHT_TYPES, find_weight_type

Q8_0, Q5_0 = map(find_weight_type, ("q8_0", "q5_0"))
TWO_PRODUCTS = {"n_product": 2, "gain": 5}  # the square doubles the first one's relative error


@each(*(("wgmma", kind) for kind in WEIGHT_TYPES if "wgmma" in kind.paths))
def test_each_type(child, kind):
    run = child.check(mlp, kind, 1280, 333, n_repeat=3, **TWO_PRODUCTS)
    assert (run.n_handover, len(set(run.digests))) == (1, 1)


@pytest.mark.parametrize(("n_hidden", "n_token"), [(32, 1000), (160, 255), (352, 513), (15680, 200), (9248, 1030)])
@each(("wgmma", Q5_0))
def test_ragged_sizes(child, kind, n_hidden, n_token):
    run = child.check(mlp, kind, n_hidden, n_token, **TWO_PRODUCTS)
    assert run.n_handover == (n_hidden > 32)  # whose padding would not fit in the memory of its results


@each(("cpu", Q8_0), ("wgmma", Q8_0))
def test_every_token_keeps_its_precision(child, kind):
    """In steps so fine that some tokens have strips on both sides of each end of F16's range."""
    exponents = np.linspace(-15, 15, 401) if child.on_gpu else np.linspace(-1, 1, 21)
    run = child.check(magnitudes, kind, exponents, by_token=True, **TWO_PRODUCTS)
    assert run.n_handover == child.on_gpu


@pytest.mark.parametrize(("n_embd", "n_hidden"), [(256, 32768), (32768, 256)], ids=["taker", "giver"])
@each(("wgmma", Q8_0))
def test_several_slabs(child, kind, n_embd, n_hidden):
    assert child.check(repeated_tokens, kind, n_embd, n_hidden, 2200, **TWO_PRODUCTS).n_handover == 1


@pytest.mark.parametrize(("setting", "n_token", "expected"), [("on", 334, 1), ("on", 100, 0), ("cublas", 334, 0)])
def test_it_needs_wgmma_and_room(host, setting, n_token, expected):
    run = described(host, setting)(mlp, Q8_0, 1280, n_token)
    assert (run.counts.paths.total(), run.n_handover) == (2, expected)


@pytest.mark.parametrize("build", REFUSED, ids=lambda build: build.__name__)
def test_results_that_others_need_are_written(host, build):
    run = described(host)(build, Q8_0, 340 + REFUSED.index(build))
    assert (run.counts.paths, run.n_handover) == ({"wgmma": 2}, 0)
