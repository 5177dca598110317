"""One term of the chunked form at a time, then lengths and shapes. When a kernel breaks, read these failures first."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from scan_harness import FUSED_D_STATES, exact, small, usual

from ggml_ssd.ops import Shape, UnsupportedError
from ggml_ssd.ops.mamba2.problems import MODELS, Ranges, draw
from ggml_ssd.ops.mamba2.reference import Outputs

SLOW = Ranges(A=(-0.5, -0.01), state=0.3)  # the first state and every token all still count at the end


def test_term_first_state_alone(runner):
    runner.check(draw(usual(runner.chunk), replace(SLOW, x=0)))


def test_term_one_chunk_alone(runner):
    runner.check(replace(draw(usual(runner.chunk), SLOW), state=None))


def test_term_diagonal_alone(runner):
    runner.check(draw(usual(256), Ranges(A=(-1e4, -1e4), dt=(0, 1))))


def test_term_carry_without_decay(runner):
    runner.check(replace(draw(usual(256), Ranges(A=(0, 0))), state=None))


def test_usual(runner):
    runner.check(draw(usual()))


@pytest.mark.parametrize("n_token", [0, 1, 2, 15, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 257, 1000, 2049])
def test_length(runner, n_token):
    runner.check(draw(small(n_token), SLOW))


@pytest.mark.parametrize("n_token", [8192, 8193, 20011])
def test_long(runner, n_token):
    runner.check(draw(small(n_token, n_head=2, n_group=1), replace(SLOW, A=(-0.05, -0.001))))


def refused_unless_covered(runner, problem):
    return contextlib.nullcontext() if runner.covers(problem.shape) else pytest.raises(UnsupportedError)


@pytest.mark.parametrize("d_state", FUSED_D_STATES)
@pytest.mark.parametrize("head_dim", [16, 32, 64, 80, 112, 128, 256])
def test_tile_sizes(runner, head_dim, d_state):
    problem = draw(small(150, head_dim=head_dim, d_state=d_state), SLOW)
    with refused_unless_covered(runner, problem):
        runner.check(problem)


@pytest.mark.parametrize(
    ("head_dim", "d_state"), [(1, 128), (7, 3), (8, 16), (24, 128), (33, 65), (64, 1), (64, 16), (80, 100), (200, 512)]
)
def test_odd_sizes(runner, head_dim, d_state):
    problem = draw(small(150, n_head=6, head_dim=head_dim, d_state=d_state), Ranges(state=0.3))
    with refused_unless_covered(runner, problem):
        runner.check(problem)


@pytest.mark.parametrize(("n_head", "n_group"), [(1, 1), (3, 3), (7, 1), (15, 5), (300, 2)])
def test_heads_and_groups(runner, n_head, n_group):
    runner.check(draw(small(140, n_head=n_head, n_group=n_group, head_dim=32), SLOW))


def check_some_heads(runner, problem, heads):
    """The reference is slow, so it covers some heads. The others must at least be written."""
    y, state = runner.run(problem)
    runner.compare(
        Outputs(y[:, :, heads], state[:, :, heads]), exact(problem.heads(heads)), note=f" | of the heads {heads}"
    )
    assert np.isfinite(y).all()
    assert np.isfinite(state).all()


@pytest.mark.parametrize("model", MODELS)
def test_model(runner, model):
    problem = draw(Shape(*MODELS[model], n_token=200), SLOW)
    with refused_unless_covered(runner, problem):
        check_some_heads(runner, problem, slice(-1, None, -7))


@pytest.mark.parametrize(("model", "n_token"), [("nano-9b", 1100), ("mamba2-2.7b", 2048), ("mamba2-130m", 4100)])
def test_model_with_a_long_ubatch(runner, model, n_token):
    """Here a plan may cut the sequence, or work through it in several passes."""
    check_some_heads(runner, draw(Shape(*MODELS[model], n_token=n_token), SLOW), slice(-1, None, -23))
