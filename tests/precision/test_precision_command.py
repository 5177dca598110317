"""`ggml-ssd precision`, with a real host and the bundled model."""

import re
import shutil
from pathlib import Path

import pytest
from gguf import GGUFReader

import ggml_ssd
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host
from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.precision import model_level
from ggml_ssd.precision.model_level import Limits
from ggml_ssd.precision.predictions import Agreement

DATA = Path(ggml_ssd.__file__).with_name("data")
MODEL = ("-m", DATA / "demo.gguf", "-f", DATA / "demo.txt")
SHORT = ("-c", 512, "--chunks", 1)
FEW = ("--values", "usual", "large-x", "--tokens", 200)


def test_op_level_on_the_cpu(command, host):
    report = command("precision", "--device", "cpu", "--host", host.bin_dir, *FEW, "--json").json()
    assert list(report["subjects"]) == ["cpu", "stock", "f16", "f16-unscaled", "tf32", "bf16", "f16-split"]
    usual, large = (row["errors"] for row in report["rows"])
    for name, subject in report["subjects"].items():
        assert 0 < usual[name]["y"] <= subject["bound"]
    assert usual["bf16"]["y"] > bounds.FAST
    assert large["f16-unscaled"]["y"] is None
    assert report["failures"] == []


@pytest.mark.gpu
def test_op_level_on_the_gpu(command, host):
    report = command("precision", "--host", host.bin_dir, *FEW, "--json").json()
    assert report["dropped"] == {}
    usual = report["rows"][0]["errors"]
    for path in ("fused", "gemm"):
        assert usual[f"{path}-strict"]["y"] <= bounds.STRICT < usual[path]["y"] <= bounds.FAST


def test_table_has_the_bounds_and_says_what_it_left_out(command, no_host):
    done = command("precision", "--device", "cpu", *FEW, "--format", "markdown", **no_host)
    assert done.returncode == 0
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if "|" in line]
    assert rows[2] == ["bound", "", "1e-10", "2e-07", "2e-07", "2e-07", "2e-05", "1e-10"]
    assert rows[4][rows[0].index("f16-unscaled")] == "NaN !"
    assert "Left out stock" in done.stdout


def test_op_level_catches_a_wrong_kernel(command, no_host, wrong_kernel):
    done = command("precision", "--device", "cpu", *FEW, **no_host, **wrong_kernel)
    assert done.returncode == 1
    assert "cpu on usual at 200 tokens" in done.stderr


