"""Prefill attention in the real host. tools/gpu-check has each head dim, type of cache and form of mask."""

from dataclasses import replace

import attention_graphs
import numpy as np
import prefill_graphs as graphs
import pytest
from attention_harness import refuse, with_mask
from host_process import EMULATED, GPU, Child
from ml_dtypes import bfloat16

from ggml_ssd.ops.attention.prefill_problems import FIRST_PATH, FORMS, Prompt, draw_form, draw_prompt
from ggml_ssd.ops.attention.problems import in_rows
from ggml_ssd.ops.attention.reference import PEER_ATTENTION, attention_reference
from ggml_ssd.ops.attention.spec import in_pytorch
from ggml_ssd.ops.attention.workload import Layers
from ggml_ssd.ops.registry import specs
from ggml_ssd.precision.compare import nmse
from ggml_ssd.spec.place import Place

RULE, FORCED = "prefill_attention", specs()["prefill-attention"].forced
SMALL = Prompt(4, 2, 40, 400, head_dim=64)
USUAL = draw_prompt(SMALL)


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def child(request, host):
    return Child(host, request.param, **FORCED)


def assert_right(run, problems, n_classified):
    assert (run.counts.paths[FIRST_PATH], run.counts.declined) == (n_classified, {})
    for problem, out in zip(problems, run.outs, strict=True):
        refuse(attention_reference(problem).mismatch(out))


def other_layer(prompt=SMALL, **fields):
    return replace(draw_prompt(prompt, seed=1), mask=USUAL.mask, **fields)


def with_cache_as(problem, dtype):
    return replace(problem, k=problem.k.astype(dtype), v=problem.v.astype(dtype))


LATENT = draw_prompt(Prompt(2, 1, 40, 256, head_dim=576))
IN_ROWS = in_rows(USUAL)
WINDOWED = FORMS["window"](USUAL)
LAYERS = {
    "one mask": ([USUAL, other_layer(), other_layer(replace(SMALL, n_head=2, n_kv_head=1, head_dim=128))], 1),
    "one list of rows": ([IN_ROWS, replace(IN_ROWS, q=-IN_ROWS.q)], 1),
    "masks in turn": ([USUAL, WINDOWED, other_layer()], 2),
    "three masks in turn": ([USUAL, WINDOWED, FORMS["holes"](USUAL), WINDOWED, other_layer()], 4),
    "other rows": ([IN_ROWS, in_rows(USUAL, seed=1)], 2),
    "another group": ([USUAL, other_layer(replace(SMALL, n_kv_head=1))], 2),
    "another tile of keys": ([USUAL, other_layer(replace(SMALL, head_dim=256))], 2),
    "another tile of rows": (
        [replace(draw_prompt(Prompt(2, 1, 40, 256, head_dim=dim)), mask=LATENT.mask) for dim in (256, 512, 576)],
        2,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_classify_their_mask_once(child, name):
    problems, n_classified = LAYERS[name]
    run = child(graphs.run, problems)
    assert run.counts.paths.total() == len(problems)
    assert_right(run, problems, n_classified)


def test_a_mask_that_is_written_again_is_classified_again(child):
    assert_right(child(graphs.run, [WINDOWED, USUAL], graphs.rewritten_mask), [WINDOWED, USUAL], 2)


@pytest.mark.parametrize(("n_query", "n_uncut"), [(127, 3), (128, 0)])
def test_a_short_step_is_replayed_and_repeats(child, n_query, n_uncut):
    problems = [draw_prompt(Prompt(1, 1, n_query, 256, head_dim=64))] * 2
    once, again = child(graphs.run, problems), child(graphs.run, problems, n_run=3)
    assert_right(again, problems, 3)
    assert again.n_uncut == n_uncut
    assert np.array_equal(once.outs, again.outs)


def test_views_of_a_larger_cache(child):
    problem = draw_prompt(replace(SMALL, n_seq=2))
    assert_right(child(attention_graphs.ours, problem, attention_graphs.cache_views, rule=RULE), [problem], 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"q": USUAL.q * np.float32(1e30), "scale": 1e-31},
        {"q": USUAL.q * np.float32(1e-30), "scale": 1e29},
        {"q": USUAL.q * np.logspace(-3, 1, SMALL.n_query, dtype=np.float32)[:, None, None]},
        {"v": USUAL.v * np.float16(1e4)},
        {"scale": -0.2},
        {"scale": 0.0},
        {"scale": -0.2, "soft_cap": -3.0},
        {"scale": 30.0, "soft_cap": 4.0},
        {"mask": np.full_like(USUAL.mask, -np.inf), "sinks": np.float32([0, 1e30, -1e30, 3])},
    ],
    ids=["huge", "tiny", "rows", "values", "negative", "flat", "negative-cap", "saturated-cap", "no-key"],
)
def test_any_magnitude(child, fields):
    problem = replace(USUAL, **fields)
    assert_right(child(graphs.run, [problem]), [problem], 1)


