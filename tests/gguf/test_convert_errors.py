"""A checkpoint that cannot be converted is refused by name, and nothing is lost or left behind."""

import contextlib
import json
import math
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ssd_gguf.convert import convert
from ssd_gguf.errors import ModelError


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("nemotron", {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "'llama'"),
        ("nemotron", {"remove": ["mamba_num_heads"]}, "mamba_num_heads is missing"),
        ("nemotron", {"hidden_size": "large"}, 'hidden_size should be a whole number from 1 up, not "large"'),
        ("nemotron", {"layer_norm_epsilon": math.nan}, "layer_norm_epsilon"),
        ("nemotron", {"mamba_state_dim": 64}, "ssm_state_size is 32 but mamba_state_dim is 64"),
        ("nemotron", {"intermediate_size": 128}, "up_proj.weight in model.safetensors has shape [96, 64]"),
        ("nemotron", {"n_groups": 3}, "3 groups"),
        ("nemotron", {"num_hidden_layers": 6}, "num_hidden_layers is 6, but 5"),
        ("nemotron", {"hybrid_override_pattern": "M-M-*"}, "hybrid_override_pattern is M-M-*"),
        ("nemotron", {"remove": ["layers_block_type"], "hybrid_override_pattern": "M-X"}, "'X'"),
        ("nemotron", {"layers_block_type": ["mamba", "mlp", "moe"]}, "both MLP and expert"),
        ("nemotron", {"layers_block_type": ["mamba", "rwkv"]}, "'rwkv'"),
        (
            "nemotron",
            {"layers_block_type": ["mamba", "mlp", "mamba", "attention"]},
            "unknown tensor backbone.layers.4",
        ),
        ("nemotron", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        ("nemotron", {"time_step_limit": "none"}, "time_step_limit"),
        ("nemotron", {"sliding_window": "512"}, "sliding_window should be a whole number"),
        ("nemotron", {"eos_token_id": "</s>"}, "eos_token_id should be a token's id"),
        ("granite", {"position_embedding_type": "RoPE"}, "position_embedding_type"),
        ("nemotron", {"vocab_size": 300}, "vocab_size is 300"),
        ("nemotron", {"vocab_size": 2**22 + 1}, "vocab_size is 4,194,305, and the limit is 4,194,304"),
        ("nemotron", {"hidden_size": 2**30}, "hidden_size is 1,073,741,824, and the limit"),
        ("nemotron", {"intermediate_size": 2**30}, "the limit is 1,048,576"),
        ("nemotron", {"mamba_num_heads": 2**30}, "the limit is 4,096"),
        ("nemotron", {"head_dim": 2**30}, "the limit is 4,096"),
        ("nemotron", {"conv_kernel": 65}, "the limit is 64"),
        ("nemotron-moe", {"n_routed_experts": 1025}, "the limit is 1,024"),
        ("bamba", {"attn_layer_indices": [3]}, "attn_layer_indices should be a list of layers, from 0 to 2"),
        ("bamba", {"attn_rotary_emb": 4}, "attn_rotary_emb is 4 but partial_rotary_factor gives 8"),
        ("bamba", {"mamba_expand": 3}, "mamba_expand"),
        ("granite-rope", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("nemotron-moe", {"num_experts_per_tok": 13}, "num_experts_per_tok"),
        ("nemotron-moe", {"n_routed_experts": 8}, "gate.weight"),
        ("mamba2", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("mamba2", {"use_bias": True}, "use_bias"),
        ("mamba2", {"num_hidden_layers": 10**9}, "at most 512 layers"),
        ("mamba2", {"remove": ["hidden_size"], "d_model": 64, "ssm_cfg": {}}, "Mamba-1"),
        ("granite", {"layer_types": ["attention"] * 3}, "no Mamba-2 layer"),
        ("falcon-h1", {"mamba_norm_before_gate": True}, "mamba_norm_before_gate"),
        ("falcon-h1", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("falcon-h1", {"ssm_multipliers": [1, 1]}, "ssm_multipliers"),
    ],
)
def test_a_bad_config(name, changes, cause, editable, refusal):
    checkpoint = editable(name)
    checkpoint.edit(**changes)
    assert cause in refusal(checkpoint)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard(has_index, editable, refusal):
    checkpoint = editable("nemotron")
    shard = checkpoint.shard()[-1]
    shard.unlink()
    if not has_index:
        (checkpoint.folder / "model.safetensors.index.json").unlink()
    assert f"missing the shard {shard.name}" in refusal(checkpoint)


def test_an_index_cannot_point_outside_its_folder(editable, clean, refusal):
    checkpoint = editable("nemotron")
    checkpoint.shard()
    elsewhere = str(clean("nemotron").folder / "model.safetensors")
    checkpoint.edit("model.safetensors.index.json", weight_map={"lm_head.weight": elsewhere})
    assert "not a file of its folder" in refusal(checkpoint)


@pytest.mark.parametrize("n_byte", [0, 5, 100, -1])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_truncated_weights(name, n_byte, editable, refusal):
    checkpoint = editable("mamba2")
    checkpoint.save_tensors(checkpoint.tensors(), name)
    path = checkpoint.folder / name
    path.write_bytes(path.read_bytes()[:n_byte])
    assert f"{name} is truncated" in refusal(checkpoint)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
@pytest.mark.parametrize(
    "content", [b"version https://git-lfs.github.com/spec/v1\n", b"<html>Not found</html>", b"[]", b'{"a": \xff}']
)
def test_a_file_that_is_something_else(name, content, editable, refusal):
    checkpoint = editable("mamba2")
    (checkpoint.folder / name).write_bytes(content)
    message = refusal(checkpoint)
    assert name in message
    assert ("git lfs pull" in message) == content.startswith(b"version")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("config.json", "no config.json"), ("tokenizer.json", "--tokenizer"), ("model.safetensors", "no weights")],
)
def test_a_missing_file(name, cause, editable, refusal):
    checkpoint = editable("mamba2")
    (checkpoint.folder / name).unlink()
    assert cause in refusal(checkpoint)


D = "backbone.layers.0.mixer.D"
HEAD = "lm_head.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t | {"backbone.adapter.weight": t[D].clone()}, "unknown tensor backbone.adapter.weight"),
        (lambda t: {key: t[key] for key in t if key != D}, "layers.0.mixer.D, which the checkpoint lacks"),
        (lambda t: t | {"model." + D: t[D].clone()}, "repeats"),
        (lambda t: t | {HEAD: t[HEAD].T.contiguous()}, "[64, 640], but the config implies [640, 64]"),
        (lambda t: t | {HEAD: t[HEAD].char()}, "has type I8"),
        (lambda t: t | {HEAD: t[HEAD] * math.nan}, f"{HEAD} in model.safetensors gives NaN"),
        (lambda t: t | {HEAD: t[HEAD] * 1e6}, "too large for F16; use --type bf16"),
    ],
)
def test_a_bad_tensor(change, cause, editable, refusal):
    checkpoint = editable("nemotron")
    checkpoint.save_tensors(change(checkpoint.tensors()))
    assert cause in refusal(checkpoint)


