"""`mamba_chunk_scan_combined` under torch.compile, autograd and CUDA graphs."""

from types import SimpleNamespace

import pytest
import torch
from combined_harness import OPTIONAL, assert_right, draw_arguments, packed
from torch.autograd import forward_ad

import ggml_ssd
from ggml_ssd import mamba_chunk_scan_combined
from ggml_ssd.ops import ArgumentError, UnsupportedError
from ggml_ssd.ops.mamba2 import packing

KINDS = ("bare", "gated", "seq_idx", "varlen")


def call_of(kind, device, lengths=(30, 40)):
    if kind == "bare":
        return draw_arguments(device, n_token=sum(lengths), without=OPTIONAL) | {"return_final_states": False}
    arguments = draw_arguments(device, torch.bfloat16, 1 if kind == "varlen" else 2, sum(lengths))
    varlen = packed(device, lengths)
    extras = {"gated": {"dt_limit": (0.1, 0.3)}, "seq_idx": {"seq_idx": varlen["seq_idx"].repeat(2, 1)}}
    return arguments | extras.get(kind, varlen)


def compiled(**options):
    torch.compiler.reset()
    return torch.compile(
        lambda **arguments: ggml_ssd.mamba_chunk_scan_combined(**arguments),
        fullgraph=True,
        backend="aot_eager",
        **options,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_opcheck(torch_device, kind):
    arguments = call_of(kind, torch_device)
    tensors = map(arguments.get, ("x", "dt", "A", "B", "C", *OPTIONAL, "seq_idx", "cu_seqlens"))
    report = torch.library.opcheck(torch.ops.ggml_ssd.chunk_scan.default, (*tensors, True, 0.1, 0.3))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_as_one_graph(torch_device, kind):
    arguments = call_of(kind, torch_device)
    assert_right(compiled()(**arguments), arguments)


def test_one_compilation_serves_other_lengths_and_counts(torch_device):
    function = compiled(dynamic=True)
    for stance, lengths in (("default", (30, 5, 8, 1, 1, 25)), ("fail_on_recompile", (9, 20, 4, 50, 7, 7, 7, 7))):
        arguments = call_of("varlen", torch_device, lengths)
        with torch.compiler.set_stance(stance):
            assert_right(function(**arguments), arguments)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_the_backward_pass_fails(torch_device, is_compiled):
    arguments = call_of("gated", torch_device)
    for name in ("x", "A", *OPTIONAL):
        arguments[name].requires_grad_()
    function = compiled() if is_compiled else mamba_chunk_scan_combined
    for output in range(2):
        results = function(**arguments)
        assert_right(results, arguments)
        with pytest.raises(UnsupportedError, match="has no backward pass"):
            results[output].sum().backward()


def test_inference_mode_and_autocast(torch_device):
    with torch.inference_mode(), torch.autocast(torch_device, torch.bfloat16):
        arguments = draw_arguments(torch_device)
        results = mamba_chunk_scan_combined(**arguments)
    assert_right(results, arguments)


@pytest.mark.parametrize("name", ["x", "dt", "A", "B", "C", *OPTIONAL])
def test_a_forward_derivative_is_refused(torch_device, name):
    arguments = call_of("gated", torch_device)

    def function(value):
        return mamba_chunk_scan_combined(**arguments | {name: value})[0]

    primal = arguments[name]
    with pytest.raises(UnsupportedError, match="no forward derivative"):
        torch.func.jvp(function, (primal,), (primal,))
    with pytest.raises(UnsupportedError, match="no forward derivative"):
        torch.func.jvp(torch.vmap(function), (primal[None],), (primal[None],))
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="no forward derivative"):
        function(forward_ad.make_dual(primal, primal.clone()))


def test_negated_views(torch_device):
    arguments = call_of("gated", torch_device)
    views = {name: torch._neg_view(-each) for name, each in arguments.items() if torch.is_tensor(each)}
    assert_right(mamba_chunk_scan_combined(**arguments | views), arguments)


def test_f16_need_not_be_in_range_before_the_gate(torch_device):
    arguments = draw_arguments(torch_device, torch.float16)
    arguments |= {"x": arguments["x"] * 100, "B": arguments["B"] * 100, "z": arguments["z"] - 12}
    assert mamba_chunk_scan_combined(**arguments | {"z": None, "D": None})[0].isinf().any()
    assert_right(mamba_chunk_scan_combined(**arguments), arguments)
    assert_right(compiled()(**arguments), arguments)


def test_state_dtype_is_that_of_the_sequences_states(torch_device):
    arguments = call_of("varlen", torch_device)
    *_, final, wide = mamba_chunk_scan_combined(**arguments, state_dtype=torch.float32)
    assert wide[-1].equal(final[0])
    assert mamba_chunk_scan_combined(**arguments, state_dtype=torch.float16)[2].equal(wide.half())


def test_cu_seqlens_past_the_end_is_refused(torch_device):
    arguments = call_of("varlen", torch_device)
    arguments["cu_seqlens"][-1] += 1
    with pytest.raises(ArgumentError, match=r"^cu_seqlens: must ascend"):
        mamba_chunk_scan_combined(**arguments)


def test_during_a_capture_no_value_is_read_from_a_device(monkeypatch):
    """Meta tensors have no values, so whatever would wait for a GPU fails on them."""
    monkeypatch.setattr(packing, "framework_of", lambda _: SimpleNamespace(capturing=lambda: True))
    seq_idx, cu_seqlens, _ = packed("meta", (30, 40)).values()
    bounds = packing.boundaries(seq_idx, cu_seqlens.long(), 70)
    results = bounds, packing.initial_rows(bounds, seq_idx, 70), packing.last_sequences(bounds, 1, 70)
    assert [(len(each), each.dtype) for each in results] == [(3, torch.int32), (2, torch.int32), (1, torch.int64)]


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("kind", ["bare", "gated", "varlen"])
def test_a_cuda_graph_reads_new_values(torch_gpu, kind, is_compiled):
    function = compiled() if is_compiled else mamba_chunk_scan_combined
    arguments, later = call_of(kind, torch_gpu), call_of(kind, torch_gpu, (65, 5))
    later["x"] *= -2
    function(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = function(**arguments)
    for name, each in later.items():
        if torch.is_tensor(each):
            arguments[name].copy_(each)
    graph.replay()
    assert_right(results, later)


@pytest.mark.gpu
def test_a_cuda_graph_refuses_seq_idx_alone(torch_gpu):
    arguments = call_of("seq_idx", torch_gpu)
    with pytest.raises(UnsupportedError, match=r"^seq_idx: "), torch.cuda.graph(torch.cuda.CUDAGraph()):
        mamba_chunk_scan_combined(**arguments)
    assert_right(mamba_chunk_scan_combined(**arguments), arguments)
