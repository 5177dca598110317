"""The rule on graphs that llama.cpp itself builds. The reference is the same weights, as F32, on the CPU.

On the CPU the rule takes nothing, and a test there holds stock to that reference.
"""

import functools
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
from gguf import GGUFReader
from host_process import CPU, EMULATED
from llama_script import Script
from small_models import OTHER_SPECS, SPECS, SmallModel, widen, write_lora, write_small_model

from ggml_ssd import library
from ggml_ssd.check.command import find_card
from ggml_ssd.commands.demo import TEXT
from ggml_ssd.explain import CARDS
from ggml_ssd.ggml.glu import GATE
from ggml_ssd.ops.moe.bounds import PEER_EXPERTS, experts_bound
from ggml_ssd.ops.moe.spec import SETTINGS, paths_of
from ggml_ssd.precision.compare import mismatch, nmse
from ggml_ssd.weight_types import find_weight_type
from ssd_gguf.layout import tensors_of
from ssd_gguf.spec import Experts

# A token passes through four blocks at most. Its other steps, in F16, count as one more.
ROUNDED = 5 * experts_bound(find_weight_type("q8_0"), GATE)

# Every expert is used: a choice among them could flip on the last bit.
_EXPERTS = Experts(n_expert=4, n_used=4, n_ff=160, n_ff_shared=192)
MODELS = {
    "nemotron": replace(SPECS["nemotron-h-moe"], experts=_EXPERTS),
    "latent": replace(SPECS["nemotron-h-moe"], experts=replace(_EXPERTS, n_latent=96)),
    "granite": replace(SPECS["granite"], experts=_EXPERTS),
}
FOLDS = {"nemotron": {"a squared ReLU", "the sum"}, "granite": {"a SiLU", "the gate", "the sum"}}
FOLDS["latent"] = FOLDS["nemotron"]
EXPERT_ROLES = ("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight")

# The host offloads only batches of 32 tokens or more, and reads its cache only for those of 32 or fewer.
LONG, SHORT = (150, 70), (20, 9)

# A LoRA adds two products to each. The second has as many columns as the rank, which are too few to take.
WITH_A_LORA = 2

each_model = pytest.mark.parametrize("name", ["nemotron", "granite"])
each_device = pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]
)


@dataclass(frozen=True)
class Files:
    quantized: SmallModel
    widened: SmallModel

    @property
    def n_product(self):
        return sum(tensor.role in EXPERT_ROLES for tensor in tensors_of(self.quantized.spec))


