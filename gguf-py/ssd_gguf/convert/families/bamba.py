"""Bamba: the layers of a dense Granite hybrid, with no multipliers, and RoPE on part of each head."""

from dataclasses import replace
from typing import ClassVar

from ...spec import ATTENTION, MAMBA, Attention, Family, ModelSpec
from .recipe import Recipe, attention_names, feed_forward_names, ssm_names


class Bamba(Recipe):
    title = "Bamba"
    default_n_ctx = 262144
    names: ClassVar = {
        "attn_norm.weight": "input_layernorm.weight",
        "ffn_norm.weight": "pre_ff_layernorm.weight",
        "output_norm.weight": "final_layernorm.weight",
        **ssm_names("mamba"),
        **attention_names("self_attn"),
        **feed_forward_names("feed_forward"),
    }

    def read_spec(self) -> ModelSpec:
        config = self.config
        config.require(mamba_expand=2, mlp_bias=False)
        layers, ssm = self._layers(), self.read_prefixed_ssm(2 * config.size("hidden_size"))
        n_ff, norm_eps = config.size("intermediate_size"), config.number("rms_norm_eps", default=1e-5)
        return self.read_hybrid(Family.GRANITE, layers, ssm, self._attention(), n_ff=n_ff, norm_eps=norm_eps)

    def _layers(self) -> str:
        config = self.config
        indices = range(self.read_layer_count("num_hidden_layers"))
        listed = config.raw("attn_layer_indices") or []
        if not isinstance(listed, list) or any(index not in indices for index in listed):
            raise config.error(f"attn_layer_indices should be a list of layers, from 0 to {indices[-1]}")
        layers = "".join(ATTENTION if index in listed else MAMBA for index in indices)
        self.check_layers(layers)
        return layers

    def _attention(self) -> Attention:
        config = self.config
        attention = self.read_attention(has_rope=False)
        stated = config.section("rope_parameters").over(config)
        by_factor = int(attention.head_dim * stated.number("partial_rotary_factor", default=0.5))
        n_rotated = config.size("attn_rotary_emb", default=by_factor)
        if "partial_rotary_factor" in stated and n_rotated != by_factor:
            raise config.error(
                f"attn_rotary_emb is {n_rotated} but partial_rotary_factor gives {by_factor}; remove one"
            )
        if not 0 < n_rotated <= attention.head_dim:
            raise config.error(f"RoPE cannot cover {n_rotated} of a head's {attention.head_dim} dimensions")
        return replace(attention, rope_base=self.read_rope_base(), n_rotated=n_rotated)
