"""Both rules in the graphs that llama.cpp builds for a model."""

import re
from dataclasses import replace

import pytest
from attention_harness import refuse
from host_process import EMULATED, GPU
from llama_script import Script
from small_models import SPECS, write_lora, write_small_model

from ssd_gguf.spec import Attention, Ssm

each_variant = pytest.mark.parametrize("variant", [EMULATED.param(), GPU.param()])

HOST_BOUND = 5e-4  # the NMSE that llama.cpp allows between two backends' attention
BOTH_LAYERS = {"prepare+classify+wgmma": 2, "prepare+wgmma": 2}  # in two batches
SPEC = replace(SPECS["nemotron-h"], layers="M*-*", ssm=Ssm(4, 64, 64, 1), attention=Attention(10, 2, head_dim=128))


def settings(variant, monkeypatch, rule="decode_attention"):
    chosen = variant.settings | {f"GGML_SSD_{rule.upper()}": "on"}
    if path := chosen.get("GGML_SSD_LIBRARY"):
        monkeypatch.setenv("GGML_SSD_LIBRARY", path)
    return chosen


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_small_model(SPEC, tmp_path_factory.mktemp("model") / "model.gguf", gains={"attn_output.weight": 32})


def generation(n_seq):
    """A prompt, which is no decode, and then five batches that are."""
    script = Script().decode(*[300, 40, 130][:n_seq])
    for n_token in (1, 1, 1, 4, 1):
        script.decode(*[n_token] * n_seq)
    return script


@each_variant
@pytest.mark.parametrize(("n_seq", "unified"), [(1, 0), (3, 0), (3, 1)], ids=["one", "three-caches", "three-slots"])
def test_a_model_generates_as_in_stock(player, model, variant, n_seq, unified, monkeypatch, measured):
    options = {"n_seq": n_seq, "kv_unified": unified, "usual_attention": 1, "n_gpu_layer": 99 * variant.on_gpu}
    playback = player.play(model, generation(n_seq), settings(variant, monkeypatch), n_ubatch=512, **options)
    measured(f"worst NMSE against stock {playback.worst_nmse():.1e}")
    assert playback.paths("decode_attention") == {"prepare+split-kv": 5 * SPEC.layers.count("*")}
    assert not playback.declined("decode_attention")
    assert playback.counters["uncut_graphs"] == 5
    refuse(playback.first_mismatch(HOST_BOUND))


@pytest.fixture
def play_prompts(player, model, variant, monkeypatch):
    """Two batches for each sequence. With skinny products or mixers between the layers, scratch has other users."""

    def play(n_seq=1, more=None, **options):
        script = Script().decode(*[150] * n_seq).decode(*[20] * n_seq)
        chosen = settings(variant, monkeypatch, "prefill_attention") | {"GGML_SSD_SHORT_MIXER": "on"} | (more or {})
        options |= {"n_seq": n_seq, "usual_attention": 1, "n_gpu_layer": 99 * variant.on_gpu, "n_ubatch": 512}
        playback = player.play(model, script, chosen, **options)
        refuse(playback.first_mismatch(HOST_BOUND))
        return playback

    return play


@each_variant
@pytest.mark.parametrize(("n_seq", "unified"), [(1, 0), (3, 0), (3, 1)], ids=["one", "three-caches", "three-slots"])
def test_a_model_reads_prompts_as_in_stock(play_prompts, n_seq, unified):
    playback = play_prompts(n_seq, kv_unified=unified)
    assert (playback.paths("prefill_attention"), playback.declined("prefill_attention")) == (BOTH_LAYERS, {})


@each_variant
def test_prompts_with_a_lora(play_prompts, tmp_path):
    lora = write_lora(SPEC, tmp_path / "lora.gguf", roles=("attn_q.weight", "attn_v.weight", "attn_output.weight"))
    assert play_prompts(lora=lora).paths("prefill_attention") == BOTH_LAYERS


@each_variant
def test_prompts_under_a_callback(play_prompts):
    """It cuts the graph between the layers, so each classifies the mask."""
    playback = play_prompts(cut_after="FLASH_ATTN_EXT")
    assert playback.paths("prefill_attention") == {"prepare+classify+wgmma": 4}


@pytest.mark.parametrize("variant", [GPU.param()])
def test_prompts_on_two_devices(play_prompts):
    playback = play_prompts(more={"GGML_CUDA_DEVICES": "2"})
    assert set(re.findall(r"(CUDA\d) model buffer size", playback.log)) == {"CUDA0", "CUDA1"}
    assert sum(playback.paths("prefill_attention").values()) == 4


@each_variant
def test_prompts_on_a_full_card(play_prompts, variant, faulty_library):
    on_gpu = {"GGML_SSD_LIBRARY": str(faulty_library), "GGML_SSD_FAULT": "scratch"}
    playback = play_prompts(more=on_gpu if variant.on_gpu else {"GGML_SSD_FAULT": "full"})
    assert "there is no memory for scratch" in playback.declined("prefill_attention")
