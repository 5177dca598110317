"""The router in the real host. tools/gpu-check has each form and size, and test_skinny_models.py has whole models."""

from dataclasses import replace

import numpy as np
import pytest
import router_graphs as graphs
from host_process import EMULATED, GPU, Child

from ggml_ssd.ops.moe.router import PATH, PEER_ROUTER, ROUTER_BOUND, Form, Sizes, draw_router, router_mismatch
from ggml_ssd.ops.moe.spec import ROUTER_FORMS as FORMS

FORCED = {"GGML_SSD_ROUTER": "on"}
USUAL = draw_router(Sizes(40, 4, 96, 3), Form())


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def child(request, host):
    return Child(host, request.param, **FORCED, GGML_SSD_LOG="1")


def assert_taken(run, router):
    assert (run.counts.paths, run.counts.declined) == ({PATH: 1}, {})
    assert router_mismatch(run.ours, router.exact(), ROUTER_BOUND) is None


@pytest.mark.parametrize(("n_token", "name"), list(enumerate(FORMS, 4)))
def test_each_form_means_what_it_does_to_the_host(child, n_token, name):
    router = draw_router(Sizes(16, 3, 64, n_token), FORMS[name])
    run = child(graphs.run, router)
    assert_taken(run, router)
    assert router_mismatch(run.stock, router.exact(), PEER_ROUTER) is None
    assert ("after a norm" in run.log) == router.form.norm


def test_the_whole_order_is_written_and_a_tie_goes_to_the_lower_expert(child):
    router = replace(USUAL, weights=np.tile(USUAL.weights[:4], (10, 1)), biases=np.tile(USUAL.biases[:, :4], 10))
    run = child(graphs.run, router)
    best = np.argsort(-router.scores()[2][:, :4])
    assert np.array_equal(run.order, (best[..., None] + np.arange(0, 40, 4)).reshape(3, 40))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_token_that_is_not_finite_gets_distinct_experts_and_spoils_no_other(child, value):
    x = USUAL.x.copy()
    x[1, 5] = value
    run = child(graphs.run, replace(USUAL, x=x))
    assert np.array_equal(np.sort(run.order), np.tile(np.arange(40), (3, 1)))
    assert np.isnan(run.ours.weights).all(axis=1).tolist() == [False, True, False]
    assert np.array_equal(run.ours.ids[::2], USUAL.exact().ids[::2])


def test_a_norm_whose_first_node_is_wanted_stays_with_the_host(child):
    router = draw_router(Sizes(40, 4, 96, 17), Form())
    run = child(graphs.run, router, "rms_norm")
    assert_taken(run, router)
    assert ("17 tokens" in run.log, "after a norm" in run.log) == (True, False)
    assert np.array_equal(*run.seen)


@pytest.mark.parametrize(
    ("router", "options", "reason"),
    [
        (draw_router(Sizes(8, 2, 32, 128), Form()), {}, None),
        (draw_router(Sizes(1025, 2, 32, 1), Form()), {}, "more than 1024"),
        (draw_router(Sizes(8, 2, 30, 1), Form()), {}, "layout"),
        (USUAL, {"order": 0}, "another form"),
        *((USUAL, {"output": op}, "intermediates") for op in ("mul_mat", "sigmoid", "add", "get_rows", "div")),
    ],
)
def test_what_is_left_to_the_host(child, router, options, reason):
    run = child(graphs.run, router, **options)
    assert (run.counts.paths, [reason in each for each in run.counts.declined]) == ({}, [True] * bool(reason))
    assert all(map(np.array_equal, run.ours, run.stock))


@pytest.mark.parametrize("sizes", [Sizes(128, 6, 2688, 7), Sizes(512, 22, 4096, 7)], ids=["30b", "super"])
def test_stocks_rounding_cannot_change_the_choice_in_a_trial_or_a_benchmark(sizes):
    router = draw_router(sizes, Form())
    rows, _, keys = router.scores()
    truncated = [
        (each.astype(np.float32).view(np.int32) & -1 << 13).view(np.float32) for each in (rows, router.weights)
    ]
    in_tf32 = replace(router, form=Form(norm=False), x=truncated[0], weights=truncated[1])
    errors = np.take_along_axis(in_tf32.scores()[2] - keys, np.argsort(-keys)[:, : sizes.n_used + 1], axis=1)
    gaps = np.diff(np.sort(keys)[:, -sizes.n_used - 1 :])
    assert 2 * np.abs(np.diff(errors)).max() < gaps.min()


def test_older_hosts(conda_host):
    assert_taken(Child(conda_host, EMULATED, **FORCED)(graphs.run, USUAL), USUAL)
