"""`scan` as users call it: on each library's own arrays, with outputs that it allocates."""

from dataclasses import replace

import numpy as np
import pytest
from scan_harness import exact, small

from ggml_ssd import scan
from ggml_ssd.interop.frameworks import CuPy, NumPy, Torch
from ggml_ssd.ops import ArgumentError
from ggml_ssd.ops.mamba2.bounds import bound
from ggml_ssd.ops.mamba2.problems import ROW_INPUTS, draw
from ggml_ssd.precision.compare import nmse

PROBLEM = draw(small(150, n_seq=2), ids=(1, 0))


def assert_right(framework, result, problem, y_stored_as="float32"):
    wanted = exact(problem)
    assert nmse(framework.download(result.y), wanted.y) <= bound(result.plan.path, stored_as=y_stored_as)
    assert nmse(framework.download(result.state), wanted.state) <= bound(result.plan.path)


class Foreign:
    """An array of a library that offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
        self._array = array


def test_numpy_defaults():
    y, state = scan(PROBLEM.x, PROBLEM.dt, PROBLEM.A, PROBLEM.B, PROBLEM.C)
    wanted = exact(replace(PROBLEM, state=None, ids=None))
    assert (y.dtype, state.dtype) == (np.float32, np.float32)
    assert nmse(y, wanted.y) <= bound("cpu")
    assert nmse(state, wanted.state[0]) <= bound("cpu")


def test_dlpack():
    assert_right(NumPy(), scan(**PROBLEM.arguments(Foreign)), PROBLEM)


def check_torch(framework):
    """BF16 slices of one projection, as a Mamba-2 layer has them."""
    torch = framework.module
    arguments = PROBLEM.arguments(framework.upload)
    assert_right(framework, scan(**arguments), PROBLEM)

    packed = torch.cat([arguments[name].flatten(2) for name in ROW_INPUTS], dim=2).bfloat16()
    parts = packed.split([arguments[name][0, 0].numel() for name in ROW_INPUTS], dim=2)
    views = {name: part.view(arguments[name].shape) for name, part in zip(ROW_INPUTS, parts, strict=True)}
    result = scan(**arguments | views)
    assert (result.y.dtype, result.y.device) == (torch.bfloat16, packed.device)
    rounded = replace(PROBLEM, **{name: framework.download(view) for name, view in views.items()})
    assert_right(framework, result, rounded, "bfloat16")

    with pytest.raises(ArgumentError, match=r"^A: .*backward"):
        scan(**arguments | {"A": arguments["A"].clone().requires_grad_()})


def test_torch_on_the_cpu():
    check_torch(Torch())


@pytest.mark.gpu
def test_torch_on_the_gpu():
    framework = Torch(0)
    torch = framework.module
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    check_torch(framework)

    arguments, later = PROBLEM.arguments(framework.upload), replace(PROBLEM, x=-2 * PROBLEM.x)
    for path in ("fused", "gemm"):
        arguments["x"].copy_(torch.from_numpy(PROBLEM.x))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = scan(**arguments, path=path)
        arguments["x"].copy_(torch.from_numpy(later.x))
        graph.replay()
        assert_right(framework, result, later)


@pytest.mark.gpu
def test_cupy():
    framework = CuPy(0)
    arguments = PROBLEM.arguments(framework.upload)
    result = scan(**arguments)
    assert result.plan.path == "fused"
    assert_right(framework, result, PROBLEM)
    assert_right(framework, scan(**arguments | {"x": Foreign(arguments["x"])}), PROBLEM)
    with pytest.raises(ArgumentError, match=r"^dt: is on cpu, but x is on cuda:0"):
        scan(**arguments | {"dt": PROBLEM.dt})
