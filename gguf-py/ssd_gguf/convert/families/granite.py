"""Granite 4 hybrids: each layer is a Mamba-2 or attention mixer, then a gated MLP with or without experts."""

import math
from dataclasses import replace
from typing import ClassVar

from ...layout import Tensor
from ...spec import ATTENTION, MAMBA, Experts, Family, ModelSpec, Scales
from ..inventory import Inventory
from ..runs import Run, rows, whole
from .recipe import Recipe, attention_names, check_experts, feed_forward_names, in_layer, one_by_one, ssm_names

# The second spelling is that of transformers 5's modules.
_EXPERT_NAMES = {
    "ffn_gate_inp.weight": ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
    "ffn_down_exps.weight": ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
}
_EXPERTS_INPUT = ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj")
_SHARED_INPUT = ("shared_mlp.input_linear.weight",)
_EXPERTS = "block_sparse_moe.experts"
# MLX stores the gate and the up projection apart.
_SPLIT_NAMES = feed_forward_names("mlp") | {
    role.replace(".", "_exps."): name for role, name in feed_forward_names("block_sparse_moe.switch_mlp").items()
}


class Granite(Recipe):
    title = "Granite 4 hybrid"
    default_n_ctx = 2048
    names: ClassVar = {
        "attn_norm.weight": "input_layernorm.weight",
        "ffn_norm.weight": "post_attention_layernorm.weight",
        "output_norm.weight": "norm.weight",
        **ssm_names("mamba"),
        **attention_names("self_attn"),
        "ffn_down.weight": "shared_mlp.output_linear.weight",
        "ffn_down_shexp.weight": "shared_mlp.output_linear.weight",
    }

    def read_spec(self) -> ModelSpec:
        config = self.config
        config.require(mamba_expand=2, normalization_function="rmsnorm")
        if "layer_types" in config or "layers_block_type" in config:
            layers = self.read_layer_list(MAMBA + ATTENTION)
        else:
            layers = MAMBA * self.read_layer_count("num_hidden_layers")
        self.check_layers(layers)
        n_embd = config.size("hidden_size")
        experts = self._experts()
        scales = Scales(
            embedding=config.number("embedding_multiplier", default=1.0),
            residual=config.number("residual_multiplier", default=1.0),
            attention=config.number("attention_multiplier", default=1.0),
            logit_divisor=config.number("logits_scaling", default=1.0),
        )
        if (positions := config.text("position_embedding_type", default="nope")) not in ("nope", "rope"):
            raise config.error(f'position_embedding_type should be "nope" or "rope", not {positions!r}')
        ssm, attention = self.read_prefixed_ssm(2 * n_embd), self.read_attention(has_rope=positions == "rope")
        n_ff = 0 if experts else config.size("shared_intermediate_size")
        spec = self.read_hybrid(Family.GRANITE, layers, ssm, attention, n_ff=n_ff, experts=experts, scales=scales)
        return replace(spec, norm_eps=config.number("rms_norm_eps", default=1e-6))

    def runs(self, tensor: Tensor, inventory: Inventory, spec: ModelSpec) -> list[Run]:
        if tensor.role in _SPLIT_NAMES and in_layer(tensor, _SPLIT_NAMES[tensor.role]) in inventory:
            return whole(inventory.take(in_layer(tensor, _SPLIT_NAMES[tensor.role]), tensor.shape))
        if "_exps." in tensor.role and (runs := one_by_one(tensor, inventory, in_layer(tensor, _EXPERTS))):
            return runs
        if tensor.role in _EXPERT_NAMES:
            return whole(inventory.take(_spellings(tensor, _EXPERT_NAMES[tensor.role]), tensor.shape))
        if tensor.role.startswith(("ffn_gate", "ffn_up")):
            return _half_of_fused(tensor, inventory)
        return super().runs(tensor, inventory, spec)

    def _experts(self) -> Experts | None:
        config = self.config
        if not (n_expert := config.size("num_local_experts", default=0, least=0)):
            return None
        n_used, n_ff = config.size("num_experts_per_tok"), config.size("intermediate_size")
        return check_experts(config, Experts(n_expert, n_used, n_ff, config.size("shared_intermediate_size", least=0)))


def _spellings(tensor: Tensor, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(in_layer(tensor, name) for name in names)


def _half_of_fused(tensor: Tensor, inventory: Inventory) -> list[Run]:
    """The checkpoint has the gate's rows, then the up projection's, for each expert in turn."""
    *stack, n_ff, n_embd = tensor.shape
    fused = inventory.take(_spellings(tensor, _EXPERTS_INPUT if stack else _SHARED_INPUT), (*stack, 2 * n_ff, n_embd))
    half = 1 if tensor.role.startswith("ffn_up") else 0
    return [rows(fused, (2 * expert + half) * n_ff, n_ff) for expert in range(math.prod(stack))]
