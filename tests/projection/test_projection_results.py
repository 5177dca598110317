"""One product, for each type of weights on each path, against float64 and beside stock."""

import math

import projection_graphs as graphs
import pytest
from projection_harness import ProjectionChild, each, refuse

from ggml_ssd.ops.linear.spec import COMMON_TYPES
from ggml_ssd.precision.products import beside_stock
from ggml_ssd.weight_types import BF16, F8_E4M3, FP8_PATHS, WEIGHT_TYPES, find_weight_type

Q4_0, Q4_K, Q6_K, F16 = map(find_weight_type, ("q4_0", "q4_K", "q6_K", "f16"))

# fp8-scalar is held to the bits of fp8-mma.
GPU_PAIRS = [(path, kind) for kind in WEIGHT_TYPES for path in kind.paths if path != "fp8-scalar"]
COMMON_PAIRS = [(path, kind) for path, kind in GPU_PAIRS if kind in COMMON_TYPES]
each_encoding = each(
    ("cpu", BF16),
    ("wgmma", Q4_K),
    ("int8", Q4_K),
    ("cublas", Q6_K),
    ("cublas", F16),
    ("cublas", BF16),
    ("fp8-cublas", F8_E4M3),
    ("fp8-cublas", Q4_0),
    ("fp8-mma", F8_E4M3),
    ("fp8-mma", Q4_K),
)

# Rows, columns and tokens. Tiles have 256 rows, and steps 128 columns.
RAGGED = {
    "9-tokens": (260, 1056, 9),
    "129-tokens": (516, 288, 129),
    "300-tokens": (1004, 832, 300),
    "513-tokens": (780, 2144, 513),
    "one-block": (132, 32, 64),
}
LARGE = {
    "prefill": (2048, 4096, 512),
    "shared-tiles": (132, 16416, 129),
    "longest-rows": (260, 32768, 40),
    "more-tiles-than-sms": (9220, 544, 900),
}
SHAPES = RAGGED | LARGE
SCRATCH_LIMIT = 256e6


def fit(shape, setting, kind):
    """The next sizes that the type allows. cuBLAS's FP8, which stock uses too, needs rows in multiples of 16."""
    n_row, n_column, n_token = SHAPES[shape]
    row_unit = 16 if setting == "fp8-cublas" or kind == F8_E4M3 else 4
    return n_row + -n_row % row_unit, n_column + -n_column % kind.column_unit, n_token


def scatter(n_activation):
    """Stock rounds the activations of unquantized weights as finely as we do, so the two errors are samples of the
    same one. This is four standard deviations of their ratio."""
    return 20 / math.sqrt(n_activation)


@pytest.mark.parametrize("shape", RAGGED)
@each(*COMMON_PAIRS, *(("cpu", kind) for kind in WEIGHT_TYPES))
def test_ragged_edges(child, setting, kind, shape):
    check_beside_stock(child, setting, kind, shape)


@pytest.mark.parametrize("shape", ["one-block", "513-tokens"])
@each(*(pair for pair in GPU_PAIRS if pair not in COMMON_PAIRS))
def test_the_other_types(child, setting, kind, shape):
    check_beside_stock(child, setting, kind, shape)


@pytest.mark.parametrize("shape", LARGE)
@each(*COMMON_PAIRS)
def test_large_products(child, setting, kind, shape, measured):
    run = check_beside_stock(child, setting, kind, shape)
    if shape == "prefill":
        measured(f"NMSE {run.nmse:.1e}" + (f", stock {run.stock_nmse:.1e}" if run.stock_nmse else ""))


def check_beside_stock(child, setting, kind, shape):
    """FP8 for other weights is the user's choice of less precision, so it has only its bound to keep."""
    n_row, n_column, n_token = fit(shape, setting, kind)
    is_default = setting not in FP8_PATHS or kind == F8_E4M3
    run = child.check(graphs.one_product, kind, n_row, n_column, n_token, with_stock=is_default)
    if is_default:
        assert run.nmse <= run.stock_nmse * (
            beside_stock(setting) if kind.is_quantized else 1 + scatter(n_column * n_token)
        )
    return run


@each(("fp8-mma", F8_E4M3), ("fp8-mma", Q6_K))
@pytest.mark.parametrize("shape", SHAPES)
def test_ldmatrix_gives_the_bits_of_scalar_loads(host, child, setting, kind, shape):
    n_row, (_, n_column, n_token) = SHAPES[shape][0], fit(shape, setting, kind)
    scalar = ProjectionChild(host, "fp8-scalar")
    runs = [each.check(graphs.one_product, kind, n_row, n_column, n_token) for each in (child, scalar)]
    assert runs[0].digests == runs[1].digests


@each(("fp8-cublas", F8_E4M3))
def test_our_kernel_takes_the_rows_that_cublas_cannot(child, kind):
    run = child.run(graphs.one_product, kind, 260, 512, 100)
    assert run.counts.paths == {"fp8-mma": 1}
    refuse(run.fault)


@pytest.mark.parametrize("exponent", [-30, -12, -5, 5, 12, 30])
@each_encoding
def test_any_magnitude(child, kind, exponent):
    child.check(graphs.magnitudes, kind, [exponent] * 20)


@each_encoding
def test_each_token_keeps_its_precision_beside_far_larger_ones(child, kind):
    exponents = [sign * exponent for exponent in range(31) for sign in (1, -1)]
    child.check(graphs.magnitudes, kind, exponents, by_token=True)


@each_encoding
def test_tokens_of_zeros_give_zeros(child, kind):
    child.check(graphs.zero_tokens, kind, by_token=True)


@pytest.mark.parametrize("build", [graphs.sequences, graphs.strided])
@each_encoding
def test_layouts_of_activations(child, kind, build):
    child.check(build, kind)


@pytest.mark.parametrize("shape", ["513-tokens", "shared-tiles"])
@each_encoding
def test_runs_repeat_bit_for_bit(child, setting, kind, shape):
    run = child.check(graphs.one_product, kind, *fit(shape, setting, kind), n_repeat=20 if child.on_gpu else 2)
    assert len(set(run.digests)) == 1


# 32768 columns: 2100 tokens in F16, 3600 in int8 or 4200 in FP8 are more than a slab, and so are 3000 and 6000
# converted rows.
SLABS = {
    "cpu": (80, 512, 50),
    "wgmma": (528, 32768, 2100),
    "int8": (528, 32768, 3600),
    "cublas": (3008, 32768, 2100),
    "fp8-cublas": (6000, 32768, 4200),
    "fp8-mma": (528, 32768, 4200),
}


@each(("cpu", Q4_K), ("wgmma", Q6_K), ("int8", Q4_K), ("cublas", Q4_K), ("fp8-cublas", Q4_K), ("fp8-mma", F8_E4M3))
def test_several_slabs(child, setting, kind):
    run = child.check(graphs.slabs, kind, *SLABS[setting])
    assert run.scratch_bytes < SCRATCH_LIMIT


@pytest.mark.parametrize("heights", [(1024, 32, 32), (512, 512)], ids=["after-a-wide-one", "alone"])
@each(("wgmma", Q4_K))
def test_narrow_products_run_side_by_side(child, kind, heights):
    """Only a GPU overlaps them, and both then have partials in scratch."""
    run = child.check(graphs.products_of_one_input, kind, 2048, 300, *heights, n_product=len(heights), n_repeat=20)
    assert (run.n_beside, len(set(run.digests))) == (1, 1)
