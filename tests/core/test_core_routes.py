"""A graph that comes again is not read again, and one whose cache has grown is read only in part."""

import re
from dataclasses import replace

import pytest
from host_process import EMULATED, GPU
from llama_script import Script
from small_models import SPECS, write_small_model

from ggml_ssd.precision.products import PEER_PROJECTION
from ssd_gguf.spec import Attention, Ssm

SPEC = replace(SPECS["nemotron-h"], layers="M-*M-*", ssm=Ssm(4, 64, 64, 1), attention=Attention(2, 1, 128))
RULES = ("short_mixer", "skinny", "decode_attention")


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def play(request, player, tmp_path):
    """Gives the graphs that the rules read whole, those that they read in part, and the playback."""
    model = write_small_model(SPEC, tmp_path / "model.gguf", "q8_0")

    def play(script, more=None, **options):
        settings = request.param.settings | {f"GGML_SSD_{rule.upper()}": "on" for rule in RULES}
        settings |= {"GGML_SSD_LOG": "1", "GGML_SSD_PREFILL_ATTENTION": "off"} | (more or {})
        options |= {"n_gpu_layer": 99 * request.param.on_gpu, "repack": 0, "flash_attention": 1}
        playback = player.play(model, script, settings, **options)
        assert playback.first_mismatch(PEER_PROJECTION) is None
        assert all(map(playback.paths, RULES))
        n_whole, n_in_part = re.findall(r"have read (\d+) graphs whole, and (\d+) in part", playback.log)[-1]
        return int(n_whole), int(n_in_part), playback

    return play


def steps(*sizes):
    script = Script(saves_states=False)
    for size in sizes:
        script.decode(size)
    return script


def test_a_graph_that_is_built_for_each_token_is_read_once(play):
    """The first starts a fresh sequence, and so has other nodes."""
    n_whole, n_in_part, playback = play(steps(*[1] * 8), {"LLAMA_GRAPH_REUSE_DISABLE": "1"})
    assert (n_whole, n_in_part, playback.counters["uncut_graphs"]) == (2, 0, 8)


def test_steps_of_a_few_sizes_in_turn_are_each_read_once(play):
    assert play(steps(1, *[2, 3, 4] * 5))[:2] == (4, 0)


@pytest.mark.parametrize("play", [EMULATED.param()], indirect=True)
def test_steps_of_a_few_sizes_in_turn_come_to_be_replayed(play):
    """Each gets its anchor in the third round, and is captured in the fourth."""
    *_, playback = play(steps(1, *[2, 3, 4] * 6), {"GGML_SSD_FAULT": "tells-replays"})
    n_in_proof = 1  # of the waypoints
    assert playback.log.count("the host replays a graph") == n_in_proof + 2 * 3


def test_a_cache_that_grows_past_its_padding_renews_only_the_attention(play):
    """The host attends to multiples of 256 keys. A stale step would miss the last tokens."""
    n_whole, n_in_part, playback = play(steps(253, *[1] * 8))
    assert (n_whole, n_in_part) == (2, 1)
    assert set(re.findall(r"decode_attention split-kv: .* (\d+) keys", playback.log)) == {"256", "512"}


def test_slots_that_take_turns_end_with_a_route_each(play):
    script = Script(saves_states=False).decode(2, 2)
    for _ in range(2):
        script.decode(1, 0).decode(0, 1)
    few = play(script, n_seq=2)[:2]
    for _ in range(3):
        script.decode(1, 0).decode(0, 1)
    assert play(script, n_seq=2)[:2] == few
