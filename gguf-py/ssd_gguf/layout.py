"""The tensors that llama.cpp expects of a model, with their names and shapes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .spec import (
    ATTENTION,
    DELTA,
    DRAFT,
    EXPERTS,
    MAMBA,
    MLP,
    PARALLEL,
    QWENS,
    SPARSE,
    Attention,
    Experts,
    Family,
    ModelSpec,
    Ssm,
)

Shape = tuple[int, ...]
_Entries = Iterator[tuple[str, Shape]]

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"


@dataclass(frozen=True)
class Tensor:
    role: str  # the name without its layer, such as "ssm_in.weight"
    shape: Shape  # in NumPy's order: the last axis is a row
    layer: int | None = None
    scale_of: "Tensor | None" = None  # the matrix whose products this multiplies

    @property
    def name(self) -> str:
        return self.role if self.layer is None else f"blk.{self.layer}.{self.role}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scale(self) -> "Tensor":
        """One value for this matrix, or for each expert's."""
        return Tensor(self.role.removesuffix("weight") + "scale", self.shape[:-2] or (1,), self.layer, scale_of=self)


def tensors_of(spec: ModelSpec) -> list[Tensor]:
    tensors = [Tensor(EMBEDDING, (spec.n_vocab, spec.n_embd))]
    for layer, kind in enumerate(spec.layers):
        own = replace(spec, experts=spec.layer_experts[layer]) if spec.layer_experts else spec
        if spec.family is Family.KIMI_LINEAR and layer == 0:
            own = replace(spec, experts=None)
        tensors += [Tensor(role, shape, layer) for role, shape in _layer(own, kind)]
    tensors.append(Tensor("output_norm.weight", (spec.n_embd,)))
    if not spec.tied_output:
        tensors.append(Tensor(OUTPUT, (spec.n_vocab, spec.n_embd)))
    return tensors


def _layer(spec: ModelSpec, kind: str) -> _Entries:
    yield "attn_norm.weight", (spec.n_embd,)
    if kind == DRAFT:
        yield "nextn.enorm.weight", (spec.n_embd,)
        yield "nextn.hnorm.weight", (spec.n_embd,)
        yield "nextn.eh_proj.weight", (spec.n_embd, 2 * spec.n_embd)
    yield from _LAYERS.get(spec.family, _plain_layer)(spec, kind)
    if kind == DRAFT:
        yield "nextn.shared_head_norm.weight", (spec.n_embd,)


def _plain_layer(spec: ModelSpec, kind: str) -> _Entries:
    if kind in (MAMBA, PARALLEL):
        assert spec.ssm
        yield from _ssm(spec.ssm, spec.n_embd)
    if kind in (ATTENTION, PARALLEL, DRAFT):
        assert spec.attention
        yield from _attention(spec.attention, spec.n_embd)
    if kind == DRAFT:
        yield "post_attention_norm.weight", (spec.n_embd,)
    if kind in (MLP, EXPERTS, DRAFT):
        yield from _feed_forward(spec, gated=False)
    if spec.family in (Family.GRANITE, Family.FALCON_H1, Family.LLAMA):
        yield "ffn_norm" if spec.family is Family.FALCON_H1 else "ffn_norm.weight", (spec.n_embd,)
        yield from _feed_forward(spec, gated=True)


def _minimax_layer(spec: ModelSpec, kind: str) -> _Entries:
    assert spec.attention
    yield from _attention(spec.attention, spec.n_embd, normed=True)
    yield "ffn_norm.weight", (spec.n_embd,)
    if kind != SPARSE:
        yield from _mlp("", (), spec.n_embd, spec.n_ff, gated=True)
        return
    assert spec.indexer
    yield "indexer.q_proj.weight", (spec.attention.n_head_kv * spec.indexer.head_dim, spec.n_embd)
    yield "indexer.k_proj.weight", (spec.indexer.head_dim, spec.n_embd)
    yield "indexer.q_norm.weight", (spec.indexer.head_dim,)
    yield "indexer.k_norm.weight", (spec.indexer.head_dim,)
    yield from _feed_forward(spec, gated=True)


