"""FP8 and NVFP4 checkpoints keep their values, and where llama.cpp has the type, their bits."""

import json
import math

import gguf
import pytest
import torch
from nemotron_reference import nemotron_logits
from nemotron_variants import BLOCKS, make_puzzle
from quantized_checkpoints import FORMATS, FP8, quantize
from small_checkpoints import TOKENS
from stock_llama import KL_LIMIT, worst_kl

from ggml_ssd.commands.convert import describe_host
from ssd_gguf.convert import convert
from ssd_gguf.convert.llama_cpp import Feature, LlamaCpp

# The limits of unquantized checkpoints in F16 and in Q8_0. On the CPU, NVFP4 rounds activations as Q8_0 does.
F16_LIMIT, Q8_LIMIT = 1e-4, 2e-2
UP = "backbone.layers.1.mixer.shared_experts.up_proj"


def reference(plain):
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(plain.folder)
        return model(torch.tensor(TOKENS)[None], use_cache=False).logits[0].numpy()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("model", ["nemotron-wide", "granite-wide"])
def test_another_type_has_the_values_of_codes_and_scales(model, name, editable, converted, monkeypatch):
    checkpoint = editable(model)
    expected = converted(quantize(checkpoint, name))
    monkeypatch.setattr("ssd_gguf.convert.stored.PIECE", 4992)  # pieces then end inside rows
    assert converted(checkpoint).read_bytes() == expected.read_bytes()


@pytest.mark.parametrize(
    ("model", "name", "types", "limit"),
    [
        ("nemotron", "modelopt-fp8", {"F8_E4M3"}, F16_LIMIT),
        ("nemotron-wide", "modelopt-fp8", {"F8_E4M3"}, F16_LIMIT),
        ("nemotron-wide", "modelopt-nvfp4", {"NVFP4"}, Q8_LIMIT),
        ("nemotron-wide", "modelopt-mixed", {"F8_E4M3", "NVFP4"}, Q8_LIMIT),
        ("granite-wide", "compressed-fp8", {"F8_E4M3"}, F16_LIMIT),
        ("granite-wide", "compressed-nvfp4", {"NVFP4"}, Q8_LIMIT),
        ("bamba", "modelopt-fp8", {"F8_E4M3"}, F16_LIMIT),
        ("codestral", "compressed-nvfp4", {"NVFP4"}, Q8_LIMIT),
    ],
)
def test_kept_bits_give_transformers_logits(model, name, types, limit, editable, host, stock, tmp_path, measured):
    checkpoint = editable(model)
    expected = reference(quantize(checkpoint, name))
    summary = convert(checkpoint.folder, tmp_path / "out.gguf", llama_cpp=describe_host(host))
    assert summary.warnings == ()
    assert summary.tensor_types.keys() == {"F32", "F16", *types}
    assert summary.tensor_types["F16"] == 1  # the embedding
    kl = worst_kl(expected, stock.logits(tmp_path / "out.gguf", TOKENS))
    measured(f"worst KL over {len(TOKENS)} tokens {kl:.1e}")
    assert kl < limit


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "compressed-nvfp4", "modelopt-nvfp4-weights"])
def test_nvfp4_is_kept_exactly(name, editable, converted, monkeypatch):
    checkpoint = editable("nemotron-wide")
    expected = {tensor.name: tensor.data for tensor in gguf.GGUFReader(converted(quantize(checkpoint, name))).tensors}
    monkeypatch.setattr("ssd_gguf.convert.stored.PIECE", 4992)
    file = gguf.GGUFReader(converted(checkpoint, None))
    tensors = {tensor.name: tensor for tensor in file.tensors}
    kept = [key for key, tensor in tensors.items() if tensor.tensor_type.name == "NVFP4"]
    assert len(kept) == 17
    for key in kept:
        values = gguf.dequantize(tensors[key].data, tensors[key].tensor_type)
        scale = tensors[key.replace(".weight", ".scale")].data.reshape(-1, *[1] * (values.ndim - 1))
        assert (values * scale == expected[key]).all()
    marked = file.fields.get("general.tensor_extra.name")
    assert (marked.contents() if marked else []) == (kept if name.endswith("weights") else [])


def test_fp8_is_kept_exactly(editable, converted):
    checkpoint = editable("nemotron-wide")
    quantize(checkpoint, "modelopt-fp8")
    assert (
        checkpoint.tensors()[f"{UP}.weight"].view(torch.uint8).numpy().tobytes()
        in converted(checkpoint, None).read_bytes()
    )


