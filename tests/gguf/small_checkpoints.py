"""A small checkpoint of each architecture, saved by transformers, with random weights that all matter."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from small_tokenizers import N_VOCAB, save_byte_level, save_converted_sentencepiece

TOKENS = np.random.default_rng(0).integers(0, N_VOCAB, 256)

_COMMON = {"vocab_size": N_VOCAB, "hidden_size": 64}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2}
_NEMOTRON = _ATTENTION | {
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 80,
    "ssm_state_size": 32,
    "n_groups": 2,
    "intermediate_size": 96,
    "chunk_size": 32,
}
_NEMOTRON_MOE = _NEMOTRON | {
    "hybrid_override_pattern": "MEM*E",
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
_MAMBA2 = {"num_hidden_layers": 2, "num_heads": 4, "head_dim": 32, "state_size": 32, "chunk_size": 32}
_PREFIXED_SSM = {"mamba_n_heads": 4, "mamba_d_state": 32, "mamba_chunk_size": 32}
_GRANITE = {
    **_ATTENTION,
    **_PREFIXED_SSM,
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "intermediate_size": 32,
    "shared_intermediate_size": 96,
    "embedding_multiplier": 12,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
    "tie_word_embeddings": True,
}
_FALCON = {
    **_ATTENTION,
    **_PREFIXED_SSM,
    "num_hidden_layers": 2,
    "head_dim": 32,
    "intermediate_size": 96,
    "mamba_d_ssm": 192,
    "mamba_norm_before_gate": False,
    "rope_theta": 1e5,
    "embedding_multiplier": 5.5,
    "lm_head_multiplier": 0.8,
    "attention_in_multiplier": 0.9,
    "attention_out_multiplier": 0.7,
    "key_multiplier": 1.4,
    "mlp_multipliers": [0.6, 1.3],
    "ssm_in_multiplier": 1.25,
    "ssm_out_multiplier": 0.75,
    "ssm_multipliers": [0.7, 1.2, 0.9, 1.1, 0.5],
}
_BAMBA = _ATTENTION | _PREFIXED_SSM | {"num_hidden_layers": 3, "attn_layer_indices": [1], "intermediate_size": 96}

# model_type, the config, and the tokenizer's rule for splitting words (None: SentencePiece).
MODELS = {
    "nemotron": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-M*-"}, "tekken"),
    "nemotron-moe": ("nemotron_h", _NEMOTRON_MOE, "tekken"),
    "nemotron-latent-moe": (
        "nemotron_h",
        _NEMOTRON_MOE | {"moe_latent_size": 32, "n_group": 3, "topk_group": 2},
        "qwen2",
    ),
    "nemotron-no-conv-bias": (
        "nemotron_h",
        _NEMOTRON | {"hybrid_override_pattern": "M*", "use_conv_bias": False},
        "gpt-4o",
    ),
    "mamba2": ("mamba2", _MAMBA2 | {"n_groups": 1, "tie_word_embeddings": True}, "gpt-2"),
    "codestral": ("mamba2", _MAMBA2 | {"n_groups": 2, "num_heads": 2, "head_dim": 64, "state_size": 128}, None),
    "granite": ("granitemoehybrid", _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0}, "dbrx"),
    "granite-moe": ("granitemoehybrid", _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2}, "dbrx"),
    "granite-rope": ("granitemoehybrid", _GRANITE | {"position_embedding_type": "rope", "mamba_n_groups": 2}, "smollm"),
    "falcon-h1": ("falcon_h1", _FALCON | {"mamba_rms_norm": True, "mamba_n_groups": 2}, "llama-bpe"),
    "falcon-h1-tied": ("falcon_h1", _FALCON | {"tie_word_embeddings": True}, "llama-bpe"),
    "bamba": ("bamba", _BAMBA, "llama-bpe"),
}

# Rows that NVFP4's blocks divide. Every expert is used, so that rounding cannot change a router's choice.
_WIDE_NEMOTRON = {
    "n_routed_experts": 3,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
}
_WIDE_GRANITE = {
    "intermediate_size": 64,
    "shared_intermediate_size": 128,
    "num_local_experts": 3,
    "num_experts_per_tok": 3,
}
_WIDE_MODELS = {
    "nemotron-wide": ("nemotron_h", _NEMOTRON_MOE | _WIDE_NEMOTRON, "qwen2"),
    "granite-wide": ("granitemoehybrid", _GRANITE | _WIDE_GRANITE, "dbrx"),
}


@dataclass
class Checkpoint:
    folder: Path
    model: object
    logits: np.ndarray  # transformers', for TOKENS

    def copy(self, folder):
        return Checkpoint(shutil.copytree(self.folder, folder), self.model, self.logits)

    def edit(self, name="config.json", *, remove=(), **changes):
        content = json.loads((self.folder / name).read_text(encoding="utf-8"))
        for key in remove:
            del content[key]
        (self.folder / name).write_text(json.dumps(content | changes))

    def config(self):
        return json.loads((self.folder / "config.json").read_text(encoding="utf-8"))

    def tensors(self):
        from safetensors.torch import load_file

        return {name: tensor.clone() for name, tensor in load_file(self.folder / "model.safetensors").items()}

    def save_tensors(self, tensors, name="model.safetensors"):
        """Replaces the weights, by a file of either format."""
        import torch
        from safetensors.torch import save_file

        (self.folder / "model.safetensors").unlink(missing_ok=True)
        (torch.save if name.endswith(".bin") else save_file)(tensors, self.folder / name)

    def shard(self, size="200KB"):
        (self.folder / "model.safetensors").unlink()
        self.model.save_pretrained(self.folder, max_shard_size=size)
        shards = sorted(self.folder.glob("model-*.safetensors"))
        assert len(shards) > 2
        return shards

    def remove_tokenizer(self):
        for path in (*self.folder.glob("tokenizer*"), *self.folder.glob("chat_template*")):
            path.unlink()


def build(name, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings, rule = (MODELS | _WIDE_MODELS)[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON, **settings)).eval()
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            _randomize(key, weight)
        logits = model(torch.tensor(TOKENS)[None], use_cache=False).logits[0].numpy()
    model.save_pretrained(folder)
    if rule:
        save_byte_level(folder, rule)
    else:
        save_converted_sentencepiece(folder)
    return Checkpoint(folder, model, logits)


def _randomize(name, weight):
    """transformers starts norms at 1 and matrices near 0, which would hide a tensor in the wrong place."""
    if name.endswith("dt_bias"):
        weight.uniform_(-7, -1)
    elif name.endswith("A_log"):
        weight.uniform_(-1, 2.5)
    elif name.endswith("bias"):
        weight.normal_(0, 0.1)
    elif weight.ndim == 1:
        weight.uniform_(0.5, 1.5)
    else:
        weight.normal_(0, weight.shape[-1] ** -0.5)
