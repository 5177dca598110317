"""`ggml-ssd doctor`, with real hosts and broken ones."""

import json
import re
import signal
from pathlib import Path

import pytest

from ggml_ssd.commands.demo import MODEL
from ggml_ssd.explain import CARDS
from ggml_ssd.tune.record import in_file_name


def _lines(done):
    return {line[:12].strip(): line[12:] for line in done.stdout.splitlines()}


def _check_healthy(cli, host):
    report = json.loads(cli("doctor", "--host", host.bin_dir, "--json").stdout)
    assert report["problems"] == []
    assert report["host"]["attached"]
    assert any(device["name"] == "CPU" and not device["problem"] for device in report["host"]["devices"])
    assert "llama-bench" in report["tools"]


def test_current_host(cli, host):
    _check_healthy(cli, host)


def test_older_host(cli, conda_host):
    _check_healthy(cli, conda_host)


def test_text_says_what_will_be_taken(cli, host):
    lines = _lines(cli("doctor", GGML_SSD_HOST=host.bin_dir, GGML_SSD_MIN_TOKENS=100))
    assert {"GPU", "driver"} <= set(lines)
    assert lines["host"] == str(host.bin_dir)
    assert lines["self-check"].startswith("passed")
    assert "more than 100 tokens" in lines["takes"]
    assert "with the mixer" in lines["takes"]
    assert "no mixer" in _lines(cli("doctor", GGML_SSD_HOST=host.bin_dir, GGML_SSD_MIXER=0))["takes"]


@pytest.mark.gpu
def test_gpu_is_reported(cli, host, measured):
    done = cli("doctor", "--host", host.bin_dir)
    measured(f"\n{done.stdout}")
    assert "SMs" in _lines(done)["GPU"]
    assert _lines(done)["driver"].startswith("CUDA 1")
    assert "CUDA0: attached" in done.stdout
    assert "scan" in _lines(done)["rules"]
    assert " and 0 failed" in _lines(done)["kernels"]


def test_it_shows_the_versions_and_the_kernels_self_checks(cli, host):
    lines = _lines(cli("doctor", "--host", host.bin_dir, GGML_SSD_MIXER=0))
    assert re.fullmatch(r"\d.*, with ggml \d.*", lines["llama.cpp"])
    assert re.match(r"[1-9]\d* passed and 0 failed", lines["kernels"])
    assert lines["settings"] == "GGML_SSD_MIXER=0"


def test_it_shows_a_cards_record_and_rules(cli, host, tmp_path):
    settings = {"GGML_SSD_EXPLAIN": CARDS["rtx-4090"], "XDG_CACHE_HOME": tmp_path}
    lines = _lines(cli("doctor", "--host", host.bin_dir, **settings))
    assert lines["rules"] == "NVIDIA GeForce RTX 4090: mixer, short_mixer, scan, indexer, sampler"
    assert re.fullmatch("no record; `ggml-ssd tune` may add: .*projection.*", lines["tuning"])

    file = tmp_path / "ggml-ssd" / "tune" / "NVIDIA-GeForce-RTX-4090.txt"
    file.parent.mkdir(parents=True)
    file.write_text("ggml-ssd-tune 1\nq4_K 128\n")
    lines = _lines(cli("doctor", "--host", host.bin_dir, **settings))
    assert "projection" in lines["rules"]
    assert lines["tuning"].startswith(f"{file}; ")
    assert "is from another version of ggml-ssd: `ggml-ssd tune` renews it" in lines["warning"]

    other = file.with_suffix(f".{in_file_name(lines['ggml-ssd'].split(',')[0])}.sm89.0-1-0-abc.txt")
    other.write_text("ggml-ssd-tune 3\nprojection:q4_K 64 cublas\nindexer wrong\n")
    text = cli("doctor", "--host", host.bin_dir, **settings).stdout
    assert f" {other}; " in text
    assert "is from another version of llama.cpp" in text
    assert "indexer is off on NVIDIA GeForce RTX 4090, where it was found wrong" in text


def test_missing_host(cli):
    assert "ggml-ssd host install" in _lines(cli("doctor", status=1))["problem"]


def test_static_host(cli):
    cli.program("path/llama-cli", "")
    lines = _lines(cli("doctor", status=1))
    assert "-DBUILD_SHARED_LIBS=ON" in lines["problem"]
    assert lines["takes"] == "nothing"


def test_host_whose_libraries_do_not_load(cli):
    cli.program("path/llama-cli", "")
    for name in ("libggml.so", "libggml-base.so"):
        (cli.bin_dir / name).write_text("cut short")
    assert "do not load" in _lines(cli("doctor", status=1))["problem"]


def test_failed_self_check(cli, host, faulty_library):
    fault = {"GGML_SSD_LIBRARY": faulty_library, "GGML_SSD_FAULT": "self-check"}
    lines = _lines(cli("doctor", "--host", host.bin_dir, status=1, **fault))
    assert (lines["self-check"], lines["takes"]) == ("failed", "nothing")
    assert lines["problem"]


def test_turned_off(cli, host):
    assert "GGML_SSD=0" in _lines(cli("doctor", "--host", host.bin_dir, status=1, GGML_SSD=0))["problem"]


def test_bad_setting_is_reported(cli, host):
    assert "fastest" in _lines(cli("doctor", "--host", host.bin_dir, GGML_SSD_SCAN="fastest"))["warning"]


def test_file_that_is_no_library(cli):
    (cli.folder / "text.so").write_text("not a library")
    assert "text.so" in cli.error("doctor", GGML_SSD_LIBRARY="text.so")


def test_it_shows_the_switch_for_every_rule(cli, host):
    assert _lines(cli("doctor", "--host", host.bin_dir, GGML_SSD_RULES="on"))["settings"] == "GGML_SSD_RULES=on"


STOPPING_BENCH = """
if "model.gguf" not in " ".join(sys.argv):
    os.execv(os.environ["REAL"], sys.argv)
pathlib.Path("pid").write_text(str(os.getpid()))
os.kill(os.getppid() if os.environ["WHOM"] == "parent" else os.getpid(), int(os.environ["SIGNAL"]))
time.sleep(60)
"""


@pytest.mark.parametrize("command", ["doctor", "explain"])
@pytest.mark.parametrize(
    ("whom", "number", "status", "message"),
    [
        ("bench", signal.SIGKILL, 1, "llama-bench failed: ended by signal 9"),
        ("parent", signal.SIGINT, 130, "interrupted"),
        ("parent", signal.SIGTERM, 143, ""),
    ],
)
def test_a_signal_while_a_model_is_read_leaves_no_process(cli, host, command, whom, number, status, message):
    folder = cli.program("host/llama-bench", STOPPING_BENCH).parent
    for library in host.lib_dir.glob("libggml*"):
        (folder / library.name).symlink_to(library)
    (cli.folder / "model.gguf").symlink_to(MODEL)
    variables = {"REAL": host.tool("llama-bench"), "WHOM": whom, "SIGNAL": int(number)}
    done = cli(command, "--host", folder, "-m", "model.gguf", "--card", "h200", status=status, **variables)
    assert message in done.stdout + done.stderr
    assert not Path(f"/proc/{(cli.folder / 'pid').read_text()}/cwd").exists()
