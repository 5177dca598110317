"""A host as llama.cpp's releases and images have it. Its tools load each backend as they start, from their own folder
and with RTLD_LOCAL: CUDA's, then the best variant of the CPU's, and last the one that GGML_BACKEND_PATH names."""

import json
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import plugin_ggml
import pytest
from test_tools_serving import Machine
from test_tools_start_line import start_lines
from tool_runner import MODEL, N_MAMBA_LAYER, PERPLEXITY_TOLERANCE, Runner

from ggml_ssd import library
from ggml_ssd.hosts.probe import probe

TINY = ("-c", 96, "-b", 96, "--chunks", 1)  # these plug-ins are not optimised
SMALL_BENCH = "--device cpu --shapes 4x32x2x64 --tokens 100 --samples 1 --threads 1 --columns stock host"
TAKEN = {"cpu": N_MAMBA_LAYER}


@pytest.fixture(scope="module")
def release(host, tmp_path_factory):
    return Runner(plugin_ggml.host_in(tmp_path_factory.mktemp("release"), host), "cpu", tmp_path_factory.mktemp("runs"))


@pytest.fixture
def own_release(host, tmp_path):
    """One whose folder a test may change."""
    return Runner(plugin_ggml.host_in(tmp_path / "release", host), "cpu", tmp_path)


def variables(*names):
    paths = {"GGML_BACKEND_PATH": library.library_path(), "LD_PRELOAD": library.preload_path()}
    return {"stock": True} | {name: paths[name] for name in names}


WAYS = pytest.mark.parametrize("names", [(), ("GGML_BACKEND_PATH", "LD_PRELOAD"), ("GGML_BACKEND_PATH",)], ids=str)


def loaded_by(names):
    return variables(*names) if names else {}


def ggml_ssd(runner, command, *arguments):
    words = [sys.executable, "-m", "ggml_ssd", command, "--json", "--host", runner.host.bin_dir, *arguments]
    return json.loads(subprocess.check_output(list(map(str, words)), env=runner.environment()))


def chosen_variant(runner):
    listed = runner.run("llama-bench", "--list-devices", stock=True)
    return Path(re.search(r"loaded CPU backend from (.*)", listed.stderr)[1])


@WAYS
def test_the_best_variant_is_hooked(release, names):
    outcome = release.perplexity(*TINY, **loaded_by(names))
    assert outcome.paths == outcome.mixers == TAKEN
    assert outcome.perplexity == pytest.approx(release.stock_perplexity(*TINY), rel=PERPLEXITY_TOLERANCE)
    assert (len(start_lines(outcome)), outcome.backend_lines) == (1, [])


def test_another_variant_is_hooked_where_the_best_is_missing(own_release):
    best = chosen_variant(own_release)
    assert len(list(best.parent.glob("libggml-cpu-*.so"))) >= (14 if platform.machine() == "x86_64" else 2)
    best.unlink()
    assert chosen_variant(own_release) != best
    assert own_release.perplexity(*TINY).paths == TAKEN


@WAYS
def test_flags_that_load_the_backends_again(release, names):
    outcome = release.perplexity(*TINY, "-ot", "ffn=CPU", "-ot", "ssm=CPU", **loaded_by(names))
    assert (outcome.paths, len(start_lines(outcome)), outcome.backend_lines) == (TAKEN, 1, [])


def test_our_libraries_may_lie_among_the_plugins(own_release):
    names = ("GGML_BACKEND_PATH", "LD_PRELOAD")
    copies = {name: shutil.copy(variables(name)[name], own_release.host.bin_dir) for name in names}
    assert own_release.perplexity(*TINY, stock=True).counters is None
    assert own_release.perplexity(*TINY, stock=True, **copies).paths == TAKEN


@pytest.fixture(scope="module")
def with_cuda(host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    runner = Runner(plugin_ggml.host_in(folder / "release", host), "cpu", folder)
    source, plugin = Path(__file__).with_name("stand_in_cuda.c"), runner.host.bin_dir / "libggml-cuda.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", plugin_ggml.FOLDER / "include", source, "-o", plugin], check=True)
    return runner


@WAYS
def test_the_cuda_plugins_device_is_hooked(with_cuda, names):
    def maker(outcome):
        return Path(re.search(r"CUDA0's backends are made by (.*)", outcome.stderr)[1]).name

    assert maker(with_cuda.run("llama-server", "--list-devices", stock=True)) == "libggml-cuda.so"
    outcome = with_cuda.perplexity(*TINY, "--device", "none", **loaded_by(names))
    assert (maker(outcome), outcome.paths) == (library.library_path().name, TAKEN)


def test_doctor_finds_the_plugins(with_cuda, release):
    assert [each["name"] for each in probe(with_cuda.host)["host"]["devices"]] == ["CPU", "CUDA0"]
    report = ggml_ssd(release, "doctor", "-m", MODEL, "--card", "h200")
    assert (report["problems"], report["kernel_checks"]["failed"]) == ([], [])
    assert report["model"]["counters"]["paths"]["mixer"] == {"fused": N_MAMBA_LAYER}


def test_the_server(release, tmp_path):
    machine = Machine(release.host, tmp_path)
    backend = {"GGML_BACKEND_PATH": str(library.library_path())}
    machine.check_serves(f"llama-server -m {machine.root}/srv/models/model.gguf --port {machine.port}", **backend)


def test_the_rpc_plugins_server(release):
    with release.serve("ggml-rpc-server", "--device", "CPU", "--threads", 2) as (port, server):
        client = release.perplexity(*TINY, "--rpc", f"127.0.0.1:{port}", "--device", "RPC0", "-ngl", 99, stock=True)
    assert server.paths == {"cpu": N_MAMBA_LAYER * client.n_run}


def test_the_host_loads_into_python_as_tune_and_bench_need(release):
    (row,) = ggml_ssd(release, "bench", *SMALL_BENCH.split())["rows"]
    assert row["cells"]["host"]["detail"].startswith("cpu")
