"""llama.cpp's own samplers, through its C API."""

import pytest
from host_process import EMULATED, GPU
from llama_chains import Sampler
from tool_runner import MODEL

USUAL = "bias 2 101 3 32 -2 top_k 20 top_p 0.95 min_p 0.01 temp 3 dist 7"
each_variant = pytest.mark.parametrize("variant", [EMULATED.param(), GPU.param()])


@pytest.fixture(scope="module")
def sampler(host, tmp_path_factory):
    """The model is trained. Random ones repeat their rows, and stock leaves the order of equal logits open."""
    return Sampler(host, MODEL, tmp_path_factory.mktemp("chains"))


@each_variant
@pytest.mark.parametrize("op", ["TOP_K", "GET_ROWS", "SOFT_MAX", "CUMSUM", "SUM"])
def test_an_eval_callback_sees_stocks_values(sampler, variant, op):
    draws = sampler.draw(variant, [USUAL] * 2, [(1, 1)] * 3, watched=op)
    assert draws.ours["seen"]
    assert draws.n_taken > 0, draws.declined
    draws.assert_alike()


@each_variant
@pytest.mark.parametrize("op", ["ADD", "STEP", "SCALE"])
def test_a_watched_node_that_lies_over_its_operand_leaves_the_chain_to_the_host(sampler, variant, op):
    draws = sampler.draw(variant, [USUAL] * 2, [(1, 1)] * 3, watched=op)
    assert draws.ours["seen"]
    assert list(draws.declined) == ["its output overlaps the memory of an input"]
    draws.assert_alike()


@each_variant
def test_a_drafts_steps_have_several_outputs_for_each_sequence(sampler, variant):
    steps = [(3, 1), (1, 4), (2, 2), (3, 1), (0, 1), (4, 4)]
    draws = sampler.draw(variant, [USUAL, USUAL.replace("dist 7", "dist 8")], steps)
    assert draws.n_taken >= sum(map(sum, steps))
    assert draws.declined == {}
    draws.assert_alike()


@each_variant
def test_sequences_with_unlike_samplers_share_a_step(sampler, variant):
    chains = [
        USUAL,
        "top_k 10 greedy",
        "penalty 1.3 top_k 40 top_p 0.9 temp 2 dist 1",
        "top_k 40 top_p 0.9 dynatemp 2 dist 2",
        "temp 2 top_k 5 top_p 0.99 dist 3",
        "top_k 1 temp 0 dist 4",
    ]
    draws = sampler.draw(variant, chains, [[1] * len(chains)] * 4)
    assert draws.n_taken >= 4 * len(chains)
    draws.assert_alike()
