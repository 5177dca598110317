"""Models inside other models, Puzzle, other frameworks' names, and folders with several sets of weights."""

import copy
import json
import re
import shutil

import numpy as np
import pytest
import torch
from gguf import GGUFReader, GGUFWriter
from nemotron_reference import nemotron_logits
from nemotron_variants import BLOCKS, make_puzzle
from small_checkpoints import TOKENS
from stock_llama import KL_LIMIT, worst_kl

from ggml_ssd.commands.convert import describe_host


def renamed(tensors, pattern, replacement):
    return {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("section", "prefix", "tower"),
    [
        ("llm_config", "language_model.", "vision_model"),
        ("text_config", "model.language_model.", "model.audio_tower"),
        ("llm_config", "llm.", "perception"),
        ("text_config", "", "sound_encoder"),
    ],
)
def test_a_language_model_inside_another(section, prefix, tower, editable, clean, converted, warned):
    checkpoint = editable("nemotron-moe")
    others = {f"{tower}.layers.0.norm.weight": torch.ones(8), "mlp1.0.weight": torch.ones(2, dtype=torch.int64)}
    checkpoint.save_tensors(renamed(checkpoint.tensors(), "^", prefix) | others)
    outer = {"model_type": "nemotron_h_omni", "hidden_size": 1280, section: checkpoint.config(), "vision_config": {}}
    (checkpoint.folder / "config.json").write_text(json.dumps(outer))
    path, (warning,) = warned(checkpoint)
    assert "mlp1" in warning
    assert tower.removeprefix("model.") in warning
    assert path.read_bytes() == converted(clean("nemotron-moe")).read_bytes()


def test_a_stray_tensor_of_the_inner_model_is_refused(editable, refusal):
    checkpoint = editable("nemotron")
    checkpoint.save_tensors(renamed(checkpoint.tensors() | {"adapter.weight": torch.ones(8)}, "^", "language_model."))
    (checkpoint.folder / "config.json").write_text(json.dumps({"llm_config": checkpoint.config()}))
    assert "unknown tensor language_model.adapter.weight" in refusal(checkpoint)


def test_puzzle_matches_a_reference(editable, converted, host, stock, measured):
    checkpoint = editable("nemotron-moe")
    make_puzzle(checkpoint)
    expected = nemotron_logits(checkpoint.config(), "MEM*E", checkpoint.tensors(), TOKENS)
    kl = worst_kl(expected, stock.logits(converted(checkpoint, llama_cpp=describe_host(host)), TOKENS))
    measured(f"worst KL over {len(TOKENS)} tokens {kl:.1e}")
    assert kl < KL_LIMIT


def test_an_older_build_is_said_not_to_run_puzzle(editable, warned, conda_host, older_stock):
    checkpoint = editable("nemotron-moe")
    make_puzzle(checkpoint)
    path, (*_, warning) = warned(checkpoint, llama_cpp=describe_host(conda_host))
    assert "does not run this file, which has experts whose width or top-k differs" in warning
    with pytest.raises(AssertionError, match="expert_used_count"):
        older_stock.logits(path, TOKENS)


def test_puzzle_cannot_vary_the_shared_expert(editable, refusal):
    checkpoint = editable("nemotron-moe")
    make_puzzle(checkpoint)
    checkpoint.edit(block_configs=[*BLOCKS[:4], BLOCKS[4] | {"moe_shared_expert_intermediate_size": 32}])
    assert "only the experts' count, width and top-k" in refusal(checkpoint)


def test_bamba_as_released(editable, is_same):
    checkpoint = editable("bamba")
    checkpoint.edit(remove=["rope_parameters"], partial_rotary_factor=None, attn_rotary_emb=8, rope_theta=1e4)
    assert is_same(checkpoint, "bamba")


def in_memory(checkpoint):
    return {key: tensor.clone() for key, tensor in checkpoint.model.state_dict().items()}


