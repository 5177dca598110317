"""The rule on graphs that llama.cpp itself builds. The reference is the same weights, as F32, on the CPU."""

import functools
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFReader
from host_process import CPU
from llama_script import Script
from projection_harness import refuse, require_card_for
from small_models import SPECS, SmallModel, widen, write_lora, write_small_model

from ggml_ssd import library
from ggml_ssd.commands.demo import MODEL, TEXT
from ggml_ssd.explain import CARDS
from ggml_ssd.precision import predictions
from ggml_ssd.precision.compare import mismatch, nmse
from ggml_ssd.precision.products import PEER_PROJECTION, projection_bound
from ggml_ssd.weight_types import find_weight_type
from ssd_gguf.spec import Ssm

# A token passes through fewer than 50 steps that each add at most the bound of a product.
ROUNDED = 50 * projection_bound(find_weight_type("q4_K"), "cublas")

# Rows of 256 take K-quants. A projection can apply a norm whose groups are multiples of 128, which 320 is not.
MODELS = {
    "nemotron-h": (replace(SPECS["nemotron-h"], n_embd=256, n_ff=768, ssm=Ssm(8, 64, 128, 2)), True),
    "nemotron-h-80": (replace(SPECS["nemotron-h"], n_embd=256, n_ff=768), False),
    "mamba2": (replace(SPECS["mamba2"], n_embd=256, ssm=Ssm(8, 64, 128, 1)), True),
    "falcon-h1": (replace(SPECS["falcon-h1"], n_embd=256, n_ff=768), True),
}
each_device = pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]
)


def quantize_and_widen(host, source, file_type, folder):
    """A quantized file, and one that holds the same weights as F32."""
    quantized = folder / "quantized.gguf"
    host.run("llama-quantize", source, quantized, file_type, 2, environment=host.environment() | CPU.settings)
    return quantized, widen(host, quantized, folder / "widened.gguf")


def several_sequences():
    """Every ubatch has more than 8 tokens, so the host makes no quantized product."""
    return Script().decode(150).decode(70, 70, 70).decode(0, 90, 0, 70).copy(0, 1).decode(66, 66, 0, 66)


@each_device
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_caches(host, player, name, on_gpu, tmp_path, measured):
    spec, hands_over_norm = MODELS[name]
    source = write_small_model(spec, tmp_path / "source.gguf").path
    quantized, widened = (SmallModel(spec, path) for path in quantize_and_widen(host, source, "Q4_K_M", tmp_path))
    play = functools.partial(player.play, script=several_sequences(), n_seq=4, n_ubatch=512)
    exact = {key: values.astype(float) for key, values in play(widened, settings=CPU.settings).stock.items()}
    settings = {"GGML_SSD_PROJECTION": "on", "GGML_SSD_LOG": "1"} | ({} if on_gpu else CPU.settings)
    playback = play(quantized, settings=settings, n_gpu_layer=99 * on_gpu)

    for key, values in exact.items():
        refuse(mismatch(key, playback.ours[key], values, ROUNDED if on_gpu else PEER_PROJECTION, ("row", "column")))
    ours, stock = (max(nmse(side[key], exact[key]) for key in exact) for side in (playback.ours, playback.stock))
    n_mixer = sum(playback.paths("mixer").values())
    assert n_mixer >= 4 * quantized.n_mixer
    assert not playback.declined("mixer")
    if not on_gpu:
        assert not playback.paths("projection")
        return
    measured(f"worst NMSE against F32 {ours:.1e}, stock {stock:.1e}")
    assert ours <= stock
    assert sum(playback.paths("projection").values()) > 2 * n_mixer
    assert set(playback.declined("projection")) <= {"there is no kernel for its type of weights"}  # attention's F32
    outputs = re.findall(rf"projection \S+: {spec.n_embd} x {spec.ssm.d_inner} .*", playback.log)
    assert outputs
    assert any("after a norm" in line for line in outputs) == hands_over_norm, outputs


