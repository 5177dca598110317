"""A kernel proves itself before its first use. What is wrong stays with the host, and one line says so."""

import re
import subprocess
from dataclasses import replace

import pytest
from host_process import CPU, EMULATED, GPU
from llama_script import Script
from small_models import MINIMAX, SPECS, write_small_model

from ggml_ssd import library
from ggml_ssd.commands.demo import MODEL, TEXT
from ssd_gguf.spec import Attention, Experts

WRONG_KERNEL = "its kernel failed the self-check on this device"
WRONG_LAYOUT = "the host keeps its weights in a layout that the kernels do not know"
EMULATED_RULES = ("short_mixer", "router", "skinny", "skinny_experts", "decode_attention", "prefill_attention")
ALL_ON = {"GGML_SSD_RULES": "on"}
HYBRID = replace(SPECS["nemotron-h-moe"], layers="ME*", attention=Attention(2, 1, 128), experts=Experts(3, 3, 64, 96))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_small_model(HYBRID, tmp_path_factory.mktemp("hybrid") / "model.gguf", "q8_0")


def failures(log):
    return re.findall(r"ggml-ssd: (.*) failed the self-check on ", log)


def prompt_and_token(n_token=20):
    return Script(saves_states=False).decode(n_token).decode(1)


def test_each_kernel_is_proved_once_in_a_process(player, hybrid):
    script = prompt_and_token().decode(20).decode(1).clear(0).decode(1)
    settings = EMULATED.settings | ALL_ON | {"GGML_SSD_LOG": "1"}
    few, many = (
        player.play(hybrid, each, settings, repack=0, flash_attention=1) for each in (prompt_and_token(), script)
    )
    proofs = [re.findall(r"the self-check of (.*) found", each.log) for each in (few, many)]
    assert proofs[0] == proofs[1]
    assert {re.sub(r" \(.*", "", subject) for subject in proofs[0]} == {
        "the layout of f32 weights",
        "the layout of q8_0 weights",
        *(f"the kernel of {rule}" for rule in EMULATED_RULES),
    }
    assert (failures(many.log), [rule for rule in EMULATED_RULES if not many.paths(rule)]) == ([], [])


def test_an_error_of_scale_of_3_percent_is_caught_in_every_kernel(player, hybrid):
    settings = EMULATED.settings | ALL_ON | {"GGML_SSD_FAULT": "scale", "GGML_SSD_ROUTER": "off"}
    script = Script(saves_states=False).decode(1).decode(20)
    playback = player.play(hybrid, script, settings, repack=0, flash_attention=1)
    for rule in set(EMULATED_RULES) - {"router"}:  # whose F32 sums that fault does not touch
        assert (rule, playback.paths(rule), WRONG_KERNEL in playback.declined(rule)) == (rule, {}, True)
    assert playback.first_mismatch(0) is None
    assert len(failures(playback.log)) == len(set(failures(playback.log))) > 0


def test_a_wrong_indexer_is_caught(player, tmp_path):
    model = write_small_model(MINIMAX, tmp_path / "model.gguf")
    settings = EMULATED.settings | {"GGML_SSD_INDEXER": "1", "GGML_SSD_FAULT": "scale", "GGML_SSD_ROUTER": "off"}
    playback = player.play(model, Script(saves_states=False).decode(600), settings, flash_attention=1)
    assert (playback.paths("indexer"), WRONG_KERNEL in playback.declined("indexer")) == ({}, True)


@pytest.mark.parametrize("variant", [EMULATED.param(), GPU.param()])
def test_weights_that_the_host_repacks_stay_with_it(player, hybrid, faulty_library, variant):
    on_gpu = {"GGML_SSD_LIBRARY": str(faulty_library), "GGML_SSD_PROJECTION": "on", "GGML_SSD_EXPERTS": "on"}
    settings = variant.settings | (on_gpu if variant.on_gpu else {}) | {"GGML_SSD_FAULT": "repack"}
    settings |= {"GGML_SSD_SKINNY": "on", "GGML_SSD_SKINNY_EXPERTS": "on", "GGML_SSD_ROUTER": "off"}
    script = prompt_and_token(200 if variant.on_gpu else 20)
    playback = player.play(hybrid, script, settings, repack=0, n_gpu_layer=99 * variant.on_gpu)
    for rule in ("skinny", "skinny_experts", *(("projection", "experts") if variant.on_gpu else ())):
        assert (rule, playback.paths(rule), WRONG_LAYOUT in playback.declined(rule)) == (rule, {}, True)
    assert failures(playback.log) == ["the layout of q8_0 weights"]
    assert playback.first_mismatch(1e-9) is None


@pytest.mark.parametrize("variant", [CPU.param(), GPU.param()])
def test_one_lost_value_in_256_is_caught_with_the_two_variables_alone(host, faulty_library, variant, tmp_path):
    def perplexity(variables):
        flags = ["-m", MODEL, "-f", TEXT, "-c", 256, "-b", 256, "--chunks", 2, "-t", 2, "-ngl", 99 * variant.on_gpu]
        environment = host.environment() | ({} if variant.on_gpu else variant.settings) | variables
        command = [host.tool("llama-perplexity"), *map(str, flags), "--no-warmup"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=True)
        return re.findall(r"\[\d\](\d+\.\d+),", done.stdout + done.stderr)[:1], done.stderr

    loaded = {"GGML_BACKEND_PATH": str(faulty_library), "LD_PRELOAD": str(library.preload_path())}
    found, log = perplexity(loaded | {"GGML_SSD_FAULT": "lost-value", "GGML_SSD_STATS": str(tmp_path / "stats")})
    path = "fused" if variant.on_gpu else "cpu"
    assert failures(log) == [f"the kernel of mixer ({path})", f"the kernel of scan ({path})"]
    counters = library.read_stats(tmp_path / "stats")
    assert (library.paths_taken(counters), list(counters["declined"]["scan"])) == ({}, [WRONG_KERNEL])
    assert found == perplexity({})[0] != []
