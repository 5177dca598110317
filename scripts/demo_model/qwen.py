"""A small Qwen3.5: transformers' own network, and the way between its weights and a GGUF file's."""

import json
from pathlib import Path

import numpy as np
import torch
from demo_model.qwen_spec import ATTENTION, SPEC, SSM
from gguf import GGUFReader, TokenType
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from ssd_gguf import layout
from ssd_gguf.file_types import find_file_type
from ssd_gguf.spec import DELTA
from ssd_gguf.tensor_types import TensorType
from ssd_gguf.vocabulary import PASS_THROUGH_TEMPLATE, Vocabulary
from ssd_gguf.writer import Model, write_model

_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_PARAMETERS = {f"{role}.weight": f"{module}.weight" for role, module in _MODULES.items()}
_PARAMETERS |= {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}


def _config() -> Qwen3_5TextConfig:
    rotated = ATTENTION.n_rotated / ATTENTION.head_dim
    return Qwen3_5TextConfig(
        vocab_size=SPEC.n_vocab,
        hidden_size=SPEC.n_embd,
        intermediate_size=SPEC.n_ff,
        num_hidden_layers=len(SPEC.layers),
        layer_types=["linear_attention" if kind == DELTA else "full_attention" for kind in SPEC.layers],
        num_attention_heads=ATTENTION.n_head,
        num_key_value_heads=ATTENTION.n_head_kv,
        head_dim=ATTENTION.head_dim,
        rope_parameters={"rope_type": "default", "rope_theta": ATTENTION.rope_base, "partial_rotary_factor": rotated},
        linear_num_key_heads=SSM.n_group,
        linear_num_value_heads=SSM.n_head,
        rms_norm_eps=SPEC.norm_eps,
        tie_word_embeddings=True,
    )


def _is_stored_less_one(tensor: layout.Tensor) -> bool:
    """In transformers, all norms' weights are, but for the gated one's."""
    return tensor.role.endswith("norm.weight") and tensor.role != "ssm_norm.weight"


class Qwen35(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = Qwen3_5ForCausalLM(_config())
        for name, weight in self.named_parameters():
            if name.endswith("dt_bias"):  # the heads start with memories of about a thousand tokens and of ten
                weight.data = torch.logspace(-3, -1, SSM.n_head).expm1().log()
            elif name.endswith("A_log"):
                nn.init.zeros_(weight)
            elif name.endswith("conv1d.weight"):
                nn.init.uniform_(weight, -0.5, 0.5)
            elif name.endswith(("embed_tokens.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
                nn.init.normal_(weight, std=0.05)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(tokens, use_cache=False).logits

    def _weight(self, tensor: layout.Tensor) -> Tensor:
        layer = "" if tensor.layer is None else f"layers.{tensor.layer}."
        return self.network.model.get_parameter(layer + _PARAMETERS[tensor.role]).data

    def write_gguf(self, path: Path, tokenizer: Tokenizer) -> None:
        def data(tensor: layout.Tensor, ggml_type: TensorType) -> list[np.ndarray]:
            weight = self._weight(tensor).cpu()
            values = -weight.exp() if tensor.role == "ssm_a" else weight + _is_stored_less_one(tensor)
            return [values.numpy().astype(np.float16 if ggml_type.name == "F16" else np.float32)]

        model = Model("ggml-ssd delta net", SPEC, _vocabulary(tokenizer), data)
        write_model(model, path, find_file_type("f16"), force=False, progress=False)

    def read_gguf(self, path: Path) -> None:
        stored = {tensor.name: tensor.data for tensor in GGUFReader(path).tensors}
        for tensor in layout.tensors_of(SPEC):
            weight = self._weight(tensor)
            values = torch.from_numpy(stored[tensor.name].astype(np.float32)).view_as(weight)
            weight.copy_((-values).log() if tensor.role == "ssm_a" else values - int(_is_stored_less_one(tensor)))


def _vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    ids, special = range(tokenizer.get_vocab_size()), tokenizer.get_added_tokens_decoder()
    return Vocabulary(
        tokens=list(map(tokenizer.id_to_token, ids)),
        types=[TokenType.CONTROL if each in special else TokenType.NORMAL for each in ids],
        pre_tokenizer="gpt-2",
        merges=list(map(" ".join, json.loads(tokenizer.to_str())["model"]["merges"])),
        special_ids={"bos": 0, "eos": 1},
        chat_templates={"default": PASS_THROUGH_TEMPLATE},
    ).padded(SPEC.n_vocab)
