"""The delta rule in `ggml-ssd precision` and `ggml-ssd bench`."""

import json
import subprocess
import sys
from functools import partial

import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.ops.delta_net import bounds, study, torch_columns
from ggml_ssd.ops.delta_net.emulation import FORMATS, emulate
from ggml_ssd.ops.delta_net.hard_inputs import VALUE_RANGES
from ggml_ssd.ops.delta_net.problems import Shape
from ggml_ssd.ops.delta_net.reference import reference
from ggml_ssd.ops.registry import specs
from ggml_ssd.precision.compare import nmse
from ggml_ssd.spec import Row
from ggml_ssd.spec.place import Place


def precision(*arguments):
    command = [sys.executable, "-m", "ggml_ssd", "precision", "--delta-net", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("values", VALUE_RANGES)
def test_each_format_keeps_its_bound(values):
    problem = VALUE_RANGES[values](Shape(2, 4, 70)).problem
    exact = reference(problem)
    for name in FORMATS.keys() - {"f16-unscaled"}:
        assert max(map(nmse, emulate(problem, FORMATS[name])[:2], exact)) <= FORMATS[name].bound, name


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_precision(host, place):
    done = precision(
        "--device", place, "--host", host.bin_dir, "--values", "usual", "large-v", "--tokens", 100, "--json"
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert list(report["subjects"]) == ["chunked", "chunked-mma"] * (place == "cuda") + ["stock", *FORMATS]
    usual, large = (row["errors"] for row in report["rows"])
    for name, subject in report["subjects"].items():
        assert 0 < usual[name]["y"] <= subject["bound"]
    assert usual["bf16"]["y"] > bounds.CHUNKED
    assert large["f16-unscaled"]["y"] is None


def test_the_study_judges_both_engines(emulated_target, monkeypatch, tmp_path):
    monkeypatch.setenv("GGML_SSD_HOST", str(tmp_path))  # this process must load none
    studied = study.DeltaNetStudy("cuda", None, "1x2")
    row = studied.measure("usual", 70)
    assert studied.failures([row]) == []
    for name in ("chunked", "chunked-mma"):
        assert row.errors[name].y == pytest.approx(row.errors["f16"].y, rel=0.3)
    delta_rule = study.delta_rule
    monkeypatch.setattr(study, "delta_rule", lambda **arrays: delta_rule(**arrays, scale=0.088))
    assert len(studied.failures([studied.measure("usual", 70)])) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--values", "large-x"), "choose from usual, no-decay"),
        (("--shape", "4x80x2x128"), "KEY_HEADSxHEADS"),
        (("--shape", "2x3"), "do not divide"),
        (("-m", "a.gguf"), "--delta-net does not go with -m"),
    ],
)
def test_wrong_arguments(arguments, cause):
    done = precision("--device", "cpu", *arguments)
    assert (done.returncode > 0, cause in done.stderr.splitlines()[-1]) == (True, True)


@pytest.fixture
def work(device):
    place = Place(device, n_thread=1)
    place.count_sets = lambda _: 2
    return specs()["delta-net"].workload(Row("2x4", {}, 40)).at(place)


def test_the_column_of_our_op(work):
    _, measured = torch_columns._ours(work)
    assert bounds.CHUNKED < measured.nmse <= measured.bound  # the output is BF16


def test_the_peers_column_with_our_function_in_its_place(work, monkeypatch):
    """Both take flash-linear-attention's arguments."""
    from ggml_ssd import chunk_gated_delta_rule

    monkeypatch.setattr(torch_columns, "_tuners", list)
    monkeypatch.setattr(torch_columns, "_kernel", lambda: chunk_gated_delta_rule)
    assert torch_columns._fla(work)[1].nmse == torch_columns._ours(work)[1].nmse
    monkeypatch.setattr(torch_columns, "_kernel", lambda: partial(chunk_gated_delta_rule, scale=0.1))
    with pytest.raises(UserError, match="output NMSE"):
        torch_columns._fla(work)
