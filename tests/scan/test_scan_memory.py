"""Strided and unaligned views, and 16-bit types. The harness adds guard bands and poison to every test."""

from dataclasses import replace

import pytest
from scan_harness import Placement, dtype_named, small, usual

from ggml_ssd.ops.mamba2.problems import ROW_INPUTS, Ranges, draw

ROWS = (*ROW_INPUTS, "out")
UNALIGNED = Placement(offset=1, token_gap=3, seq_gap=1)
VIEWS = {
    "strided": Placement(offset=64, token_gap=512, seq_gap=1024),
    "token-major": Placement(token_major=True),
    "odd-start": Placement(offset=1),
    "odd-token-stride": Placement(token_gap=1),
    "odd-seq-stride": Placement(seq_gap=1),
    "8-byte": Placement(offset=2, token_gap=2),
}


@pytest.mark.parametrize("view", VIEWS)
def test_view(runner, view):
    runner.check(draw(usual(140, n_head=4, n_seq=2)), placements=dict.fromkeys(ROWS, VIEWS[view]))


@pytest.mark.parametrize("name", [*ROWS, "A", "state", "state_out", "scratch"])
def test_one_unaligned_array(runner, name):
    runner.check(draw(small(140, n_seq=2, n_snapshot=2)), placements={name: UNALIGNED})


def test_unaligned_ragged_batch(runner):
    runner.check(draw(small(0), lengths=(65, 0, 131)), placements=dict.fromkeys(ROWS, UNALIGNED))


def stored_as(problem, dtypes):
    """The reference sees the inputs as they are after rounding."""
    inputs = {name: getattr(problem, name).astype(dtype_named(dtypes[name])) for name in ROW_INPUTS}
    return replace(problem, **{name: values.astype("float32") for name, values in inputs.items()})


@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
@pytest.mark.parametrize(
    "types",
    [
        ("float16",) * 5,
        ("bfloat16",) * 5,
        ("bfloat16",) * 4 + ("float32",),
        ("float16", "float32", "bfloat16", "float16", "float32"),
        ("float32", "bfloat16", "float16", "float32", "bfloat16"),
    ],
    ids=["f16", "bf16", "bf16-to-f32", "mixed", "mixed-to-bf16"],
)
def test_types(runner, types, aligned):
    dtypes = dict(zip(ROWS, types, strict=True))
    problem = stored_as(draw(usual(150, n_head=4, n_seq=2, n_snapshot=2)), dtypes)
    runner.check(problem, dtypes=dtypes, placements={} if aligned else dict.fromkeys(ROWS, UNALIGNED))


def test_bf16_beyond_the_range_of_f16(runner):
    dtypes = dict.fromkeys(ROWS, "bfloat16")
    runner.check(stored_as(draw(small(150), Ranges(x=1e9, B=1e-9, C=1e7)), dtypes), dtypes=dtypes)
