"""The rule on chains in a real host, whose allocator places the nodes."""

from dataclasses import replace

import indexer_graphs as graphs
import numpy as np
import pytest
from host_process import CPU, EMULATED, GPU, Child
from indexer_graphs import PAGE, Form
from indexer_harness import F16, refuse

from ggml_ssd.ggml.graph import POOL_MAX
from ggml_ssd.ops.indexer.reference import QUERY_ROUNDING, chain_of, draw_index_problem

LOWEST = np.finfo(np.float32).min
SUMMING = 2.0**-18  # of F32 sums of 128 terms, as a share of |q| |key|
USUAL = Form()


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def child(request, host):
    return Child(host, request.param, GGML_SSD_INDEXER="1")


def draw(n_token=70, n_page=3, n_head=2):
    """The cells are shuffled one by one, and the last tokens cross into a new page."""
    chain = chain_of(draw_index_problem([n_token], [(n_page - 1) * PAGE + 20], n_head, F16))
    rng = np.random.default_rng(1)
    q = rng.standard_normal(chain.q.shape, np.float32)
    return replace(chain, q=q, cells=rng.permutation(chain.cells))


def check(child, chain, form=USUAL, rounding=QUERY_ROUNDING):
    """The scores, once it is shown that the rule made them, that they are right, and that nothing else changed."""
    stock, ours = child(graphs.run, chain, form)
    assert not stock.counts.paths
    assert (ours.counts.paths, ours.counts.declined) == ({"mma": form.n_chain}, {})
    exact = chain.exact_scores()
    scores, selected = (ours.outputs.pop(name).reshape(*chain.q.shape[:2], -1) for name in ("scores", "selected"))
    refuse(chain.mismatch(scores, exact, rounding))
    refuse(chain.mismatch(stock.outputs["scores"].reshape(exact.shape), exact, QUERY_ROUNDING))
    biased = scores + chain.bias[:, None]
    np.testing.assert_array_equal(np.sort(np.take_along_axis(biased, selected, -1)), np.sort(biased)[..., -2:])
    for name, values in ours.outputs.items():
        np.testing.assert_array_equal(values, stock.outputs[name], name)
    return scores


@pytest.mark.parametrize(("n_token", "n_head"), [(65, 4), (129, 2), (257, 1)])
def test_a_causal_batch(child, n_token, n_head):
    scores = check(child, draw(n_token, 40 if child.variant.on_gpu else 4, n_head))
    assert (scores[0, :, -1] == LOWEST).all()


def test_more_pages_than_one_run(child):
    check(child, draw(65, 300 if child.variant.on_gpu else 11, 1))


@pytest.mark.parametrize("child", [GPU.param()], indirect=True)
def test_512_queries_and_32k_keys(child):
    check(child, draw(512, 256, 4), Form(computed=("q",)))


def test_q_is_rounded_to_the_nearest_f16_and_loses_no_more(child):
    chain = draw()
    rounded = replace(chain, q=chain.q.astype(np.float16).astype(np.float32))
    refuse(rounded.mismatch(check(child, chain), rounded.exact_scores(), SUMMING))


def test_each_row_of_q_has_its_own_scale(child):
    chain = draw()
    chain.q[...] *= 10.0 ** np.random.default_rng(0).integers(-30, 31, (*chain.q.shape[:2], 1))
    chain.q[3, 0] = 0
    chain.q[4, 1] = np.nextafter(np.float32(2), np.float32(0))  # rounds up to the next power of two
    chain.q[5, 0, 7] = 1e33
    check(child, chain)


@pytest.mark.parametrize("kind", ["zero", "hidden", "holes", "one-key", "finite", "page-wide", "huge"])
def test_the_mask_is_data(child, kind):
    chain, rng = draw(), np.random.default_rng(0)
    shape = chain.mask.shape
    chain.mask[...] = {
        "zero": 0,
        "hidden": -np.inf,
        "holes": np.where(rng.random(shape) < 0.7, -np.inf, 0),
        "one-key": np.where(np.arange(shape[1]) == rng.integers(shape[1], size=(shape[0], 1)), 0, -np.inf),
        "finite": rng.normal(0, 20, shape),
        "page-wide": rng.choice([0, -np.inf, -50, 3], (shape[0], 3)).repeat(PAGE, axis=1),
        "huge": rng.choice([0, -np.inf, -1e30, 1e30, LOWEST], shape, p=[0.004, 0.5, 0.01, 0.002, 0.484]),
    }[kind]
    scores = check(child, chain)
    assert (scores == LOWEST).any() == (kind in ("hidden", "one-key", "page-wide", "huge"))


