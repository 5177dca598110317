"""ggml_ssd.chunk_gated_delta_rule against float64, and in transformers' place."""

from dataclasses import replace

import numpy as np
import pytest
from api_examples import examples
from chunked_harness import ROWS

import ggml_ssd
from ggml_ssd.ops import ArgumentError, UnsupportedError
from ggml_ssd.ops.delta_net import bounds
from ggml_ssd.ops.delta_net.problems import Shape, draw
from ggml_ssd.ops.delta_net.reference import reference
from ggml_ssd.precision.compare import nmse
from ggml_ssd.precision.roundings import worst_rounding

torch = pytest.importorskip("torch")
rule = ggml_ssd.chunk_gated_delta_rule


def tensors(problem, device):
    rows = {name: torch.from_numpy(getattr(problem, name)).to(device) for name in ROWS}
    return rows | {"g": rows["g"][..., 0], "initial_state": torch.from_numpy(problem.state).to(device).transpose(2, 3)}


def assert_close(actual, exact, bound=bounds.CHUNKED):
    assert nmse(actual.detach().double().cpu().numpy(), exact) <= bound


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_types(device, dtype):
    problem = replace(draw(Shape(2, 4, 40, 2)), mapping="grouped")
    inputs = tensors(problem, device)
    inputs |= {name: inputs[name].to(getattr(torch, dtype)) for name in ("q", "k", "v", "beta")}
    exact = reference(
        replace(problem, **{name: inputs[name].float().cpu().numpy() for name in ("q", "k", "v", "beta")})
    )
    out, state = rule(**inputs, output_final_state=True)
    assert (out.dtype, state.dtype) == (getattr(torch, dtype), torch.float32)
    assert_close(out, exact.out, bounds.CHUNKED + worst_rounding(dtype))
    assert_close(state, exact.states[0].swapaxes(2, 3))


def test_activations_layouts_and_a_misaligned_view(device):
    problem = draw(Shape(1, 2, 40))
    inputs, A_log, dt_bias = tensors(problem, device), np.float32([-2, -1]), np.float32([0.5, -1])
    inputs |= {"q": 3 * inputs["q"], "k": 5 * inputs["k"], "initial_state": inputs["initial_state"].transpose(2, 3)}
    inputs["v"] = torch.nn.functional.pad(inputs["v"], (1, 0))[..., 1:]
    inputs |= {"A_log": torch.from_numpy(A_log).to(device), "dt_bias": torch.from_numpy(dt_bias).to(device)}
    flags = ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "use_gate_in_kernel", "allow_neg_eigval")
    out, state = rule(**inputs, **dict.fromkeys(flags, True), state_v_first=True, output_final_state=True, scale=2.0)
    g = -np.exp(A_log[:, None]) * np.logaddexp(0, problem.g + dt_bias[:, None])
    exact = reference(replace(problem, g=g, beta=2 / (1 + np.exp(-problem.beta)), scale=2.0))
    assert_close(out, exact.out)
    assert_close(state, exact.states[0])


def test_packed_sequences(device):
    problem, ends = draw(Shape(1, 1, 50), n_slot=3), [0, 35, 35, 50]
    inputs = tensors(problem, device)
    out, state = rule(**inputs, cu_seqlens=torch.tensor(ends, device=device), output_final_state=True)
    assert torch.equal(state[1], inputs["initial_state"][1])
    for seq in (0, 2):
        span = slice(ends[seq], ends[seq + 1])
        exact = reference(
            replace(problem, **{name: getattr(problem, name)[:, span] for name in ROWS}, ids=np.int32([seq]))
        )
        assert_close(out[:, span], exact.out)
        assert_close(state[seq], exact.states[0, 0].swapaxes(1, 2))


def test_it_is_traced_whole_and_has_no_derivative(device):
    inputs = tensors(draw(Shape(1, 1, 5)), device)
    inputs["v"].requires_grad_()
    out, state = torch.compile(rule, fullgraph=True, backend="aot_eager")(**inputs)
    assert state is None
    assert torch.equal(out, rule(**inputs)[0])
    with pytest.raises(UnsupportedError, match="chunk_gated_delta_rule has no backward pass"):
        out.sum().backward()


def test_it_agrees_with_transformers(device, modeling):
    own = modeling.torch_chunk_gated_delta_rule
    inputs = tensors(draw(Shape(2, 2, 70)), device)
    rows = [inputs.pop(name) for name in "qkv"]
    options = inputs | {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "cu_seqlens": None, "use_cache": 1}
    for ours, theirs in zip(rule(*rows, **options), own(*rows, **options), strict=True):
        assert_close(ours, theirs.double().cpu().numpy())


def test_the_manuals_example(device, capsys):
    (example,) = (each for each in examples("python") if rule.__name__ in each and "transformers" not in each)
    exec(example.replace('"cuda"', repr(device)), {})
    assert capsys.readouterr().out == "(1, 100, 4, 128) (1, 4, 128, 128)\n"


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({}, ArgumentError, "q: is on cpu"),
        ({"k": torch.zeros(1, 5, 2, 128)}, ArgumentError, "k: expected shape"),
        ({"g": torch.zeros(1, 5, 1, dtype=torch.float64)}, ArgumentError, "g: expected torch.float32 or"),
        ({"v": torch.zeros(1, 5, 1, 64)}, UnsupportedError, "heads of 128, not 128 and 64"),
        ({"cu_seqlens": torch.tensor([0, 6])}, ArgumentError, "cu_seqlens: must ascend"),
        ({"cu_seqlens": torch.tensor([0, 2, 5])}, ArgumentError, "initial_state: expected shape"),
        ({"use_gate_in_kernel": True}, ArgumentError, "A_log: expected a PyTorch tensor"),
        ({"allow_neg_eigval": True}, ArgumentError, "allow_neg_eigval: needs"),
        ({"return_intermediate_states": True}, UnsupportedError, "return_intermediate_states"),
    ],
)
def test_refusals(change, error, words):
    with pytest.raises(error, match=words):
        rule(**tensors(draw(Shape(1, 1, 5)), "cpu") | change)
