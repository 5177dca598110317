"""`mamba_chunk_scan_combined`: mamba_ssm's function, for inference, on our scan.

Where the custom op need not apply D and z, they are plain PyTorch after it, so that torch.compile can fuse them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ggml_ssd.interop.capi import ArgumentError
from ggml_ssd.interop.torch_inference import FLOATS, INTEGERS, check_tensor
from ggml_ssd.ops.mamba2.torch_op import apply_gate, chunk_scan, gates_in_f32, suits_gate


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """The Mamba-2 scan, called as mamba_ssm's is. For each head h, with g = h // (n_head // n_group), and each token t:

        d = clamp(softplus(dt[t, h] + dt_bias[h]), *dt_limit)
        S = exp(d A[h]) S + d outer(x[t, h], B[t, g])
        out[t, h] = (S C[t, g] + D[h] x[t, h]) silu(z[t, h])

    The tensors are on the CPU or on one CUDA device, with any strides. Values are float32, float16 or bfloat16 in any
    mixture, and indices int32 or int64. A derivative of the scan raises UnsupportedError. x, B or C is copied
    if a token's values are not contiguous. The scan is the custom op torch.ops.ggml_ssd.chunk_scan, in fast precision.

    Args:
        x: [batch, n_token, n_head, head_dim].
        dt: [batch, n_token, n_head].
        A: [n_head], at most zero.
        B: [batch, n_token, n_group, d_state].
        C: as B.
        chunk_size: has no effect, as each kernel has its own.
        D: [n_head] or [n_head, head_dim].
        z: as x.
        dt_bias: [n_head].
        initial_states: [batch, n_head, head_dim, d_state]. With seq_idx, a row uses its own only if it begins with 0.
        seq_idx: [batch, n_token]. Where it changes, a sequence starts from a state of zero. Finding those places waits
            for a GPU. A call holds a float32 state for each, and takes at most 65535.
        cu_seqlens: [n_seq + 1], ascending from 0 to n_token: the same sequences, in a batch of 1. It is ignored
            unless there is seq_idx or return_varlen_states. With the latter it separates the sequences by itself,
            which mamba_ssm leaves to seq_idx. Checking its values waits for a GPU, so a CUDA graph does not.
        dt_softplus: whether to apply softplus.
        dt_limit: the least and the greatest d. It may not allow a negative one.
        return_final_states: adds each row's last state, [batch, n_head, head_dim, d_state] float32.
        return_varlen_states: adds each sequence's last state, [n_seq, n_head, head_dim, d_state].
        state_dtype: the type of those states; by default C's. The scan carries its state in float32 either way.

    Returns:
        out, which has x's shape and type; or a tuple of it and the states that were asked for, in the order above.

    Raises:
        ArgumentError: naming the argument that is wrong.
        UnsupportedError: if a CUDA graph is capturing, and seq_idx comes without cu_seqlens.
        LibraryError: if CUDA or cuBLAS is missing or fails.
    """
    _check_tensors(x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, initial_states=initial_states, seq_idx=seq_idx)
    low, high = _read_limit(dt_limit, dt_softplus)
    if state_dtype is not None and state_dtype not in FLOATS:
        raise ArgumentError(f"state_dtype: expected float32, float16 or bfloat16, got {state_dtype}")
    if return_varlen_states:
        if cu_seqlens is None:
            raise ArgumentError("cu_seqlens: is needed for return_varlen_states")
        if x.shape[0] != 1:
            raise ArgumentError(f"x: return_varlen_states needs a batch of 1, got {x.shape[0]}")
    elif seq_idx is None or x.shape[0] != 1:
        cu_seqlens = None
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, ("x", x), {"n_seq + 1": None}, INTEGERS)
        if cu_seqlens.shape[0] < 2:
            raise ArgumentError(f"cu_seqlens: expected at least 2 entries, got {cu_seqlens.shape[0]}")

    is_in_op = suits_gate(x, B, C, D, z) or gates_in_f32(x, D, z)
    terms = (D, z) if is_in_op else (None, None)
    out, final_states, varlen_states = chunk_scan(
        x, dt, A, B, C, *terms, dt_bias, initial_states, seq_idx, cu_seqlens, bool(dt_softplus), low, high
    )
    if not is_in_op:
        apply_gate(out, x, D, z)

    results: list[Tensor] = [out]
    if return_final_states:
        results.append(final_states)
    if return_varlen_states:
        results.append(varlen_states.to(state_dtype or C.dtype))
    return tuple(results) if len(results) > 1 else results[0]


def _check_tensors(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **optional: Tensor | None) -> None:
    """x and B give the sizes, and the others must agree with them: PyTorch would broadcast some that do not."""
    check_tensor("x", x, ("x", x), {"batch": None, "n_token": None, "n_head": None, "head_dim": None})
    batch, n_token, n_head, head_dim = x.shape
    if batch == 0:
        raise ArgumentError("x: the batch is empty")
    tokens: dict[str, int | None] = {"batch": batch, "n_token": n_token}
    heads: dict[str, int | None] = {"n_head": n_head}
    channels = {**heads, "head_dim": head_dim}
    check_tensor("dt", dt, ("x", x), {**tokens, **heads})
    check_tensor("A", A, ("x", x), heads)
    check_tensor("B", B, ("x", x), {**tokens, "n_group": None, "d_state": None})
    check_tensor("C", C, ("x", x), {**tokens, "n_group": B.shape[2], "d_state": B.shape[3]})
    axes = {
        "D": heads if isinstance(optional["D"], Tensor) and optional["D"].ndim == 1 else channels,
        "z": {**tokens, **channels},
        "dt_bias": heads,
        "initial_states": {"batch": batch, **channels, "d_state": B.shape[3]},
        "seq_idx": tokens,
    }
    for name, tensor in optional.items():
        if tensor is not None:
            check_tensor(name, tensor, ("x", x), axes[name], INTEGERS if name == "seq_idx" else FLOATS)


def _read_limit(dt_limit: Sequence[float], dt_softplus: bool) -> tuple[float, float]:
    if not isinstance(dt_limit, Sequence) or len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
        raise ArgumentError(f"dt_limit: expected the least and the greatest step, got {dt_limit!r}")
    low, high = dt_limit
    if high < 0 or (low < 0 and not dt_softplus):
        raise ArgumentError(f"dt_limit: {dt_limit!r} allows a negative step, which the scan cannot take")
    return float(low), float(high)
