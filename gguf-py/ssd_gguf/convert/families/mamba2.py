"""Mamba-2, in transformers' layout, the original releases' and Codestral's."""

from typing import ClassVar

from ...spec import MAMBA, Family, ModelSpec, Ssm
from .recipe import Recipe, ssm_names


class Mamba2(Recipe):
    title = "Mamba-2"
    names: ClassVar = {"attn_norm.weight": "norm.weight", "output_norm.weight": "norm_f.weight", **ssm_names("mixer")}

    def read_spec(self) -> ModelSpec:
        config = self.config
        config.require(rms_norm=True, d_intermediate=0, attn_layer_idx=[])
        n_embd = config.size("hidden_size", "d_model", "dim")
        n_vocab = config.size("vocab_size")
        if "hidden_size" in config:
            ssm = self._transformers_ssm(n_embd)
        else:
            ssm = self._original_ssm(n_embd)
            n_vocab += -n_vocab % config.size("pad_vocab_size_multiple", default=8)
        layers = MAMBA * self.read_layer_count("num_hidden_layers", "n_layer", "n_layers")
        norm_eps = config.number("layer_norm_epsilon", "norm_eps", default=1e-5)
        return ModelSpec(Family.MAMBA2, layers, n_embd, n_vocab, ssm, norm_eps=norm_eps)

    def _transformers_ssm(self, n_embd: int) -> Ssm:
        config = self.config
        # Not norm_before_gate: Codestral's config sets it, though the model gates first and transformers ignores it.
        config.require(use_bias=False, hidden_act="silu")
        head_dim = config.size("head_dim", default=64)
        n_head = self._count_heads(n_embd * config.number("expand", default=2), head_dim)
        if (listed := config.size("num_heads", default=n_head)) != n_head:
            raise config.error(f"num_heads is {listed}, but hidden_size x expand / head_dim is {n_head}")
        d_state, n_group = config.size("state_size", default=128), config.size("n_groups", default=8)
        return Ssm(n_head, head_dim, d_state, n_group, config.size("conv_kernel", default=4))

    def _original_ssm(self, n_embd: int) -> Ssm:
        mixer = self.config.section("ssm_cfg")
        if "ssm_cfg" in self.config and mixer.text("layer", default="Mamba1") != "Mamba2":
            raise mixer.error('layer is not "Mamba2": a Mamba-1 model cannot be converted')
        mixer.require(bias=False, rmsnorm=True, norm_before_gate=False, D_has_hdim=False)
        d_inner = n_embd * mixer.number("expand", default=2)
        mixer.require(d_ssm=d_inner)
        head_dim = mixer.size("headdim", default=64)
        n_group = mixer.size("ngroups", default=self.config.size("n_groups", default=1))
        d_state, d_conv = mixer.size("d_state", default=128), mixer.size("d_conv", default=4)
        return Ssm(self._count_heads(d_inner, head_dim), head_dim, d_state, n_group, d_conv)

    def _count_heads(self, d_inner: float, head_dim: int) -> int:
        if d_inner % head_dim:
            raise self.config.error(f"the head dim ({head_dim}) does not divide the inner size ({d_inner:g})")
        return int(d_inner // head_dim)
