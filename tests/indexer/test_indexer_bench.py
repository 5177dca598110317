"""`ggml-ssd bench --indexer`."""

import json
import os
import subprocess
import sys

import pytest
from benchmarks import cells_of, table_of
from host_process import EMULATED

from ggml_ssd.bench.runner import Cell
from ggml_ssd.ops.indexer import reference
from ggml_ssd.spec import Row
from ggml_ssd.spec.place import Place

OP_COLUMNS = ("f16", "e4m3", "f16-128", "e4m3-128")
ON_CPU = ("--device", "cpu", "--threads", 1)


def bench(*arguments, **environment):
    command = [sys.executable, "-m", "ggml_ssd", "bench", "--indexer", "--samples", "1", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)


def rows_of(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["rows"]


def test_the_host_s_columns(host):
    """Under the emulated library the rule runs on the host's CPU device."""
    flags = ("--host", host.bin_dir, "--shapes", "200x1", "--tokens", 65, 8, "--json")
    batch, short = rows_of(bench(*ON_CPU, *flags, **EMULATED.settings))
    assert (batch["n_token"], batch["shape"]) == (65, "200x1")
    assert [cell["detail"] for cell in batch["cells"].values()] == ["the host's own kernels", "mma"]
    assert all(cell["us"] > 0 for cell in (*batch["cells"].values(), short["cells"]["stock"]))
    assert (short["cells"]["host"]["us"], short["cells"]["host"]["failed"]) == (None, False)
    assert "declined" in short["cells"]["host"]["detail"]


def test_it_obeys_the_shells_setting(host):
    flags = ("--host", host.bin_dir, "--shapes", "200x1", "--tokens", 65, "--columns", "host", "--json")
    (row,) = rows_of(bench(*ON_CPU, *flags, **EMULATED.settings, GGML_SSD_INDEXER="0"))
    assert (row["cells"]["host"]["us"], "declined" in row["cells"]["host"]["detail"]) == (None, True)


@pytest.fixture
def measure_op(emulated_target):
    place = Place("cuda")
    place.framework, place.count_sets = emulated_target.framework, lambda _: 2
    return lambda columns: cells_of("indexer", Row("300x2", {}, 2), columns, place)


def test_the_op_s_columns(measure_op):
    cells = measure_op(OP_COLUMNS)
    assert all(cell.us > 0 for cell in cells.values())
    assert "F16, runs of 8 " in cells["f16"].detail
    assert "E4M3, runs of 128 " in cells["e4m3-128"].detail


def test_a_wrong_result_is_not_timed(measure_op, monkeypatch):
    exact_scores = reference.exact_scores
    monkeypatch.setattr(reference, "exact_scores", lambda problem: exact_scores(problem) * 1.001)
    (cell,) = measure_op(["f16"]).values()
    assert (cell.us, cell.failed) == (None, True)
    assert "scores are wrong" in cell.detail


def test_the_table():
    cells = {"stock": Cell(us=100.0), "host": Cell(us=20.0), "f16": Cell(detail="it is wrong", failed=True)}
    table = table_of("indexer", [(Row("32768x4", {}, 512), cells)], dropped={"e4m3": "no CuPy"})
    assert table.rows == [["32768x4", "512", "100", "20.0 (5.0x)", "FAILED"]]
    assert table.below == ["f16, for 32768x4, 512 queries: it is wrong", "Left out e4m3: no CuPy"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--shapes", "4096x3"), "KEYSxHEADS"),
        (("--shapes", "100x4", "--tokens", 101), "more than the 100 keys"),
        (("--shapes", "999999999x1"), "too large"),
        (("--columns", "e4m3"), "no column 'e4m3' for indexer on cpu"),
        (("--host", "/nowhere"), "not a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments(arguments, cause):
    done = bench(*ON_CPU, *arguments)
    assert done.returncode in (1, 2)
    assert cause in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.gpu
def test_every_column_on_a_gpu(host):
    (row,) = rows_of(bench("--host", host.bin_dir, "--shapes", "4096x4", "--tokens", 128, "--json"))
    assert tuple(row["cells"]) == ("stock", "host", *OP_COLUMNS)
    assert all(cell["us"] or "Ada" in cell["detail"] for cell in row["cells"].values()), row
