"""`chunk_gated_delta_rule`: flash-linear-attention's function, for inference, on our kernels.

The gates' activations and the states' layout are plain PyTorch around the custom op, which torch.compile can fuse.
"""

from typing import Any

import torch
from torch import Tensor

from ggml_ssd.interop.capi import ArgumentError, UnsupportedError
from ggml_ssd.interop.torch_inference import INTEGERS, check_tensor
from ggml_ssd.ops.delta_net.problems import HEAD_DIM
from ggml_ssd.ops.delta_net.torch_op import chunk_delta


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    transpose_state_layout: bool = False,
    head_first: bool = False,
    **ignored: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, called as flash-linear-attention's is. For each value head h, with its key head
    j = h // (n_head // n_key_head) and its state S[key channel, value channel], for each token t:

        S = exp(g[t, h]) S
        S = S + beta[t, h] outer(k[t, j], v[t, h] - k[t, j] S)
        out[t, h] = scale q[t, j] S

    The tensors are on one CUDA device, with any strides. Values are float32, float16 or bfloat16. Unless q, k and v
    are all float32 or all bfloat16, they are copied to float32. It runs the custom op torch.ops.ggml_ssd.chunk_delta.
    chunk_indices, disable_recompute, max_num_seqs and unknown keywords have no effect.

    Args:
        q: [batch, n_token, n_key_head, 128].
        k: as q.
        v: [batch, n_token, n_head, 128].
        g: [batch, n_token, n_head], at most zero.
        beta: as g. beta |k|^2 is from 0 to 2.
        scale: by default 1 / sqrt(128).
        initial_state: [n_seq, n_head, 128, 128].
        output_final_state: whether to return the last states, which are float32.
        use_qk_l2norm_in_kernel: each head x of q and k stands for x / sqrt(sum(x^2) + 1e-6).
        use_beta_sigmoid_in_kernel: beta stands for its sigmoid, or with allow_neg_eigval for twice that.
        state_v_first: a state's value channels come first, as the kernels have them. It saves transposing the states.
            transpose_state_layout is another name for it.
        cu_seqlens: [n_seq + 1], ascending from 0 to n_token: the sequences of a batch of 1. They run one after
            another, and reading the lengths waits for the GPU.
        cu_seqlens_cpu: the same on the CPU, which saves that wait.
        use_gate_in_kernel: g stands for -exp(A_log) softplus(g + dt_bias), where those are [n_head].

    Returns:
        out, which has v's shape and type, and the last states or None.

    Raises:
        ArgumentError: naming the argument that is wrong.
        UnsupportedError: for other heads than of 128, a card before Ampere, a derivative, cp_context,
            return_intermediate_states, head_first, or use_graph with cu_seqlens.
    """
    refused = {
        "cp_context": cp_context is not None,
        "return_intermediate_states": return_intermediate_states,
        "head_first": head_first,
        "use_graph": use_graph and cu_seqlens is not None,
    }
    for name, is_asked in refused.items():
        if is_asked:
            raise UnsupportedError(f"{name}: ggml_ssd.chunk_gated_delta_rule does not have it")
    n_seq = _check_rows(q, k, v, g, beta)
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, None, {"n_seq + 1": None}, INTEGERS)
        if n_seq != 1 or cu_seqlens.shape[0] < 2:
            raise ArgumentError("cu_seqlens: needs a batch of 1, and at least 2 entries")
        n_seq = cu_seqlens.shape[0] - 1
        if cu_seqlens_cpu is not None:
            cu_seqlens = check_tensor("cu_seqlens_cpu", cu_seqlens_cpu, None, {"n_seq + 1": n_seq + 1}, INTEGERS)

    heads: dict[str, int | None] = {"n_head": v.shape[2]}
    g, beta = g.float(), beta.float()
    if use_gate_in_kernel:
        g = g if dt_bias is None else g + check_tensor("dt_bias", dt_bias, ("q", q), heads)
        g = -check_tensor("A_log", A_log, ("q", q), heads).float().exp() * torch.nn.functional.softplus(g)
    if use_beta_sigmoid_in_kernel:
        beta = 2 * beta.sigmoid() if allow_neg_eigval else beta.sigmoid()
    elif allow_neg_eigval:
        raise ArgumentError("allow_neg_eigval: needs use_beta_sigmoid_in_kernel; without it, pass beta doubled")

    def relaid(state: Tensor) -> Tensor:
        return state if state_v_first or transpose_state_layout else state.transpose(2, 3).contiguous()

    if initial_state is not None:
        axes = {"n_seq": n_seq, **heads, "n_row": HEAD_DIM, "n_column": HEAD_DIM}
        check_tensor("initial_state", initial_state, ("q", q), axes)
        initial_state = relaid(initial_state.float())
    scale = HEAD_DIM**-0.5 if scale is None else scale
    out, states = chunk_delta(q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel)
    return out, relaid(states) if output_final_state else None


def _check_rows(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> int:
    """Returns the batch's size."""
    key_axes = ("batch", "n_token", "n_key_head", "key_dim")
    batch, n_token, n_key_head, key_dim = check_tensor("q", q, None, dict.fromkeys(key_axes)).shape
    tokens: dict[str, int | None] = {"batch": batch, "n_token": n_token}
    check_tensor("k", k, ("q", q), {**tokens, "n_key_head": n_key_head, "key_dim": key_dim})
    n_head, value_dim = check_tensor("v", v, ("q", q), {**tokens, "n_head": None, "value_dim": None}).shape[2:]
    check_tensor("g", g, ("q", q), {**tokens, "n_head": n_head})
    check_tensor("beta", beta, ("q", q), {**tokens, "n_head": n_head})
    if key_dim != HEAD_DIM or value_dim != HEAD_DIM:
        raise UnsupportedError(f"the chunked delta rule needs heads of {HEAD_DIM}, not {key_dim} and {value_dim}")
    return batch
