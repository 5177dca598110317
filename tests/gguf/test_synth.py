"""The presets have the published models' shapes and types, and run in stock llama.cpp."""

import re
import struct
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader, quants
from small_models import OTHER_SPECS, write_small_model
from test_convert_drafting import serving

from ggml_ssd.cli import main
from ggml_ssd.commands import synth as synth_command
from ssd_gguf import appender
from ssd_gguf.errors import ModelError
from ssd_gguf.file_types import FILE_TYPES, assign_types, byte_size
from ssd_gguf.layout import tensors_of
from ssd_gguf.spec import Family
from ssd_gguf.synth import synthesize, with_draft_layer
from ssd_gguf.synth.blocks import random_blocks
from ssd_gguf.synth.presets import PRESETS, find_preset
from ssd_gguf.tensor_types import NewerType

TOKENS = np.arange(300, 380)
NEWER = ["qwen3.5-35b", "qwen3.5-27b", "qwen3-next-small", "kimi-linear-small", "gpt-oss-20b", "mamba-370m"]


@pytest.fixture
def narrow(monkeypatch, tmp_path):
    """Writes a preset with all its layers and its scan's head dim and state size, but few heads and experts."""

    def write(name, file_type, n_embd=256, n_query_head=2, mtp=False):
        spec = PRESETS[name].spec
        if ssm := spec.ssm:
            n_head = 512 // ssm.head_dim if ssm.head_dim != 80 else 8  # Granite needs twice the width
            ssm = replace(ssm, n_head=n_head, n_group=min(2, ssm.n_group))
        if spec.family is Family.KIMI_LINEAR:  # one key gives the heads of both kinds of layer
            ssm = replace(ssm, n_head=n_query_head)
        is_as_wide = spec.family in (Family.MINIMAX_M3, Family.KIMI_LINEAR)  # the shared expert as the others
        spec = replace(
            spec,
            n_embd=n_embd,
            n_vocab=512,
            n_ff=spec.n_ff and 288,
            ssm=ssm,
            attention=spec.attention and replace(spec.attention, n_head=n_query_head, n_head_kv=1),
            experts=spec.experts
            and replace(
                spec.experts,
                n_expert=4,
                n_used=2,
                n_ff=64,
                n_ff_shared=spec.experts.n_ff_shared and (64 if is_as_wide else 256),
                n_latent=spec.experts.n_latent // 8,
            ),
        )
        monkeypatch.setitem(PRESETS, name, replace(PRESETS[name], spec=spec))
        synthesize(name, tmp_path / f"{file_type}.gguf", file_type, mtp=mtp)
        return tmp_path / f"{file_type}.gguf"

    return write


def assert_lively(logits):
    """Neither NaN, nor blown up, nor died away, and different at each position."""
    assert 0.3 < logits.std(axis=1).min() <= logits.std(axis=1).max() < 3
    assert np.abs(np.diff(logits, axis=0)).max(axis=1).min() > 0.1


def test_the_9b_is_the_published_file():
    spec = PRESETS["nano-9b"].spec
    types = assign_types(spec, tensors_of(spec), FILE_TYPES["q4_k_m"])
    assert sum(tensor.size for tensor in types) == 8_888_227_328
    assert round(sum(byte_size(tensor.size, kind) for tensor, kind in types.items()) / 2**30, 2) == 6.07
    mix = Counter((tensor.role.removesuffix(".weight"), kind.name) for tensor, kind in types.items())
    assert {key: count for key, count in mix.items() if key[1] not in ("F32", "Q5_0")} == {
        ("ssm_out", "Q4_K"): 27,
        ("attn_output", "Q4_K"): 4,
        ("output", "Q8_0"): 1,
        ("ffn_down", "Q8_0"): 13,
        ("attn_v", "Q8_0"): 2,
    }


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("nano-4b", 4),
        ("nano-30b", 31.6),
        ("super-120b", 120),
        ("mamba2-130m", 0.13),
        ("mamba2-2.7b", 2.7),
        ("codestral-7b", 7.3),
        ("granite-h-small", 32),
        ("falcon-h1-7b", 7.6),
        ("llama-8b", 8.03),
    ],
)
def test_presets_have_their_published_size(name, billions):
    assert sum(tensor.size for tensor in tensors_of(PRESETS[name].spec)) / 1e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize(
    ("name", "layers", "billions"),
    [
        ("qwen3.5-35b", None, 34.66),
        ("qwen3.5-27b", None, 26.90),
        ("qwen3-next-small", "GGG*" * 12, 79.67),
        ("kimi-linear-small", "GGG*" * 6 + "GG*", 49.12),
        ("gpt-oss-20b", None, 20.91),
        ("mamba-370m", None, 0.37),
    ],
)
def test_with_all_their_layers_presets_have_the_published_count(name, layers, billions):
    spec = PRESETS[name].spec
    whole = replace(spec, layers=layers or spec.layers)
    assert whole.layers.startswith(spec.layers)
    assert round(sum(tensor.size for tensor in tensors_of(whole)) / 1e9, 2) == billions