def _mamba1_layer(spec: ModelSpec, _kind: str) -> _Entries:
    ssm = spec.ssm
    assert ssm
    yield "ssm_in.weight", (2 * ssm.d_inner, spec.n_embd)
    yield "ssm_conv1d.weight", (ssm.d_inner, ssm.d_conv)
    yield "ssm_conv1d.bias", (ssm.d_inner,)
    yield "ssm_x.weight", (ssm.dt_rank + 2 * ssm.d_state, ssm.d_inner)
    yield "ssm_dt.weight", (ssm.d_inner, ssm.dt_rank)
    yield "ssm_dt.bias", (ssm.d_inner,)
    yield "ssm_a", (ssm.d_inner, ssm.d_state)
    yield "ssm_d", (ssm.d_inner,)
    yield "ssm_out.weight", (spec.n_embd, ssm.d_inner)


def _qwen_layer(spec: ModelSpec, kind: str) -> _Entries:
    assert spec.ssm
    assert spec.attention
    if kind == DELTA:
        yield from _delta_net(spec.ssm, spec.n_embd, merged_gates=spec.family is Family.QWEN3_NEXT)
    else:
        yield from _attention(spec.attention, spec.n_embd, normed=True, gated=True)
    yield "post_attention_norm.weight", (spec.n_embd,)
    yield from _feed_forward(spec, gated=True)
    if spec.experts:
        yield "ffn_gate_inp_shexp.weight", (spec.n_embd,)


def _kimi_layer(spec: ModelSpec, kind: str) -> _Entries:
    assert spec.ssm
    assert spec.attention
    yield from _kda(spec.ssm, spec.n_embd) if kind == DELTA else _latent_attention(spec.attention, spec.n_embd)
    yield "ffn_norm.weight", (spec.n_embd,)
    yield from _feed_forward(spec, gated=True)


def _gpt_oss_layer(spec: ModelSpec, _kind: str) -> _Entries:
    assert spec.attention
    for role, shape in (*_attention(spec.attention, spec.n_embd), *_feed_forward(spec, gated=True)):
        yield role, shape
        yield role.replace("weight", "bias"), shape[:-1]
    yield "attn_sinks.weight", (spec.attention.n_head,)
    yield "post_attention_norm.weight", (spec.n_embd,)


_LAYERS = {
    Family.MINIMAX_M3: _minimax_layer,
    Family.MAMBA1: _mamba1_layer,
    **dict.fromkeys(QWENS, _qwen_layer),
    Family.KIMI_LINEAR: _kimi_layer,
    Family.GPT_OSS: _gpt_oss_layer,
}


