"""Checkpoints as people have them give the same bytes as a clean one."""

import json
import math
import re

import pytest
from small_tokenizers import N_VOCAB, sentencepiece_model

LISTS = ["layers_block_type"]
NEMOTRON_CONFIGS = {
    "pattern": {"remove": LISTS, "hybrid_override_pattern": "M-M*-", "num_hidden_layers": 5},
    "pattern and list": {"hybrid_override_pattern": "M-M*-"},
    "older layer names": {"layers_block_type": ["mamba", "mlp", "mamba", "attention", "mlp"]},
    "bare Infinity": {"time_step_limit": [0.0, math.inf]},
    "tagged Infinity": {"time_step_limit": [0.0, {"__float__": "Infinity"}]},
    "null Infinity": {"time_step_limit": [0.0, None]},
    "Infinity in strict JSON": {"time_step_limit": [0.0, 1e308]},
    "window as wide as the context": {"sliding_window": 4096.0},
    "window turned off": {"sliding_window": 16, "use_sliding_window": False},
    "another family's name, with the same value": {"layer_norm_eps": 1e-5, "hidden_act": "relu2"},
    "merged QLoRA": {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
    "null limit": {"time_step_limit": None},
    "initialisation keys": {"time_step_min": 0.05, "time_step_max": 0.06},
    "no expert keys": {"remove": ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "n_group"]},
    "router groups": {"n_group": 4, "n_routed_experts": 128},
    "misleading expand": {"expand": 7},
    "other names": {
        "remove": ["n_groups", "ssm_state_size", "head_dim"],
        "mamba_num_groups": 2,
        "mamba_state_dim": 32,
        "attention_head_dim": 32,
    },
    "both names": {"mamba_num_groups": 2, "mamba_state_dim": 32},
    "no model_type": {"remove": ["model_type"]},
    "no architectures": {"remove": ["architectures"]},
    "no tie key": {"remove": ["tie_word_embeddings"]},
    "whole floats": {"hidden_size": 64.0},
    "provenance": {"_name_or_path": "/home/someone/run-7", "auto_map": {"AutoConfig": "configuration.Config"}},
}


@pytest.mark.parametrize("spelling", NEMOTRON_CONFIGS)
def test_nemotron_config(spelling, editable, is_same):
    checkpoint = editable("nemotron")
    checkpoint.edit(**NEMOTRON_CONFIGS[spelling])
    assert is_same(checkpoint, "nemotron")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granite", {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}),
        ("granite", {"mamba_d_head": "auto", "remove": ["tie_word_embeddings"]}),
        ("falcon-h1", {"remove": ["rope_parameters"], "rope_theta": 1e5, "rope_scaling": None}),
        ("falcon-h1", {"mamba_d_ssm": None, "mamba_expand": 3}),
        ("codestral", {"norm_before_gate": True, "intermediate_size": 128, "rms_norm": True}),
    ],
)
def test_other_configs(name, changes, editable, is_same):
    checkpoint = editable(name)
    checkpoint.edit(**changes)
    assert is_same(checkpoint, name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, editable, is_same):
    checkpoint = editable("nemotron")
    checkpoint.shard()
    for path in (*checkpoint.folder.glob("*.json"), *checkpoint.folder.glob("*.jinja")):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert is_same(checkpoint, "nemotron")


@pytest.mark.parametrize("prefix", ["backbone.", "model.", "model.backbone."])
@pytest.mark.parametrize("embedding", ["embedding", "embeddings"])
@pytest.mark.parametrize("name", ["nemotron", "codestral"])
def test_tensor_names(name, prefix, embedding, editable, is_same):
    checkpoint = editable(name)
    checkpoint.save_tensors(
        {
            re.sub(r"embeddings?", embedding, key.replace("backbone.", prefix)): tensor
            for key, tensor in checkpoint.tensors().items()
        }
    )
    assert is_same(checkpoint, name)


