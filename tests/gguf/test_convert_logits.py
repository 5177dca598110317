"""Stock llama.cpp computes from the converted file what transformers computes from the checkpoint."""

import json

import numpy as np
import pytest
from gguf import GGUFReader
from nemotron_reference import nemotron_logits
from small_checkpoints import MODELS, TOKENS
from stock_llama import KL_LIMIT, worst_kl

from ggml_ssd.commands.convert import describe_host


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, clean, converted, stock, measured):
    checkpoint = clean(name)
    assert checkpoint.logits.std() > 0.5  # flat logits would agree with anything
    kl = worst_kl(checkpoint.logits, stock.logits(converted(checkpoint), TOKENS))
    measured(f"worst KL over {len(TOKENS)} tokens {kl:.1e}")
    assert kl < KL_LIMIT


@pytest.mark.parametrize("name", MODELS)
def test_logits_still_match_with_the_backend(name, clean, converted, stock, measured):
    checkpoint = clean(name)
    logits, stats = stock.logits_with_backend(converted(checkpoint), TOKENS)
    kl = worst_kl(checkpoint.logits, logits)
    measured(f"worst KL over {len(TOKENS)} tokens {kl:.1e}, taken {stats['taken']}")
    assert stats["taken"]["scan"] == sum(key.endswith("A_log") for key in checkpoint.tensors())
    assert kl < KL_LIMIT


# 7700 has no latent experts.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "nemotron-latent-moe"])
def test_logits_match_in_older_builds(name, clean, warned, conda_host, older_stock):
    # They cannot follow transformers' form of a SentencePiece tokenizer.
    path, _ = warned(clean(name), llama_cpp=describe_host(conda_host), inexact=name == "codestral")
    assert worst_kl(clean(name).logits, older_stock.logits(path, TOKENS)) < KL_LIMIT


@pytest.mark.parametrize("name", ["nemotron", "nemotron-moe"])
def test_nemotron_matches_a_reference_of_its_own(name, clean, converted, stock, measured):
    checkpoint = clean(name)
    config = json.loads((checkpoint.folder / "config.json").read_text())
    expected = nemotron_logits(config, MODELS[name][1]["hybrid_override_pattern"], checkpoint.tensors(), TOKENS)
    kl = worst_kl(expected, stock.logits(converted(checkpoint), TOKENS))
    measured(f"worst KL over {len(TOKENS)} tokens {kl:.1e}")
    assert kl < KL_LIMIT


def test_the_comparison_notices_one_wrong_vector(editable, converted, stock):
    checkpoint = editable("nemotron")
    tensors = checkpoint.tensors()
    tensors["backbone.layers.2.mixer.A_log"] = tensors["backbone.layers.2.mixer.A_log"].flip(0)
    checkpoint.save_tensors(tensors)
    assert worst_kl(checkpoint.logits, stock.logits(converted(checkpoint), TOKENS)) > 100 * KL_LIMIT


# A wrong encoding gives a KL near 1. These leave room for the type's rounding only.
@pytest.mark.parametrize(("file_type", "limit"), [("f16", 1e-4), ("bf16", 5e-3), ("q8_0", 2e-2)])
@pytest.mark.parametrize("name", ["nemotron", "granite", "falcon-h1"])
def test_smaller_types_stay_close(name, file_type, limit, clean, converted, stock):
    path = converted(clean(name), file_type)
    assert {tensor.tensor_type.name for tensor in GGUFReader(path).tensors} == {"F32", file_type.upper()}
    assert worst_kl(clean(name).logits, stock.logits(path, TOKENS)) < limit


@pytest.mark.parametrize(("dtype", "default"), [("bfloat16", "BF16"), ("float16", "F16")])
def test_half_precision_weights_keep_their_bits(dtype, default, editable, converted):
    import torch

    checkpoint = editable("nemotron")
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in checkpoint.tensors().items()}
    checkpoint.save_tensors(tensors)
    written = {tensor.name: tensor for tensor in GGUFReader(converted(checkpoint, None)).tensors}
    assert written["output.weight"].tensor_type.name == default
    assert written["output.weight"].data.tobytes() == tensors["lm_head.weight"].view(torch.uint8).numpy().tobytes()
    assert np.array_equal(written["blk.0.ssm_d"].data.ravel(), tensors["backbone.layers.0.mixer.D"].float().numpy())


def test_an_output_that_differs_from_the_embedding_is_kept(editable, converted):
    checkpoint = editable("nemotron")
    checkpoint.edit(tie_word_embeddings=True)
    assert "output.weight" in [tensor.name for tensor in GGUFReader(converted(checkpoint)).tensors]