class _Touch:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_from_a_checkpoint_runs(editable, converted, refusal, tmp_path):
    checkpoint = editable("mamba2")
    mark = tmp_path / "ran"
    (checkpoint.folder / "custom.py").write_text(f"open({str(mark)!r}, 'w')")
    checkpoint.edit(auto_map={"AutoConfig": "custom.Config"})
    checkpoint.edit("tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    converted(checkpoint)
    checkpoint.save_tensors(checkpoint.tensors() | {"extra": _Touch(mark)}, "pytorch_model.bin")
    assert "more than weights" in refusal(checkpoint)
    assert not mark.exists()


def test_a_pickle_without_pytorch(editable, refusal, monkeypatch):
    checkpoint = editable("mamba2")
    checkpoint.save_tensors(checkpoint.tensors(), "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "needs PyTorch" in refusal(checkpoint)


def test_force_spares_the_checkpoint_itself(editable):
    folder = editable("mamba2").folder
    with pytest.raises(ModelError, match="part of the checkpoint"):
        convert(folder, folder / "model.safetensors", force=True)


@pytest.mark.parametrize("way", ["itself", "a link to it", "its link's target"])
@pytest.mark.parametrize(
    "name",
    [
        "model/model.safetensors",
        "model/config.json",
        "model/generation_config.json",
        "words/tokenizer.json",
        "words/additional_chat_templates/tools.jinja",
    ],
)
def test_force_spares_every_file_that_is_read(name, way, clean, tmp_path):
    model, words = (clean("mamba2").copy(tmp_path / part).folder for part in ("model", "words"))
    (words / "additional_chat_templates").mkdir()
    (words / "additional_chat_templates" / "tools.jinja").write_text("{{ tools }}")
    file, output = tmp_path / name, tmp_path / (name if way == "itself" else "out.gguf")
    before = file.read_bytes()
    if way == "a link to it":
        output.symlink_to(file)
    elif way == "its link's target":
        file.symlink_to(file.rename(output))
    with pytest.raises(ModelError, match="is part of the"):
        convert(model, output, tokenizer=words, force=True)
    assert file.read_bytes() == before


def test_force_replaces_an_earlier_result_in_the_checkpoints_folder(editable):
    folder = editable("mamba2").folder
    (path := folder / "model.gguf").write_text("earlier")
    (folder / "latest").symlink_to(path)
    convert(folder, path, force=True)
    assert path.read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("option", ["name", "pre_tokenizer"])
def test_an_option_that_is_not_utf8(option, clean, refusal):
    assert f"--{option.replace('_', '-')} is not UTF-8" in refusal(clean("mamba2"), **{option: "caf\udce9"})


@pytest.mark.parametrize("place", ["template", "template's name", "template's file", "merge"])
def test_tokenizer_text_that_is_not_utf8(place, editable, refusal):
    checkpoint = editable("mamba2")
    (checkpoint.folder / "chat_template.jinja").unlink(missing_ok=True)
    if place == "merge":
        model = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())["model"]
        checkpoint.edit("tokenizer.json", model=model | {"merges": [["a", "\ud800"]]})
    elif place == "template's file":
        (checkpoint.folder / "additional_chat_templates").mkdir()
        (checkpoint.folder / "additional_chat_templates" / "caf\udce9.jinja").write_text("text")
    else:
        checkpoint.edit("tokenizer_config.json", chat_template="\ud800" if place == "template" else {"\ud800": "text"})
    assert "utf-8" in refusal(checkpoint).lower()


def test_a_loop_of_links_is_not_taken_for_an_absent_file(editable, refusal):
    checkpoint = editable("mamba2")
    (path := checkpoint.folder / "tokenizer_config.json").unlink()
    path.symlink_to(path)
    assert "tokenizer_config.json: Too many levels of symbolic links" in refusal(checkpoint)


_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 70)
    | st.sampled_from([2**31, 10**400])
    | st.floats()
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.parametrize("name", ["nemotron-moe", "codestral", "granite-moe", "falcon-h1", "bamba"])
def test_any_value_of_any_key_converts_or_is_refused(name, editable, tmp_path):
    checkpoint = editable(name)
    files = {path: path.read_text(encoding="utf-8") for path in sorted(checkpoint.folder.glob("*.json"))}
    keys = [(path, key) for path, text in files.items() for key in json.loads(text)]

    @settings(max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(keys), _JSON)
    def run(place, value):
        path, key = place
        checkpoint.edit(path.name, **{key: value})
        try:
            with contextlib.suppress(ModelError):  # any other exception would reach the user as a traceback
                convert(checkpoint.folder, tmp_path / "out.gguf", force=True)
        finally:
            path.write_text(files[path], encoding="utf-8")
        assert not list(tmp_path.glob("*.partial"))

    run()
