"""A deep model's prompt begins to run before the rules have read all its graph."""

from dataclasses import replace

import pytest
from host_process import CPU
from llama_script import Player, Script
from small_models import SPECS, write_small_model

from ggml_ssd.explain import CARDS
from ggml_ssd.ops.projection.bounds import PEER_PROJECTION
from ssd_gguf.spec import Ssm

SPEC = replace(SPECS["nemotron-h"], layers="M-" * 12 + "*M", ssm=Ssm(4, 64, 64, 1))
BEGAN_EARLY = "nodes run while the rules read the other"


@pytest.fixture(params=["described", pytest.param("gpu", marks=pytest.mark.gpu)])
def play(request, host, tmp_path):
    on_gpu = request.param == "gpu"

    def play(script, **options):
        settings = {f"GGML_SSD_{rule}": "on" for rule in ("PROJECTION", "SHORT_MIXER")} | {"GGML_SSD_LOG": "1"}
        settings |= {} if on_gpu else CPU.settings | {"GGML_SSD_EXPLAIN": str(CARDS["h100"])}
        options |= {"usual_attention": 1, "n_gpu_layer": 99 * on_gpu, "n_ubatch": 512}
        model = write_small_model(SPEC, tmp_path / "model.gguf", "q8_0")
        playback = Player(host, tmp_path).play(model, script, settings, **options)
        assert not on_gpu or playback.first_mismatch(PEER_PROJECTION) is None
        return playback

    return play


def test_every_layer_of_a_prompt_is_taken(play):
    playback = play(Script().decode(70))
    assert BEGAN_EARLY in playback.log
    assert sum(playback.paths("mixer").values()) == SPEC.layers.count("M")


def test_short_sequences_in_a_large_batch(play):
    playback = play(Script().decode(*[24] * 3), n_seq=3)
    assert BEGAN_EARLY in playback.log
    assert (sum(playback.paths("short_mixer").values()), playback.declined("short_mixer")) == (
        SPEC.layers.count("M"),
        {},
    )


def test_a_decode_stays_whole(play):
    playback = play(Script().decode(1).decode(1))
    assert BEGAN_EARLY not in playback.log
    assert sum(playback.paths("short_mixer").values()) == 2 * SPEC.layers.count("M")