@pytest.mark.parametrize("name", ["nemotron-moe", "granite-moe"])
def test_experts_as_transformers_holds_them_in_memory(name, editable, is_same):
    checkpoint = editable(name)
    tensors = {key: tensor.clone() for key, tensor in checkpoint.model.state_dict().items()}
    assert tensors.keys() != checkpoint.tensors().keys()
    checkpoint.save_tensors(tensors)
    assert is_same(checkpoint, name)


@pytest.mark.parametrize("has_index", [True, False])
def test_shards(has_index, editable, is_same):
    checkpoint = editable("nemotron-moe")
    checkpoint.shard()
    if not has_index:
        (checkpoint.folder / "model.safetensors.index.json").unlink()
    assert is_same(checkpoint, "nemotron-moe")


def test_sharded_pickles_with_strided_tensors(editable, is_same, monkeypatch):
    monkeypatch.setattr("ssd_gguf.convert.torch_file._REMAP_BYTES", 50_000)
    checkpoint = editable("nemotron")
    tensors = {key: value.T.contiguous().T if value.ndim == 2 else value for key, value in checkpoint.tensors().items()}
    weight_map = {key: f"pytorch_model-{index % 2 + 1:05}-of-00002.bin" for index, key in enumerate(tensors)}
    for shard in set(weight_map.values()):
        checkpoint.save_tensors({key: tensors[key] for key in tensors if weight_map[key] == shard}, shard)
    (checkpoint.folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert is_same(checkpoint, "nemotron")


def test_the_size_of_a_piece_does_not_show(clean, converted, monkeypatch):
    expected = converted(clean("falcon-h1"), "q8_0").read_bytes()
    monkeypatch.setattr("ssd_gguf.convert.stored.PIECE", 96)
    assert converted(clean("falcon-h1"), "q8_0").read_bytes() == expected


def test_a_tied_matrix_under_the_outputs_name(editable, is_same):
    checkpoint = editable("mamba2")
    tensors = checkpoint.tensors()
    tensors["lm_head.weight"] = tensors.pop("backbone.embeddings.weight")
    checkpoint.save_tensors(tensors)
    assert is_same(checkpoint, "mamba2")


def test_an_original_release(editable, clean, converted):
    checkpoint = editable("mamba2")
    tensors = {key.replace("embeddings", "embedding"): tensor for key, tensor in checkpoint.tensors().items()}
    checkpoint.save_tensors(tensors | {"lm_head.weight": tensors["backbone.embedding.weight"]}, "pytorch_model.bin")
    checkpoint.remove_tokenizer()
    config = {
        "d_model": 64,
        "n_layer": 2,
        "vocab_size": N_VOCAB - 11,
        "ssm_cfg": {"layer": "Mamba2", "headdim": 32, "d_state": 32},
        "pad_vocab_size_multiple": 16,
        "tie_embeddings": True,
    }
    (checkpoint.folder / "config.json").write_text(json.dumps(config))
    path = converted(checkpoint, tokenizer=clean("mamba2").folder)
    assert path.read_bytes() == converted(clean("mamba2")).read_bytes()


def test_codestral_as_released(editable, converted):
    checkpoint = editable("codestral")
    checkpoint.remove_tokenizer()
    (checkpoint.folder / "tokenizer.model").write_bytes(sentencepiece_model())
    expected = converted(checkpoint).read_bytes()

    (checkpoint.folder / "tokenizer.model").rename(checkpoint.folder / "tokenizer.model.v3")
    tensors = {f"model.{key}".replace("embeddings", "embedding"): value for key, value in checkpoint.tensors().items()}
    checkpoint.save_tensors(tensors, "consolidated.safetensors")
    for name in ("config.json", "generation_config.json"):
        (checkpoint.folder / name).unlink()
    params = {"dim": 64, "n_layers": 2, "vocab_size": N_VOCAB, "n_groups": 2, "model_type": "mamba"}
    (checkpoint.folder / "params.json").write_text(json.dumps(params | {"tie_embeddings": False}))
    assert converted(checkpoint).read_bytes() == expected
