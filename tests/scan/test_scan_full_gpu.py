"""With few heads a plan gives each block 16 channels. Only a full GPU runs the wider blocks, and wgmma."""

import re

import numpy as np
import pytest
from scan_harness import FUSED_D_STATES, Placement, exact, full

from ggml_ssd.ops import Device, Shape, plan
from ggml_ssd.precision.problems import ROW_INPUTS, VALUE_RANGES, draw
from ggml_ssd.precision.reference import Outputs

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
