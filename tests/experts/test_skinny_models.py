"""The rules for few tokens together, on graphs that llama.cpp builds. The reference is the same weights as F32."""

import functools
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from host_process import CPU, EMULATED, GPU
from llama_script import Script
from small_models import OTHER_SPECS, SPECS, SmallModel, widen, write_lora, write_small_model

from ggml_ssd.precision.compare import mismatch, nmse
from ggml_ssd.precision.products import projection_bound
from ggml_ssd.weight_types import find_weight_type
from ssd_gguf.layout import tensors_of
from ssd_gguf.spec import ATTENTION, Experts

# A token passes through fewer than 50 steps that each add at most the bound of a product.
ROUNDED = 50 * projection_bound(find_weight_type("q8_0"), "mma")
ALL_ON = {f"GGML_SSD_{rule}": "on" for rule in ("SHORT_MIXER", "ROUTER", "SKINNY", "SKINNY_EXPERTS")} | {
    "GGML_SSD_LOG": "1"
}

# Every expert is used: a choice among them could flip on the last bit.
_EXPERTS = Experts(n_expert=3, n_used=3, n_ff=64, n_ff_shared=96)
MODELS = {
    "nemotron": replace(SPECS["nemotron-h-moe"], experts=_EXPERTS),
    "latent": replace(SPECS["nemotron-h-moe"], experts=replace(_EXPERTS, n_latent=96)),
    "granite": replace(SPECS["granite"], experts=_EXPERTS),
    "wide": replace(SPECS["nemotron-h-moe"], layers="EEM*", n_embd=256, experts=Experts(2, 2, 256, 256)),
} | {name: OTHER_SPECS[name] for name in ("qwen35moe", "qwen3next", "kimi-linear", "gpt-oss")}
EXPERT_ROLES = ("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight")
N_UBATCH = 5


