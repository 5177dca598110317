"""The rules of a Qwen hybrid together, in each situation that a take-over must withstand. The logits are stock's."""

import functools
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
from host_process import EMULATED, GPU
from llama_script import Script
from small_models import OTHER_SPECS, write_lora, write_small_model

from ggml_ssd.check.command import find_card
from ggml_ssd.ops.moe.spec import paths_of
from ssd_gguf.layout import tensors_of
from ssd_gguf.spec import Ssm

BOUND = 2e-3  # the host rounds a quantized product's activations to 8 bits
ENGINES = ("wgmma", "mma", "int8")

# Each take-over: its rule, a path that the counters must have, and what the log says of its neighbours.
TAKEOVERS = {
    "mixer": ("delta_net", "mixer", ""),
    "short mixer": ("short_delta_net", "recurrent", ""),
    "prefill": ("prefill_attention", "prepare.*", "with the norms, RoPE"),
    "decode": ("decode_attention", "prepare.*", "with the norms, RoPE, the gate"),
    "projection": ("projection", "{engine}", ""),
    "few": ("skinny", "few", ""),
    "few together": ("skinny", "few", "few: .*together with"),
    "batch": ("skinny", "batch", ""),
    "matvecs together": ("skinny", "matvec", "matvec: .*together with"),
    "pair": ("skinny", "few", "few: .*with up and the gate"),
    "experts": ("experts", "{engine}", ""),
    "block": ("experts", "{engine}", "a last sum.* a shared expert"),
    "short experts": ("skinny_experts", "matvec", ""),
    "short block": ("skinny_experts", "matvec", "a last sum.* a shared expert"),
    "router": ("router", "top-k", ""),
    "router in a block": ("router", "top-k", "with its experts"),
    "uploads": ("uploads", "staged_bytes", ""),
}
TOGETHER, BLOCKS = {"few together", "matvecs together"}, {"block", "short block", "router in a block"}
SHARED = {"mixer", "short mixer", "prefill", "decode", "projection", "few", "batch", *TOGETHER}


@dataclass(frozen=True)
class Scene:
    family: str
    takeovers: frozenset
    engine: str = ""  # of prompts, or else the card's first

    @property
    def has_uploads(self):
        return "uploads" in self.takeovers

    def __str__(self):
        return "-".join(filter(None, (self.family, self.engine, "uploads" * self.has_uploads)))


DENSE = Scene("qwen35", frozenset({*SHARED, "pair"}))
MOE = Scene("qwen35moe", frozenset({*SHARED, "experts", "short experts", "router", *BLOCKS}))
MMA, INT8 = replace(MOE, engine="mma"), replace(MOE, engine="int8")
UPLOADED = Scene("qwen35moe", frozenset({*SHARED, "experts", "router", "uploads"}))


def in_scenes(on_gpu=(DENSE, MOE, MMA, INT8, UPLOADED), emulated=()):
    """The emulator takes a second or two for each, so it gets few."""
    cases = [pytest.param(scene, GPU, id=f"{scene}-gpu", marks=pytest.mark.gpu) for scene in on_gpu]
    cases += [pytest.param(scene, EMULATED, id=f"{scene}-emulated") for scene in emulated]
    return pytest.mark.parametrize(("scene", "variant"), cases)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """On a GPU, each of two devices gets layers of both kinds. The gain keeps attention from averaging all away."""

    @functools.cache
    def write(family, on_gpu, has_uploads):
        spec = replace(OTHER_SPECS[family], layers="G*" * (3 if on_gpu else 1), n_embd=256, ssm=Ssm(4, 128, 128, 1))
        if has_uploads:  # the host keeps the copies of small tensors
            spec = replace(spec, experts=replace(spec.experts, n_ff=256))
        path = tmp_path_factory.mktemp(family) / "model.gguf"
        return write_small_model(spec, path, "q8_0", {"attn_q_norm.weight": 2})

    return write


@pytest.fixture
def model(model_of, scene, variant):
    return model_of(scene.family, variant.on_gpu, scene.has_uploads)


