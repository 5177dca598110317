"""mamba_ssm's packed sequences as the scan's ragged batch, in which the rows of `n_token` tokens lie end to end."""

import torch
from torch import Tensor

from ggml_ssd.interop.capi import ArgumentError, UnsupportedError
from ggml_ssd.interop.frameworks import framework_of


def boundaries(seq_idx: Tensor | None, cu_seqlens: Tensor | None, n_token: int) -> Tensor:
    """The scan's cu_seqlens. At least one of the two tensors is given. It waits for a GPU, unless that is capturing."""
    if cu_seqlens is not None:
        if not framework_of(cu_seqlens).capturing():
            _check_values(seq_idx, cu_seqlens.cpu(), n_token)
        return cu_seqlens.int().contiguous()
    assert seq_idx is not None
    if framework_of(seq_idx).capturing():
        raise UnsupportedError(
            "seq_idx: counting its sequences waits for the GPU, which a CUDA graph cannot capture; "
            "pack them in a batch of 1, and pass cu_seqlens as well"
        )
    return _changes(seq_idx)


def _changes(seq_idx: Tensor) -> Tensor:
    """The first token of each row and of each run of one value, and then the end of the last row."""
    is_boundary = seq_idx.new_ones(seq_idx.numel() + 1, dtype=torch.bool)
    is_boundary[:-1].view(seq_idx.shape)[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    return is_boundary.nonzero().flatten().int()


def _check_values(seq_idx: Tensor | None, cu_seqlens: Tensor, n_token: int) -> None:
    if cu_seqlens[0] != 0 or cu_seqlens[-1] != n_token or (cu_seqlens[1:] < cu_seqlens[:-1]).any():
        raise ArgumentError(f"cu_seqlens: must ascend from 0 to the {n_token} tokens of x")
    if seq_idx is not None and _changes(seq_idx).tolist() != sorted(set(cu_seqlens.tolist())):
        raise ArgumentError("cu_seqlens: its sequences do not start where seq_idx changes")


def initial_rows(bounds: Tensor, seq_idx: Tensor | None, n_token: int) -> Tensor:
    """The scan's ids. As in mamba_ssm, a row's initial state belongs to the sequence numbered 0 at its start."""
    starts = bounds[:-1]
    rows = starts // n_token
    continues = (starts % n_token == 0) & (starts < bounds[-1])
    if seq_idx is not None:
        continues &= seq_idx[:, 0].index_select(0, rows.clamp(0, len(seq_idx) - 1)) == 0
    return rows.masked_fill(~continues, -1)


def last_sequences(bounds: Tensor, batch: int, n_token: int) -> Tensor:
    """For each row, the sequence that has its last token. It is in range even if `bounds` is wrong."""
    ends = torch.arange(1, batch + 1, dtype=bounds.dtype, device=bounds.device) * n_token
    return (torch.searchsorted(bounds, ends) - 1).clamp(0, len(bounds) - 2)
