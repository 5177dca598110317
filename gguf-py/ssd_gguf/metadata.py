"""The GGUF keys that describe a model's architecture."""

from gguf import ExpertGatingFuncType, GGUFWriter, RopeScalingType

from .spec import (
    ATTENTION,
    DRAFT,
    EXPERTS,
    MLP,
    QWENS,
    Attention,
    Experts,
    Family,
    Indexer,
    ModelSpec,
    Scales,
    Ssm,
)


def add_architecture(writer: GGUFWriter, spec: ModelSpec) -> None:
    writer.add_block_count(len(spec.layers))
    writer.add_context_length(spec.n_ctx)
    writer.add_embedding_length(spec.n_embd)
    writer.add_vocab_size(spec.n_vocab)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    if spec.ssm:
        _add_ssm(writer, spec.ssm)

    n_ff = spec.experts.n_ff if spec.experts else spec.n_ff
    if spec.family is Family.NEMOTRON_H:
        # llama.cpp tells this family's layers apart by which of n_ff and n_head_kv is zero.
        widths = [n_ff if kind in (MLP, EXPERTS, DRAFT) else 0 for kind in spec.layers]
        writer.add_feed_forward_length(_expert_widths(spec) or widths)
        writer.add_layer_norm_eps(spec.norm_eps)
    elif spec.family in (Family.MINIMAX_M3, Family.KIMI_LINEAR):
        writer.add_feed_forward_length(spec.n_ff)
        writer.add_leading_dense_block_count(spec.layers.count(ATTENTION) if spec.family is Family.MINIMAX_M3 else 1)
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)
    else:
        writer.add_feed_forward_length(n_ff)
    if DRAFT in spec.layers:
        writer.add_nextn_predict_layers(spec.layers.count(DRAFT))

    if spec.attention:
        _add_attention(writer, spec.attention, spec.kv_heads)
    elif spec.ssm and spec.family is not Family.MAMBA1:
        # Build 9222 reads the number of SSM heads from this key. The others ignore it.
        writer.add_head_count(spec.ssm.n_head)
    if spec.indexer and spec.attention:
        _add_indexer(writer, spec.indexer, spec.attention.n_head_kv)
    if spec.experts:
        _add_experts(writer, spec.experts, spec)
    if spec.scales:
        _add_scales(writer, spec.scales)
    _add_family_keys(writer, spec)


def _add_family_keys(writer: GGUFWriter, spec: ModelSpec) -> None:
    if spec.family in QWENS:
        writer.add_full_attention_interval(spec.layers.index(ATTENTION) + 1)
    if spec.family is Family.QWEN35:
        writer.add_rope_dimension_sections([11, 11, 10, 0])  # the pairs that turn with time, height and width
    if spec.family is Family.KIMI_LINEAR and spec.ssm:
        writer.add_kda_head_dim(spec.ssm.head_dim)
    if spec.family is Family.GPT_OSS:
        writer.add_rope_scaling_type(RopeScalingType.YARN)
        writer.add_rope_scaling_factor(32)
        writer.add_rope_scaling_orig_ctx_len(4096)


def _add_ssm(writer: GGUFWriter, ssm: Ssm) -> None:
    writer.add_ssm_conv_kernel(ssm.d_conv)
    writer.add_ssm_inner_size(ssm.d_inner)
    writer.add_ssm_state_size(ssm.d_state)
    writer.add_ssm_group_count(ssm.n_group)
    writer.add_ssm_time_step_rank(ssm.dt_rank or ssm.n_head)  # all but Mamba-1 have one dt per head


def _add_attention(writer: GGUFWriter, attention: Attention, kv_heads: list[int]) -> None:
    writer.add_head_count(attention.n_head)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(attention.kv_rank + attention.n_rotated if attention.kv_rank else attention.head_dim)
    writer.add_value_length(attention.kv_rank or attention.head_dim)
    writer.add_rope_dimension_count(attention.n_rotated or attention.head_dim)
    writer.add_rope_scaling_finetuned(attention.rope_base is not None)  # Granite's switch for RoPE
    if attention.rope_base is not None:
        writer.add_rope_freq_base(attention.rope_base)
    if attention.window:
        writer.add_sliding_window(attention.window)
    if attention.kv_rank:
        writer.add_kv_lora_rank(attention.kv_rank)
        writer.add_key_length_mla(attention.head_dim + attention.n_rotated)
        writer.add_value_length_mla(attention.head_dim)


def _add_indexer(writer: GGUFWriter, indexer: Indexer, n_head: int) -> None:
    """The gguf package does not have all of these keys."""
    sizes = {
        "head_count": n_head,
        "key_length": indexer.head_dim,
        "block_size": indexer.page_size,
        "top_k": indexer.n_selected,
        "local_blocks": indexer.n_local,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"{writer.arch}.attention.indexer.{key}", size)


def _add_experts(writer: GGUFWriter, experts: Experts, spec: ModelSpec) -> None:
    writer.add_expert_count(experts.n_expert)
    if spec.layer_experts:
        # llama.cpp's draft head takes its number from the first layer, so the layers without experts repeat it.
        unused = spec.layer_experts[-1] if DRAFT in spec.layers else None
        n_used = [each.n_used if each else unused.n_used if unused else 0 for each in spec.layer_experts]
        writer.add_array(f"{writer.arch}.expert_used_count", n_used)
    else:
        writer.add_expert_used_count(experts.n_used)
    writer.add_expert_shared_feed_forward_length(experts.n_ff_shared)
    if spec.family is Family.GRANITE:  # feed_forward_length is its experts'
        return
    if spec.layer_experts:
        writer.add_array(f"{writer.arch}.expert_feed_forward_length", _expert_widths(spec))
    else:
        writer.add_expert_feed_forward_length(experts.n_ff)
    if not spec.has_sigmoid_router:
        return
    writer.add_expert_shared_count(1)
    writer.add_expert_weights_norm(experts.normalize_weights)
    writer.add_expert_weights_scale(experts.weights_scale)
    writer.add_expert_group_count(experts.n_group)
    writer.add_expert_group_used_count(experts.n_group_used)
    if experts.n_latent:
        writer.add_uint32(f"{writer.arch}.moe_latent_size", experts.n_latent)


def _expert_widths(spec: ModelSpec) -> list[int]:
    return [experts.n_ff if experts else 0 for experts in spec.layer_experts]


def _add_scales(writer: GGUFWriter, scales: Scales) -> None:
    writer.add_embedding_scale(scales.embedding)
    writer.add_residual_scale(scales.residual)
    writer.add_attention_scale(scales.attention)
    writer.add_logit_scale(scales.logit_divisor)
