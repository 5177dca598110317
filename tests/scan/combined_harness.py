"""Arguments for `mamba_chunk_scan_combined`, and its definition in float64, which shares no code with the package."""

import itertools
import math

import numpy as np
import torch

from ggml_ssd.ops.mamba2.bounds import bound, gated_bound
from ggml_ssd.precision.compare import nmse

OPTIONAL = ("D", "z", "dt_bias", "initial_states")


def draw_arguments(device, dtype=torch.float32, batch=2, n_token=70, head_dim=16, d_state=64, without=()):
    """Every term is of a size that counts, and the decays are slow enough for a state to outlast the tokens."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    rows = {
        "x": normal(batch, n_token, 4, head_dim),
        "dt": normal(batch, n_token, 4) - 2,
        "B": normal(batch, n_token, 2, d_state),
        "C": normal(batch, n_token, 2, d_state),
        "z": normal(batch, n_token, 4, head_dim),
    }
    tensors = {name: each.to(dtype) for name, each in rows.items()} | {
        "A": torch.tensor([0, -0.01, -0.1, -3]),
        "D": 4 * normal(4),
        "dt_bias": normal(4),
        "initial_states": normal(batch, 4, head_dim, d_state),
    }
    settings = {"chunk_size": 32, "dt_softplus": True, "return_final_states": True}
    return {name: each.to(device) for name, each in tensors.items() if name not in without} | settings


def packed(device, lengths):
    """The arguments that pack sequences of these lengths in a batch of 1, and ask for their states."""
    return {
        "seq_idx": torch.tensor(np.repeat(range(len(lengths)), lengths)[None], dtype=torch.int32, device=device),
        "cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device),
        "return_varlen_states": True,
    }


def wide(tensor):
    return tensor.detach().cpu().double().numpy()


def definition(arguments):
    """The outputs that were asked for, by name and in order."""
    given = {name: wide(each) if torch.is_tensor(each) else each for name, each in arguments.items()}
    x = given["x"]
    batch, n_token, n_head, head_dim = x.shape
    B, C = (np.repeat(given[name], n_head // given[name].shape[2], axis=2) for name in "BC")
    step = given["dt"] + given.get("dt_bias", 0)
    step = np.clip(np.logaddexp(0, step) if given["dt_softplus"] else step, *given.get("dt_limit", (0, math.inf)))
    labels = np.pad(given.get("seq_idx", np.zeros((batch, n_token))), [(0, 0), (1, 0)])

    state = given.get("initial_states", np.zeros((batch, n_head, head_dim, B.shape[3])))
    out, history = np.empty_like(x), []
    for t in range(n_token):
        state = np.where((labels[:, t] == labels[:, t + 1])[:, None, None, None], state, 0)
        state = state * np.exp(step[:, t] * given["A"])[..., None, None]
        state = state + np.einsum("bh,bhp,bhn->bhpn", step[:, t], x[:, t], B[:, t])
        out[:, t] = np.einsum("bhpn,bhn->bhp", state, C[:, t])
        history.append(state[0])
    if "D" in given:
        out += x * given["D"].reshape(n_head, -1)
    if "z" in given:
        out *= given["z"] / (1 + np.exp(-given["z"]))

    outputs = {"out": out}
    if given.get("return_final_states"):
        outputs["final"] = state
    if given.get("return_varlen_states"):
        spans = itertools.pairwise(given["cu_seqlens"].astype(int))
        outputs["varlen"] = np.stack([history[end - 1] if end > start else 0 * state[0] for start, end in spans])
    return outputs


def assert_right(results, arguments):
    """Holds the results to mamba_ssm's order, shapes and types, and to the bounds."""
    wanted, x = definition(arguments), arguments["x"]
    assert isinstance(results, tuple if len(wanted) > 1 else torch.Tensor)
    dtypes = {"out": x.dtype, "final": torch.float32, "varlen": arguments["C"].dtype}
    path = "cpu" if x.is_cpu else "fused"
    for (name, exact), result in zip(wanted.items(), results if len(wanted) > 1 else [results], strict=True):
        assert (result.dtype, result.device, result.is_contiguous()) == (dtypes[name], x.device, True), name
        stored_as = str(result.dtype).removeprefix("torch.")
        is_gated = name == "out" and {"D", "z"} & set(arguments)
        limit = gated_bound(path, stored_as) if is_gated else bound(path, stored_as=stored_as)
        assert nmse(wide(result), exact) <= limit, name
