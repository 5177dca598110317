"""Processes that share a card take turns on it, so a kernel whose blocks wait for each other could hang there."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from llama_script import Player, Script
from small_models import write_small_model

from ssd_gguf.synth.presets import PRESETS

N_PROCESS = 4


def few_layers(name, n_layer):
    """With the real model's widths, so that its launches fill the card."""
    spec = PRESETS[name].spec
    return replace(spec, layers=spec.layers[:n_layer], n_vocab=1024, experts=replace(spec.experts, n_expert=16))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "n_layer"), [("nano-30b", 7), ("qwen3.5-35b", 8)])
def test_four_processes_neither_hang_nor_differ(host, tmp_path_factory, name, n_layer):
    model = write_small_model(few_layers(name, n_layer), tmp_path_factory.mktemp("model") / "model.gguf", "q4_k_m")
    script = Script(saves_states=False).decode(256)
    for lengths in [(1,)] * 300 + [(4,)] * 50 + [(32,)] * 4 + [(1, 1, 1)] * 50:
        script.decode(*lengths)

    def play(player):
        return player.play(model, script, {"GGML_SSD_RULES": "on"}, n_gpu_layer=99, n_seq=3, flash_attention=1)

    players = [Player(host, tmp_path_factory.mktemp("player")) for _ in range(N_PROCESS)]
    alone = play(players[0])
    assert {"skinny", "skinny_experts", "decode_attention", "projection", "experts"} <= set(alone.counters["paths"])
    with ThreadPoolExecutor(N_PROCESS) as pool:
        for together in pool.map(play, players):
            assert together.counters["paths"] == alone.counters["paths"]
            assert [
                name for name, logits in alone.ours.items() if not np.array_equal(together.ours[name], logits)
            ] == []
