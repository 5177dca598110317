"""The BF16 kernel that applies dt_bias, D and z itself."""

import itertools

import pytest
import torch
from combined_harness import OPTIONAL, assert_right, draw_arguments, packed

from ggml_ssd import mamba_chunk_scan_combined
from ggml_ssd.ops import UnsupportedError
from ggml_ssd.ops.mamba2 import torch_op
from ggml_ssd.ops.mamba2.launch import Gate, scan


@pytest.fixture
def gates(monkeypatch):
    """The gate of each scan that ran."""
    seen = []

    def watched(**given):
        result = scan(**given)
        seen.append(given["gate"])
        return result

    monkeypatch.setattr(torch_op, "scan", watched)
    return seen


def layer(device, **sizes):
    return draw_arguments(device, torch.bfloat16, d_state=128, **sizes)


def check(arguments):
    assert_right(mamba_chunk_scan_combined(**arguments), arguments)


@pytest.mark.parametrize("head_dim", [16, 64, 80])
@pytest.mark.parametrize(("batch", "n_token"), [(1, 1), (2, 70), (1, 1100), (20, 129)])
@pytest.mark.gpu
def test_each_form_of_the_kernel(torch_gpu, gates, head_dim, batch, n_token):
    check(layer(torch_gpu, head_dim=head_dim, batch=batch, n_token=n_token))
    assert [[term is not None for term in gate] for gate in gates] == [[True] * 3]


@pytest.mark.gpu
def test_every_choice_of_terms(torch_gpu, gates):
    for count in range(len(OPTIONAL) + 1):
        for without in itertools.combinations(OPTIONAL, count):
            check(layer(torch_gpu, head_dim=64, n_token=200, without=without))
    assert [gate is not None for gate in gates] == [True] * 16


@pytest.mark.gpu
def test_packed_sequences_and_limits(torch_gpu, gates):
    check(layer(torch_gpu, batch=1, n_token=300) | packed(torch_gpu, (1, 130, 169)) | {"dt_limit": (0.1, 0.3)})
    assert [(gate.dt_bias, gate.z.shape[0]) for gate in gates] == [(None, 300)]


@pytest.mark.gpu
def test_rows_that_are_not_aligned_get_the_general_path(torch_gpu, gates):
    arguments = layer(torch_gpu)
    z = arguments["z"]
    check(arguments | {"z": torch.cat([z.new_zeros(1), z.flatten()])[1:].view(z.shape)})
    assert gates == [None]


def test_the_cpu_refuses_a_gate():
    arguments = layer("cpu")
    with pytest.raises(UnsupportedError, match="needs a CUDA device"):
        scan(*(arguments[name] for name in ("x", "dt", "A", "B", "C")), gate=Gate(z=arguments["z"]))
