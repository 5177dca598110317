"""The reference, the error measure, and the model of rounding from which the bounds come."""

import math
from dataclasses import replace

import numpy as np
import pytest

from ggml_ssd.ops import Shape
from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.ops.mamba2.emulation import FORMATS, emulate
from ggml_ssd.ops.mamba2.problems import VALUE_RANGES, Ranges, draw
from ggml_ssd.ops.mamba2.reference import Y_AXES, reference
from ggml_ssd.precision.compare import mismatch, nmse
from ggml_ssd.precision.formats import Format
from ggml_ssd.precision.roundings import MANTISSA_BITS, round_mantissa, rounding

SHAPE = Shape(n_head=4, head_dim=48, n_group=2, d_state=64, n_token=300)


def errors(problem, form):
    return [nmse(actual, exact) for actual, exact in zip(emulate(problem, form), reference(problem), strict=True)]


def test_reference_against_scalar_arithmetic():
    problem = draw(Shape(4, 2, 2, 3, n_token=5, n_seq=2, n_snapshot=3), Ranges(A=(-1, -0.1), dt=(-1, 1)), ids=(1, 0))
    y, snapshots = np.zeros(problem.x.shape), np.zeros((3, 2, 4, 2, 3))
    for seq, head, channel, column in np.ndindex(2, 4, 2, 3):
        state = float(problem.state[1 - seq, head, channel, column])
        for t in range(5):
            step = math.log1p(math.exp(problem.dt[seq, t, head]))
            B, C = (float(rows[seq, t, head // 2, column]) for rows in (problem.B, problem.C))
            state = math.exp(step * float(problem.A[head])) * state + step * float(problem.x[seq, t, head, channel]) * B
            y[seq, t, head, channel] += state * C
            if t >= 2:
                snapshots[4 - t, seq, head, channel, column] = state
    np.testing.assert_allclose(reference(problem).y, y, rtol=1e-12)
    np.testing.assert_allclose(reference(problem).state, snapshots, rtol=1e-12)


def test_chunked_form_is_exact_with_no_rounding():
    problem = draw(SHAPE, lengths=(130, 0, 70), ids=(1, 1, 5))
    assert max(errors(problem, Format(lambda values: values))) < rounding(MANTISSA_BITS["float32"])


def test_bounds_are_the_documented_ones():
    assert (bounds.FAST, bounds.STRICT, bounds.operand_bound("bfloat16")) == (2e-7, 1e-10, 2e-5)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_one_rounding(name):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.float16
    values = (2 ** np.random.default_rng(0).uniform(-8, 8, 200_000)).astype(np.float32).astype(np.float64)
    bits = MANTISSA_BITS[name]
    assert np.array_equal(round_mantissa(values, bits), values.astype(dtype).astype(np.float64))
    assert np.mean((round_mantissa(values, bits) / values - 1) ** 2) == pytest.approx(rounding(bits), rel=0.02)


@pytest.mark.parametrize(("name", "bits"), [("f16", 10), ("tf32", 10), ("bf16", 7)])
def test_roundings_add_up(name, bits):
    """With no decay, nearly all of y comes through the state: four roundings, of which the state has two."""
    y, state = errors(replace(draw(replace(SHAPE, n_token=2048), Ranges(A=(0, 0))), state=None), FORMATS[name])
    assert y == pytest.approx(bounds.Y_ROUNDINGS * rounding(bits), rel=0.1)
    assert state == pytest.approx(2 * rounding(bits), rel=0.1)


@pytest.mark.parametrize("values", VALUE_RANGES)
def test_scaled_formats_keep_their_bounds(values):
    problem = VALUE_RANGES[values](SHAPE)
    assert max(errors(problem, FORMATS["f16"])) <= bounds.FAST
    assert max(errors(problem, FORMATS["f16-split"])) <= bounds.STRICT


@pytest.mark.parametrize("values", ["large-x", "small-x", "large-BC"])
def test_unscaled_f16_does_not(values):
    assert max(errors(VALUE_RANGES[values](SHAPE), FORMATS["f16-unscaled"])) > bounds.operand_bound("bfloat16")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_never_passes(value):
    exact = np.ones((3, 2, 2))
    actual = exact.copy()
    actual[1, 0, 1] = value
    assert nmse(actual, exact) == math.inf
    assert "1 not finite" in mismatch("y", actual, exact, 1e30, Y_AXES)


def test_zero_is_matched_by_zero_alone():
    assert nmse(np.zeros(3), np.zeros(3)) == 0
    assert nmse(np.full(3, 1e-30), np.zeros(3)) == math.inf


def test_mismatch_locates_a_bad_tile():
    exact = np.ones((1, 200, 4, 80))
    actual = exact.copy()
    actual[:, 64:128, [0, 2], 64:] = 0.5
    assert "in token[64-127/200] head[0,2/4] channel[64-79/80], worst (0, 64, 0, 64) 0.5 for 1" in mismatch(
        "y", actual, exact, bounds.FAST, Y_AXES
    )


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.scaled])
@pytest.mark.parametrize("exponent", [-1074, -1065, -1040, 0, 1000])
def test_a_scaled_format_keeps_a_row_of_any_size(name, exponent):
    """A long decay leaves rows among float64's subnormal numbers."""
    rows = np.ldexp([[1.0, -3.0, 0.0]], exponent)
    np.testing.assert_array_equal(FORMATS[name].operand(rows), rows)
