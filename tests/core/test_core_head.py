"""A deep model's prompt begins to run before the rules have read all its graph."""

import re
from dataclasses import replace

import pytest
from host_process import CPU
from llama_script import Script
from small_models import SPECS, write_lora, write_small_model

from ggml_ssd.explain import CARDS
from ggml_ssd.precision.products import PEER_PROJECTION
from ssd_gguf.spec import Ssm

SPEC = replace(SPECS["nemotron-h"], layers="M-" * 12 + "*M", ssm=Ssm(4, 64, 64, 1))
BEGAN_EARLY = "nodes run while the rules read the other"
only_on_a_gpu = pytest.mark.parametrize("play", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(params=["described", pytest.param("gpu", marks=pytest.mark.gpu)])
def play(request, player, tmp_path):
    on_gpu = request.param == "gpu"

    def play(script, spec=SPEC, more=None, **options):
        settings = {f"GGML_SSD_{rule}": "on" for rule in ("PROJECTION", "SHORT_MIXER")} | {"GGML_SSD_LOG": "1"}
        settings |= {} if on_gpu else CPU.settings | {"GGML_SSD_EXPLAIN": str(CARDS["h100"])}
        settings |= more or {}
        options |= {"usual_attention": 1, "n_gpu_layer": 99 * on_gpu, "n_ubatch": 512}
        model = write_small_model(spec, tmp_path / "model.gguf", "q8_0")
        playback = player.play(model, script, settings, **options)
        assert not on_gpu or playback.first_mismatch(PEER_PROJECTION) is None
        return playback

    return play


@pytest.mark.parametrize("reader", ["none", "lora", "callback"])
def test_every_layer_of_a_prompt_is_taken(play, reader, tmp_path):
    lora = write_lora(SPEC, tmp_path / "lora.gguf", roles=("ffn_up.weight", "ssm_out.weight"))
    options = {"none": {}, "lora": {"lora": lora}, "callback": {"cut_after": "FLASH_ATTN_EXT"}}[reader]
    playback = play(Script().decode(128), **options)
    assert BEGAN_EARLY in playback.log
    assert sum(playback.paths("mixer").values()) == SPEC.layers.count("M")


def test_later_ubatches_are_not_read_whole(play):
    """The first starts a fresh sequence. Each has more keys than the last, and only the second part has attention."""
    script = Script()
    for _ in range(5):
        script.decode(256)
    playback = play(script, n_ctx_seq=2048)
    assert re.findall(r"have read (\d+) graphs whole, and (\d+) in part", playback.log)[-1] == ("4", "3")
    assert sum(playback.paths("mixer").values()) == 5 * SPEC.layers.count("M")


def test_a_setting_keeps_the_graph_whole(play):
    playback = play(Script().decode(128), more={"GGML_SSD_EARLY_START": "0"})
    assert BEGAN_EARLY not in playback.log
    assert sum(playback.paths("mixer").values()) == SPEC.layers.count("M")


@only_on_a_gpu
def test_a_prompt_on_two_devices(play):
    twice = replace(SPEC, layers=2 * SPEC.layers)
    playback = play(Script().decode(128), twice, {"GGML_CUDA_DEVICES": "2"})
    assert set(re.findall(r"(CUDA\d) model buffer size", playback.log)) == {"CUDA0", "CUDA1"}
    assert BEGAN_EARLY in playback.log
    # The host may divide one mixer between the devices. Its scan is still taken.
    assert sum(playback.paths("scan").values()) == twice.layers.count("M")
    assert sum(playback.paths("mixer").values()) >= twice.layers.count("M") - 1


@only_on_a_gpu
def test_a_prompt_on_a_full_card(play, faulty_library):
    playback = play(Script().decode(128), more={"GGML_SSD_LIBRARY": str(faulty_library), "GGML_SSD_FAULT": "scratch"})
    assert "there is no memory for scratch" in playback.declined("projection")


def test_short_sequences_in_a_large_batch(play):
    playback = play(Script().decode(*[48] * 3), n_seq=3)
    assert BEGAN_EARLY in playback.log
    assert (sum(playback.paths("short_mixer").values()), playback.declined("short_mixer")) == (
        SPEC.layers.count("M"),
        {},
    )


@pytest.mark.parametrize("n_token", [65, 127])
def test_a_step_of_under_128_tokens_stays_whole_with_the_rules_for_prompts(play, n_token):
    script = Script()
    for _ in range(3):  # the third is replayed
        script.clear(0).decode(n_token)
    playback = play(script)
    assert BEGAN_EARLY not in playback.log
    assert "steps of ours, in" in playback.log  # as is said only of a graph that stays whole
    assert sum(playback.paths("mixer").values()) == 3 * SPEC.layers.count("M")
    assert playback.paths("projection")


def test_a_decode_stays_whole(play):
    playback = play(Script().decode(1).decode(1))
    assert BEGAN_EARLY not in playback.log
    assert sum(playback.paths("short_mixer").values()) == 2 * SPEC.layers.count("M")