def test_positions_may_share_a_cell_and_other_cells_may_be_nan(child):
    chain = draw()
    chain.cells[...] %= 100
    chain.keys[100:] = np.nan
    check(child, chain)


TAKEN = {
    "q-in-reused-memory": Form(computed=("q",)),
    "all-in-reused-memory": Form(computed=("q", "cells", "mask")),
    "nodes-after-the-gather": Form(computed=("q", "cells"), busy_after="gathered"),
    "cache-overwritten-after-the-gather": Form(cache_is_overwritten=True),
    "views": Form(padded=True),
    "sum-in-a-new-tensor": Form(adds_in_place=False),
    "two-in-a-row": Form(computed=("q", "cells"), n_chain=2),
}


@pytest.mark.parametrize("name", TAKEN)
def test_other_nodes_and_layouts(child, name):
    check(child, draw(), TAKEN[name])


@pytest.mark.parametrize("has_gap", [False, True])
def test_the_scores_may_take_the_memory_of_the_gathered_keys(child, has_gap):
    chain, form = draw(), Form(has_gap=has_gap)
    assert child(graphs.scores_overlap_keys, chain, form) != has_gap
    check(child, chain, form)


def test_it_repeats_bit_for_bit(child):
    """On a GPU the host captures its own nodes in CUDA graphs from the second run on."""
    _, first, *later = child(graphs.run, draw(), Form(computed=("q",)), 4)
    for run in later:
        assert run.counts.paths == {"mma": 1}
        assert np.array_equal(run.outputs["scores"], first.outputs["scores"])


def assert_left_to_the_host(child, reason, chain, form=USUAL):
    stock, ours = child(graphs.run, chain, form)
    assert not ours.counts.paths
    assert [reason in each for each in ours.counts.declined.elements()] == [True], ours.counts.declined
    ours.outputs.pop("selected", None)  # on CUDA its order is not fixed
    for name, values in ours.outputs.items():
        assert np.array_equal(values, stock.outputs[name]), name


STAGES = ("gathered", "products", "masked")
DECLINED = {
    "average": (Form(pool=(POOL_MAX + 1, PAGE, 1, PAGE, 1, 0, 0)), "pooling"),
    "pages-of-64": (Form(pool=(POOL_MAX, 64, 1, 64, 1, 0, 0)), "pooling"),
    "half-of-each-page": (Form(pool=(POOL_MAX, 64, 1, PAGE, 1, 0, 0)), "pooling"),
    "over-heads-too": (Form(pool=(POOL_MAX, PAGE, 2, PAGE, 2, 0, 0)), "pooling"),
    "shifted-pages": (Form(pool=(POOL_MAX, PAGE, 1, PAGE, 1, 5, 0)), "pooling"),
    "mask-for-each-head": (Form(mask_for_each_head=True), "layout"),
    "mask-made-after-the-products": (Form(computed=("q", "mask"), mask_is_late=True), "lie between"),
    **{f"nodes-after-{stage}": (Form(computed=("q",), busy_after=stage), "lie between") for stage in STAGES[1:]},
    **{f"{stage}-read-again": (Form(read_again=stage), "reads one of its intermediates") for stage in STAGES},
    **{f"{stage}-is-an-output": (Form(kept=stage), "reads one of its intermediates") for stage in STAGES},
}


@pytest.mark.parametrize("name", DECLINED)
def test_a_near_miss(child, name):
    form, reason = DECLINED[name]
    assert_left_to_the_host(child, reason, draw(), form)


def test_f32_keys(child):
    chain = draw()
    assert_left_to_the_host(child, "not F16", replace(chain, keys=chain.keys.astype(np.float32)))


def test_three_heads(child):
    chain = draw(n_head=4)
    assert_left_to_the_host(child, "1, 2 or 4 heads", replace(chain, q=chain.q[:, :3]))


@pytest.mark.parametrize("n_token", [1, 64])
def test_few_tokens(child, n_token):
    assert_left_to_the_host(child, "64 tokens or fewer", draw(n_token))


def test_the_setting_at_0(child):
    assert_left_to_the_host(Child(child.host, child.variant, GGML_SSD_INDEXER="0"), "GGML_SSD_INDEXER", draw())


def test_by_default_only_a_large_chain_is_taken(child):
    default = Child(child.host, child.variant)
    assert_left_to_the_host(default, "so few keys", draw(128, 8, 4))
    check(default, draw(128, 128, 4))


def test_a_real_cpu_keeps_the_chain(host):
    stock, ours = Child(host, CPU, GGML_SSD_INDEXER="1")(graphs.run, draw(), USUAL)
    assert not ours.counts.paths
    assert np.array_equal(ours.outputs["scores"], stock.outputs["scores"])
