"""Wrong arguments are refused by name, in Python and again in the C API."""

import numpy as np
import pytest
from scan_harness import small

from ggml_ssd import scan
from ggml_ssd.interop import capi
from ggml_ssd.interop.frameworks import NumPy
from ggml_ssd.ops import ArgumentError, Device, UnsupportedError, plan
from ggml_ssd.ops.mamba2.launch import rows
from ggml_ssd.ops.mamba2.problems import draw

PROBLEM = draw(small(20, n_seq=2))
RAGGED = draw(small(0), lengths=(5, 15))


def read_only(array):
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("x", [1.0], "got list"),
        ("x", PROBLEM.x[0], "expected shape"),
        ("x", PROBLEM.x.astype(np.float64), "got float64"),
        ("x", PROBLEM.x.astype(">f4"), "got >f4"),
        ("x", PROBLEM.x[..., ::2], "contiguous"),
        ("x", PROBLEM.x[:, ::-1], "negative stride"),
        ("x", misaligned(PROBLEM.x), "aligned"),
        ("dt", PROBLEM.dt[:, :19], "n_token=20"),
        ("A", np.zeros((4, 64), np.float32), "n_head=4"),
        ("A", -PROBLEM.A, "positive"),
        ("B", None, "got NoneType"),
        ("C", PROBLEM.C[..., :32], "d_state=64"),
        ("state", PROBLEM.state[:1], "1 rows for 2 sequences"),
        ("state", PROBLEM.state.astype(np.float16), "got float16"),
        ("ids", np.int64([0, 1]), "got int64"),
        ("ids", np.int32([0]), "n_seq=2"),
        ("n_snapshot", 0, "got 0"),
        ("n_thread", 0, "got 0"),
        ("path", "quick", "one of auto"),
        ("precision", "exact", "one of fast"),
        ("out", PROBLEM.x, "overlaps x"),
        ("out", read_only(PROBLEM.x.copy()), "read-only"),
        ("out", np.lib.stride_tricks.as_strided(PROBLEM.x.copy(), strides=(0, *PROBLEM.x.strides[1:])), "share memory"),
        ("state_out", PROBLEM.state.copy(), "n_snapshot=1"),
        ("scratch", np.empty(1, np.uint8), "needs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_argument(name, value, cause):
    with pytest.raises(ArgumentError, match=f"^{name}: .*{cause}"):
        scan(**PROBLEM.arguments() | {name: value})


def test_groups_must_divide_heads():
    B = np.zeros((2, 20, 3, 64), np.float32)
    with pytest.raises(ArgumentError, match=r"^B: its 3 groups"):
        scan(**PROBLEM.arguments() | {"B": B, "C": B})


def test_state_is_not_updated_in_place():
    with pytest.raises(ArgumentError, match=r"^state_out: overlaps state"):
        scan(**PROBLEM.arguments() | {"state_out": PROBLEM.state, "n_snapshot": None})


def test_ids_need_a_state():
    with pytest.raises(ArgumentError, match=r"^ids: "):
        scan(**PROBLEM.arguments() | {"state": None, "ids": np.int32([0, 1])})


@pytest.mark.parametrize(("bounds", "cause"), [([0], "at least 2"), ([0, 15, 5], "ascending")])
def test_wrong_cu_seqlens(bounds, cause):
    with pytest.raises(ArgumentError, match=f"^cu_seqlens: .*{cause}"):
        scan(**RAGGED.arguments() | {"cu_seqlens": np.int32(bounds)})


def test_gpu_path_on_cpu_arrays():
    with pytest.raises(UnsupportedError):
        scan(**PROBLEM.arguments(), path="fused")


class CCall:
    """A valid call of the C API, for a test to spoil."""

    def __init__(self):
        self.y, self.state = np.full_like(PROBLEM.x, np.nan), np.full_like(PROBLEM.state, np.nan)
        self.scratch = np.empty(plan(PROBLEM.shape, Device.cpu(1)).scratch_bytes, np.uint8)
        self.params = params = PROBLEM.shape.params()
        arrays = (PROBLEM.x, PROBLEM.dt, PROBLEM.B, PROBLEM.C, self.y)
        params.x, params.dt, params.B, params.C, params.y = (rows(NumPy().layout(each), False) for each in arrays)
        params.A, params.state_out = PROBLEM.A.ctypes.data, self.state.ctypes.data

    def run(self, missing_bytes=0, thread=0):
        size = self.scratch.size - missing_bytes
        capi.library().ggml_ssd_scan_cpu(self.params, self.scratch.ctypes.data, size, thread, 1)


def test_c_api_takes_zero_for_one_snapshot():
    call = CCall()
    call.params.n_snapshot = 0
    call.run()
    y, state = scan(PROBLEM.x, PROBLEM.dt, PROBLEM.A, PROBLEM.B, PROBLEM.C)
    assert np.array_equal(call.y, y)
    assert np.array_equal(call.state, state)


@pytest.mark.parametrize(
    ("field", "value"),
    [("n_head", 0), ("n_group", 3), ("n_token", -1), ("n_snapshot", -1), ("A", None), ("state_out", None)],
)
def test_c_api_names_a_wrong_field(field, value):
    call = CCall()
    setattr(call.params, field, value)
    with pytest.raises(ArgumentError, match=field):
        call.run()
    assert np.isnan(call.y).all()


@pytest.mark.parametrize(("field", "value"), [("data", None), ("data", 2), ("type", 7)])
def test_c_api_names_wrong_rows(field, value):
    call = CCall()
    setattr(call.params.dt, field, value)
    with pytest.raises(ArgumentError, match="dt"):
        call.run()


def test_c_api_needs_the_rows_of_its_state():
    call = CCall()
    call.params.state_in = PROBLEM.state.ctypes.data
    with pytest.raises(ArgumentError, match=r"^state: has 0 rows for 2 sequences"):
        call.run()


def test_c_api_checks_scratch_and_thread():
    with pytest.raises(ArgumentError, match="scratch"):
        CCall().run(missing_bytes=1)
    with pytest.raises(ArgumentError, match="thread"):
        CCall().run(thread=1)
    with pytest.raises(ArgumentError, match="params"):
        capi.library().ggml_ssd_scan_cpu(None, None, 0, 0, 1)
