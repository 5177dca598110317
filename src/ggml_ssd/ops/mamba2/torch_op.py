"""The scan as a PyTorch custom op, with mamba_ssm's steps and packed sequences. `combined` checks its arguments."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor

from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.interop.torch_inference import refuse_backward, refuse_forward_mode
from ggml_ssd.ops.mamba2 import packing
from ggml_ssd.ops.mamba2.launch import Gate, scan
from ggml_ssd.ops.mamba2.problems import inverse_softplus

_NAME = "ggml_ssd.mamba_chunk_scan_combined"
_GATED_D_STATE = 128


@torch.library.custom_op("ggml_ssd::chunk_scan", mutates_args=())
def chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """y, each row's last state, and the last state of each sequence in cu_seqlens (none without it)."""
    refuse_forward_mode(_NAME)
    rows = {"x": x, "dt": dt, "B": B, "C": C}
    run = functools.partial(_scan_sequences, A, initial_states, seq_idx, cu_seqlens)
    if suits_gate(x, B, C, D, z):
        keeps_dt = dt_softplus and dt_min <= 0 and dt_max == math.inf
        steps = dt if keeps_dt else _before_softplus(dt, dt_bias, dt_softplus, dt_min, dt_max)
        terms = (dt_bias if keeps_dt else None, D, z)
        with contextlib.suppress(UnsupportedError):  # the card is too old, or a row is not aligned
            gate = Gate(*(None if each is None else _dense_term(each) for each in terms))
            return run(rows | {"dt": steps}, gate, x.dtype)
    steps = _before_softplus(dt, dt_bias, dt_softplus, dt_min, dt_max)
    y, final, varlen = run(rows | {"dt": steps}, None, torch.float32 if gates_in_f32(x, D, z) else x.dtype)
    return apply_gate(y, x, D, z).to(x.dtype), final, varlen


def gates_in_f32(x: Tensor, D: Tensor | None, z: Tensor | None) -> bool:
    """A y that is past F16's range may be back in it after D and z."""
    return x.dtype == torch.float16 and not (D is None and z is None)


def suits_gate(x: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None) -> bool:
    """Whether the kernel can apply D and z, as far as types and sizes tell."""
    is_bf16 = all(each is None or each.dtype == torch.bfloat16 for each in (x, B, C, z))
    return x.is_cuda and is_bf16 and B.shape[3] == _GATED_D_STATE and (D is None or D.ndim == 1)


def apply_gate(y: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    """In place."""
    if D is not None:
        y.addcmul_(x, D[:, None] if D.ndim == 1 else D)
    if z is not None:
        y.mul_(torch.nn.functional.silu(z if z.dtype == y.dtype else z.float()))
    return y


def _scan_sequences(
    A: Tensor,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    inputs: dict[str, Tensor],
    gate: Gate | None,
    y_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    x = inputs["x"]
    y = x.new_empty(x.shape, dtype=y_dtype)
    rows: dict[str, Any] = {name: _dense_rows(each) for name, each in inputs.items()} | {"out": y}
    first = None if initial_states is None else initial_states.float().contiguous()
    run = functools.partial(scan, A=A.float().contiguous(), state=first, n_thread=torch.get_num_threads())
    batch, n_token = x.shape[:2]
    if n_token == 0 or (seq_idx is None and cu_seqlens is None):
        states = run(**rows, gate=gate).state
        return y, states, states[:1].repeat(_count(cu_seqlens), 1, 1, 1)

    bounds = packing.boundaries(seq_idx, cu_seqlens, n_token)
    ids = None if initial_states is None else packing.initial_rows(bounds, seq_idx, n_token)
    ragged = {name: each.flatten(0, 1) for name, each in rows.items()}
    if gate and gate.z is not None:
        gate = gate._replace(z=gate.z.flatten(0, 1))
    states = run(**ragged, gate=gate, ids=ids, cu_seqlens=bounds, check=False).state  # `packing` has checked them
    final = states.index_select(0, packing.last_sequences(bounds, batch, n_token))
    return y, final, states.new_empty(0, *states.shape[1:]) if cu_seqlens is None else states


@chunk_scan.register_fake
def _describe_outputs(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, cu_seqlens, _dt_softplus, _dt_min, _dt_max = others
    refuse_forward_mode(_NAME)

    def states(count: int) -> Tensor:
        return x.new_empty((count, *x.shape[2:], B.shape[3]), dtype=torch.float32)

    return x.new_empty(x.shape), states(x.shape[0]), states(_count(cu_seqlens))


def _count(cu_seqlens: Tensor | None) -> int:
    return 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1


def _dense_rows(tensor: Tensor) -> Tensor:
    """The kernels take any strides over sequences and tokens, so a slice of a projection is not copied."""
    return tensor if tensor[:1, :1].is_contiguous() else tensor.contiguous()


def _dense_term(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.ndim == 1 else _dense_rows(tensor)


def _before_softplus(dt: Tensor, dt_bias: Tensor | None, dt_softplus: bool, low: float, high: float) -> Tensor:
    """The kernels always apply softplus, so they get the values whose softplus is the step. That of -inf is zero."""
    if dt_bias is not None:
        dt = dt + dt_bias.float()
    if not dt_softplus:
        step = dt.float().clamp(low, high)
        return step + torch.log(-torch.expm1(-step))
    if low <= 0 and high == math.inf:
        return dt
    # Softplus ascends, so the limits can be applied before it.
    low, high = (float(inverse_softplus(limit)) if limit > 0 else -math.inf for limit in (low, high))
    return dt.float().clamp(low, high)


refuse_backward(chunk_scan, _NAME)
