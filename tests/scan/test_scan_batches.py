"""Several sequences, ragged batches, ids and rollback snapshots."""

from dataclasses import replace

import numpy as np
import pytest
from scan_harness import Call, Runner, assert_same_bits, exact, small, usual

from ggml_ssd.ops import Device
from ggml_ssd.ops.mamba2.problems import ROW_INPUTS, Ranges, draw

SLOW = Ranges(A=(-0.5, -0.01), state=0.3)


@pytest.mark.parametrize(("n_seq", "n_token"), [(2, 128), (3, 150), (5, 1), (40, 65)])
def test_sequences(runner, n_seq, n_token):
    runner.check(draw(small(n_token, n_seq=n_seq), SLOW))


IDS = {"permuted": (3, 0, 2), "repeated": (1, 1, 1), "negative": (-1, 2, -(2**31))}


@pytest.mark.parametrize("kind", IDS)
def test_ids(runner, kind):
    problem = draw(small(100, n_seq=3), SLOW, ids=IDS[kind], n_slot=4)
    problem.state[[slot for slot in range(4) if slot not in IDS[kind]]] = np.nan
    runner.check(problem)


LENGTHS = {
    "one": (200,),
    "whole-chunks": (128, 256, 128),
    "around-chunks": (63, 65, 1, 127, 129, 33),
    "some-empty": (0, 70, 0, 0, 131, 0),
    "all-empty": (0, 0),
    "many-short": tuple(range(9)) * 8,
    "one-long": (1, 1500, 2),
}


@pytest.mark.parametrize("kind", LENGTHS)
def test_ragged(runner, kind):
    runner.check(draw(small(0), SLOW, lengths=LENGTHS[kind]))


def test_tokens_in_no_sequence(runner):
    runner.check(replace(draw(small(0), SLOW, lengths=(100, 100)), cu_seqlens=np.int32([10, 90, 170])))


def test_wrong_values_that_go_unchecked_stay_within_the_arrays(gpu_runner):
    gpu_runner.check(draw(small(100, n_seq=3), SLOW, ids=(4, 0, 2**31 - 1), n_slot=4))
    gpu_runner.check(replace(draw(small(0), SLOW, lengths=(100, 100)), cu_seqlens=np.int32([-5, 90, 999])))
    gpu_runner.check(draw(small(0, n_snapshot=4), SLOW, lengths=(130, 0, 2, 65)))


@pytest.mark.parametrize(("n_token", "n_snapshot"), [(128, 2), (130, 4), (200, 3), (3, 3), (150, 70), (66, 66)])
def test_snapshots(runner, n_token, n_snapshot):
    runner.check(draw(small(n_token, n_seq=2, n_snapshot=n_snapshot), SLOW, ids=(1, 0)))


def test_snapshots_at_head_dim_80(runner):
    runner.check(draw(usual(257, n_snapshot=4)))


def test_snapshots_of_a_ragged_batch(runner):
    runner.check(draw(small(0, n_snapshot=4), SLOW, lengths=(130, 4, 65, 5), ids=(2, -1, 0, 1), n_slot=3))


def test_order_of_sequences_does_not_matter(runner):
    problem, order = draw(small(150, n_seq=5), SLOW), np.int32([3, 0, 4, 2, 1])
    y, state = runner.run(problem)
    shuffled = replace(problem, ids=order, **{name: getattr(problem, name)[order] for name in ROW_INPUTS})
    assert_same_bits(runner.run(shuffled), (y[order], state[:, order]))


def test_one_prompt_broadcast_over_sequences(runner):
    problem = draw(small(150, n_seq=3), SLOW)
    problem = replace(problem, **{name: getattr(problem, name)[[0, 0, 0]] for name in ROW_INPUTS})
    wanted, call = runner.check(problem), Call(runner, problem)
    views = {}
    for name in ROW_INPUTS:
        values = getattr(problem, name)
        buffer = runner.memory.allocate(values[0].nbytes)
        runner.memory.write(buffer, 0, values[0])
        views[name] = runner.memory.view(buffer, 0, values.shape, values.dtype, (0, *values[0].strides))
    assert_same_bits(call.launch(**views).results(), wanted)


RELAYS = {
    "one": (small(1000, head_dim=64), None),
    "wide-heads": (small(900, head_dim=128, d_state=96), None),
    "several": (small(830, head_dim=64, d_state=128, n_seq=3), None),
    "ragged": (small(0, head_dim=64, d_state=128), (1, 2500, 0, 65, 130, 1400)),
    "segments": (small(10_000, n_head=8, head_dim=64, n_group=8, d_state=128), None),
}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", RELAYS)
def test_relay(kind):
    shape, lengths = RELAYS[kind]
    call = Call(Runner("fused", "fast"), draw(shape, replace(SLOW, A=(-0.05, -0.001)), lengths=lengths))
    if Device.cuda().compute_capability != 90:
        pytest.skip("only Hopper runs relays")
    assert "relay" in call.plan.text
    call.runner.compare(call.launch().results(), exact(call.problem))
