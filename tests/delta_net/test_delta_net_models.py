"""Both rules on graphs that llama.cpp itself builds. After every batch, the logits and both caches are stock's."""

import functools
import re
from dataclasses import replace

import pytest
from host_process import EMULATED
from llama_script import Script, generation
from small_models import OTHER_SPECS, write_lora, write_small_model

from ggml_ssd.ops.delta_net.bounds import CHUNKED

SHORT, PROMPT = "short_delta_net", "delta_net"
ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next", "kimi-linear")

EXACT = 1e-9  # both sides compute in F32
# On a GPU the host rounds operands to 10 bits, and may round the two sides apart. So does the chunked kernel, anywhere.
ROUNDED = 50 * CHUNKED
QUANTIZED = 2e-3  # the host rounds a quantized product's activations to 8 bits

only_emulated = pytest.mark.parametrize("variant", [EMULATED.param()])


@pytest.fixture(scope="module")
def model_named(tmp_path_factory):
    @functools.cache
    def write(name, file_type="f32", **heads):
        spec = OTHER_SPECS[name]
        spec = replace(spec, layers="GG*G" if name == "kimi-linear" else "GG*", ssm=replace(spec.ssm, **heads))
        return write_small_model(spec, tmp_path_factory.mktemp(name) / "model.gguf", file_type)

    return write


@pytest.fixture(params=ARCHITECTURES)
def model(request, model_named):
    return model_named(request.param)


@pytest.fixture
def qwen(model_named):
    return model_named("qwen35")


@pytest.fixture
def play(player_for, host, variant, measured):
    def play(model, script, bound=None, host=host, settings=None, **options):
        chosen = {"GGML_SSD_SHORT_DELTA_NET": "on", "GGML_SSD_DELTA_NET": "on", "GGML_SSD_LOG": "1"}
        chosen |= {"GGML_SSD_EXPERTS": "off"} | (settings or {})
        options["n_gpu_layer"] = 99 * variant.on_gpu
        playback = player_for(host).play(model, script, variant.settings | chosen, **options)
        is_rounded = variant.on_gpu or playback.paths(PROMPT)
        assert playback.first_mismatch(bound or (ROUNDED if is_rounded else EXACT)) is None
        measured(f"NMSE {playback.worst_nmse():.1e}")
        return playback

    return play


def assert_all_taken(playback, model, n_short, n_prompt=0):
    """The numbers count ubatches."""
    for rule, path, count in ((SHORT, "recurrent", n_short), (PROMPT, "mixer", n_prompt)):
        assert (playback.paths(rule), playback.declined(rule)) == ({path: count * model.n_mixer} if count else {}, {})


def gatherers(playback):
    return set(re.findall(r"; the (\w+) gathers the states", playback.log))


def test_generation(play, model):
    playback = play(model, generation(1))
    assert_all_taken(playback, model, 5)
    assert (playback.counters["uncut_graphs"], gatherers(playback)) == (5, {"kernel"})
    assert "with fresh sequences" in playback.log


@pytest.mark.parametrize(("name", "n_key_head", "n_head"), [("qwen35", 1, 2), ("qwen35", 16, 48), ("qwen3next", 2, 4)])
def test_the_next_product_applies_the_norm_of_one_token(play, model_named, name, n_key_head, n_head):
    """The first has narrow blocks on any card, and the second wide ones."""
    playback = play(
        model := model_named(name, "q8_0", n_group=n_key_head, n_head=n_head),
        generation(1),
        QUANTIZED,
        settings={"GGML_SSD_SKINNY": "on"},
    )
    assert_all_taken(playback, model, 5)
    assert {"; one launch" in line for line in re.findall(r"short_delta_net 1 x 1 tokens.*", playback.log)} == {True}


def test_several_sequences_need_no_gather(play, model):
    """The host cannot build this Kimi with a cache for each sequence."""
    playback = play(model, generation(1, 1, 1), n_seq=3, kv_unified=1)
    assert_all_taken(playback, model, 5)
    assert gatherers(playback) == {"kernel"}


def test_slots_join_leave_fork_and_are_restored(play, model):
    """In some steps an idle slot's rows move, and the host then gathers."""
    script = Script().decode(3, 3).decode(1, 1).decode(1, 1, 1, 1).decode(1, 1, 1, 1).decode(1, 1, 1, 1)
    script.decode(1, 0, 0, 1).decode(1, 0, 0, 1).decode(1, 1, 1, 1)
    script.copy(0, 1).copy(0, 3).decode(1, 1, 1, 1).clear(0).decode(1, 1, 1, 1)
    script.copy(2, 0, as_bytes=True).decode(1, 1, 1, 1).decode(0, 2, 0, 2).decode(1, 0, 1)
    playback = play(model, script, n_seq=4, kv_unified=1)
    assert_all_taken(playback, model, n_ubatch := playback.counters["uncut_graphs"])
    assert (n_ubatch >= script.records.count("logits"), gatherers(playback)) == (True, {"kernel", "host"})


