"""What nvcc has made of the kernels."""

import re
import subprocess
from importlib import metadata
from itertools import pairwise

import pytest

from ggml_ssd import library


def dump(*options, code):
    if not any(name.startswith(code) for name in library.describe()["cuda"]["architectures"]):
        pytest.skip(f"the library has no code for any {code}NN")
    (cuobjdump,) = (path for path in metadata.files("nvidia-cuda-cuobjdump") if path.name == "cuobjdump")
    command = [cuobjdump.locate(), *options, library.library_path()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_no_kernel_calls_into_the_driver():
    """Such a call makes the driver set aside a stack for every thread that the card can hold: gigabytes."""
    symbols = dump("--dump-elf-symbols", code="sm_")
    assert "advance_kernel" in symbols
    assert set(re.findall(r"__cuda_syscall\w*", symbols)) == set()


def test_a_stage_that_tma_will_overwrite_is_released_behind_a_proxy_fence():
    """In a kernel with TMA, no arrival at a barrier follows an ldmatrix with no fence between them."""
    ptx = dump("--dump-ptx", code="compute_")
    kernels = [text for text in ptx.split(".entry ")[1:] if "cp.async.bulk" in text]
    if not kernels:
        pytest.skip("the library has no PTX with TMA")
    steps = {text.partition("(")[0]: re.findall(r"ldmatrix|fence\.proxy|mbarrier\.arrive", text) for text in kernels}
    assert any("ldmatrix" in each for each in steps.values())
    assert [name for name, each in steps.items() if ("ldmatrix", "mbarrier.arrive") in pairwise(each)] == []
