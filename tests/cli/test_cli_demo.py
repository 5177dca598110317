"""`ggml-ssd demo`."""

import json
import re
from types import SimpleNamespace

import pytest

from ggml_ssd.commands import demo
from ggml_ssd.hosts import cache


@pytest.mark.parametrize("conda_host", [cache.CONDA_BUILD], indirect=True)
def test_demo_with_the_quick_starts_host(cli, conda_host):
    report = json.loads(cli("demo", "--host", conda_host.bin_dir, "--json", CUDA_VISIBLE_DEVICES="").stdout)
    assert list(report["paths"]) == ["cpu"]
    assert report["mixers"] == report["paths"]
    assert all(speed["mean"] > 0 for speed in report["speed"].values())
    assert report["perplexity"]["ours"] == pytest.approx(report["perplexity"]["stock"], rel=2e-4)
    assert report["logits"]["mean_kl"] < 1e-5
    assert report["logits"]["same_top"] > 99
    assert all(len(text.split()) > 20 for text in report["text"].values())


@pytest.mark.parametrize("path", ["cpu", pytest.param("fused", marks=pytest.mark.gpu)])
def test_demo_prints_each_part(cli, host, path, measured):
    text = cli("demo", "--host", host.bin_dir, **({"CUDA_VISIBLE_DEVICES": ""} if path == "cpu" else {})).stdout
    measured(f"\n{text}")
    labels = [line.split()[0] for line in text.splitlines()[2:] if line[:1].isalpha()]
    assert labels == ["stock", "ggml-ssd", "gain", "paths", "logits", "prompt", "stock", "ggml-ssd"]
    assert re.search(rf"paths +(\d+) scans on {path}, \1 of them with the whole mixer[;\n]", text)


def test_a_text_that_was_cut_short_is_made_again():
    outputs = iter([" so full of", " so full of her\n\n"])
    host = SimpleNamespace(run=lambda *_, environment: next(outputs))
    assert demo.whole_text(host, "llama-completion", [], {}) == " so full of her\n\n"


def test_demo_with_no_host_names_the_remedy(cli):
    assert "ggml-ssd host install" in cli.error("demo")


def test_demo_does_not_compare_stock_with_itself(cli, host):
    assert "GGML_SSD=0" in cli.error("demo", "--host", host.bin_dir, GGML_SSD=0)
    assert "GGML_SSD_SCAN is off" in cli.error("demo", "--host", host.bin_dir, GGML_SSD_SCAN="off")