def test_rollback_of_drafts(play, qwen):
    script = Script().decode(9).decode(4)
    for n_back, n_next in ((3, 4), (0, 4), (2, 4), (1, 4), (2, 2), (1, 1), (0, 1)):
        script.roll_back(0, n_back).decode(n_next)
    assert_all_taken(play(qwen, script, n_rollback=3), qwen, 9)


def test_rollback_of_several_sequences(play, qwen):
    script = Script().decode(4, 4, 4)
    for backs in ((1, 0, 3), (0, 2, 2), (3, 3, 0), (0, 0, 0)):
        for seq, n_back in enumerate(backs):
            script.roll_back(seq, n_back)
        script.decode(4, 4, 4)
    assert_all_taken(play(qwen, script, n_seq=3, n_rollback=3), qwen, 5)


def test_prompts(play, model):
    assert_all_taken(play(model, Script().decode(130).decode(1).decode(65)), model, 1, 2)


def test_prompts_of_slots_that_fork_and_move(play, qwen):
    script = Script().decode(1, 1, 1).decode(65, 0, 65).copy(0, 1).decode(66, 66).decode(1, 1, 1)
    assert_all_taken(play(qwen, script, n_seq=3, kv_unified=1), qwen, 2, 2)


def test_a_prompt_starts_from_a_snapshot(play, qwen):
    script = Script().decode(70).decode(4).roll_back(0, 2).decode(66).decode(2)
    assert_all_taken(play(qwen, script, n_rollback=3), qwen, 2, 2)


def test_a_lora(play, qwen, tmp_path):
    roles = [f"{role}.weight" for role in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out")]
    lora = write_lora(qwen.spec, tmp_path / "lora.gguf", roles=roles)
    assert_all_taken(play(qwen, Script().decode(65).decode(1).decode(1), lora=lora), qwen, 2, 1)


@pytest.mark.parametrize(("op", "is_taken"), [("GET_ROWS", True), ("GATED_DELTA_NET", False), ("MUL_MAT", True)])
def test_a_callback_sees_the_operands_of_its_nodes(play, qwen, op, is_taken):
    playback = play(qwen, generation(1, 1), settings={"GGML_SSD_DELTA_NET": "off"}, n_seq=2, cut_after=op)
    assert bool(playback.paths(SHORT)) == is_taken
    stock, ours = playback.seen()
    assert ours == pytest.approx(stock, rel=1e-2)


def test_a_prompt_that_a_callback_cuts_has_its_node_taken(play, qwen):
    playback = play(qwen, Script().decode(65), cut_after="SOFTPLUS")
    assert playback.paths(PROMPT) == {"node": qwen.n_mixer}
    assert "the host keeps the rest of the mixer, as " in playback.log


@only_emulated
def test_auto_needs_no_record_on_hopper(play, qwen, tmp_path):
    settings = {"GGML_SSD_SHORT_DELTA_NET": "auto", "GGML_SSD_DELTA_NET": "auto", "XDG_CACHE_HOME": str(tmp_path)}
    assert_all_taken(play(qwen, Script().decode(65).decode(1), settings=settings), qwen, 1, 1)


def test_kimis_prompts_of_slots_that_fork_and_move(play, model_named):
    script = Script().decode(70).decode(65, 65, 65).decode(65, 0, 65).copy(0, 1).decode(66, 66)
    playback = play(model := model_named("kimi-linear"), script.decode(1, 1), n_seq=3, kv_unified=1)
    assert_all_taken(playback, model, 1, 4)


@only_emulated
@pytest.mark.parametrize(("rule", "n_token"), [(SHORT, 1), (PROMPT, 65)])
def test_a_full_card(play, qwen, rule, n_token):
    playback = play(qwen, Script().decode(n_token), settings={"GGML_SSD_FAULT": "always-full"})
    assert (playback.paths(rule), playback.declined(rule)) == ({}, {"there is no memory for scratch": qwen.n_mixer})


@only_emulated
@pytest.mark.parametrize(("rule", "n_token"), [(SHORT, 1), (PROMPT, 65)])
def test_a_wrong_kernel_fails_its_proof(play, qwen, rule, n_token):
    playback = play(qwen, Script().decode(n_token), settings={"GGML_SSD_FAULT": "scale"})
    ((reason, count),) = playback.declined(rule).items()
    assert (playback.paths(rule), "self-check" in reason, count) == ({}, True, qwen.n_mixer)
