"""A trained hybrid's predictions with our rules, beside stock's and against those of F32."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest
from host_process import CPU
from llama_script import Script
from small_models import SmallModel, widen
from stock_llama import kl_divergences, log_softmax
from tool_runner import MODEL, TEXT
from trained_model import BOTH_ON, TRAINED

from ggml_ssd.precision import model_level

EVERY_RULE_ON = BOTH_ON | {"GGML_SSD_PROJECTION": "on", "GGML_SSD_SKINNY": "on"}


@pytest.fixture(scope="module")
def model_as(host, stock, text, tmp_path_factory):
    """Gives a file of that type, and the CPU's logits for the same weights in F32, with its cache in F32 too."""

    @functools.cache
    def make(file_type, n_token):
        folder = tmp_path_factory.mktemp(file_type)
        path = folder / "model.gguf"
        host.run("llama-quantize", TRAINED.path, path, file_type, 1, environment=host.environment() | CPU.settings)
        return SmallModel(TRAINED.spec, path), stock.logits(widen(host, path, folder / "f32.gguf"), text[:n_token])

    return make


def test_it_predicts_text_that_it_has_not_seen(stock, text, measured):
    log_p = log_softmax(stock.logits(TRAINED.path, text[:512]))
    perplexity = np.exp(-log_p[np.arange(511), text[1:512]].mean())
    measured(f"perplexity {perplexity:.1f} on the first 512 tokens")
    assert perplexity < 30  # an untrained model has the vocabulary's size, 1024


@pytest.mark.parametrize("phase", ["prompts", "generation"])
@pytest.mark.parametrize("file_type", ["Q8_0", "F16"])
@pytest.mark.parametrize("settings", [BOTH_ON, EVERY_RULE_ON], ids=["alone", "all"])
def test_the_kl_divergence_from_f32_is_no_greater_than_stocks(
    player, variant, model_as, text, phase, file_type, settings, measured
):
    """Generation follows a prompt, a token at a time. Each side is given the text's tokens, so all see the same."""
    if file_type == "F16" and not variant.on_gpu:
        pytest.skip("the emulator's stock is the CPU, whose products with F16 weights are all but exact")
    n_token, n_step = (2560, 2048) if variant.on_gpu else (192, 96)
    n_prompt = n_token - n_step
    batches = [n_prompt] + [1] * n_step if phase == "generation" else [n_prompt] * (n_token // n_prompt)
    script = Script(saves_states=False, text=text)
    for length in batches:
        script.decode(length)
    model, exact = model_as(file_type, n_token)
    options = {"n_gpu_layer": 99 * variant.on_gpu, "n_ctx_seq": n_token, "n_ubatch": 512, "usual_attention": 1}
    playback = player.play(model, script, variant.settings | settings, **options)

    judged = slice(-n_step if phase == "generation" else 0, None)
    theirs, ours = (
        kl_divergences(exact, np.concatenate(list(side.values())))[judged] for side in (playback.stock, playback.ours)
    )
    noise = np.std(ours - theirs) / np.sqrt(len(ours))
    measured(
        f"mean KL over {len(ours)} tokens: stock {theirs.mean():.3e}, ours {ours.mean():.3e} "
        f"({ours.mean() / theirs.mean():.3f}x ± {noise / theirs.mean():.3f}); {playback.counters['taken']}"
    )
    n_short = batches.count(1)
    assert playback.paths("delta_net") == {"mixer": (len(batches) - n_short) * model.n_mixer}
    assert playback.paths("short_delta_net") == ({"recurrent": n_short * model.n_mixer} if n_short else {})
    # Where the host makes products on both sides, its roundings fall differently, and either mean can be the larger.
    makes_every_product = file_type == "Q8_0" and settings is EVERY_RULE_ON
    assert ours.mean() <= theirs.mean() + (0 if makes_every_product else 3 * noise)


def test_precision_reports_on_it(host, variant):
    files = ("-m", TRAINED.path, "-f", TEXT, "-c", 256, "--chunks", 1, "--host", host.bin_dir)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "ggml_ssd",
            "precision",
            *map(str, files),
            "--json",
            *["--device=cpu"] * (not variant.on_gpu),
        ],
        env=host.environment() | variant.settings | BOTH_ON,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    reference, _, ours, *_ = json.loads(done.stdout)["results"]
    assert reference["run"]["ubatch"] == (32 if variant.on_gpu else 256)
    assert ours["taken"]["delta_net"] == {"mixer": TRAINED.n_mixer}
    assert ours["agreement"]["mean_kl"] > 0


def test_on_a_gpu_its_reference_is_too_short_for_the_hosts_chunks():
    assert (model_level.has_delta_net(TRAINED.path), model_level.has_delta_net(MODEL)) == (True, False)
    planned = [(run.name, run.ubatch) for run in model_level.runs("cuda", 512, delta_net=True)]
    assert planned == [("reference", 32), ("stock", 512), ("ours", 512), ("ours", 32)]
