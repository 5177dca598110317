"""`ggml-ssd doctor -m`, on hollow models for cards that are not here, and on the demo model for this machine."""

import json
import math
import shutil

import pytest
from test_explain import hollow, unread  # noqa: F401

from ggml_ssd import cli
from ggml_ssd.commands.demo import MODEL
from ggml_ssd.explain import CARDS, USUAL_WORK, card_key
from ggml_ssd.explain.findings import examine
from ggml_ssd.explain.flags import read_work
from ssd_gguf.spec import MAMBA
from ssd_gguf.synth.presets import PRESETS


@pytest.fixture
def doctor(host, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def doctor(*arguments, status=0):
        assert cli.main(["doctor", "--host", str(host.bin_dir), *map(str, arguments)]) == status
        return capsys.readouterr()

    return doctor


@pytest.fixture
def preset_file(hollow, unread, monkeypatch):  # noqa: F811
    monkeypatch.setenv("LD_PRELOAD", str(unread))
    return hollow


def _lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.parametrize(("card", "path"), [("rtx-2060", "gemm"), ("dgx-spark", "fused"), ("h100", "fused")])
@pytest.mark.parametrize("preset", ["nano-9b", "nano-30b", "mamba2-2.7b"])
def test_presets_on_cards(doctor, preset_file, preset, card, path):
    found = json.loads(doctor("-m", preset_file(preset), "--card", card, "--json").out)["model"]
    counters = found["counters"]
    assert found["card"] == CARDS[card].name
    assert counters["paths"]["scan"][path] >= PRESETS[preset].spec.layers.count(MAMBA)
    assert ("wgmma" in counters["paths"].get("projection", {})) == (card == "h100")
    assert card == "h100" or counters["declined"]["projection"]
    assert ("experts" in counters["paths"] | counters["declined"]) == (preset == "nano-30b")
    assert found["leave_free_bytes"] == found["tuned_scratch_bytes"] + 2**27
    assert found["tuned_scratch_bytes"] >= counters["scratch_bytes"] > 0


def test_the_text_has_every_verdict_and_the_memory(doctor, preset_file, monkeypatch):
    monkeypatch.setenv("GGML_SSD_MIXER", "0")
    arguments = ("-m", preset_file("nano-9b"), "--card", "RTX 4090", "--", "-p", 1024, "-ub", 512, "-n", 0)
    lines, found = _lines(doctor(*arguments).out), json.loads(doctor("--json", *arguments).out)["model"]
    assert "nano-9b.gguf on NVIDIA GeForce RTX 4090, in llama-bench -p 1024 -ub 512 -n 0" in lines
    assert {"scan 54 taken, on the path fused", "mixer 54 left to the host: GGML_SSD_MIXER is 0"} < set(lines)
    for rule, reasons in found["counters"]["declined"].items():
        assert {f"{rule} {count} left to the host: {reason}" for reason, count in reasons.items()} <= set(lines)
    assert f"Leave {math.ceil(found['leave_free_bytes'] / 2**20)} MiB of the card free" in lines[-1]


def test_with_no_gpu_it_answers_for_the_cpu(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lines = _lines(doctor("-m", shutil.copy(MODEL, tmp_path / "a, b.gguf")).out)
    assert {"a, b.gguf on the CPU, in llama-bench -p 128 -n 1", "scan 3 taken, on the path cpu"} < set(lines)
    assert "Leave" not in lines[-1]


@pytest.mark.gpu
def test_it_answers_for_the_card_that_is_here(doctor):
    report = json.loads(doctor("-m", MODEL, "--json").out)
    assert report["model"]["card"] == report["cuda"]["gpus"][0]["name"]
    assert report["model"]["counters"]["paths"]["scan"]["fused"] >= 3


def test_a_model_that_fails_is_a_problem_under_the_rest(doctor, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(MODEL.read_bytes()[:1_000_000])
    lines = _lines(doctor("-m", tmp_path / "cut.gguf", "--card", "thor", status=1).out)
    assert lines[0].startswith("ggml-ssd")
    assert lines[-1].startswith("problem")
    assert "not within the file bounds" in lines[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--paralel 4", "has the flag --paralel"),
        ("-ub", "-ub needs one value"),
        ("512", "'512' is not a flag"),
        ("-ngl most", "-ngl needs one whole number"),
        ("-d 64 -ub 32,64", "give one value for -ub"),
    ],
)
def test_bad_flags(doctor, flags, cause):
    assert cause in _lines(doctor("-m", MODEL, "--", *flags.split(), status=1).out)[-1]


@pytest.fixture
def found(host, preset_file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda preset, flags, card="h200": examine(host, preset_file(preset), CARDS[card], flags.split())


def test_it_takes_a_servers_flags_and_keeps_its_defaults(doctor, preset_file):
    flags = [
        "--ubatch-size",
        "1024",
        "-c",
        "8192",
        "--jinja",
        "--api-key",
        "secret",
        "-n",
        "-1",
        "--flash-attn",
        "on",
        "-ngl",
        "all",
    ]
    text = doctor("-m", preset_file("mamba2-130m"), "--card", "H200", "--", *flags).out
    assert "on NVIDIA H200, in llama-bench -p 2048 -ub 1024 -n 1 -fa on -ngl all" in text
    assert {"scan 48 taken, on the path fused", "These flags were not followed: -c --jinja --api-key."} < {
        *_lines(text)
    }
    assert "The host runs on the card: " in text
    assert "secret" not in text


def test_the_prompt_fills_a_larger_ubatch(host):
    assert read_work(host, ["-ub", "4096", "-b", "4096"], USUAL_WORK).values["-p"] == "4096"


def test_the_filling_of_the_cache_is_not_counted(found):
    shallow, deep = (found("nano-4b", f"-p 512 -ub 512 -d {depth}") for depth in (0, 2048))
    for rule in ("scan", "mixer", "short_mixer", "projection"):
        assert deep.counters["taken"][rule] == shallow.counters["taken"][rule] > 0
    assert "projection" not in found("nano-4b", "-p 0 -d 2048").counters["taken"]


def test_nor_is_it_on_the_cpu(host):
    flags = ["-p", "0", "-n", "0", "-pg", "128,1", "-d", "256"]
    assert examine(host, MODEL, None, flags).counters["paths"]["scan"] == {"cpu": 3}


def test_experts_on_the_cpu_stay_there_for_a_token_and_are_uploaded_for_a_prompt(found):
    whole, some, none = (found("nano-30b", f"-p 0 {flags}") for flags in ("", "-ncmoe 4", "--cpu-moe"))
    assert whole.host_ops["cpu"] == {}
    assert some.host_ops["cpu"]["MUL_MAT_ID"] == 4  # two products in each of the layers 1 and 3
    assert none.host_ops["cpu"]["MUL_MAT_ID"] == 46
    assert whole.counters["taken"]["skinny_experts"] > some.counters["taken"]["skinny_experts"]
    assert "skinny_experts" not in none.counters["taken"]
    assert found("nano-30b", "-n 0 -cmoe").counters["taken"]["experts"] == 46
    assert "experts" not in found("nano-30b", "-n 0 -cmoe --no-op-offload").counters["taken"]


def test_it_says_how_much_a_prompt_uploads_and_how(found, monkeypatch):
    spec = PRESETS["nano-30b"].spec
    n_weight = 4 * spec.experts.n_expert * spec.experts.n_ff * spec.n_embd  # in the layers 1 and 3
    assert "Uploads" not in found("nano-30b", "-p 0 -ncmoe 4").text("")
    monkeypatch.setenv("GGML_SSD_UPLOADS", "staged")
    staged = found("nano-30b", "-p 1024 -ub 512 -ncmoe 4")
    n_byte = staged.counters["uploads"]["staged_bytes"] // 2
    assert staged.counters["uploads"] == {"passes": 2, "staged_bytes": 2 * n_byte}
    assert 4.5 <= 8 * n_byte / n_weight <= 8.5
    assert f"Uploads: up to {math.ceil(n_byte / 2**20)} MiB of weights for each ubatch. Threads stage" in staged.text(
        ""
    )
    monkeypatch.setenv("GGML_SSD_UPLOADS", "off")
    assert "llama.cpp copies them itself" in found("nano-30b", "-p 512 -ncmoe 4").text("")


def test_layers_on_the_cpu_are_not_the_cards(found):
    some = found("mamba2-130m", "-p 0 -ngl 11")  # the output and 10 of 24 layers
    assert (some.counters["taken"]["short_mixer"], some.host_ops["cpu"]["SSM_SCAN"]) == (10, 14)
    assert found("mamba2-130m", "-n 0 -ngl 11").counters["paths"]["scan"] == {"cpu": 14, "fused": 10}
    assert found("mamba2-130m", "-p 0 -ngl 0").host_ops["gpu"] == {}


def test_an_untuned_card_is_told_the_scratch_that_tuning_may_need(found):
    untuned = found("qwen3-next-small", "", "rtx-4090")
    assert untuned.counters["scratch_bytes"] == 0
    assert untuned.leave_free_bytes > untuned.tuned_scratch_bytes > 2**20
    assert "Scratch: 0 MiB, and up to " in untuned.text("")
    assert untuned.host_ops["gpu"]["GATED_DELTA_NET"] == 2 * 9


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--card", "h100"], "add -m"), (["--", "-p", 1], "add -m"), (["-m", "gone.gguf"], "gone.gguf is not a file")],
)
def test_wrong_arguments(doctor, arguments, cause):
    assert cause in doctor(*arguments, status=1).err


def test_cards_by_their_usual_names():
    assert all(card_key(key) == card_key(card.name) == key for key, card in CARDS.items())
    assert [card_key(name) for name in ("DGX Spark", "rtx5060ti", "rtx-5060")] == [
        "dgx-spark",
        "rtx-5060-ti",
        "rtx-5060",
    ]
