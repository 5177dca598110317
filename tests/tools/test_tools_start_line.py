"""What the library says, unasked, of being there."""

import re
import subprocess

import pytest

from ggml_ssd import library
from ggml_ssd.explain import CARDS
from ggml_ssd.tune.record import in_file_name

NO_WORK = ("--list-devices",)


def start_lines(outcome):
    return re.findall(r"ggml-ssd \S+ on .*", outcome.stderr)


@pytest.mark.parametrize(
    ("settings", "rules"),
    [
        ({}, "mixer, scan"),
        ({"GGML_SSD_MIXER": 0}, "scan"),
        ({"GGML_SSD_SCAN": "off"}, "none"),
        (
            {"GGML_SSD_EXPLAIN": CARDS["h100"], "GGML_SSD_INDEXER": 0, "GGML_SSD_EXPERTS": "off"},
            "mixer, short_mixer, scan, short_delta_net, delta_net, skinny, projection, decode_attention, "
            "prefill_attention, sampler",
        ),
    ],
)
def test_it_names_the_version_the_devices_and_the_rules(cpu, tmp_path, settings, rules):
    outcome = cpu.run("llama-bench", *NO_WORK, XDG_CACHE_HOME=tmp_path, **settings)
    assert start_lines(outcome) == [f"ggml-ssd {library.describe()['version']} on CPU; rules: {rules}"]
    assert "ggml-ssd" not in outcome.stdout


@pytest.mark.parametrize("settings", [{"GGML_SSD_LOG": "quiet"}, {"GGML_SSD": 0}])
def test_it_can_be_silenced(cpu, settings):
    outcome = cpu.run("llama-bench", *NO_WORK, **settings)
    assert (start_lines(outcome), outcome.backend_lines) == ([], [])


def test_quiet_keeps_the_warnings(cpu):
    (line,) = cpu.run("llama-bench", *NO_WORK, GGML_SSD_LOG="quiet", GGML_SSD_MIXER="yes").backend_lines
    assert "GGML_SSD_MIXER=yes" in line


@pytest.mark.parametrize(("card", "log", "n_hint"), [("rtx-4090", 0, 1), ("rtx-4090", "quiet", 0), ("h100", 0, 0)])
def test_a_card_with_no_record_is_told_of_tune(cpu, tmp_path, card, log, n_hint):
    settings = {"GGML_SSD_EXPLAIN": CARDS[card], "GGML_SSD_LOG": log, "XDG_CACHE_HOME": tmp_path}
    outcome = cpu.run("llama-bench", *cpu.model_flags, "-p", 64, "-n", 0, "-r", 1, **settings)
    assert outcome.counters["declined"]["projection"]
    assert sum("`ggml-ssd tune`" in line for line in outcome.backend_lines) == n_hint


def test_it_says_that_a_record_is_old(cpu, tmp_path):
    (folder := tmp_path / "ggml-ssd" / "tune").mkdir(parents=True)
    name = f"NVIDIA-GeForce-RTX-4090.{in_file_name(library.describe()['version'])}.sm89.0-1-0-abc.txt"
    (folder / name).write_text("ggml-ssd-tune 3\nprojection:q4_K 64 cublas\n")
    (line,) = start_lines(cpu.run("llama-bench", *NO_WORK, GGML_SSD_EXPLAIN=CARDS["rtx-4090"], XDG_CACHE_HOME=tmp_path))
    assert "projection" in line.split("; ")[1]
    assert line.endswith("; the tuning record is from another version of llama.cpp: `ggml-ssd tune` renews it")


def test_ollamas_fork_is_named_and_runs_as_stock(cpu, tmp_path):
    """A library with the function that only the fork has stands in for it."""
    fork = tmp_path / "libggml-fork.so"
    source = "void ggml_backend_sched_set_batch_size(void) {}"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", fork, "-"], input=source, text=True, check=True)
    outcome = cpu.run("llama-bench", *NO_WORK, LD_PRELOAD=fork)
    (line,) = outcome.backend_lines
    assert ("Ollama" in line, line.endswith("it runs as stock"), start_lines(outcome)) == (True, True, [])