def test_a_pickle_and_stacked_experts_give_the_same_file(editable, converted):
    checkpoint = editable("nemotron-wide")
    quantize(checkpoint, "modelopt-fp8")
    expected, tensors = converted(checkpoint, None).read_bytes(), checkpoint.tensors()
    experts = "backbone.layers.1.mixer.experts"
    for old, new in (("weight", ""), ("weight_scale", "_weight_scale"), ("input_scale", "_input_scale")):
        tensors[f"{experts}.up_proj{new}"] = torch.stack(
            [tensors.pop(f"{experts}.{n}.up_proj.{old}") for n in range(3)]
        )
    checkpoint.save_tensors(tensors, "pytorch_model.bin")
    assert converted(checkpoint, None).read_bytes() == expected


def test_transposed_experts_keep_their_bits(editable, converted):
    checkpoint = editable("nemotron-wide")
    quantize(checkpoint, "modelopt-fp8")
    expected, tensors = converted(checkpoint, None).read_bytes(), checkpoint.tensors()
    experts = "backbone.layers.1.mixer.experts"
    codes, scales = (
        [tensors.pop(f"{experts}.{n}.down_proj.{end}") for n in range(3)] for end in ("weight", "weight_scale")
    )
    tensors[f"{experts}.down_projs"] = torch.stack(codes).mT.contiguous()
    tensors[f"{experts}.down_projs_scale"] = torch.stack(scales)
    checkpoint.save_tensors(tensors)
    assert converted(checkpoint, None).read_bytes() == expected


def test_a_quantized_puzzle_matches_a_reference(editable, warned, stock):
    checkpoint = editable("nemotron-moe")
    make_puzzle(checkpoint)
    # Every expert is used, so that rounding cannot change a router's choice.
    checkpoint.edit(
        block_configs=[block | {"num_experts_per_tok": block.get("n_routed_experts", 12)} for block in BLOCKS]
    )
    expected = nemotron_logits(checkpoint.config(), "MEM*E", quantize(checkpoint, "modelopt-fp8").tensors(), TOKENS)
    path, warnings = warned(checkpoint, None)
    assert {"fewer experts than the others" in warning for warning in warnings} == {True}
    assert worst_kl(expected, stock.logits(path, TOKENS)) < Q8_LIMIT


@pytest.mark.parametrize(
    ("model", "name", "matrices", "cause"),
    [
        ("nemotron-wide", "compressed-fp8-rows", r"_proj\.weight", "differ by row or block"),
        ("nemotron-wide", "compressed-fp8-blocks", r"_proj\.weight", "differ by row or block"),
        ("nemotron-wide", "modelopt-fp8", r"experts\.0\.", "experts differ in format"),
        ("nemotron-wide", "modelopt-fp8", "embedding", "no scale for embeddings"),
        ("nemotron", "modelopt-nvfp4", r"_proj\.weight", "rows that 64 divides"),
        ("falcon-h1", "modelopt-fp8", r"_proj\.weight", "differ by row or block"),  # by the SSM's multipliers
    ],
)
def test_what_ggml_cannot_hold_is_not_rounded_again(model, name, matrices, cause, editable, warned, stock):
    checkpoint = editable(model)
    expected = reference(quantize(checkpoint, name, matrices))
    path, (warning,) = warned(checkpoint, None)
    assert "F16, as" in warning
    assert cause in warning
    assert worst_kl(expected, stock.logits(path, TOKENS)) < (Q8_LIMIT if "nvfp4" in name else 5e-3)  # BF16's


def with_cache_scales(checkpoint):
    scales = {f"backbone.layers.3.mixer.{part}_proj.{part}_scale": torch.tensor(0.25) for part in "kv"}
    checkpoint.save_tensors(checkpoint.tensors() | scales)


def test_the_caches_scales_are_kept(editable, converted, stock, host):
    checkpoint = editable("nemotron-wide")
    expected = reference(quantize(checkpoint, "modelopt-nvfp4"))
    with_cache_scales(checkpoint)
    path = converted(checkpoint, None, llama_cpp=describe_host(host))
    scales = {tensor.name: list(tensor.data) for tensor in gguf.GGUFReader(path).tensors if "_scale" in tensor.name}
    assert scales == {"blk.3.attn_k.k_scale": [0.25], "blk.3.attn_v.v_scale": [0.25]}
    assert worst_kl(expected, stock.logits(path, TOKENS)) < Q8_LIMIT


