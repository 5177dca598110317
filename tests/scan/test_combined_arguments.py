"""The signature of `mamba_chunk_scan_combined`, what it refuses, and that only it needs PyTorch."""

import inspect
import math
import subprocess
import sys

import pytest
import torch
from combined_harness import assert_right, draw_arguments, packed

from ggml_ssd import mamba_chunk_scan_combined
from ggml_ssd.interop.frameworks import Torch
from ggml_ssd.ops import ArgumentError, UnsupportedError

PACKED = draw_arguments("cpu", batch=1) | packed("cpu", [30, 40])


def test_the_signature_is_mamba_ssms():
    parameters = inspect.signature(mamba_chunk_scan_combined).parameters.values()
    assert {each.kind for each in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    assert [(each.name, each.default) for each in parameters] == [
        *((name, inspect.Parameter.empty) for name in ("x", "dt", "A", "B", "C", "chunk_size")),
        *((name, None) for name in ("D", "z", "dt_bias", "initial_states", "seq_idx", "cu_seqlens")),
        ("dt_softplus", False),
        ("dt_limit", (0, math.inf)),
        ("return_final_states", False),
        ("return_varlen_states", False),
        ("state_dtype", None),
    ]


@pytest.mark.parametrize("name", [name for name, each in PACKED.items() if torch.is_tensor(each)])
def test_a_wrong_tensor_is_named(name):
    tensor = PACKED[name]
    faults = {
        "expected a PyTorch tensor, got ndarray": tensor.numpy(),
        "got torch.float64": tensor.double(),
        "expected shape": tensor[None, None],
    }
    if name != "x":
        faults["is on meta, but x is on cpu"] = tensor.to("meta")
    for cause, wrong in faults.items():
        with pytest.raises(ArgumentError, match=f"^{name}: .*{cause}"):
            mamba_chunk_scan_combined(**PACKED | {name: wrong})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"D": torch.ones(1)}, r"D: expected shape \[n_head=4\], got \[1\]"),
        ({"D": torch.ones(4, 1)}, r"D: expected shape \[n_head=4, head_dim=16\]"),
        ({"z": PACKED["z"][:, :1]}, "z: expected shape"),
        ({"dt_bias": torch.ones(1)}, "dt_bias: expected shape"),
        ({"initial_states": torch.ones(2, 4, 16, 64)}, r"initial_states: expected shape \[batch=1,"),
        (dict.fromkeys("BC", torch.ones(1, 70, 3, 64)), "B: its 3 groups do not divide"),
        ({"A": torch.ones(4)}, "A: has a positive entry"),
        ({"x": PACKED["x"][:0]}, "x: the batch is empty"),
        ({"state_dtype": torch.int32}, "state_dtype: expected"),
        ({"dt_limit": 0.1}, "dt_limit: expected"),
        ({"dt_limit": (0, 1, 2)}, "dt_limit: expected"),
        ({"dt_limit": (2, 1)}, "dt_limit: expected"),
        ({"dt_limit": (0, math.nan)}, "dt_limit: expected"),
        ({"dt_limit": (-2, -1)}, "dt_limit: .*negative step"),
        ({"dt_limit": (-1, 1), "dt_softplus": False}, "dt_limit: .*negative step"),
        ({"cu_seqlens": None}, "cu_seqlens: is needed"),
        ({"cu_seqlens": torch.tensor([0])}, "cu_seqlens: expected at least 2"),
        ({"cu_seqlens": torch.tensor([1, 30, 70])}, "cu_seqlens: must ascend from 0 to the 70"),
        ({"cu_seqlens": torch.tensor([0, 30, 69])}, "cu_seqlens: must ascend"),
        ({"cu_seqlens": torch.tensor([0, 2**32 + 30, 70])}, "cu_seqlens: must ascend"),
        ({"cu_seqlens": torch.tensor([0, 31, 70])}, "cu_seqlens: .*where seq_idx changes"),
        (draw_arguments("cpu") | {"seq_idx": None}, "x: return_varlen_states needs a batch of 1"),
    ],
)
def test_what_is_refused(change, message):
    with pytest.raises(ArgumentError, match=f"^{message}"):
        mamba_chunk_scan_combined(**PACKED | change)


def test_during_a_capture_seq_idx_needs_cu_seqlens(monkeypatch):
    monkeypatch.setattr(Torch, "capturing", lambda self: True)
    arguments = PACKED | {"return_varlen_states": False}
    assert_right(mamba_chunk_scan_combined(**arguments), arguments)
    with pytest.raises(UnsupportedError, match=r"^seq_idx: .*CUDA graph.*pass cu_seqlens"):
        mamba_chunk_scan_combined(**arguments | {"cu_seqlens": None})


def test_nothing_else_needs_pytorch():
    program = """
import sys
from ggml_ssd import *
from ggml_ssd.ops import *
print("torch" in sys.modules)
sys.modules["torch"] = None
from ggml_ssd import mamba_chunk_scan_combined
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "False\n"
    assert done.stderr.endswith("mamba_chunk_scan_combined needs PyTorch; it is the extra ggml-ssd[torch]\n")