@pytest.mark.parametrize("name", OTHER_SPECS)
def test_the_small_models_run(name, stock, tmp_path):
    model = write_small_model(OTHER_SPECS[name], tmp_path / "small.gguf")
    assert model.spec.architecture == name
    assert_lively(stock.logits(model.path, TOKENS))


@pytest.mark.parametrize("name", ["qwen3.5-35b", "qwen3.5-27b", "qwen3-next-small", "nano-30b"])
def test_the_server_drafts_with_the_prediction_layer(name, narrow, host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(host, narrow(name, "q4_k_m", mtp=True), "--spec-type", "draft-mtp", "--spec-draft-p-min", "0") as ask:
        answer = ask("/completion", {"prompt": "a b c", "n_predict": 8, "temperature": 0})
    assert answer["tokens_predicted"] == 8
    assert answer["timings"]["draft_n"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("llama-8b", "--mtp"), "multi-token prediction"), (("gpt-oss-20b", "--type", "nvfp4"), "scales of nvfp4")],
)
def test_what_llama_cpp_could_not_run_is_refused(arguments, cause, tmp_path, capsys):
    assert main(["synth", *arguments, "-o", str(tmp_path / "model.gguf")]) == 1
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_preset_has_its_own_default_type(narrow):
    types = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(narrow("gpt-oss-20b", None)).tensors}
    assert (types["blk.0.ffn_up_exps.weight"], types["blk.0.attn_q.weight"]) == ("MXFP4", "Q8_0")


