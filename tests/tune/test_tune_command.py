"""`ggml-ssd tune`: its file and its errors. Outcomes are scripted, as there may be no GPU."""

import json
import re
from types import SimpleNamespace

import pytest
from tune_cards import timed

from ggml_ssd import cli
from ggml_ssd.commands import tune as command
from ggml_ssd.hosts import cache
from ggml_ssd.interop.device import Device
from ggml_ssd.tune import cards, record, search
from ggml_ssd.tune.examiner import Examiner
from ggml_ssd.tune.worker import Outcome
from ggml_ssd.weight_types import WEIGHT_TYPES

RULES = {
    "scan",
    "mixer",
    "short_mixer",
    "delta_net",
    "short_delta_net",
    "projection",
    "skinny",
    "router",
    "experts",
    "skinny_experts",
    "decode_attention",
    "indexer",
}


@pytest.fixture
def tune(host, tmp_path, monkeypatch, capsys):
    """Runs the command on cards of these names, and gives its status and its output."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def run(measure, *flags, names=("Card",), capability=89, devices=("CUDA0", "CUDA1", "CUDA2"), **tuning):
        told = [{"name": name, "knows_this_build": False, "wrong": []} | tuning for name in names]
        found = {
            "version": "0.2.0",
            "cuda": {"gpus": [{"name": name} for name in names], "problem": None if names else "no CUDA driver"},
            "host": {"version": "1.0 abc", "cards": told, "devices": [{"name": name} for name in devices]},
        }
        monkeypatch.setattr(cards, "probe_attached", lambda _: found)
        monkeypatch.setattr(Device, "cuda", lambda _: Device(capability, 128, 99 << 10))
        monkeypatch.setattr(Examiner, "measure", lambda _, point: measure(point))
        return cli.main(["tune", "--host", str(host.bin_dir), *flags]), *capsys.readouterr()

    return run


def rising(point):
    return Outcome(note="FP8 needs Ada") if point.trial.case == "f8_e4m3" else timed(point, point.size / 50)


def stored():
    (path,) = cache.tuning_dir().glob("*.sm*.txt")
    header, _, *lines = path.read_text().splitlines()
    assert header == record.HEADER
    return dict(line.split(" ", 1) for line in lines)


def test_it_covers_every_rule(tune):
    assert tune(rising)[0] == 0
    assert {key.partition(":")[0] for key in stored()} == RULES
    wanted = {
        "scan": "65",
        "projection:q4_K": "64 mma",
        "projection:f16": "64 cublas",
        "experts:q5_0": "96 mma",
        "skinny:q8_0": "127 127",
        "skinny:q8_0/1": "0",
        "decode_attention:32/2": "2048",
    }
    assert wanted.items() <= stored().items()
    assert "projection:f8_e4m3" not in stored()


def test_each_kind_of_card_gets_a_file(tune):
    status, out, _ = tune(rising, "--json", names=["Card A/1", "Card A/1", "Card é"])
    found = json.loads(out)["cards"]
    assert (status, [card["device"] for card in found]) == (0, ["CUDA0", "CUDA2"])
    names = sorted(path.name for path in cache.tuning_dir().glob("*.txt"))
    assert names == ["Card---.0-2-0.sm89.1-0-abc.txt", "Card-A-1.0-2-0.sm89.1-0-abc.txt"]
    crossovers = {each["case"]: each["least"] for each in found[0]["findings"] if each["rule"] == "projection"}
    assert crossovers == {kind.name: None if kind.name == "f8_e4m3" else 64 for kind in WEIGHT_TYPES}


def test_hopper_keeps_its_defaults_for_unquantized_projections(tune):
    assert tune(rising, "--rules", "projection", capability=90)[0] == 0
    assert stored() == {f"projection:{kind.name}": f"64 {kind.paths[0]}" for kind in WEIGHT_TYPES if kind.is_quantized}


def test_the_table_of_a_dry_run(tune, tmp_path):
    status, out, _ = tune(rising, "--dry-run", "--margin", "50")
    assert status == 0
    assert re.search(r"^projection:q4_K +from 128 on mma +16: 0\.32x .* 64: 1\.28x  128: 2\.56x", out, re.MULTILINE)
    assert re.search(r"^projection:f8_e4m3 +not measured +at 2048, FP8 needs Ada", out, re.MULTILINE)
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_rule_is_off_until_it_passes(tune):
    def spoiled(point):
        return Outcome(note="it is wrong", is_wrong=True) if point.trial.case == "q8_0" else rising(point)

    status, out, _ = tune(spoiled)
    assert (status, stored()["experts"], stored()["projection"], stored()["scan"]) == (1, "wrong", "wrong", "65")
    assert "WRONG, so off" in out
    assert tune(rising, "--rules", "experts", wrong=["experts", "projection"])[0] == 0
    assert stored()["passed"] == "experts"
    assert ("experts" in stored(), stored()["projection"], stored()["scan"]) == (False, "wrong", "65")


def test_a_record_that_cannot_be_read_is_reported_first(tune):
    tune(rising, "--rules", "scan")
    (path,) = cache.tuning_dir().glob("*.txt")
    path.write_text(path.read_text(), encoding="utf-16")
    status, _, err = tune(pytest.fail)
    assert (status, "save it as UTF-8" in err) == (1, True)


def test_a_failure_keeps_the_old_file(tune):
    tune(rising)
    before = stored()
    status, _, err = tune(lambda _: Outcome(note="the card is full"))
    assert (status, stored(), "the card is full" in err) == (1, before, True)


def test_once_takes_the_common_cases_first_and_ends_in_time(tune, monkeypatch):
    clock = [0]

    def slowly(point):
        clock[0] += 0.25
        return timed(point, 2 if point.size > 512 else 0.5)

    for module in (command, search):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    assert tune(slowly, "--once")[0] == 0
    common = {
        f"{rule}:{name}"
        for rule in ("projection", "experts", "skinny", "skinny_experts")
        for name in ("q4_K", "q5_0", "q6_K", "q8_0")
    }
    assert (clock[0], {"scan", "mixer", "short_mixer", "router", *common} <= set(stored()), len(stored()) < 50) == (
        50,
        True,
        True,
    )


def test_once_leaves_hopper_and_cards_with_a_record_alone(tune):
    assert tune(pytest.fail, "--once", capability=90) == (0, "", "")
    assert tune(pytest.fail, "--once", knows_this_build=True) == (0, "", "")


def test_once_leaves_a_wrong_rule_off(tune):
    assert "tuning for Card" in tune(rising, "--once", wrong=["experts"])[2]
    assert {key.partition(":")[0] for key in stored()} == RULES - {"experts"}


@pytest.mark.parametrize(
    ("flags", "machine", "cause"),
    [
        ((), {"names": ()}, "without a GPU: no CUDA driver"),
        ((), {"devices": ["CPU"]}, "has no CUDA0 device"),
        (("--rules", "mixer"), {"capability": 75}, "choose from short_mixer, short_delta_net, router, scan"),
    ],
)
def test_errors(tune, flags, machine, cause):
    status, _, err = tune(pytest.fail, *flags, **machine)
    assert (status, cause in err) == (1, True)


def test_a_folder_that_cannot_be_made_is_reported_first(tune, tmp_path):
    (tmp_path / "ggml-ssd").write_text("")
    status, _, err = tune(pytest.fail)
    assert (status, "XDG_CACHE_HOME" in err) == (1, True)


@pytest.mark.parametrize("margin", ["-1", "nan", "0.5"])
def test_a_wrong_margin(tune, margin):
    with pytest.raises(SystemExit, match="2"):
        tune(rising, f"--margin={margin}")
