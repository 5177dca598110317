"""`ggml-ssd bench --attention`: what it runs, checks and reports. No test judges a speed."""

import json
import os
import subprocess
import sys

import pytest
from benchmarks import cells_of, table_of
from emulated import emulated_library_path

from ggml_ssd.bench.runner import Cell
from ggml_ssd.ops import decode_attention
from ggml_ssd.ops.attention import spec
from ggml_ssd.spec import Row
from ggml_ssd.spec.place import Place

SMALL = ("--shapes", "8x2x2", "--tokens", 256, "--samples", 1, "--threads", 2)


def bench(*arguments, **environment):
    command = [sys.executable, "-m", "ggml_ssd", "bench", "--attention", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def rows_of(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_the_hosts_columns_under_emulation(host):
    flags = ("--device", "cpu", "--host", host.bin_dir, "--columns", "stock", "host", "--json")
    result = rows_of(bench(*SMALL, *flags, GGML_SSD_LIBRARY=str(emulated_library_path()), CUDA_VISIBLE_DEVICES=""))
    (row,) = result["rows"]
    stock, ours = row["cells"].values()
    assert (row["n_token"], ours["detail"]) == (256, "split-kv")
    assert row["moved_bytes"] == 2 * 256 * 2 * 128 * 2 + 2 * 256 * 2 + 2 * 2 * 8 * 128 * 4
    assert result["speed_ups"] == {"host": pytest.approx(stock["us"] / ours["us"])}
    assert min(stock["nmse"], ours["nmse"]) > 0


def test_what_was_declined_is_not_timed_as_ours(host):
    done = bench(*SMALL, "--device", "cpu", "--host", host.bin_dir, "--columns", "stock", "host", "--tokens", 256, 512)
    assert done.returncode == 0, done.stderr
    assert "host, for 8x2x2, 256 keys; 8x2x2, 512 keys: the backend declined" in done.stdout
    assert "Geometric" not in done.stdout


@pytest.mark.gpu
def test_gpu_columns(host):
    result = rows_of(bench(*SMALL, "--device", "cuda", "--host", host.bin_dir, "--json"))
    assert [name for name, cell in result["rows"][0]["cells"].items() if cell["us"]] == ["stock", "op", "host", "floor"]
    assert list(result["speed_ups"]) == ["op", "host"]


def test_the_op_is_checked_before_it_is_timed(emulated_target, monkeypatch):
    place = Place("cpu")
    place.framework = emulated_target.framework

    def cell():
        return cells_of("attention", Row("4x1x1", {}, 130), ["op"], place)["op"]

    right = cell()
    assert (right.us > 0, right.failed, right.detail.startswith("split-kv")) == (True, False, True)
    monkeypatch.setattr(spec, "decode_attention", lambda **given: decode_attention(**given | {"scale": 0.09}))
    wrong = cell()
    assert (wrong.us, wrong.failed, "out of bounds" in wrong.detail) == (None, True, True)


def test_the_geometric_mean_needs_every_row():
    times = [{"stock": 8, "op": 4, "host": 8}, {"stock": 80, "op": 10, "host": None}]
    rows = [(Row("shape", {}, 4096), {column: Cell(us) for column, us in each.items()}) for each in times]
    assert "Geometric mean speed-up: op 4.00x." in table_of("attention", rows).terminal()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--shapes", "32x8"), "no shape: give HEADSxKV_HEADSxQUERIES"),
        (("--shapes", "32x5x1"), "do not divide"),
        (("--shapes", "8x2x9", "--tokens", 8), "more than the 8 keys"),
        (("--tokens", 1 << 30), "too large"),
        (("--device", "cpu", "--columns", "op"), "no column 'op'"),
    ],
)
def test_bad_flags(flags, cause):
    done = bench(*flags)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False)