@pytest.fixture
def play(player, model, scene, variant, measured):
    """A prompt, two drafts, and tokens of which the last is replayed. All of the scene must run but what is `lost`."""
    engines = paths_of(find_card("cuda")) if variant.on_gpu else ENGINES
    engine = next((each for each in engines if scene.engine in ("", each)), None) or pytest.skip("the card lacks it")
    beyond_the_engine = {"block"} if engine == "mma" or "wgmma" not in engines else set()  # by its shared expert
    script = functools.reduce(Script.decode, (128, 12, 4, 1, 1, 1), Script(saves_states=False))
    on = {"GGML_SSD_RULES": "on", "GGML_SSD_PROJECTION": engine, "GGML_SSD_EXPERTS": engine, "GGML_SSD_UPLOADS": "on"}
    place = {"n_gpu_layer": 99 * variant.on_gpu, "cpu_experts": int(scene.has_uploads), "repack": 0}

    def has_run(playback, rule, path, words):
        paths = playback.counters.get(rule, {}) if rule == "uploads" else playback.paths(rule)
        is_counted = any(re.fullmatch(path.format(engine=engine), each) for each in paths)
        return is_counted and (not words or re.search(f"ggml-ssd: {rule} .*{words}", playback.log))

    def play(lost=(), settings=None, **options):
        settings = variant.settings | on | {"GGML_SSD_LOG": "1"} | (settings or {})
        playback = player.play(model, script, settings, flash_attention=1, **place, **options)
        measured(f"NMSE {playback.worst_nmse():.1e}")
        assert playback.first_mismatch(BOUND) is None
        assert not re.search("ggml-ssd: .*(failed|runs as stock)", playback.log)
        found = {name for name in scene.takeovers if has_run(playback, *TAKEOVERS[name])}
        assert found == scene.takeovers - {*lost} - beyond_the_engine
        return playback

    return play


@in_scenes(emulated=[DENSE, MMA])
def test_plain(play):
    assert play().counters["uncut_graphs"] >= 4


def play_with_callback(play, op, lost):
    """Stock's own fused kernels would leave some operands unwritten."""
    stock, ours = play(lost, {"GGML_CUDA_DISABLE_FUSION": "1"}, cut_after=op).seen()
    assert len(stock) >= 10
    np.testing.assert_allclose(ours, stock, rtol=0.1, equal_nan=False)


@in_scenes(emulated=[INT8])
def test_a_callback_at_each_product(play):
    """As in llama-imatrix."""
    play_with_callback(play, "MUL_MAT", {*TOGETHER, *BLOCKS, "pair", "router"})


@in_scenes(on_gpu=(DENSE, MOE, INT8), emulated=[MOE])
@pytest.mark.parametrize(
    ("op", "lost"),
    [
        ("ADD", {*BLOCKS, "mixer", "short mixer"}),
        ("MUL", {*BLOCKS, "mixer", "short mixer", "prefill", "decode", "pair"}),  # whose result lies over its input
        ("SWIGLU", {*BLOCKS, "pair"}),
    ],
    ids=["ADD", "MUL", "SWIGLU"],
)
def test_a_callback_at_nodes_that_are_folded_in(play, op, lost):
    play_with_callback(play, op, lost)


@in_scenes(emulated=[DENSE, INT8])
def test_a_lora_on_every_matrix(play, model, tmp_path):
    roles = {each.role for each in tensors_of(model.spec) if len(each.shape) > 1}
    lora = write_lora(model.spec, tmp_path / "lora.gguf", roles=roles - {"token_embd.weight", "ssm_conv1d.weight"})
    play({*BLOCKS, "pair", "router"}, lora=lora)


@in_scenes()
def test_two_devices(play):
    log = play(settings={"GGML_CUDA_DEVICES": "2"}).log
    assert set(re.findall(r"(CUDA\d) model buffer size", log)) == {"CUDA0", "CUDA1"}


@in_scenes(emulated=[DENSE, MOE, MMA, INT8])
def test_a_full_card(play, scene, variant, faulty_library):
    """Products of one launch need no scratch. The real card refuses the memory for their proofs too."""
    on_gpu = {"GGML_SSD_LIBRARY": str(faulty_library), "GGML_SSD_FAULT": "scratch"}
    lost = scene.takeovers - ({"uploads"} if variant.on_gpu else {"few", *TOGETHER, "pair"})
    playback = play(lost, on_gpu if variant.on_gpu else {"GGML_SSD_FAULT": "always-full"})
    for name in lost:
        reasons = ", ".join(playback.declined(TAKEOVERS[name][0]))
        assert re.search("no memory for scratch|room for a self-check", reasons), name


@in_scenes(on_gpu=[MOE], emulated=[MOE])
@pytest.mark.parametrize(
    "rules",
    [
        ("delta_net", "decode_attention", "projection", "router"),
        ("short_delta_net", "prefill_attention", "experts", "skinny"),
        ("skinny_experts",),
    ],
    ids="+".join,
)
def test_rules_that_are_turned_off(play, rules):
    """Each one's neighbours stay on."""
    lost = {name for name, (rule, *_) in TAKEOVERS.items() if rule in rules}
    lost |= {"router in a block"} if "skinny_experts" in rules else set()
    playback = play(lost, {f"GGML_SSD_{rule.upper()}": "off" for rule in rules})
    assert [rule for rule in rules if playback.paths(rule)] == []
