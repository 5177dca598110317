"""Nemotron-H, dense or with experts: each layer is one mixer. Puzzle gives each layer's experts their own sizes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ...errors import ModelError
from ...layout import Tensor
from ...spec import ATTENTION, DRAFT, EXPERTS, MAMBA, MLP, Experts, Family, ModelSpec, Ssm
from ..config import Config
from ..inventory import Inventory
from ..runs import Run, whole
from ..stored import transposed
from .recipe import Recipe, attention_names, check_experts, in_layer, one_by_one, ssm_names

_KINDS = MAMBA + ATTENTION + MLP + EXPERTS
# A stack of experts as transformers and MLX name it, and as NeMo AutoModel does, which transposes each matrix.
_STACKS = {
    "ffn_up_exps.weight": (("experts.up_proj", "switch_mlp.fc1.weight"), "experts.gate_and_up_projs"),
    "ffn_down_exps.weight": (("experts.down_proj", "switch_mlp.fc2.weight"), "experts.down_projs"),
}
_DRAFT_NAMES = {
    "nextn.enorm.weight": "enorm.weight",
    "nextn.hnorm.weight": "hnorm.weight",
    "nextn.eh_proj.weight": "eh_proj.weight",
    "post_attention_norm.weight": "norm.weight",
    "nextn.shared_head_norm.weight": "final_layernorm.weight",
}


class NemotronH(Recipe):
    title = "Nemotron-H"
    default_n_ctx = 4096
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
        eps_keys = ("layer_norm_epsilon",) if "layer_norm_epsilon" in config else ("rms_norm_eps", "norm_eps")
        attention, norm_eps = self.read_attention(has_rope=False), config.number(*eps_keys, default=1e-5)
        n_ff = config.size("intermediate_size") if MLP in layers else 0
        spec = self.read_hybrid(Family.NEMOTRON_H, layers, ssm, attention, n_ff=n_ff, norm_eps=norm_eps)
        blocks = [block.over(config) for block in config.sections("block_configs")] or [config] * len(layers)
        # A re-saved dense model has expert keys too.
        by_layer = [_read_experts(part) if kind == EXPERTS else None for kind, part in zip(layers, blocks, strict=True)]
        return self._with_experts(spec, by_layer)

    def with_draft_head(self) -> ModelSpec:
        config, spec = self.config, self.spec
        if not spec.experts:
            raise ModelError("llama.cpp runs one only in a Nemotron-H with experts")
        if not config.size("num_nextn_predict_layers", default=0, least=0):
            raise ModelError("the config's num_nextn_predict_layers does not ask for one")
        blocks = config.sections("mtp_block_configs")
        names = [block.text("block_type") for block in blocks] or config.texts("mtp_layers_block_type", default=[])
        layers = self.layer_letters(names, _KINDS) or config.text("mtp_hybrid_override_pattern", default="*E")
        if layers != ATTENTION + EXPERTS:
            raise ModelError(f"its layers are {layers}, and llama.cpp runs only {ATTENTION + EXPERTS}")
        own = _read_experts(blocks[1].over(config)) if blocks else spec.experts
        by_layer = spec.layer_experts or [spec.experts if kind == EXPERTS else None for kind in spec.layers]
        if own.n_expert != spec.experts.n_expert or (by_layer[0] and by_layer[0].n_used != own.n_used):
            raise ModelError("llama.cpp cannot give it a number of experts of its own")
        self.check_layer_count(len(spec.layers) + 1)
        return self._with_experts(replace(spec, layers=spec.layers + DRAFT), [*by_layer, own])

    def runs(self, tensor: Tensor, inventory: Inventory, spec: ModelSpec) -> list[Run]:
        if tensor.role not in _STACKS:
            return super().runs(tensor, inventory, spec)
        mixer = self._place(tensor, "mixer")
        stacked, swapped = _STACKS[tensor.role]
        if f"{mixer}.{swapped}" in inventory:
            n_expert, n_row, n_column = tensor.shape
            return whole(transposed(inventory.take(f"{mixer}.{swapped}", (n_expert, n_column, n_row)), tensor.shape))
        names = tuple(f"{mixer}.{name}" for name in stacked)
        return one_by_one(tensor, inventory, f"{mixer}.experts") or whole(inventory.take(names, tensor.shape))

    def spellings(self, tensor: Tensor) -> tuple[str, ...]:
        if tensor.role == "output_norm.weight":
            return (self.names[tensor.role], "norm.weight")  # the second is NeMo AutoModel's
        return (self._place(tensor, _DRAFT_NAMES.get(tensor.role) or self.names[tensor.role]),)

    def _place(self, tensor: Tensor, name: str) -> str:
        if tensor.layer != len(self.spec.layers):
            return in_layer(tensor, name)
        is_first = tensor.role.startswith(("attn_", "nextn.e", "nextn.h"))
        return f"mtp.layers.{0 if is_first else 1}.{name}"

    def _with_experts(self, spec: ModelSpec, by_layer: Sequence[Experts | None]) -> ModelSpec:
        distinct = list(dict.fromkeys(filter(None, by_layer)))
        if len({replace(experts, n_expert=0, n_used=0, n_ff=0) for experts in distinct}) > 1:
            raise self.config.error("llama.cpp lets only the experts' count, width and top-k differ between layers")
        largest = max(distinct, key=lambda experts: experts.n_expert, default=None)
        return replace(spec, experts=largest, layer_experts=tuple(by_layer) if len(distinct) > 1 else ())

    def _layers(self) -> str:
        config = self.config
        has_list = "layers_block_type" in config or "layer_types" in config
        if blocks := config.sections("block_configs"):
            listed: str | None = self.layer_letters([block.text("block_type") for block in blocks], _KINDS)
        else:
            listed = self.read_layer_list(_KINDS) if has_list else None
        layers = config.text("hybrid_override_pattern", default=listed)
        if unknown := [letter for letter in layers if letter not in _KINDS]:
            raise config.error(f"hybrid_override_pattern has {unknown[0]!r}; expected only {' '.join(_KINDS)}")
        if listed not in (None, layers):
            key = "block_configs" if blocks else "layers_block_type"
            raise config.error(f"hybrid_override_pattern is {layers} but {key} gives {listed}; remove one")
        if MLP in layers and EXPERTS in layers:
            raise config.error("llama.cpp cannot run a Nemotron-H that has both MLP and expert layers")
        self.check_layers(layers)
        return layers


def config_of(spec: ModelSpec) -> dict[str, Any]:
    """The layers and sizes under transformers' keys, for the scripts that write a checkpoint."""
    assert spec.attention
    assert spec.ssm
    config = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": spec.layers,
        "vocab_size": spec.n_vocab,
        "hidden_size": spec.n_embd,
        "intermediate_size": spec.n_ff,
        "mamba_num_heads": spec.ssm.n_head,
        "mamba_head_dim": spec.ssm.head_dim,
        "ssm_state_size": spec.ssm.d_state,
        "n_groups": spec.ssm.n_group,
        "conv_kernel": spec.ssm.d_conv,
        "num_attention_heads": spec.attention.n_head,
        "num_key_value_heads": spec.attention.n_head_kv,
        "head_dim": spec.attention.head_dim,
    }
    if experts := spec.experts:
        config |= {
            "n_routed_experts": experts.n_expert,
            "num_experts_per_tok": experts.n_used,
            "moe_intermediate_size": experts.n_ff,
            "moe_shared_expert_intermediate_size": experts.n_ff_shared,
        }
    return config


def _read_experts(config: Config) -> Experts:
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
