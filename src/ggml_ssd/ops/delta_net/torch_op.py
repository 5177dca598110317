"""The chunked delta rule as a PyTorch custom op. `fla` checks its arguments."""

import itertools

import torch
from torch import Tensor

from ggml_ssd.interop.capi import ArgumentError, UnsupportedError
from ggml_ssd.interop.torch_inference import refuse_backward, refuse_forward_mode
from ggml_ssd.ops.delta_net.launch import delta_rule

_NAME = "ggml_ssd.chunk_gated_delta_rule"
_QK_EPSILON = 1e-6  # flash-linear-attention's


@torch.library.custom_op("ggml_ssd::chunk_delta", mutates_args=())
def chunk_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    normalises_qk: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the last states. g, beta and the states are float32, and a state's value channels come first."""
    refuse_forward_mode(_NAME)
    dtype = torch.bfloat16 if q.dtype == k.dtype == v.dtype == torch.bfloat16 else torch.float32
    out, states = v.new_empty(v.shape, dtype=dtype), _new_states(v, cu_seqlens)
    rows = [*(_aligned(each.to(dtype)) for each in (q, k, v)), g[..., None], beta]
    first = None if state is None else _aligned(state.contiguous())
    for seqs, tokens in _spans(cu_seqlens, v.shape[1]):
        if out[:, tokens].numel() == 0:
            states[seqs] = 0 if first is None else first[seqs]
            continue
        delta_rule(
            *(each[:, tokens] for each in rows),
            state=None if first is None else first[seqs],
            mapping="grouped",
            scale=scale,
            qk_epsilon=_QK_EPSILON if normalises_qk else None,
            out=out[:, tokens],
            states=states[None, seqs],
        )
    return out.to(v.dtype), states


@chunk_delta.register_fake
def _describe_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    *_: object,
) -> tuple[Tensor, Tensor]:
    refuse_forward_mode(_NAME)
    return v.new_empty(v.shape), _new_states(v, cu_seqlens)


refuse_backward(chunk_delta, _NAME)


def _new_states(v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    n_seq = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return v.new_empty((n_seq, *v.shape[2:], v.shape[3]), dtype=torch.float32)


def _aligned(heads: Tensor) -> Tensor:
    """The kernels take any strides that keep each head on 16 bytes, so a slice of a projection is not copied."""
    starts = (heads.data_ptr(), *(stride * heads.element_size() for stride in heads.stride()[:-1]))
    is_plain = heads.stride(-1) == 1 and not any(start % 16 for start in starts)
    return heads if is_plain else heads.clone(memory_format=torch.contiguous_format)


def _spans(cu_seqlens: Tensor | None, n_token: int) -> list[tuple[slice, slice]]:
    """The sequences and the tokens of each call. Those of one call have the same length."""
    if cu_seqlens is None:
        return [(slice(None), slice(None))]
    if cu_seqlens.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("cu_seqlens: a CUDA graph cannot wait for its values; pass cu_seqlens_cpu too")
    ends = cu_seqlens.tolist()
    if ends[0] != 0 or ends[-1] != n_token or ends != sorted(ends):
        raise ArgumentError(f"cu_seqlens: must ascend from 0 to the {n_token} tokens")
    return [(slice(seq, seq + 1), slice(*span)) for seq, span in enumerate(itertools.pairwise(ends))]
