"""With few heads a plan gives each block 16 channels. Only a full GPU runs the wider blocks, and wgmma."""

import re

import numpy as np
import pytest
from scan_harness import FUSED_D_STATES, Call, Placement, Runner, exact, full

from ggml_ssd.ops import Device, Shape, plan
from ggml_ssd.ops.mamba2.problems import ROW_INPUTS, VALUE_RANGES, draw
from ggml_ssd.ops.mamba2.reference import Outputs

HEADS = slice(None, None, -9)
each_engine = pytest.mark.parametrize("head_dim", [64, 80])


def check(runner, problem, **settings):
    """The reference is slow, so it covers some heads. The others must at least be written."""
    y, state = runner.run(problem, **settings)
    runner.compare(Outputs(y[..., HEADS, :], state[:, :, HEADS]), exact(problem.heads(HEADS)))
    assert np.isfinite(y).all()
    assert np.isfinite(state).all()


def test_these_shapes_reach_the_wide_blocks_of_an_h100():
    texts = (plan(full(200, head_dim=head_dim), Device(90, 132, 227 << 10)).text for head_dim in (32, 48, 64, 80))
    forms = [re.search(r"(\d+) channels, ([\w.]+)", text).groups() for text in texts]
    assert [int(width) for width, _ in forms] == [32, 48, 64, 80]
    assert {engine for _, engine in forms} == {"mma.sync", "wgmma"}


@pytest.mark.parametrize("d_state", FUSED_D_STATES)
@pytest.mark.parametrize("head_dim", [32, 48, 64, 80])
def test_sizes(gpu_runner, head_dim, d_state):
    shape = full(200, head_dim=head_dim, d_state=d_state)
    if not gpu_runner.covers(shape):
        pytest.skip("this path has no such kernel")
    check(gpu_runner, VALUE_RANGES["slow-decay"](shape))


@each_engine
@pytest.mark.parametrize("values", VALUE_RANGES)
def test_hard_inputs(gpu_runner, values, head_dim):
    check(gpu_runner, VALUE_RANGES[values](full(400, head_dim=head_dim)))


@pytest.mark.parametrize("values", ["slow-decay", "spikes"])
@pytest.mark.parametrize(("n_head", "head_dim", "n_token"), [(16, 80, 1100), (80, 64, 2500), (96, 80, 700)])
def test_prepared_beside_the_scan(gpu_runner, n_head, head_dim, n_token, values):
    shape = Shape(n_head, head_dim, 8, 128, n_token)
    assert "prepared on" in plan(shape, Device(90, 132, 227 << 10)).text
    check(gpu_runner, VALUE_RANGES[values](shape))


@each_engine
def test_ragged_batch_with_snapshots(gpu_runner, head_dim):
    problem = draw(full(0, head_dim=head_dim, n_snapshot=3), lengths=(65, 0, 1, 130), ids=(2, 0, -1, 2), n_slot=3)
    check(gpu_runner, problem)


@each_engine
def test_unaligned_rows(gpu_runner, head_dim):
    placements = dict.fromkeys((*ROW_INPUTS, "out"), Placement(offset=1, token_gap=3, seq_gap=1))
    check(gpu_runner, draw(full(129, head_dim=head_dim, n_seq=2)), placements=placements)


@pytest.fixture
def on_hopper():
    if Device.cuda().compute_capability != 90:
        pytest.skip("only Hopper moves x and y by TMA")
    return Runner("fused", "fast")


@pytest.mark.gpu
@pytest.mark.parametrize("n_token", [2, 63, 64, 65, 330])
@pytest.mark.parametrize(
    ("placement", "is_by_tma"),
    [
        (Placement(), True),
        (Placement(offset=4, token_gap=4, seq_gap=8), True),
        (Placement(token_major=True), True),
        (Placement(token_gap=2), False),
    ],
    ids=["dense", "gaps", "token-major", "8-byte"],
)
def test_tma_keeps_to_each_sequence(on_hopper, placement, is_by_tma, n_token):
    problem = draw(full(n_token, n_head=40, n_seq=3))
    call = Call(on_hopper, problem, dict.fromkeys(("x", "out"), placement)).launch()
    assert ("x and y by TMA" in call.plan.text) == is_by_tma
    on_hopper.compare(call.results(), exact(problem))


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1], ids=["sequences", "tokens"])
def test_a_broadcast_x_is_left_to_the_lanes(on_hopper, axis):
    problem = draw(full(70, n_head=8, n_seq=2))
    problem.x[...] = problem.x.take([0], axis)
    call = Call(on_hopper, problem)
    x = call.inputs["x"].array
    call.launch(x=on_hopper.memory.cupy.broadcast_to(x[:, :1] if axis else x[:1], x.shape))
    assert "x and y by TMA" not in call.plan.text
    on_hopper.compare(call.results(), exact(problem))