@pytest.fixture(scope="session")
def files_of(host, tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        model = write_small_model(MODELS[name], folder / "quantized.gguf", "q8_0")
        return Files(model, SmallModel(model.spec, widen(host, model.path, folder / "widened.gguf")))

    return write


def choose_path(wanted=None):
    paths = paths_of(find_card("cuda"))
    if not paths or wanted not in (None, *paths):
        pytest.skip("the card has no such path")
    return wanted or paths[0]


def settings_for(path):
    """With the projections on, the experts make most of the error."""
    return {"GGML_SSD_EXPERTS": SETTINGS[path], "GGML_SSD_PROJECTION": "on", "GGML_SSD_LOG": "1"}


DESCRIBED = settings_for("wgmma") | CPU.settings | {"GGML_SSD_EXPLAIN": str(CARDS["h100"])}


def script_of(lengths):
    """Each batch is one ubatch, of more than 8 tokens."""
    return functools.reduce(Script.decode, lengths, Script(saves_states=False))


def folds(playback):
    return set(re.findall(r"^ggml-ssd: experts .*, then ([^,;\n]*)", playback.log, re.MULTILINE))


@pytest.fixture
def play(player, files_of, measured):
    """Plays batches, and shows that the rule took every product, and that the logits are no worse than stock's."""

    def play(name, on_gpu, lengths=LONG + SHORT, path=None, settings=None, **options):
        files, script = files_of(name), script_of(lengths)
        adapter = {key: value for key, value in options.items() if key == "lora"}
        exact = player.play(files.widened, script, CPU.settings, **adapter).stock
        path = choose_path(path) if on_gpu else "mma"
        settings = settings_for(path) | (settings or {}) | ({} if on_gpu else CPU.settings)
        playback = player.play(files.quantized, script, settings, n_gpu_layer=99 * on_gpu, **options)

        n_product = files.n_product * (WITH_A_LORA if adapter else 1)
        assert playback.paths("experts") == ({path: len(lengths) * n_product} if on_gpu else {})
        exact, ours, stock = (np.vstack(list(side.values())) for side in (exact, playback.ours, playback.stock))
        exact = exact.astype(np.float64)
        assert mismatch("stock's logits", stock, exact, PEER_EXPERTS, ("token", "logit")) is None
        assert mismatch("logits", ours, exact, ROUNDED if on_gpu else PEER_EXPERTS, ("token", "logit")) is None
        if on_gpu:
            measured(f"NMSE against F32 {nmse(ours, exact):.1e}, stock {nmse(stock, exact):.1e}")
            assert nmse(ours, exact) <= nmse(stock, exact)
        return playback

    return play


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("path", [None, *(pytest.param(path, marks=pytest.mark.gpu) for path in SETTINGS)], ids=str)
def test_logits(play, name, path):
    playback = play(name, bool(path), path=path)
    assert folds(playback) == (FOLDS[name] if path else set())
    assert not (path and playback.declined("experts"))


@pytest.mark.parametrize("name", MODELS)
def test_a_described_card_folds_the_hosts_own_blocks(player, files_of, name):
    playback = player.play(files_of(name).quantized, script_of(LONG), DESCRIBED, repack=0)
    assert (playback.paths("experts"), playback.declined("experts")) == ({"wgmma": 2 * files_of(name).n_product}, {})
    lines = re.findall(r"^ggml-ssd: experts .*", playback.log, re.MULTILINE)
    assert (folds(playback), [line for line in lines if ", then " not in line]) == (FOLDS[name], [])


@pytest.mark.parametrize(("name", "ending"), [("qwen35moe", "a gate for each token"), ("gpt-oss", "with a residual")])
def test_a_block_with_its_ending_in_emulation(host, player, tmp_path, name, ending):
    quantized = write_small_model(OTHER_SPECS[name], tmp_path / "quantized.gguf", "q8_0")
    widened, script = (
        SmallModel(quantized.spec, widen(host, quantized.path, tmp_path / "widened.gguf")),
        script_of([12]),
    )
    (exact,) = player.play(widened, script, CPU.settings).stock.values()
    playback = player.play(quantized, script, EMULATED.settings | settings_for("wgmma"), repack=0)
    assert (playback.paths("experts"), folds(playback)) == ({"wgmma": 12}, FOLDS["granite"])
    assert {line.endswith(ending) for line in playback.log.splitlines() if "then the sum" in line} == {True}
    (ours,) = playback.ours.values()
    assert mismatch("logits", ours, exact.astype(np.float64), ROUNDED, ("token", "logit")) is None


@each_device
@pytest.mark.parametrize(
    ("name", "op"), [("nemotron", "MUL_MAT_ID"), ("granite", "MUL_MAT_ID"), ("nemotron", "SQR"), ("granite", "SWIGLU")]
)
def test_a_callback_sees_the_operands_of_its_nodes(play, name, op, on_gpu):
    """Stock's own fused kernels would leave the operands of an activation unwritten."""
    stock, ours = play(name, on_gpu, LONG, settings={"GGML_CUDA_DISABLE_FUSION": "1"}, cut_after=op).seen()
    assert len(stock) >= 2 * len(LONG)
    np.testing.assert_allclose(ours, stock, rtol=2e-2, equal_nan=False)


@each_device
@each_model
def test_a_lora_on_the_experts(play, name, on_gpu, tmp_path):
    adapted = play(name, on_gpu, LONG, lora=write_lora(MODELS[name], tmp_path / "lora.gguf", roles=EXPERT_ROLES))
    plain = play(name, on_gpu, LONG)
    assert nmse(adapted.ours["batch 1, logits"], plain.ours["batch 1, logits"]) > 10 * ROUNDED


@each_model
def test_a_described_card_takes_a_loras_first_product(player, files_of, name, tmp_path):
    lora = write_lora(MODELS[name], tmp_path / "lora.gguf", roles=EXPERT_ROLES)
    playback = player.play(files_of(name).quantized, script_of(LONG), DESCRIBED, repack=0, lora=lora)
    n_product = len(LONG) * files_of(name).n_product
    assert playback.paths("experts") == {"wgmma": WITH_A_LORA * n_product}
    assert playback.declined("experts") == {
        "it needs columns in multiples of 32, and an even number of rows": n_product
    }


@each_device
@each_model
def test_experts_that_stay_in_the_hosts_memory(play, name, on_gpu):
    """As with --n-cpu-moe."""
    assert "overridden to" in play(name, on_gpu, LONG, cpu_experts=1).log


@pytest.mark.gpu
@each_model
@pytest.mark.parametrize("cpu_percent", [0, 50])
def test_the_hosts_cache_of_experts(play, name, cpu_percent):
    """As with --moe-cache-mib. With a share for the CPU, the card's outputs are added to the CPU's."""
    playback = play(name, True, SHORT + LONG + SHORT, cpu_experts=1, cache_mib=4, cache_cpu_percent=cpu_percent)
    assert re.search(r"llama_moe_cache: .*hits = [1-9]", playback.log)


@pytest.mark.gpu
@each_model
def test_a_model_split_over_two_devices(play, name):
    playback = play(name, True, settings={"GGML_CUDA_DEVICES": "2"})
    assert set(re.findall(r"(CUDA\d) model buffer size", playback.log)) == {"CUDA0", "CUDA1"}
    assert folds(playback) == FOLDS[name]


@each_device
@each_model
def test_llama_imatrix_gets_stocks_matrix(host, files_of, name, on_gpu, tmp_path):
    files, path = files_of(name), choose_path() if on_gpu else "mma"
    flags = ("-m", files.quantized.path, "-f", TEXT, "-c", 256, "-b", 256, "--chunks", 2, "-t", 2, "-ngl", 99 * on_gpu)
    backend = host.backend_environment(tmp_path / "stats") | settings_for(path)
    sums = []
    for output, environment in ((tmp_path / "stock.gguf", host.environment()), (tmp_path / "ours.gguf", backend)):
        host.run("llama-imatrix", *flags, "-o", output, environment=environment | ({} if on_gpu else CPU.settings))
        sums.append({each.name: each.data.ravel() for each in GGUFReader(output).tensors if "in_sum2" in each.name})
    taken = library.paths_taken(library.read_stats(tmp_path / "stats"), "experts")
    assert taken == ({path: 2 * files.n_product} if on_gpu else {})
    assert sum("_exps" in key for key in sums[0]) == files.n_product
    for key, values in sums[0].items():
        assert mismatch(key, sums[1][key], values.astype(np.float64), 0.03**2, ["column"]) is None