@pytest.fixture(scope="session")
def files_of(host, tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        model = write_small_model(MODELS[name], folder / "quantized.gguf", "q8_0")
        return model, SmallModel(model.spec, widen(host, model.path, folder / "widened.gguf"))

    return write


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def variant(request):
    return request.param


@pytest.fixture
def play(player, files_of, variant, measured):
    """A short prompt and generation, whose last steps are replayed. The logits are no worse than stock's."""

    def play(name, n_seq=1, settings=None, script=None, **options):
        is_generation, script = not script, script or Script(saves_states=False).decode(*[5] * n_seq)
        for _ in range((N_UBATCH - 1) * is_generation):
            script.decode(*[1] * n_seq)
        quantized, widened = files_of(name)
        adapter = {key: value for key, value in options.items() if key in ("lora", "n_rollback", "kv_unified")}
        exact = player.play(widened, script, CPU.settings, n_seq=n_seq, **adapter).stock
        options = {"n_seq": n_seq, "n_gpu_layer": 99 * variant.on_gpu, "repack": 0} | options
        playback = player.play(quantized, script, variant.settings | ALL_ON | (settings or {}), **options)

        exact, ours, stock = (np.vstack(list(side.values())) for side in (exact, playback.ours, playback.stock))
        exact = exact.astype(np.float64)
        assert mismatch("logits", ours, exact, ROUNDED, ("token", "logit")) is None
        assert nmse(ours, exact) <= nmse(stock, exact)
        measured(f"NMSE against F32 {nmse(ours, exact):.1e}, stock {nmse(stock, exact):.1e}")
        if not is_generation:
            return playback
        n_product = sum(tensor.role in EXPERT_ROLES for tensor in tensors_of(quantized.spec))
        n_on_mma = n_product * (5 * n_seq > 8)
        assert playback.paths("skinny_experts") == +Counter(mma=n_on_mma, matvec=N_UBATCH * n_product - n_on_mma)
        assert playback.paths("skinny")["matvec" if n_seq == 1 else "mma"] > 2 * (N_UBATCH - 1) * quantized.n_mixer
        return playback

    return play


def places_of_experts(playback):
    return set(re.findall(r"^ggml-ssd: skinny_experts [^;]* tokens, (.*?);", playback.log, re.MULTILINE))


@pytest.mark.parametrize(("name", "n_seq"), [("nemotron", 1), ("nemotron", 3), ("latent", 1), ("granite", 2)])
def test_generation(play, files_of, name, n_seq):
    playback = play(name, n_seq)
    assert playback.paths("short_mixer") == {"recurrent": N_UBATCH * files_of(name)[0].n_mixer}
    assert playback.counters["uncut_graphs"] == N_UBATCH
    n_router = sum(tensor.role == "ffn_gate_inp.weight" for tensor in tensors_of(MODELS[name]))
    assert (playback.paths("router"), playback.declined("skinny")) == ({"top-k": N_UBATCH * n_router}, {})
    # The host keeps the attention, and picks the last layer's outputs.
    n_run = min(map(int, re.findall(r"steps of ours, in (\d+) runs", playback.log)))
    assert n_run == MODELS[name].layers.count(ATTENTION) + 2 + (name == "granite")
    first = {"the gate", "up"} if name == "granite" else {"up, then a squared ReLU"}
    ending = {"nemotron": ", with a last sum", "latent": "", "granite": ", times a factor, with a last sum"}[name]
    assert places_of_experts(playback) == {*first, "down, then the sum" + ending}


@pytest.mark.parametrize(("name", "n_seq"), [("qwen35moe", 1), ("qwen3next", 2), ("kimi-linear", 1), ("gpt-oss", 2)])
def test_a_block_takes_its_router_its_shared_expert_and_its_residual(play, name, n_seq):
    playback = play(name, n_seq, {"GGML_SSD_SHORT_DELTA_NET": "on"})
    lines = [line for line in playback.log.splitlines() if f" {n_seq} tokens" in line]
    downs, routers = ([line for line in lines if words in line] for words in ("down, then the sum", "router top-k"))
    has_shared = MODELS[name].experts.n_ff_shared > 0
    assert {("sum, with a" in line, "a shared expert" in line) for line in downs} == {(True, has_shared)}
    assert {line.endswith("after a norm, with its experts") for line in routers} == {True}
    assert (places_of_experts(playback) & {"alone"}, playback.declined("skinny")) == (set(), {})


@pytest.mark.parametrize(("name", "op"), [("nemotron", "SQR"), ("granite", "SWIGLU")])
def test_a_shared_expert_moves_before_the_next_mixers_history(play, name, op):
    """The gather of that history could otherwise lie over the router's choice, and keep the shared expert apart."""
    log = play(name, script=Script(saves_states=False).decode(5), cut_after=f"{op},FILL").log
    shared, history = r"ffn_(?:sqr\(relu\)|swiglu)-", "cache_r_l"
    sides = [
        re.findall(rf"^the node ({shared}|{history})(\d+)", side, re.MULTILINE) for side in log.split("load_backend")
    ]
    stock, ours = ([int(layer) for _, layer in side] for side in sides if side)
    assert stock != ours == sorted(stock)


@pytest.mark.parametrize(("name", "n_seq"), [("nemotron", 1), ("granite", 2)])
def test_the_hosts_cache_of_experts(play, variant, name, n_seq):
    """As with --moe-cache-mib. Its products read views, by slot."""
    card = {} if variant.on_gpu else {"n_posed_card": 1, "n_gpu_layer": 99}
    playback = play(name, n_seq, cpu_experts=1, cache_mib=1, **card)
    assert re.search(r"llama_moe_cache: .*hits = [1-9]", playback.log)
    assert playback.declined("skinny_experts") == {}
    assert any(place.startswith("down, then the sum") for place in places_of_experts(playback))


def forms_of_mixers(playback):
    """Whether each has one launch, and whether it has fresh sequences."""
    lines = re.findall(r"^ggml-ssd: short_mixer \d.*", playback.log, re.MULTILINE)
    return {("one launch" in line, "fresh" in line) for line in lines}


def test_slots_that_decode_alone_join_leave_fork_and_are_restored(play):
    """A sequence that starts afresh in a used row must not see what that held."""
    script = Script(saves_states=False).decode(3, 3)
    for _ in range(3):
        script.decode(1)
    script.decode(0, 1).decode(1, 1).copy(0, 2).decode(0, 0, 1).decode(1).clear(0).decode(1).decode(1)
    script.clear(1).clear(2).decode(0, 2, 2).copy(2, 0, as_bytes=True).decode(1).decode(1).decode(1).decode(1, 1, 1)
    playback = play("nemotron", 3, script=script, kv_unified=1)
    assert forms_of_mixers(playback) == {(False, False), (False, True), (True, False), (True, True)}
    assert (playback.declined("short_mixer"), playback.counters["uncut_graphs"]) == ({}, script.records.count("logits"))


def test_rollback_between_single_tokens(play):
    script = Script(saves_states=False).decode(4)
    for n_back, n_next in ((2, 1), (0, 1), (0, 1), (0, 4), (3, 1), (0, 3), (1, 1)):
        script.roll_back(0, n_back).decode(n_next)
    playback = play("nemotron", script=script, n_rollback=3)
    assert (playback.declined("short_mixer"), set(playback.paths("skinny"))) == ({}, {"matvec", "few", "mma"})


def test_a_host_without_graph_uids(player_for, conda_host, files_of):
    """Its graphs are told apart by their signatures."""
    script = Script(saves_states=False).decode(3, 3).decode(1).decode(1).decode(1).decode(0, 1).decode(1, 1).decode(1)
    playback = player_for(conda_host).play(
        files_of("granite")[0], script, EMULATED.settings | ALL_ON, n_seq=2, repack=0
    )
    assert set(playback.paths("skinny")) == {"matvec", "few", "mma"}
    assert playback.first_mismatch(1e-2) is None


@pytest.mark.parametrize("name", ["nemotron-h-moe", "granite"])
def test_the_router_chooses_as_stock_does(player, variant, tmp_path, name):
    """With F32 weights all else is stock's, so only the last bits differ."""
    spec = replace(SPECS[name], experts=replace(_EXPERTS, n_expert=16))
    model = write_small_model(spec, tmp_path / "model.gguf", "f32")
    script = Script(saves_states=False).decode(3, 3).decode(1, 1).decode(1, 1).decode(1, 1)
    settings = variant.settings | {"GGML_SSD_ROUTER": "on"}
    playback = player.play(model, script, settings, n_seq=2, n_gpu_layer=99 * variant.on_gpu)
    assert (set(playback.paths("router")), playback.declined("router")) == ({"top-k"}, {})
    assert playback.first_mismatch(1e-5 if variant.on_gpu else 1e-9) is None  # on a GPU, stock multiplies in TF32


def test_a_lora(play, tmp_path):
    roles = (*EXPERT_ROLES, "ssm_in.weight", "ssm_out.weight", "ffn_gate_inp.weight")
    playback = play("nemotron", lora=write_lora(MODELS["nemotron"], tmp_path / "lora.gguf", roles=roles))
    assert places_of_experts(playback) == {"alone"}


@pytest.mark.parametrize("op", ["MUL_MAT", "MUL_MAT_ID", "SQR", "DIV"])
def test_a_callback_sees_the_operands_of_its_nodes(play, op):
    """Stock's own fused kernels would leave the operands of an activation unwritten."""
    stock, ours = play("nemotron", settings={"GGML_CUDA_DISABLE_FUSION": "1"}, cut_after=op).seen()
    assert len(stock) >= 2 * N_UBATCH
    np.testing.assert_allclose(ours, stock, rtol=1e-1, equal_nan=False)


@pytest.mark.parametrize("variant", [GPU.param()])
def test_a_model_split_over_two_devices(play):
    log = play("nemotron", settings={"GGML_CUDA_DEVICES": "2"}).log
    assert set(re.findall(r"(CUDA\d) model buffer size", log)) == {"CUDA0", "CUDA1"}


@pytest.mark.parametrize("situation", ["plain", "LoRA", "callback"])
def test_wide_experts_on_the_path_few(play, tmp_path, situation):
    options = {
        "plain": {},
        "LoRA": {"lora": write_lora(MODELS["wide"], tmp_path / "lora.gguf", roles=EXPERT_ROLES)},
        "callback": {"cut_after": "MUL_MAT_ID"},
    }[situation]
    playback = play("wide", 3, script=Script(saves_states=False).decode(3, 3, 3), **options)
    assert playback.paths("skinny_experts")["few"] == 4
    assert (places_of_experts(playback) == {"alone"}) == (situation != "plain")


def test_a_full_card_gives_stocks_logits_and_says_what_to_do(player, files_of):
    settings = EMULATED.settings | ALL_ON | {"GGML_SSD_FAULT": "full"}
    playback = player.play(files_of("nemotron")[0], Script(saves_states=False).decode(1), settings, repack=0)
    assert "there is no memory for scratch" in playback.declined("short_mixer")
    assert "--fit-target" in playback.log
    assert playback.first_mismatch(1e-2) is None


@pytest.mark.parametrize("rule", ["experts", "router", "skinny_experts"])
def test_a_card_that_stays_full_keeps_its_experts(player, files_of, rule):
    settings = EMULATED.settings | {f"GGML_SSD_{rule.upper()}": "on", "GGML_SSD_FAULT": "always-full"}
    playback = player.play(files_of("nemotron")[0], Script(saves_states=False).decode(100), settings, repack=0)
    assert (playback.paths(rule), set(playback.declined(rule))) == ({}, {"there is no memory for scratch"})
    assert playback.first_mismatch(0) is None
