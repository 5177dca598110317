"""What `mamba_chunk_scan_combined` computes and returns, against float64."""

import itertools
import math

import numpy as np
import pytest
import torch
from combined_harness import OPTIONAL, assert_right, draw_arguments, packed

from ggml_ssd import mamba_chunk_scan_combined
from ggml_ssd.ops.mamba2 import torch_op

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def check(arguments):
    assert_right(mamba_chunk_scan_combined(**arguments), arguments)


@each_dtype
def test_every_choice_of_terms(torch_device, dtype):
    for count in range(len(OPTIONAL) + 1):
        for without in itertools.combinations(OPTIONAL, count):
            check(draw_arguments(torch_device, dtype, without=without))


@each_dtype
def test_a_skip_for_each_channel(torch_device, dtype):
    check(draw_arguments(torch_device, dtype) | {"D": torch.linspace(-8, 8, 64, device=torch_device).view(4, 16)})


@pytest.mark.parametrize("name", ["x", "dt", "A", "B", "C", *OPTIONAL])
def test_one_tensor_in_another_type(torch_device, name):
    arguments = draw_arguments(torch_device)
    check(arguments | {name: arguments[name].bfloat16()})


def test_a_shape_that_the_fused_path_lacks(torch_device):
    check(draw_arguments(torch_device, head_dim=5, d_state=7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dt_softplus", [False, True])
@pytest.mark.parametrize("dt_limit", [(0, math.inf), [0.1, math.inf], (0.0, 0.2), (0.1, 0.3), (0.2, 0.2), (0, 0)])
def test_steps(torch_device, dtype, dt_softplus, dt_limit):
    """Without softplus about half of these steps are negative before the clamp."""
    for without in ((), ["dt_bias"]):
        arguments = draw_arguments(torch_device, dtype, without=without)
        dt = arguments["dt"] if dt_softplus else arguments["dt"] + 2
        check(arguments | {"dt": dt, "dt_softplus": dt_softplus, "dt_limit": dt_limit})


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 30, 1e4])
def test_steps_of_any_size_without_softplus(torch_device, scale):
    arguments = draw_arguments(torch_device, without=OPTIONAL)
    check(arguments | {"dt": arguments["dt"].abs() * scale, "dt_softplus": False})


def test_a_limit_below_zero_does_nothing_after_softplus(torch_device):
    check(draw_arguments(torch_device) | {"dt_limit": (-math.inf, 0.2)})


@pytest.mark.parametrize("dt_softplus", [False, True])
def test_the_limits_do_not_hide_a_nan(torch_device, dt_softplus):
    arguments = draw_arguments(torch_device) | {"dt_softplus": dt_softplus, "dt_limit": (0.1, 0.3)}
    arguments["dt"][0, 0] = math.nan
    out, _ = mamba_chunk_scan_combined(**arguments)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize("varlen", [False, True])
def test_what_is_returned(torch_device, final, varlen):
    flags = {"return_final_states": final, "return_varlen_states": varlen}
    check(draw_arguments(torch_device, batch=1) | packed(torch_device, [30, 40]) | flags)


@each_dtype
@pytest.mark.parametrize("lengths", [[70], [1, 64, 5], [3, 0, 67, 0, 0], [1] * 70], ids=len)
def test_varlen_states(torch_device, dtype, lengths):
    for without in ((), ["initial_states"]):
        check(draw_arguments(torch_device, dtype, batch=1, without=without) | packed(torch_device, lengths))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_seq_idx_in_a_batch(torch_device, dtype):
    """The second row goes on with the first's last number, so it has no initial state. The last two share a number."""
    runs = [([0, 1, 2], [1, 64, 5]), ([2, 7], [69, 1]), ([0], [70]), ([0, 1], [33, 37])]
    seq_idx = torch.tensor(np.stack([np.repeat(*row) for row in runs]), dtype=dtype, device=torch_device)
    check(draw_arguments(torch_device, batch=4) | {"seq_idx": seq_idx})


def test_cu_seqlens_alone_counts_only_for_varlen_states(torch_device):
    arguments, packing = draw_arguments(torch_device, batch=1), packed(torch_device, [30, 40])
    arguments["cu_seqlens"] = packing["cu_seqlens"].long()
    check(arguments)
    assert_right(mamba_chunk_scan_combined(**arguments, return_varlen_states=True), arguments | packing)


def test_a_nan_stays_in_its_sequence(torch_device):
    arguments = draw_arguments(torch_device, batch=1) | {"seq_idx": packed(torch_device, [30, 40])["seq_idx"]}
    arguments["x"][:, :30] = math.nan
    out, final = mamba_chunk_scan_combined(**arguments)
    assert out[:, :30].isnan().all()
    later = {name: arguments[name][:, 30:] for name in ("x", "dt", "B", "C", "z", "seq_idx")}
    assert_right((out[:, 30:], final), arguments | later)


@pytest.mark.parametrize("n_token", [0, 1])
def test_hardly_any_tokens(torch_device, n_token):
    arguments = draw_arguments(torch_device, n_token=n_token)
    check(arguments)
    check(arguments | {"seq_idx": torch.zeros(2, n_token, dtype=torch.int32, device=torch_device)})


@pytest.mark.parametrize("is_packed", [False, True])
def test_any_strides_and_no_input_is_written(torch_device, is_packed):
    arguments = draw_arguments(torch_device)
    if is_packed:
        arguments["seq_idx"] = packed(torch_device, [30, 40])["seq_idx"].expand(2, -1)
    tensors = {name: each for name, each in arguments.items() if torch.is_tensor(each)}
    for restride in (
        lambda each: torch.stack([each, each], -1)[..., 0],
        lambda each: each.transpose(0, -1).contiguous().transpose(0, -1),
    ):
        strided = {name: restride(each) for name, each in tensors.items()}
        assert_right(mamba_chunk_scan_combined(**arguments | strided), arguments)
        assert all(torch.equal(strided[name], each) for name, each in tensors.items())


def test_slices_of_one_projection_are_not_copied(torch_device, monkeypatch):
    arguments, names = draw_arguments(torch_device, torch.bfloat16), ("x", "B", "C")
    projection = torch.cat([arguments[name].flatten(2) for name in names], dim=2)
    for name, part in zip(names, projection.split([64, 128, 128], dim=2), strict=True):
        arguments[name] = part.view(arguments[name].shape)
    seen, scan = {}, torch_op.scan
    monkeypatch.setattr(torch_op, "scan", lambda **given: seen.update(given) or scan(**given))
    check(arguments)
    assert [seen[name].data_ptr() for name in names] == [arguments[name].data_ptr() for name in names]