def test_latent_rows_have_scales_of_their_own_and_repeat(child):
    """Each of a thread's two rows is scaled by another warpgroup."""
    problem = replace(LATENT, q=LATENT.q * np.logspace(-6, 0.5, 40, dtype=np.float32)[:, None, None])
    run = child(graphs.run, [problem, problem])
    assert_right(run, [problem, problem], 1)
    assert np.array_equal(*run.outs)


@pytest.mark.parametrize("form", ["no mask", "alibi"])
def test_latent_heads_that_the_cuda_host_has_no_kernel_for(host, form):
    problem = draw_form(Prompt(1, 1, 70, 202, head_dim=576), form)
    assert_right(Child(host, EMULATED, **FORCED)(graphs.run, [problem]), [problem], 1)


def test_huge_logits_choose_one_key(child):
    problem = replace(USUAL, q=USUAL.q.astype(np.float16).astype(np.float32), scale=1e5)
    (out,) = child(graphs.run, [problem]).outs
    assert nmse(out, attention_reference(problem).exact) < 1e-6


def test_nan_in_a_key_that_is_seen_shows(child):
    problem = replace(USUAL, k=USUAL.k.copy())
    problem.k[0, -1, 0] = np.nan  # only the last query sees it
    (out,) = child(graphs.run, [problem]).outs
    assert np.argwhere(np.isnan(out).any(axis=-1)).tolist() == [[0, SMALL.n_query - 1, head] for head in (0, 1)]


@pytest.mark.parametrize("prompt", [SMALL, Prompt(16, 1, 64, 130, head_dim=64)], ids=["gathered", "expanded"])
def test_a_bf16_cache_gives_what_its_values_give_as_f16(child, prompt):
    problem = with_cache_as(draw_prompt(prompt), bfloat16)
    run = child(graphs.run, [problem, with_cache_as(problem, np.float16)])
    assert run.counts.paths == {FIRST_PATH: 1, "wgmma": 1}
    assert np.array_equal(*run.outs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, bfloat16], ids=["f16", "bf16"])
def test_it_is_at_least_as_precise_as_stock(host, dtype):
    problem, child = with_cache_as(draw_prompt(Prompt(10, 2, 256, 4096)), dtype), Child(host, GPU, **FORCED)
    ours, exact = child(graphs.run, [problem]), attention_reference(problem).exact
    assert ours.counts.paths == {FIRST_PATH: 1}
    assert nmse(ours.outs[0], exact) <= nmse(child(attention_graphs.stock, problem).outs[0], exact)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (draw_prompt(replace(SMALL, n_query=16)), None),
        (draw_prompt(replace(SMALL, head_dim=80)), "head dim"),
        (replace(LATENT, v=-LATENT.v), "nor is V the first 512"),
        (draw_prompt(replace(SMALL, n_key=113)), "odd number of keys"),
        (with_mask(USUAL, m_head=2), "different masks"),
        (replace(USUAL, v=USUAL.v.astype(np.float32)), "not F16"),
    ],
    ids=["decode", "head-dim", "values-apart", "odd-keys", "mask-for-each-head", "f32"],
)
def test_what_is_left_to_the_host(host, problem, reason):
    """The CUDA host need not have kernels of its own for these."""
    child = Child(host, EMULATED, **FORCED)
    run, stock = child(attention_graphs.ours, problem, rule=RULE), child(attention_graphs.stock, problem)
    assert (run.counts.paths, [reason in each for each in run.counts.declined]) == ({}, [True] * bool(reason))
    assert np.array_equal(run.outs[0], stock.outs[0])


def test_auto_leaves_a_sparse_mask_to_the_host(host):
    problem = draw_prompt(replace(SMALL, n_key=256))
    problem.mask[..., 32:] = -np.inf
    run = Child(host, EMULATED)(attention_graphs.ours, problem, attention_graphs.hinted_sparse, rule=RULE)
    assert (run.counts.paths, ["mask is sparse" in reason for reason in run.counts.declined]) == ({}, [True])


def test_older_hosts(conda_host):
    problems = [FORMS["sinks"](USUAL)] * 2
    assert_right(Child(conda_host, EMULATED, **FORCED)(graphs.run, problems), problems, 1)


@pytest.mark.parametrize("n_key", [40, 100])
def test_the_benchmarks_peer_computes_the_same_function(n_key):
    problem = draw_prompt(replace(SMALL, n_key=n_key))
    problem = problem if n_key == SMALL.n_query else replace(problem, mask=None)
    runnable, measured = in_pytorch(Layers(lambda: problem).at(Place("cpu")), "MATH")
    runnable.launch()
    runnable.synchronize()
    assert measured.nmse < PEER_ATTENTION / 1000
