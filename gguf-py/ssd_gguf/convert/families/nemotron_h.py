"""Nemotron-H, dense or with experts: each layer is one mixer."""

from typing import ClassVar

from ...layout import Tensor
from ...spec import ATTENTION, EXPERTS, MAMBA, MLP, Experts, Family, ModelSpec, Ssm
from ..inventory import Inventory
from ..runs import Run, joined, whole
from .recipe import (
    Recipe,
    attention_names,
    check_experts,
    check_layers,
    in_layer,
    read_attention,
    read_layer_list,
    ssm_names,
)

_KINDS = MAMBA + ATTENTION + MLP + EXPERTS
_EXPERT_MATRICES = {"ffn_up_exps.weight": "up_proj", "ffn_down_exps.weight": "down_proj"}


class NemotronH(Recipe):
    title = "Nemotron-H"
    names: ClassVar = {
        "attn_norm.weight": "norm.weight",
        "output_norm.weight": "norm_f.weight",
        **ssm_names("mixer"),
        **attention_names("mixer"),
        "ffn_up.weight": "mixer.up_proj.weight",
        "ffn_down.weight": "mixer.down_proj.weight",
        "ffn_gate_inp.weight": "mixer.gate.weight",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down.weight": "mixer.fc1_latent_proj.weight",
        "ffn_latent_up.weight": "mixer.fc2_latent_proj.weight",
        "ffn_up_shexp.weight": "mixer.shared_experts.up_proj.weight",
        "ffn_down_shexp.weight": "mixer.shared_experts.down_proj.weight",
    }

    def read_spec(self) -> ModelSpec:
        config = self.config
        config.require(
            use_bias=False, mamba_proj_bias=False, mlp_bias=False, mlp_hidden_act="relu2", mamba_hidden_act="silu"
        )
        layers = self._layers()
        # The inner size is heads x dim, whatever `expand` says, and a bare `head_dim` is attention's.
        ssm = Ssm(
            n_head=config.size("mamba_num_heads"),
            head_dim=config.size("mamba_head_dim"),
            d_state=config.size("ssm_state_size", "mamba_state_dim"),
            n_group=config.size("n_groups", "mamba_num_groups", "mamba_n_groups"),
            d_conv=config.size("conv_kernel", "mamba_d_conv", default=4),
        )
        return ModelSpec(
            Family.NEMOTRON_H,
            layers,
            config.size("hidden_size"),
            config.size("vocab_size"),
            ssm,
            read_attention(config, has_rope=False),
            n_ff=config.size("intermediate_size") if MLP in layers else 0,
            experts=self._experts() if EXPERTS in layers else None,  # a re-saved dense model has expert keys too
            norm_eps=config.number(
                "layer_norm_epsilon", default=config.number("rms_norm_eps", "norm_eps", default=1e-5)
            ),
            n_ctx=config.size("max_position_embeddings", default=4096),
        )

    def runs(self, tensor: Tensor, inventory: Inventory, spec: ModelSpec) -> list[Run]:
        if tensor.role not in _EXPERT_MATRICES:
            return super().runs(tensor, inventory, spec)
        experts, matrix = in_layer(tensor, "mixer.experts"), _EXPERT_MATRICES[tensor.role]
        if f"{experts}.{matrix}" in inventory:
            return whole(inventory.take(f"{experts}.{matrix}", tensor.shape))
        return joined(
            inventory.take(f"{experts}.{index}.{matrix}.weight", tensor.shape[1:]) for index in range(tensor.shape[0])
        )

    def _layers(self) -> str:
        config = self.config
        has_list = "layers_block_type" in config or "layer_types" in config
        listed = read_layer_list(config, _KINDS) if has_list else None
        layers = config.text("hybrid_override_pattern", default=listed)
        if unknown := [letter for letter in layers if letter not in _KINDS]:
            raise config.error(f"hybrid_override_pattern has {unknown[0]!r}; expected only {' '.join(_KINDS)}")
        if listed not in (None, layers):
            raise config.error(f"hybrid_override_pattern is {layers} but layers_block_type gives {listed}; remove one")
        if MLP in layers and EXPERTS in layers:
            raise config.error("llama.cpp cannot run a Nemotron-H that has both MLP and expert layers")
        check_layers(config, layers)
        return layers

    def _experts(self) -> Experts:
        config = self.config
        n_group, n_group_used = config.size("n_group", default=1), config.size("topk_group", default=1)
        if n_group_used >= n_group:  # choosing every group is no choice, and llama.cpp refuses it
            n_group = n_group_used = 1
        experts = Experts(
            n_expert=config.size("n_routed_experts", "num_local_experts"),
            n_used=config.size("num_experts_per_tok"),
            n_ff=config.size("moe_intermediate_size"),
            n_ff_shared=config.size("moe_shared_expert_intermediate_size"),
            n_latent=config.size("moe_latent_size", default=0, least=0),
            normalize_weights=config.flag("norm_topk_prob", default=True),
            weights_scale=config.number("routed_scaling_factor", default=1.0),
            n_group=n_group,
            n_group_used=n_group_used,
        )
        return check_experts(config, experts)
