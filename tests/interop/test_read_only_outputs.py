"""No op writes an array whose owner calls it read-only, in whichever way it says so, and whoever leads the call."""

import numpy as np
import pytest
import torch

from ggml_ssd.ops import ArgumentError, AttentionShape, Shape, decode_attention, index_pages, scan
from ggml_ssd.ops.attention.problems import draw_attention
from ggml_ssd.ops.indexer.reference import draw_index_problem
from ggml_ssd.ops.mamba2.problems import draw

SCAN = draw(Shape(2, 16, 1, 16, n_token=8))
SCAN_OUTPUTS = {
    "out": (SCAN.x.shape, "float32"),
    "state_out": ((1, *SCAN.state.shape), "float32"),
    "scratch": ((1 << 20,), "uint8"),
}
UNWRITTEN = 7


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def frozen(array):
    view = array.view()
    view.flags.writeable = False
    return view


def with_interface(name, read_only=True):
    """As JAX's arrays, whose DLPack capsules have no flag."""

    def wrap(array):
        foreign = OnlyDLPack(array)
        setattr(foreign, name, array.__array_interface__ | {"data": (array.ctypes.data, read_only)})
        return foreign

    return wrap


def with_read_only_buffer(array):
    class Buffered(bytes):
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    return Buffered()


READ_ONLY = {
    "numpy": frozen,
    "dlpack": lambda array: OnlyDLPack(frozen(array)),
    "array-interface": with_interface("__array_interface__"),
    "cuda-array-interface": with_interface("__cuda_array_interface__"),
    "buffer": with_read_only_buffer,
}
each_way = pytest.mark.parametrize("way", READ_ONLY)
each_leader = pytest.mark.parametrize("lead", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def assert_refused(op, arguments, name, array, way):
    array[...] = UNWRITTEN
    with pytest.raises(ArgumentError, match=f"^{name}: is read-only"):
        op(**arguments, **{name: READ_ONLY[way](array)})
    assert (array == UNWRITTEN).all()


@each_leader
@each_way
@pytest.mark.parametrize("name", SCAN_OUTPUTS)
def test_the_scan(lead, way, name):
    assert_refused(scan, SCAN.arguments(lead), name, np.empty(*SCAN_OUTPUTS[name]), way)


@each_way
@pytest.mark.parametrize("name", ["out", "scratch"])
def test_attention(emulated_target, way, name):
    problem = draw_attention(AttentionShape(4, 1, 16))
    array = emulated_target.framework.empty(*(problem.q.shape, "float32") if name == "out" else SCAN_OUTPUTS[name])
    assert_refused(decode_attention, problem.arguments(emulated_target.upload), name, array, way)


@each_way
@pytest.mark.parametrize("name", ["out", "scores", "scratch"])
def test_the_indexer(emulated_target, way, name):
    problem = draw_index_problem([2], [129], 1, "float16")
    outputs = SCAN_OUTPUTS | {"out": ((2, 1, 16), "int32"), "scores": ((1, 2, 2), "float32")}
    array = emulated_target.framework.empty(*outputs[name])
    assert_refused(index_pages, problem.arguments(emulated_target.upload), name, array, way)


@each_leader
@pytest.mark.parametrize("wrap", [OnlyDLPack, with_interface("__array_interface__", False)], ids=["dlpack", "both"])
def test_inputs_may_be_read_only_and_other_outputs_are_written(lead, wrap):
    out = np.full_like(SCAN.x, np.nan)
    scan(**SCAN.arguments(lambda array: OnlyDLPack(frozen(array))) | {"x": lead(SCAN.x)}, out=wrap(out))
    assert np.array_equal(out, scan(**SCAN.arguments()).y)


def test_an_exporter_from_before_dlpack_had_flags():
    class Older:
        def __dlpack__(self, stream=None):
            return out.__dlpack__(stream=stream)

        def __dlpack_device__(self):
            return out.__dlpack_device__()

    out = np.full_like(SCAN.x, np.nan)
    scan(**SCAN.arguments(torch.from_numpy), out=Older())
    assert np.array_equal(out, scan(**SCAN.arguments()).y)
