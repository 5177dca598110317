"""The sampler in the real host. tools/gpu-check has more sizes."""

from dataclasses import replace

import numpy as np
import pytest
import sampler_graphs as graphs
from host_process import EMULATED, GPU, Child

from ggml_ssd.ops.sampler.reference import Chain, choose
from ggml_ssd.ops.sampler.spec import CHAINS
from ggml_ssd.ops.sampler.workload import BOUND, PATH, Sampling, choice_of, draw_row, hold_choice

N_LOGIT = 9001  # two slices
BARE = CHAINS["a draft's chain"]


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def child(request, host):
    return Child(host, request.param, GGML_SSD_SAMPLER="on", GGML_SSD_LOG="1")


def taken(child, chains, **options):
    run = child(graphs.run, chains, **options)
    assert (run.counts.paths, run.counts.declined) == ({PATH: len(chains)}, {})
    for outputs, (chain, row) in zip(run.ours, chains, strict=False):
        hold_choice(choice_of(outputs), choose(chain, row), BOUND)
    return run


@pytest.mark.parametrize("n_bias", [0, 3])
@pytest.mark.parametrize(("name", "n_node"), list(zip(CHAINS, (31, 33, 24, 0), strict=True)))
def test_each_chain_is_taken_whole_and_means_what_it_does_to_the_host(child, name, n_node, n_bias):
    chain, row = CHAINS[name], draw_row(N_LOGIT, n_bias)
    run = taken(child, [(chain, row)])
    hold_choice(choice_of(run.stock[0]), choose(chain, row), Sampling.peer_bound)
    assert f"logits{' with biases' * bool(n_bias)}, and {n_node} more nodes" in run.log


def test_each_sequence_has_its_own_numbers_and_settings(child):
    """More are alike than one launch holds."""
    chains = [Chain(8)] * 34 + [Chain(8, temperature=2), Chain(9), Chain(8)]
    taken(child, [(chain, draw_row(300, 2, seed)) for seed, chain in enumerate(chains)])


@pytest.mark.parametrize("uniform", [0, 0.3, 0.7, 0.99])
def test_the_random_number_chooses_the_token(child, uniform):
    taken(child, [(Chain(temperature=3), replace(draw_row(300), uniform=uniform))])


_RISING = np.arange(N_LOGIT, dtype=np.float32)
HARD_LOGITS = {
    "all equal": np.zeros(N_LOGIT),
    "ties across slices": _RISING % 1000,
    "rising": _RISING,
    "negative": -1 - _RISING,
    "few are allowed": np.where(_RISING % 2000 == 7, 1, -np.inf),
    "the best are in few threads": 32 * -(_RISING % 256) + _RISING // 256 / 2,
}


@pytest.mark.parametrize("name", HARD_LOGITS)
def test_the_top_k_descend_and_a_tie_goes_to_the_lower_id(child, name):
    row = replace(draw_row(N_LOGIT), logits=HARD_LOGITS[name].astype(np.float32))
    run = child(graphs.run, [(replace(BARE, top_k=128), row)])
    ids, logits = run.ours[0]
    assert run.counts.paths == {PATH: 1}
    assert np.array_equal(ids.view(np.int32), np.argsort(-row.logits, kind="stable")[:128])
    assert np.array_equal(logits, row.logits[ids.view(np.int32)])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_a_token_and_spoil_no_other_sequence(child, value):
    bad, good = replace(draw_row(300), logits=np.full(300, value, np.float32)), draw_row(300)
    run = child(graphs.run, [(Chain(), bad), (Chain(), good)], with_stock=False)
    assert 0 <= choice_of(run.ours[0]).token < 300
    hold_choice(choice_of(run.ours[1]), choose(Chain(), good), BOUND)


@pytest.mark.parametrize("wanted", [("cumsum", "step"), ("sub", "log"), ("fill",), ("add",)], ids=" ".join)
def test_a_node_that_the_caller_wants_is_written(child, wanted):
    """The first step is changed in place. The last two are the biases', which then stay with the host."""
    run = taken(child, [(Chain(), draw_row(300, 2))], wanted=wanted)
    for ours, stock in zip(run.ours[1], run.stock[1], strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-5, equal_nan=False)


def test_a_chain_ends_before_a_node_that_it_does_not_know(child):
    row = draw_row(300)
    run = child(graphs.run, [(BARE, row)], build=graphs.add_with_a_foreign_node)
    assert run.counts.paths == {PATH: 1}
    assert np.array_equal(run.ours[0][1], 2 * np.sort(row.logits)[:-11:-1] ** 2)


def test_a_chain_that_reads_the_one_before_does_not_run_beside_it(child):
    chain, row = replace(BARE, temperature=0.5), draw_row(BARE.top_k)
    run = child(graphs.run, [(chain, row)], build=graphs.add_twice)
    assert run.counts.paths == {PATH: 2}
    assert np.array_equal(run.ours[0][1], 4 * np.sort(row.logits)[::-1])


@pytest.mark.parametrize(
    ("chain", "n_logit", "wanted", "reason"),
    [
        (Chain(129), 300, (), "more than 128"),
        (Chain(128), 64 * 8192 + 1, (), "vocabulary is too large"),
        (Chain(), 300, ("cumsum", "sub", "log"), "too many"),
    ],
)
def test_what_is_left_to_the_host(child, chain, n_logit, wanted, reason):
    run = child(graphs.run, [(chain, draw_row(n_logit))], wanted)
    assert (run.counts.paths, [reason in each for each in run.counts.declined]) == ({}, [True])
    assert [each.tobytes() for each in run.ours[0]] == [each.tobytes() for each in run.stock[0]]


@pytest.mark.parametrize(("setting", "n_logit", "n_taken"), [("auto", 4097, 1), ("auto", 4096, 0), ("off", 4097, 0)])
def test_the_setting(host, setting, n_logit, n_taken):
    run = Child(host, EMULATED, GGML_SSD_SAMPLER=setting)(graphs.run, [(BARE, draw_row(n_logit))])
    assert (sum(run.counts.paths.values()), run.counts.declined) == (n_taken, {})