@pytest.mark.parametrize(
    ("model", "name", "kept_by"),
    [
        ("nemotron-wide", "modelopt-fp8", ""),
        ("nemotron-wide", "modelopt-nvfp4", "9222"),
        ("granite-wide", "modelopt-nvfp4", ""),
    ],
)
def test_an_older_build_gets_a_file_that_it_runs(model, name, kept_by, editable, warned, conda_host, older_stock):
    checkpoint, llama_cpp = editable(model), describe_host(conda_host)
    expected = reference(quantize(checkpoint, name))
    if model == "nemotron-wide":
        with_cache_scales(checkpoint)
    path, warnings = warned(checkpoint, None, llama_cpp=llama_cpp)
    is_kept = conda_host.bin_dir.parent.name.rpartition("-")[2] == kept_by
    assert [f"to F16, as {llama_cpp.name} does not run" in each for each in warnings] == ([] if is_kept else [True])
    assert worst_kl(expected, older_stock.logits(path, TOKENS)) < Q8_LIMIT

    path, (warning,) = warned(checkpoint, "keep", llama_cpp=llama_cpp)
    assert f"{llama_cpp.name} does not run this file" in warning
    assert path.read_bytes() == warned(checkpoint, None)[0].read_bytes()


def test_with_no_llama_cpp_the_build_is_named(editable, warned, host):
    assert describe_host(host).features == set(Feature)
    checkpoint = editable("nemotron-wide")
    quantize(checkpoint, "modelopt-fp8")
    (warning,) = warned(checkpoint, None, llama_cpp=LlamaCpp(features=None))[1]
    assert "has FP8 weights; the llama.cpp of llama-cpp-python 0.3.38" in warning


@pytest.mark.parametrize(
    ("note", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantized by gptq"),
        ({"bits": 4, "group_size": 64}, "quantized by an unnamed method"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quantized as NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "as MXFP8"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int"}}}}, "as int8"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotations"),
    ],
)
@pytest.mark.parametrize("place", ["config.json", "hf_quant_config.json"])
def test_other_quantizations_are_refused_by_their_config(note, cause, place, editable, refusal):
    checkpoint = editable("mamba2")
    tensors = checkpoint.tensors()
    checkpoint.save_tensors(tensors | {"backbone.layers.0.mixer.in_proj.qweight": torch.ones(8, dtype=torch.int32)})
    if place == "config.json":
        checkpoint.edit(quantization_config=note)
    else:
        (checkpoint.folder / place).write_text(json.dumps({"quantization": note}))
    assert cause in refusal(checkpoint)


@pytest.mark.parametrize(
    ("name", "ending", "change", "cause"),
    [
        ("modelopt-fp8", "weight_scale", None, "not a matrix with a weight_scale"),
        ("modelopt-fp8", "weight_scale", lambda old: old * math.inf, "NaN or infinity"),
        ("modelopt-fp8", "weight_scale", lambda _: torch.ones(7, 3), "does not tile"),
        ("modelopt-fp8", "weight_scale", lambda _: torch.ones(128, 2).byte(), "has type U8"),
        ("modelopt-fp8", "weight", lambda old: (old.float() * math.nan).to(FP8), "NaN or infinity"),
        ("modelopt-fp8", "weight", lambda old: old.view(torch.uint8).fill_(255).view(FP8), "NaN or infinity"),
        ("modelopt-fp8", "pre_quant_scale", lambda _: torch.ones(64), "unknown tensor"),
        ("modelopt-nvfp4", "weight_scale_2", None, "is not NVFP4"),
        ("modelopt-nvfp4", "weight_scale", lambda old: old[:, :2].contiguous(), "is not NVFP4"),
        ("modelopt-nvfp4", "weight_scale", lambda old: (-old.float()).to(FP8), "negative scale"),
        ("compressed-nvfp4", "weight_global_scale", torch.zeros_like, "NaN or infinity"),
    ],
)
def test_a_bad_scale_or_code(name, ending, change, cause, editable, refusal):
    checkpoint = editable("nemotron-wide")
    quantize(checkpoint, name, UP)
    tensors = checkpoint.tensors()
    old = tensors.pop(f"{UP}.{ending}", None)
    checkpoint.save_tensors(tensors | ({f"{UP}.{ending}": change(old)} if change else {}))
    for message in (refusal(checkpoint), refusal(checkpoint, "f32")):
        assert UP in message
        assert cause in message


def test_dequantized_weights_give_transformers_logits(editable, converted, stock, measured):
    checkpoint = editable("nemotron-wide")
    expected = reference(quantize(checkpoint, "modelopt-mixed"))
    kl = worst_kl(expected, stock.logits(converted(checkpoint), TOKENS))
    measured(f"worst KL over {len(TOKENS)} tokens {kl:.1e}")
    assert kl < KL_LIMIT