def as_mlx(tensors):
    tensors = {key: value.transpose(1, 2) if "conv1d.weight" in key else value for key, value in tensors.items()}
    for key in [key for key in tensors if key.endswith("gate_up_proj")]:
        for part, half in zip(("gate", "up"), tensors.pop(key).chunk(2, dim=1), strict=True):
            tensors[key.replace("experts.gate_up_proj", f"switch_mlp.{part}_proj.weight")] = half
    tensors = renamed(tensors, r"moe\.experts\.down_proj", "moe.switch_mlp.down_proj.weight")
    tensors = renamed(tensors, r"experts\.up_proj$", "switch_mlp.fc1.weight")
    return renamed(tensors, r"experts\.down_proj$", "switch_mlp.fc2.weight")


def as_dense_mlx(tensors):
    for key in [key for key in tensors if "input_linear" in key]:
        for part, half in zip(("gate", "up"), tensors.pop(key).chunk(2), strict=True):
            tensors[key.replace("shared_mlp.input_linear", f"mlp.{part}_proj")] = half
    return renamed(tensors, "shared_mlp.output_linear", "mlp.down_proj")


def as_separate_experts(tensors):
    tensors = as_mlx(tensors)
    for key in [key for key in tensors if "switch_mlp" in key]:
        tensors |= {key.replace("switch_mlp", f"experts.{n}"): matrix for n, matrix in enumerate(tensors.pop(key))}
    return tensors


def as_nemo(tensors):
    tensors = {key: value.mT if key.endswith("_proj") else value for key, value in tensors.items()}
    for old, new in {
        r"up_proj$": "gate_and_up_projs",
        r"down_proj$": "down_projs",
        "embeddings": "embed_tokens",
        "norm_f": "norm",
        "A_log": "_fp32_params.A_log",
    }.items():
        tensors = renamed(tensors, old, new)
    return tensors | {"model.layers.0.mixer.in_proj._extra_state": torch.ones(5, dtype=torch.uint8)}


def as_wrapped_for_training(tensors):
    tensors = renamed(tensors, r"(layers\.\d+)\.", r"\1._fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod.")
    return renamed(renamed(tensors, r"q_proj\.", "q_proj.base_layer."), "^", "base_model.model.")


@pytest.mark.parametrize(
    ("name", "resave"),
    [
        ("nemotron-moe", as_mlx),
        ("nemotron-moe", as_nemo),
        ("nemotron-moe", as_wrapped_for_training),
        ("granite-moe", as_mlx),
        ("granite-moe", as_separate_experts),
        ("granite", as_dense_mlx),
    ],
)
def test_other_frameworks_names(name, resave, editable, is_same, monkeypatch):
    checkpoint = editable(name)
    tensors = resave(in_memory(checkpoint))
    assert tensors.keys() != in_memory(checkpoint).keys()
    checkpoint.save_tensors({key: tensor.contiguous().clone() for key, tensor in tensors.items()})
    monkeypatch.setattr("ssd_gguf.convert.stored.PIECE", 1500)  # pieces then span experts
    assert is_same(checkpoint, name)


def test_mlxs_falcon_is_refused(editable, refusal):
    checkpoint = editable("falcon-h1")
    checkpoint.save_tensors({key: tensor.contiguous() for key, tensor in as_mlx(checkpoint.tensors()).items()})
    assert "MLX saved this Falcon-H1" in refusal(checkpoint)


@pytest.mark.parametrize("stray", ["consolidated.safetensors", "adapter_model.safetensors", "pytorch_model.bin"])
def test_the_index_decides_between_files(stray, editable, clean, converted, warned):
    checkpoint = editable("nemotron")
    checkpoint.shard()
    for name in (stray, "training_args.bin", "optimizer.pt", "._model.safetensors"):
        shutil.copy(clean("mamba2").folder / "model.safetensors", checkpoint.folder / name)
    path, (warning,) = warned(checkpoint)
    assert warning.endswith(f"the index names; left out: {stray}")
    assert path.read_bytes() == converted(clean("nemotron")).read_bytes()


