"""The short mixer on graphs that llama.cpp itself builds. After every batch, the logits and both caches are stock's."""

import re

import pytest
from host_process import EMULATED, GPU
from llama_script import Script, generation
from mixer_harness import ROUNDED, refuse
from small_models import write_lora

from ggml_ssd.ops.mamba2.bounds import STRICT
from ssd_gguf.spec import Family

CLASH = "other nodes use its memory while it runs"
N_MOVING_STEP = 3


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def variant(request):
    return request.param


@pytest.fixture
def play(player_for, host, variant):
    def play(model, script, host=host, settings=None, **options):
        chosen = variant.settings | {"GGML_SSD_SHORT_MIXER": "on", "GGML_SSD_LOG": "1"} | (settings or {})
        playback = player_for(host).play(model, script, chosen, n_gpu_layer=99 * variant.on_gpu, **options)
        refuse(playback.first_mismatch(ROUNDED if variant.on_gpu else STRICT))
        return playback

    return play


def assert_all_taken(playback, model, n_ubatch, n_clash=0):
    assert (playback.paths("short_mixer"), playback.declined("short_mixer")) == (
        {"recurrent": n_ubatch * model.n_mixer - n_clash},
        {CLASH: n_clash} if n_clash else {},
    )
    assert playback.counters["uncut_graphs"] == n_ubatch


def gatherers(playback):
    return set(re.findall(r"; the (\w+) gathers the histories", playback.log))


def test_generation(play, model):
    assert_all_taken(play(model, generation(1)), model, 5)


def test_several_sequences_need_no_gather(play, model):
    playback = play(model, generation(1, 1, 1), n_seq=3)
    assert_all_taken(playback, model, 5)
    assert gatherers(playback) == {"kernel"}


def changing_slots():
    """In `N_MOVING_STEP` of the steps an idle slot's rows move, unless the host gives such sequences a ubatch each."""
    script = Script().decode(3, 3).decode(1, 1).decode(1, 1, 1, 1).decode(1, 1, 1, 1).decode(1, 1, 1, 1)
    script.decode(1, 0, 0, 1).decode(1, 0, 0, 1).decode(1, 1, 1, 1)
    script.copy(0, 1).copy(0, 3).decode(1, 1, 1, 1).clear(0).decode(1, 1, 1, 1)
    return script.copy(2, 0, as_bytes=True).decode(1, 1, 1, 1).decode(0, 2, 0, 2).decode(1, 0, 1)


def test_slots_join_leave_fork_and_are_restored(play, model):
    playback = play(model, script := changing_slots(), n_seq=4, kv_unified=1)
    may_clash = model.spec.family in (Family.GRANITE, Family.FALCON_H1)
    n_clash = playback.declined("short_mixer").get(CLASH, 0) if may_clash else 0
    assert n_clash <= N_MOVING_STEP
    assert_all_taken(playback, model, playback.counters["uncut_graphs"], n_clash)
    assert playback.counters["uncut_graphs"] >= script.records.count("logits")
    assert gatherers(playback) == ({"kernel", "host"} if model.spec.attention else {"kernel"})


@pytest.mark.parametrize("variant", [EMULATED.param()])
def test_moving_states_that_overwrite_the_histories_leave_the_mixer_to_the_host(play, model_named):
    """With this ubatch, the host's allocator gives both gathers of the last layer the same memory."""
    model = model_named("falcon-h1-no-norm")
    playback = play(model, changing_slots(), n_seq=4, kv_unified=1, n_ubatch=512)
    assert_all_taken(playback, model, playback.counters["uncut_graphs"], N_MOVING_STEP)


def test_rollback_of_drafts(play, model_named):
    model, script = model_named("nemotron-h"), Script().decode(9).decode(4)
    for n_back, n_next in ((3, 4), (0, 4), (2, 4), (1, 4), (2, 2), (1, 1), (0, 1)):
        script.roll_back(0, n_back).decode(n_next)
    assert_all_taken(play(model, script, n_rollback=3), model, 9)


def test_rollback_of_several_sequences(play, model_named):
    model, script = model_named("nemotron-h"), Script().decode(4, 4, 4)
    for backs in ((1, 0, 3), (0, 2, 2), (3, 3, 0), (0, 0, 0)):
        for seq, n_back in enumerate(backs):
            script.roll_back(seq, n_back)
        script.decode(4, 4, 4)
    assert_all_taken(play(model, script, n_seq=3, n_rollback=3), model, 5)


def test_a_lora(play, model_named, tmp_path):
    model = model_named("nemotron-h")
    assert_all_taken(play(model, generation(1), lora=write_lora(model.spec, tmp_path / "lora.gguf")), model, 5)


@pytest.mark.parametrize(("op", "is_taken"), [("GET_ROWS", False), ("SSM_SCAN", False), ("RMS_NORM", True)])
def test_a_callback_sees_the_operands_of_its_nodes(play, model_named, op, is_taken):
    playback = play(model_named("nemotron-h"), generation(1, 1), n_seq=2, cut_after=op)
    assert bool(playback.paths("short_mixer")) == is_taken
    stock, ours = playback.seen()
    assert ours == pytest.approx(stock, rel=1e-2)


@pytest.mark.parametrize("variant", [EMULATED.param()])
def test_older_hosts(play, conda_host, model):
    assert_all_taken(play(model, generation(1, 1), host=conda_host, n_seq=2), model, 5)


@pytest.mark.parametrize("variant", [EMULATED.param()])
def test_a_full_card(play, model_named):
    playback = play(model_named("nemotron-h"), Script().decode(1), settings={"GGML_SSD_FAULT": "full"})
    assert "there is no memory for scratch" in playback.declined("short_mixer")