@each_device
@pytest.mark.parametrize("file_type", ["Q4_K_M", "Q8_0"])
def test_the_demo_model_diverges_no_more_than_in_stock(host, file_type, on_gpu, tmp_path, measured):
    quantized, widened = quantize_and_widen(host, MODEL, file_type, tmp_path)

    def predict(name, model, environment):
        flags = ("-m", model, "-f", TEXT, "-c", 512, "-b", 512, "--chunks", 4 if on_gpu else 1, "-t", 2)
        flags += ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "--kl-divergence-base", tmp_path / name)
        host.run("llama-perplexity", *flags, environment=environment)
        return tmp_path / name

    place = {} if on_gpu else CPU.settings
    exact = predict("exact", widened, host.environment() | CPU.settings)
    stock = predictions.compare(exact, predict("stock", quantized, host.environment() | place))
    backend = host.backend_environment(tmp_path / "stats") | {"GGML_SSD_PROJECTION": "on"}
    ours = predictions.compare(exact, predict("ours", quantized, backend | place))

    n_taken = sum(library.paths_taken(library.read_stats(tmp_path / "stats"), "projection").values())
    assert 0 < stock.mean_kl < 1e-2
    if not on_gpu:
        assert (n_taken, ours.mean_kl < 1e-2) == (0, True)
        return
    measured(f"mean KL {ours.mean_kl:.1e}, stock {stock.mean_kl:.1e}; worst {ours.worst_kl:.1e}, {stock.worst_kl:.1e}")
    assert n_taken >= 4 * 14  # the model's layers have 14 matrices
    assert ours.mean_kl <= stock.mean_kl


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_llama_imatrix_gets_stocks_matrix(host, name, tmp_path, measured):
    model = write_small_model(MODELS[name][0], tmp_path / "model.gguf", "q8_0")
    flags = ("-m", model.path, "-f", TEXT, "-c", 512, "--chunks", 2, "-ngl", 99)
    backend = host.backend_environment(tmp_path / "stats") | {"GGML_SSD_PROJECTION": "on"}
    sums = []
    for output, environment in ((tmp_path / "stock.gguf", host.environment()), (tmp_path / "ours.gguf", backend)):
        host.run("llama-imatrix", *flags, "-o", output, environment=environment)
        sums.append({each.name: each.data.ravel() for each in GGUFReader(output).tensors if "in_sum2" in each.name})
    assert library.read_stats(tmp_path / "stats")["taken"]["projection"] >= 2 * len(sums[0]) > 0
    worst = np.max([nmse(sums[1][key], values.astype(float)) ** 0.5 for key, values in sums[0].items()])
    measured(f"the worst of {len(sums[0])} tensors is off by {worst:.2%}")
    assert worst <= 0.03


def test_llama_imatrix_keeps_each_products_input(host, tmp_path):
    """For a card that is only described. Without the callback, the same model has norms and ReLUs folded in."""
    model = write_small_model(MODELS["nemotron-h"][0], tmp_path / "model.gguf", "q8_0")
    settings = {"GGML_SSD_EXPLAIN": str(CARDS["h100"]), "GGML_SSD_PROJECTION": "on", "GGML_SSD_LOG": "1"}
    flags = ("-m", model.path, "-f", TEXT, "-c", 256, "-b", 256, "--chunks", 1, "--no-repack")

    def products(tool, *more):
        command = map(str, (host.tool(tool), *flags, *more))
        environment = host.backend_environment() | CPU.settings | settings | {"MALLOC_PERTURB_": "255"}
        log = subprocess.run(list(command), env=environment, capture_output=True, text=True, errors="replace").stderr
        return re.findall(r"ggml-ssd: projection wgmma: (?!1024 x).*", log)  # it does not ask for the output matrix

    assert {"norm", "squared ReLU"} <= set(re.findall("after a ([\\w ]+)", " ".join(products("llama-perplexity"))))
    watched = products("llama-imatrix", "-o", tmp_path / "matrix.gguf")
    assert len(watched) >= 5
    assert not [line for line in watched if "after a" in line or "residual" in line]


@pytest.fixture
def play_mlps(player, tmp_path):
    """Whether the MLPs' operands were handed over, and the playback. Without a GPU the card is only described."""

    def play(on_gpu, settings=None, lora=None, **options):
        spec = replace(MODELS["nemotron-h"][0], layers="M-M-*M")
        chosen = {"GGML_SSD_PROJECTION": "on", "GGML_SSD_LOG": "1"} | (settings or {})
        chosen |= {} if on_gpu else CPU.settings | {"GGML_SSD_EXPLAIN": str(CARDS["h100"])}
        options |= {"lora": write_lora(spec, tmp_path / "lora.gguf", roles=(lora,))} if lora else {}
        model = write_small_model(spec, tmp_path / "model.gguf", "q8_0")
        playback = player.play(model, Script().decode(300), chosen, n_ubatch=512, n_gpu_layer=99 * on_gpu, **options)
        if on_gpu:
            require_card_for("wgmma")
            refuse(playback.first_mismatch(PEER_PROJECTION))
        return "it writes the next one's operands" in playback.log, playback

    return play


@each_device
@pytest.mark.parametrize(
    "reader",
    [{}, {"lora": "ffn_up.weight"}, {"lora": "ffn_down.weight"}, {"cut_after": "MUL_MAT"}, {"cut_after": "SQR"}],
    ids=lambda options: "".join(options.values()) or "none",
)
def test_operands_are_handed_over_unless_they_have_another_reader(play_mlps, on_gpu, reader):
    is_handed_over, playback = play_mlps(on_gpu, **reader)
    assert (is_handed_over, playback.paths("projection")["wgmma"] >= 10) == (not reader, True)


@pytest.mark.gpu
def test_a_handover_on_two_devices(play_mlps):
    is_handed_over, playback = play_mlps(True, {"GGML_CUDA_DEVICES": "2"})
    assert (is_handed_over, set(re.findall(r"(CUDA\d) model buffer size", playback.log))) == (True, {"CUDA0", "CUDA1"})


@pytest.mark.gpu
def test_no_handover_on_a_full_card(play_mlps, faulty_library):
    is_handed_over, playback = play_mlps(True, {"GGML_SSD_LIBRARY": str(faulty_library), "GGML_SSD_FAULT": "scratch"})
    assert (is_handed_over, "there is no memory for scratch" in playback.declined("projection")) == (False, True)