def test_two_copies_of_a_tensor_must_agree(editable, is_same, differing):
    from safetensors.torch import load_file, save_file

    checkpoint = editable("nemotron")
    head = checkpoint.tensors()["lm_head.weight"]
    shard = next(path for path in checkpoint.shard() if "lm_head.weight" not in load_file(path))
    others = {key: value.clone() for key, value in load_file(shard).items()}
    save_file(others | {"lm_head.weight": head}, shard)
    assert is_same(checkpoint, "nemotron")
    save_file(others | {"lm_head.weight": -head}, shard)
    message, path = differing(checkpoint)
    assert f"lm_head.weight in {shard.name}" in message
    assert np.array_equal(next(t.data for t in GGUFReader(path).tensors if t.name == "output.weight"), head)


def test_a_whole_file_beside_the_shards_must_agree(editable, is_same, differing):
    checkpoint = editable("nemotron")
    tensors = checkpoint.tensors()
    checkpoint.shard()
    checkpoint.save_tensors(tensors)
    assert is_same(checkpoint, "nemotron")
    checkpoint.save_tensors(tensors | {"lm_head.weight": -tensors["lm_head.weight"]})
    assert "model.safetensors, which transformers loads" in differing(checkpoint)[0]


def test_an_adapter_in_the_folder(editable, differing, refusal):
    checkpoint = editable("mamba2")
    (checkpoint.folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "applies the adapter" in differing(checkpoint)[0]
    (checkpoint.folder / "config.json").unlink()
    assert "holds an adapter" in refusal(checkpoint)


def test_an_index_whose_shards_are_gone(editable, clean, converted, warned):
    checkpoint = editable("nemotron")
    for shard in checkpoint.shard():
        shard.unlink()
    shutil.copy(clean("nemotron").folder / "model.safetensors", checkpoint.folder)
    path, (warning,) = warned(checkpoint)
    assert "index.json is ignored" in warning
    assert path.read_bytes() == converted(clean("nemotron")).read_bytes()


def test_two_sets_of_shards_with_no_index(editable, refusal):
    checkpoint = editable("nemotron")
    shutil.copy(checkpoint.shard()[0], checkpoint.folder / "model-00001-of-00001.safetensors")
    (checkpoint.folder / "model.safetensors.index.json").unlink()
    assert "no index, and shards of 00001 and of" in refusal(checkpoint)


@pytest.mark.parametrize(("name", "layer"), [("nemotron", 3), ("nemotron-moe", 3), ("granite", 1), ("granite-rope", 1)])
def test_a_lora_on_q_and_k_gives_the_merged_logits(name, layer, clean, converted, stock, tmp_path, measured):
    """In a LoRA from llama.cpp's converter, the two halves of each head's rows alternate."""
    checkpoint, rank = clean(name), 4
    path, merged, rng = converted(checkpoint), copy.deepcopy(checkpoint.model), np.random.default_rng(0)
    writer = GGUFWriter(tmp_path / "lora.gguf", GGUFReader(path).fields["general.architecture"].contents())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for part, n_head in (("q", 4), ("k", 2)):
        (weight,) = (value for key, value in merged.state_dict().items() if key.endswith(f"{part}_proj.weight"))
        a, b = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in ((rank, 64), (len(weight), rank)))
        weight += torch.from_numpy(b @ a)
        order = np.arange(len(b)).reshape(n_head, 2, -1).transpose(0, 2, 1).ravel()
        writer.add_tensor(f"blk.{layer}.attn_{part}.weight.lora_a", a)
        writer.add_tensor(f"blk.{layer}.attn_{part}.weight.lora_b", b[order])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with torch.no_grad():
        expected = merged(torch.tensor(TOKENS)[None], use_cache=False).logits[0].numpy()
    assert worst_kl(expected, checkpoint.logits) > 100 * KL_LIMIT
    kl = worst_kl(expected, stock.logits(path, TOKENS, lora=tmp_path / "lora.gguf"))
    measured(f"worst KL over {len(TOKENS)} tokens {kl:.1e}")
    assert kl < KL_LIMIT