def test_model_level_on_the_cpu(command, host, tmp_path):
    done = command("precision", "--device", "cpu", "--host", host.bin_dir, *MODEL, *SHORT, "--json", TMPDIR=tmp_path)
    reference, stock, ours = done.json()["results"]
    assert reference["agreement"]["n_prediction"] == 255
    assert (stock["perplexity"], stock["paths"]) == (reference["perplexity"], {})
    assert ours["paths"]["cpu"] > 0
    assert 0 < ours["agreement"]["mean_kl"] <= ours["agreement"]["worst_kl"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.gpu
def test_model_level_on_the_gpu(command, host):
    results = command("precision", "--host", host.bin_dir, *MODEL, *SHORT, "--json").json()["results"]
    assert [(each["run"]["ubatch"], list(each["paths"])) for each in results] == [
        *((ubatch, []) for ubatch in (128, 512)),
        *((ubatch, ["fused"]) for ubatch in (512, 512, 128)),
    ]


@pytest.mark.gpu
def test_what_projections_cost(command, host):
    flags = (
        "--projections",
        "on",
        "fp8-mma",
        "--max-mean-kl",
        1,
        "--max-kl",
        10,
        "--max-ppl-change",
        5,
        "--min-top1",
        0,
    )
    _, stock, default, fp8 = command("precision", "--host", host.bin_dir, *MODEL, *SHORT, *flags, "--json").json()[
        "results"
    ]
    assert [list(each["projections"]) for each in (stock, default, fp8)] == [[], ["cublas"], ["fp8-mma"]]
    assert 10 * default["agreement"]["mean_kl"] < fp8["agreement"]["mean_kl"]


@pytest.mark.parametrize("settings", [{}, {"GGML_SSD_PRECISION": "strict", "GGML_SSD_PROJECTION": "fp8"}])
def test_our_run_on_a_gpu_has_the_default_settings_or_the_users(tmp_path, monkeypatch, settings):
    (tool := tmp_path / "llama-perplexity").write_text('#!/bin/sh\nenv > "$0.env"; exit 1\n')
    tool.chmod(0o755)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    ours = model_level.runs("cuda", 512)[2]
    with pytest.raises(UserError, match="llama-perplexity failed"):
        list(model_level.measure(Host.at(tmp_path), DATA / "demo.gguf", [], [ours]))
    given = dict(re.findall(r"^(GGML_SSD_\w+)=(.*)", tool.with_suffix(".env").read_text(), re.MULTILINE))
    assert "GGML_SSD_STATS" in given
    assert {name: given[name] for name in given if not name.endswith(("STATS", "HOST", "LIBRARY", "GPU"))} == settings


def test_each_setting_of_projections_gets_a_run():
    planned = model_level.runs("cuda", 512, ["auto", "fp8"])
    assert [run.projection for run in planned] == ["off", "off", "auto", "fp8"]


def test_a_run_that_takes_no_projection_is_no_pass(host, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = ["-f", DATA / "demo.txt", *SHORT]
    with pytest.raises(UserError, match="took no projection"):
        list(model_level.measure(host, DATA / "demo.gguf", arguments, model_level.runs("cpu", 512, ["fp8"])[2:]))


def test_a_reference_of_another_model_is_refused(command, host, tmp_path):
    shutil.copyfile(DATA / "demo.gguf", other := tmp_path / "other.gguf")
    for tensor in GGUFReader(other, "r+").tensors:
        if tensor.name.endswith("ssm_out.weight"):
            tensor.data[...] = tensor.data[::-1].copy()
    done = command("precision", "--device", "cpu", "--host", host.bin_dir, *MODEL, *SHORT, "--reference", other)
    done.assert_error("other.gguf is another model")


def test_a_text_as_windows_saves_it(command, host, tmp_path):
    def run(**form):
        (path := tmp_path / "text.txt").write_text((DATA / "demo.txt").read_text(encoding="utf-8"), **form)
        return command("precision", "--device", "cpu", "--host", host.bin_dir, *MODEL[:3], path, *SHORT, "--json")

    assert run(encoding="utf-8-sig", newline="\r\n").json()["results"] == run(encoding="utf-8").json()["results"]
    for encoding in ("utf-16", "utf-16-be"):
        run(encoding=encoding).assert_error("text.txt is not UTF-8 text")


def test_a_reference_tells_quantizations_loss_from_ours(command, host, tmp_path, wrong_kernel):
    host.run("llama-quantize", DATA / "demo.gguf", tmp_path / "q4.gguf", "Q4_0", environment=host.environment())
    files = ("-m", tmp_path / "q4.gguf", "--reference", DATA / "demo.gguf", "-f", DATA / "demo.txt")
    arguments = ("precision", "--device", "cpu", "--host", host.bin_dir, *files, *SHORT)
    # The perplexity of 255 predictions moves with any change in the 8-bit activations.
    reference, stock, ours = command(*arguments, "--max-ppl-change", 1, "--json").json()["results"]
    assert reference["agreement"]["mean_kl"] == 0
    assert stock["agreement"]["mean_kl"] > Limits().max_mean_kl
    assert ours["taken"]["scan"] == {"cpu": 3}
    assert ours["beyond_stock"]["mean_kl"] == ours["agreement"]["mean_kl"] - stock["agreement"]["mean_kl"]
    wrong = command(*arguments, **wrong_kernel)
    assert wrong.returncode == 1
    assert "with the loss of stock taken off: mean KL" in wrong.stderr
    assert re.search(
        rf"Quantization, as stock runs it, costs .* \+{stock['agreement']['mean_kl']:.1e} in", wrong.stdout
    )


@pytest.mark.parametrize("measure", range(4))
@pytest.mark.parametrize(("added", "n_failure"), [(-5, 0), (5, 1), (float("nan"), 1)])
def test_the_limits_apply_to_our_part(measure, added, n_failure):
    beyond = model_level.Loss(*(added if index == measure else 0 for index in range(4)))
    run, far = model_level.runs("cpu", 512)[2], Agreement(100, 9, 9, 50)
    assert len(model_level.failures([model_level.Result(run, 20, 9, far, {}, {}, {}, beyond)], Limits())) == n_failure


def test_model_level_catches_a_wrong_kernel(command, host, wrong_kernel):
    done = command("precision", "--device", "cpu", "--host", host.bin_dir, *MODEL, *SHORT, **wrong_kernel)
    assert done.returncode == 1
    assert "ours at ubatch 512: " in done.stderr


def test_limits_are_flags_on_older_hosts_too(command, conda_host):
    done = command("precision", "--device", "cpu", "--host", conda_host.bin_dir, *MODEL, *SHORT, "--max-kl", 0)
    assert done.returncode == 1
    assert done.stderr.startswith("ggml-ssd: ours at ubatch 512: worst KL")
    assert "same top-1" in done.stdout


def test_a_run_with_no_take_over_is_no_pass(command, host):
    done = command("precision", "--device", "cpu", "--host", host.bin_dir, *MODEL, *SHORT, "-ub", 64)
    done.assert_error("took no scan")


def test_short_text_and_broken_model(command, host, tmp_path):
    (text := tmp_path / "short.txt").write_text("Too short.")
    start = ("precision", "--device", "cpu", "--host", host.bin_dir)
    command(*start, "-m", DATA / "demo.gguf", "-f", text).assert_error("needs 4096")
    command(*start, "-m", text, "-f", DATA / "demo.txt").assert_error("llama-perplexity failed")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--values", "odd"), "choose from usual"),
        (("--shape", "4x80"), "HEADSxDIM"),
        (("--shape", "4x80x3x128"), "do not divide"),
        (("--max-kl", 1), "--max-kl needs a model"),
        (("--projections",), "--projections needs a model"),
        ((*MODEL, "--projections"), "needs a GPU"),
        ((*MODEL, "--projections", "off"), "invalid choice"),
        ((*MODEL, "--reference", "b.gguf"), "b.gguf is not a file"),
        (("-m", "a.gguf"), "add -f"),
        (("-m", "a.gguf", "-f", "a.txt"), "a.gguf is not a file"),
        ((*MODEL, "--tokens", 5), "--tokens does not go with -m"),
        ((*MODEL, "--max-kl", "nan"), "finite"),
        ((*MODEL, "--", "-ub", 32), "-ub cannot be passed on"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments(command, arguments, cause):
    command("precision", "--device", "cpu", *arguments).assert_error(cause)