def _ssm(ssm: Ssm, n_embd: int) -> _Entries:
    yield "ssm_in.weight", (sum(ssm.projection_sizes), n_embd)
    yield "ssm_conv1d.weight", (ssm.conv_channels, ssm.d_conv)
    yield "ssm_conv1d.bias", (ssm.conv_channels,)
    yield "ssm_dt.bias", (ssm.n_head,)
    yield "ssm_a", (ssm.n_head, 1)
    yield "ssm_d", (ssm.n_head, 1)
    if ssm.has_norm:
        yield "ssm_norm.weight", (ssm.n_group, ssm.d_inner // ssm.n_group)
    yield "ssm_out.weight", (n_embd, ssm.d_inner)


def _delta_net(ssm: Ssm, n_embd: int, merged_gates: bool) -> _Entries:
    yield "attn_qkv.weight", (ssm.conv_channels, n_embd)
    yield "attn_gate.weight", (ssm.d_inner, n_embd)
    if merged_gates:
        yield "ssm_ba.weight", (2 * ssm.n_head, n_embd)
    else:
        yield "ssm_beta.weight", (ssm.n_head, n_embd)
        yield "ssm_alpha.weight", (ssm.n_head, n_embd)
    yield "ssm_conv1d.weight", (ssm.conv_channels, ssm.d_conv)
    yield "ssm_dt.bias", (ssm.n_head,)
    yield "ssm_a", (ssm.n_head,)
    yield "ssm_norm.weight", (ssm.head_dim,)
    yield "ssm_out.weight", (n_embd, ssm.d_inner)


def _kda(ssm: Ssm, n_embd: int) -> _Entries:
    """Kimi's delta net. Its decay (f) and its output's gate (g) are products of low rank."""
    yield from _attention(Attention(ssm.n_head, ssm.n_head, ssm.head_dim), n_embd)
    for part in "qkv":
        yield f"ssm_conv1d_{part}.weight", (ssm.d_inner, 1, ssm.d_conv)
    for gate in "fg":
        yield f"ssm_{gate}_a.weight", (ssm.head_dim, n_embd)
        yield f"ssm_{gate}_b.weight", (ssm.d_inner, ssm.head_dim)
    yield "ssm_beta.weight", (ssm.n_head, n_embd)
    yield "ssm_dt.bias", (ssm.d_inner,)
    yield "ssm_a", (ssm.n_head, 1)
    yield "ssm_norm.weight", (ssm.head_dim,)


def _attention(attention: Attention, n_embd: int, *, normed: bool = False, gated: bool = False) -> _Entries:
    """`normed` is for each head of q and k. If `gated`, q's product also gives a gate for the output."""
    d_query, d_key = attention.n_head * attention.head_dim, attention.n_head_kv * attention.head_dim
    yield "attn_q.weight", (2 * d_query if gated else d_query, n_embd)
    yield "attn_k.weight", (d_key, n_embd)
    yield "attn_v.weight", (d_key, n_embd)
    yield "attn_output.weight", (n_embd, d_query)
    if normed:
        yield "attn_q_norm.weight", (attention.head_dim,)
        yield "attn_k_norm.weight", (attention.head_dim,)


def _latent_attention(attention: Attention, n_embd: int) -> _Entries:
    n_head, head_dim, rank = attention.n_head, attention.head_dim, attention.kv_rank
    yield "attn_q.weight", (n_head * (head_dim + attention.n_rotated), n_embd)
    yield "attn_kv_a_mqa.weight", (rank + attention.n_rotated, n_embd)
    yield "attn_kv_a_norm.weight", (rank,)
    yield "attn_k_b.weight", (n_head, rank, head_dim)
    yield "attn_v_b.weight", (n_head, head_dim, rank)
    yield "attn_output.weight", (n_embd, n_head * head_dim)


def _feed_forward(spec: ModelSpec, gated: bool) -> _Entries:
    if not spec.experts:
        yield from _mlp("", (), spec.n_embd, spec.n_ff, gated)
        return
    yield from _experts(spec.experts, spec.n_embd, gated)
    if spec.has_sigmoid_router:
        yield "exp_probs_b.bias", (spec.experts.n_expert,)


def _experts(experts: Experts, n_embd: int, gated: bool) -> _Entries:
    yield "ffn_gate_inp.weight", (experts.n_expert, n_embd)
    if experts.n_latent:
        yield "ffn_latent_down.weight", (experts.n_latent, n_embd)
        yield "ffn_latent_up.weight", (n_embd, experts.n_latent)
    yield from _mlp("_exps", (experts.n_expert,), experts.n_latent or n_embd, experts.n_ff, gated)
    if experts.n_ff_shared:
        yield from _mlp("_shexp", (), n_embd, experts.n_ff_shared, gated)


def _mlp(suffix: str, stack: Shape, width: int, n_ff: int, gated: bool) -> _Entries:
    if gated:
        yield f"ffn_gate{suffix}.weight", (*stack, n_ff, width)
    yield f"ffn_up{suffix}.weight", (*stack, n_ff, width)
    yield f"ffn_down{suffix}.weight", (*stack, width, n_ff)
