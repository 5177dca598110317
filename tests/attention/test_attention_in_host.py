"""The rule in the real host: what it takes is held to float64, and what it leaves is stock's, bit for bit."""

from dataclasses import replace

import attention_graphs as graphs
import numpy as np
import pytest
from attention_harness import draw, poisoned, refuse, with_mask, with_sinks
from host_process import CPU, EMULATED, GPU, Child

from ggml_ssd.ops.attention.problems import causal_mask, in_rows
from ggml_ssd.ops.attention.reference import PEER_ATTENTION, attention_reference
from ggml_ssd.precision.compare import nmse

each_variant = pytest.mark.parametrize("variant", [EMULATED.param(), GPU.param()])


def usual(n_head=8, n_kv_head=2, n_key=512, n_query=1, n_seq=1, **fields):
    return draw(n_head, n_kv_head, n_key, n_query, n_seq, mask=causal_mask(n_query, n_key), **fields)


def slots():
    """llama-server's busy slots: one cache, and for each slot a padded list of its rows."""
    problem = in_rows(with_mask(draw(8, 2, 256, 1, 4), m_seq=4, hidden=0))
    for seq, length in enumerate((256, 1, 130, 17)):
        problem.kv_rows[seq, length:], problem.mask[seq, ..., length:] = -1, -np.inf
    return problem


TAKEN = {
    "one query": usual,
    "no mask": lambda: draw(8, 2, 113, 3),
    "group 5": lambda: usual(10, 2, n_query=8),
    "16 queries": lambda: usual(12, 1, 256, 16),
    "bf16": lambda: usual(cache_type="bfloat16"),
    "several caches": lambda: with_mask(draw(8, 2, 256, 2, 3), m_seq=3),
    "kv_rows": slots,
    "sinks and soft cap": lambda: with_sinks(usual(soft_cap=5, scale=0.3)),
    "alibi": lambda: with_mask(draw(12, 3, 256, 2, max_bias=8)),
}


def child(host, variant, setting="on", **settings):
    return Child(host, variant, GGML_SSD_DECODE_ATTENTION=setting, **settings)


def assert_taken(run, count):
    assert (run.counts.paths, run.counts.declined) == ({"split-kv": count}, {})


@each_variant
@pytest.mark.parametrize("name", TAKEN)
def test_it_is_taken(host, variant, name):
    problem = TAKEN[name]()
    reference = attention_reference(problem)
    run, stock = child(host, variant)(graphs.ours, poisoned(problem)), child(host, variant)(graphs.stock, problem)
    assert_taken(run, 1)
    refuse(reference.mismatch(run.outs[0]))
    assert not stock.counts.paths
    assert nmse(stock.outs[0], reference.exact) <= PEER_ATTENTION, "the host means something else by this node"


@each_variant
def test_views_of_a_larger_cache(host, variant):
    problem = with_mask(draw(8, 2, 256, 3, 2), m_seq=2)
    run = child(host, variant)(graphs.ours, problem, graphs.cache_views)
    assert_taken(run, 1)
    refuse(attention_reference(problem).mismatch(run.outs[0]))


@pytest.mark.parametrize(
    ("variant", "fault"),
    [(EMULATED, ""), (EMULATED, "no-cue"), (EMULATED, "early-cue"), pytest.param(GPU, "", marks=pytest.mark.gpu)],
    ids=["emulated", "no-cue", "early-cue", "gpu"],
)
def test_layers_between_the_hosts_nodes(host, variant, fault):
    """The host launches a graph, then captures it, and then replays it. One with no use for waypoints gets cuts."""
    problem = usual(n_key=1024)
    run = child(host, variant, GGML_SSD_FAULT=fault)(graphs.ours, problem, graphs.between_host_nodes, n_run=4)
    assert_taken(run, 2 * 4)
    assert run.n_uncut == (0 if fault else 4)
    refuse(attention_reference(problem).mismatch(run.outs[0]))
    refuse(attention_reference(replace(problem, q=2 * run.outs[0])).mismatch(run.outs[1]))


@each_variant
def test_the_host_does_not_replay_another_nodes_work(host, variant):
    """To the host, each of these graphs is the same lone waypoint."""
    problems = [usual(), usual(scale=0.3), usual(scale=0.3, n_key=256)]
    for problem, run in zip(problems, child(host, variant)(graphs.in_turn, problems, 3), strict=True):
        assert run.n_uncut == 3
        refuse(attention_reference(problem).mismatch(run.outs[0]))