@pytest.mark.parametrize("advice", [appender._MADV_POPULATE_WRITE, -1], ids=["mapped", "as on an old kernel"])
def test_threads_write_the_same_file_in_memory(advice, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    synthesize("tiny", tmp_path / "tiny.gguf", "nvfp4")  # its scales are followed by padding
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(appender, "_MADV_POPULATE_WRITE", advice)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        synthesize("tiny", path := Path(folder, "tiny.gguf"), "nvfp4")
        with path.open("rb") as file:
            assert appender._is_in_memory(file)
            assert file.read() == (tmp_path / "tiny.gguf").read_bytes()


@pytest.mark.parametrize("name", PRESETS)
def test_presets_run_at_their_full_depth(name, narrow, stock):
    assert_lively(stock.logits(narrow(name, "q4_k_m"), TOKENS))


@pytest.mark.parametrize("name", ["tiny", "nano-30b", "mamba2-130m", "granite-h-small", "falcon-h1-7b", "llama-8b"])
def test_each_architecture_runs_in_older_builds(name, narrow, older_stock):
    assert_lively(older_stock.logits(narrow(name, "q4_k_m"), TOKENS))


@pytest.mark.parametrize(
    "name", ["tiny", "super-120b", "mamba2-130m", "granite-h-small", "falcon-h1-7b", "llama-8b", "minimax-m3-small"]
)
@pytest.mark.parametrize("file_type", ["f8_e4m3", "nvfp4"])
def test_files_have_the_scales_that_the_host_applies(name, file_type, narrow, stock):
    assert_lively(stock.logits(narrow(name, file_type), TOKENS[:12]))


@pytest.mark.parametrize("name", ["qwen3.5-35b", "qwen3.5-27b", "mamba-370m"])
def test_so_do_delta_nets_and_mamba_1(name, narrow, stock):
    assert_lively(stock.logits(narrow(name, "nvfp4"), TOKENS[:12]))


def test_fp8_values_are_the_nearest_ones():
    import torch

    codes = random_blocks(np.random.default_rng(0), 1 << 16, NewerType.F8_E4M3, 64)
    drawn = np.random.default_rng(0).standard_normal(1 << 16, dtype=np.float32) * 64
    assert np.array_equal(codes, torch.from_numpy(drawn).to(torch.float8_e4m3fn).view(torch.uint8).numpy())


@pytest.mark.parametrize("file_type", [name for name in FILE_TYPES if name != "f8_e4m3"])  # gguf cannot read that
def test_each_type_has_the_intended_spread(file_type, stock, tmp_path):
    synthesize("tiny", tmp_path / "tiny.gguf", file_type)
    tensors = {tensor.name: tensor for tensor in GGUFReader(tmp_path / "tiny.gguf").tensors}
    tensor, scale = tensors["blk.0.ssm_in.weight"], tensors.get("blk.0.ssm_in.scale")
    assert tensor.tensor_type == FILE_TYPES[file_type].base
    values = quants.dequantize(tensor.data, tensor.tensor_type) * 256**0.5 * (scale.data if scale else 1)
    assert abs(values.mean()) < 0.02
    assert values.std() == pytest.approx(1, rel=0.03)
    assert_lively(stock.logits(tmp_path / "tiny.gguf", TOKENS))


@pytest.mark.parametrize(
    "name", ["tiny", "nano-30b", "mamba2-130m", "granite-h-small", "falcon-h1-7b", "llama-8b", "minimax-m3-small"]
)
def test_the_types_are_those_that_llama_quantize_picks(name, narrow, host, tmp_path):
    expected = tmp_path / "expected.gguf"
    arguments = [host.tool("llama-quantize"), narrow(name, "f16"), expected, "q4_k_m", "1"]
    subprocess.run(arguments, env=host.environment(), check=True, capture_output=True)
    ours, theirs = (
        {t.name: t.tensor_type for t in GGUFReader(path).tensors} for path in (narrow(name, "q4_k_m"), expected)
    )
    assert ours == theirs


def test_experts_in_mxfp4(narrow, stock):
    path = narrow("granite-h-small", "mxfp4_moe")
    tensor = next(t for t in GGUFReader(path).tensors if t.name == "blk.0.ffn_up_exps.weight")
    assert tensor.tensor_type.name == "MXFP4"
    assert quants.dequantize(tensor.data, tensor.tensor_type).std() * 256**0.5 == pytest.approx(1, rel=0.03)
    assert_lively(stock.logits(path, TOKENS))


@pytest.mark.parametrize("name", ["nano-9b", "nano-30b", "super-small", "granite-h-small", "llama-8b", *NEWER])
def test_every_mix_is_the_one_that_llama_quantize_plans(name, narrow, host, tmp_path):
    n_embd, mtp = 288 if name in ("nano-30b", "gpt-oss-20b") else 256, name == "qwen3.5-35b"
    source, matrix = narrow(name, "f16", n_embd, n_query_head=4, mtp=mtp), tmp_path / "imatrix.dat"
    matrix.write_bytes(struct.pack("<ii1siif", 1, 1, b"x", 1, 1, 1))  # one entry: a plan only asks if there is any
    spec, names = with_draft_layer(PRESETS[name].spec) if mtp else PRESETS[name].spec, list(FILE_TYPES)
    for file_type in set(names) - {"f32", "f16", "bf16", "f8_e4m3", "nvfp4"}:
        flags = ("--imatrix", matrix) if file_type in names[names.index("iq3_xs") :] else ()
        arguments = [host.tool("llama-quantize"), "--dry-run", *flags, source, file_type]
        log = subprocess.run(arguments, env=host.environment(), check=True, capture_output=True, text=True).stderr
        lines = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+), .*?(?:\((\w+)\))?$", log, re.MULTILINE)
        ours = assign_types(spec, tensors_of(spec), FILE_TYPES[file_type])
        theirs = {tensor: (new or old).upper() for tensor, old, new in lines}
        assert {tensor.name: kind.name for tensor, kind in ours.items()} == theirs, file_type


def test_the_small_super_fits_one_card():
    small, whole = PRESETS["super-small"].spec, PRESETS["super-120b"].spec
    assert replace(small, layers=whole.layers) == whole
    types = assign_types(small, tensors_of(small), FILE_TYPES["q4_k_m"])
    assert round(sum(byte_size(tensor.size, kind) for tensor, kind in types.items()) / 1e9) == 22


def test_the_help_lists_every_type():
    assert set(FILE_TYPES) <= set(synth_command.__doc__.split())


def test_the_seed_decides_the_bytes(tmp_path):
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        synthesize("tiny", tmp_path / name, seed=seed)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


def test_any_text_tokenizes_without_loss(stock, tmp_path):
    from tokenizers.decoders import ByteLevel

    synthesize("tiny", tmp_path / "tiny.gguf")
    vocabulary = GGUFReader(tmp_path / "tiny.gguf").get_field("tokenizer.ggml.tokens").contents()
    text = "A bad  café, 日本語 🙂\n"
    (tokens,) = stock.tokenize(tmp_path / "tiny.gguf", [text])
    assert ByteLevel().decode([vocabulary[token] for token in tokens]) == text


@pytest.mark.parametrize(
    "name", ["nano-9b", "Nano_9B", "Nemotron-Nano-9B-v2", "nvidia/NVIDIA-Nemotron-Nano-9B-v2-Base"]
)
def test_a_preset_answers_to_its_model_s_name(name):
    assert find_preset(name) is PRESETS["nano-9b"]


def test_the_help_and_the_error_list_every_preset():
    with pytest.raises(ModelError) as caught:
        find_preset("llama-70b")
    assert all(name in str(caught.value) and name in synth_command.__doc__ for name in PRESETS)
