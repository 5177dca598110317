"""Falcon-H1: each layer has attention beside the SSM, then a gated MLP.

The model scales many activations by constants. llama.cpp does not, so they are folded into the weights.
"""

from dataclasses import replace
from itertools import accumulate
from typing import ClassVar

from ...errors import ModelError
from ...layout import EMBEDDING, Tensor
from ...spec import PARALLEL, Family, ModelSpec
from ..inventory import Inventory
from ..runs import Run, rows
from .bamba import Bamba
from .recipe import Recipe

_MULTIPLIED = ("embedding", "lm_head", "attention_in", "attention_out", "key", "ssm_in", "ssm_out")


class FalconH1(Recipe):
    title = "Falcon-H1"
    default_n_ctx = 8192
    names: ClassVar = Bamba.names | {"ffn_norm": Bamba.names["ffn_norm.weight"]}

    def read_spec(self) -> ModelSpec:
        config = self.config
        config.require(projectors_bias=False, mlp_bias=False, mamba_use_mlp=True)
        has_norm = config.flag("mamba_rms_norm", default=False)
        if has_norm and config.flag("mamba_norm_before_gate", default=True):
            raise config.error("mamba_norm_before_gate must be false: llama.cpp applies the gate first")
        self._multipliers = {name: config.number(f"{name}_multiplier", default=1.0) for name in _MULTIPLIED}
        self._mlp_multipliers = config.numbers("mlp_multipliers", default=[1.0] * 2)
        self._ssm_multipliers = config.numbers("ssm_multipliers", default=[1.0] * 5)  # of z, x, B, C and dt
        n_embd = config.size("hidden_size")
        d_inner = config.size("mamba_d_ssm", default=n_embd * config.size("mamba_expand", default=2))
        layers = PARALLEL * self.read_layer_count("num_hidden_layers")
        ssm, attention = self.read_prefixed_ssm(d_inner, has_norm=has_norm), self.read_attention(has_rope=True)
        n_ff, norm_eps = config.size("intermediate_size"), config.number("rms_norm_eps", default=1e-5)
        return self.read_hybrid(Family.FALCON_H1, layers, ssm, attention, n_ff=n_ff, norm_eps=norm_eps)

    def runs(self, tensor: Tensor, inventory: Inventory, spec: ModelSpec) -> list[Run]:
        if tensor.role == "ssm_conv1d.weight" and self.source(tensor, inventory).shape[1:] == (tensor.shape[1], 1):
            raise ModelError("MLX saved this Falcon-H1, and may have folded in its multipliers; convert the original")
        if tensor.role != "ssm_in.weight":
            scale = self._scales(spec.tied_output).get(tensor.role, 1.0)
            return [replace(run, scale=scale) for run in super().runs(tensor, inventory, spec)]
        assert spec.ssm
        source, sizes = self.source(tensor, inventory), spec.ssm.projection_sizes
        return [
            rows(source, end - size, size, scale * self._multipliers["ssm_in"])
            for end, size, scale in zip(accumulate(sizes), sizes, self._ssm_multipliers, strict=True)
        ]

    def _scales(self, tied_output: bool) -> dict[str, float]:
        embedding, attention_in = self._multipliers["embedding"], self._multipliers["attention_in"]
        gate, down = self._mlp_multipliers
        return {
            EMBEDDING: embedding,
            # The last norm takes the logits' multiplier, so that a tied matrix can stay tied.
            "output_norm.weight": self._multipliers["lm_head"] / (embedding if tied_output else 1),
            "attn_q.weight": attention_in,
            "attn_k.weight": attention_in * self._multipliers["key"],
            "attn_v.weight": attention_in,
            "attn_output.weight": self._multipliers["attention_out"],
            "ssm_out.weight": self._multipliers["ssm_out"],
            "ffn_gate.weight": gate,
            "ffn_down.weight": down,
        }