@each_variant
def test_graphs_that_begin_with_a_waypoint_are_each_kept(host, variant):
    problems = [usual(), usual(scale=0.3)]
    runs = child(host, variant, GGML_SSD_FAULT="steady")(graphs.alternately, problems, 3)
    for problem, run in zip(problems, runs, strict=True):
        assert run.n_uncut == 1
        refuse(attention_reference(problem).mismatch(run.outs[0]))


@each_variant
def test_a_replay_survives_the_growth_of_scratch(host, variant):
    problem = usual(n_key=1024)
    larger, again = child(host, variant)(graphs.around, problem, usual(32, 2, 2048, 2), 3)
    for run in (larger, again):
        assert_taken(run, 1)
        assert run.n_uncut == 1
    refuse(attention_reference(problem).mismatch(again.outs[0]))


def assert_left(caller, reason, problem, form=graphs.plain):
    run, stock = caller(graphs.ours, problem, form), caller(graphs.stock, problem, form)
    assert not run.counts.paths
    assert [reason in each for each in run.counts.declined.elements()] == [True] * bool(reason), run.counts.declined
    assert np.isfinite(stock.outs[0]).all()
    assert np.array_equal(run.outs[0], stock.outs[0])


@each_variant
def test_another_head_dim_is_declined(host, variant):
    problem = usual()
    narrow = replace(problem, **{name: getattr(problem, name)[..., :96] for name in "qkv"})
    assert_left(child(host, variant), "head dim", narrow)


@each_variant
def test_an_f32_cache_is_declined(host, variant):
    assert_left(child(host, variant), "not both F16", usual(cache_type="float32"))


@each_variant
def test_a_prefill_is_no_decode(host, variant):
    assert_left(child(host, variant), "", usual(n_query=17))


# The CUDA host need not have kernels of its own for these.
@pytest.mark.parametrize(
    ("reason", "problem", "form"),
    [
        ("not both F16", usual(), graphs.quantized_keys),
        ("not both F16", usual(v=usual(cache_type="bfloat16").v), graphs.plain),
        ("layout", usual(), graphs.misaligned_keys),
    ],
    ids=["only-k-quantized", "mixed", "misaligned"],
)
def test_other_caches_are_declined(host, reason, problem, form):
    assert_left(child(host, EMULATED), reason, problem, form)


@each_variant
@pytest.mark.parametrize(
    ("setting", "more", "reason"),
    [("auto", {}, "less than a waypoint"), ("off", {}, "is off"), ("on", {"GGML_CUDA_GRAPH_OPT": "1"}, "GRAPH_OPT")],
    ids=["auto", "off", "forked-streams"],
)
def test_settings_under_which_nothing_is_taken(host, variant, setting, more, reason):
    assert_left(child(host, variant, setting, **more), reason, usual())


def unpacked():
    """With no heads to pack and several queries the host is at its slowest, so even this short cache gains."""
    return usual(8, 8, 1024, n_query=2)


@each_variant
def test_auto_takes_a_net_gain(host, variant):
    run = child(host, variant, "auto")(graphs.ours, unpacked())
    assert_taken(run, 1)
    assert run.n_uncut == 1
    refuse(attention_reference(unpacked()).mismatch(run.outs[0]))


def test_auto_leaves_a_bf16_cache_to_the_host(host):
    """It is as long as one that gains in F16."""
    problem = usual(8, 8, 1024, n_query=2, cache_type="bfloat16")
    assert_left(child(host, EMULATED, "auto"), "more precise for a BF16 cache", problem)


def test_auto_counts_the_cut_where_waypoints_fail(host):
    assert_left(child(host, EMULATED, "auto", GGML_SSD_FAULT="no-cue"), "less than a cut", unpacked())


def test_a_real_cpu_keeps_its_attention(host):
    assert_left(child(host, CPU), "", usual())


def test_older_hosts(conda_host):
    problem = with_sinks(usual(n_query=2, soft_cap=5, max_bias=8))
    run = child(conda_host, EMULATED)(graphs.ours, problem)
    assert_taken(run, 1)
    assert run.n_uncut == 1
    refuse(attention_reference(problem).mismatch(run.outs[0]))
