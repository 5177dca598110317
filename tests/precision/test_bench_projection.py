"""`ggml-ssd bench --projection`."""

import pytest
from benchmarks import table_of

from ggml_ssd import library
from ggml_ssd.bench.runner import Cell
from ggml_ssd.precision.products import projection_bound
from ggml_ssd.spec import Row
from ggml_ssd.tune import record
from ggml_ssd.weight_types import BF16, F8_E4M3, FP8_PATHS, WEIGHT_TYPES, find_weight_type

ON_CPU = ("bench", "--projection", "--device", "cpu", "--threads", 1, "--samples", 1)


def test_every_type_on_the_cpu(command, host):
    flags = ("--types", *(kind.name for kind in WEIGHT_TYPES), "--shapes", "64x256", "--columns", "stock", "on")
    rows = command(*ON_CPU, "--host", host.bin_dir, *flags, "--json").json()["rows"]
    assert [row["type"] for row in rows] == [kind.name for kind in WEIGHT_TYPES]
    for row in rows:
        stock, ours = row["cells"].values()
        assert stock["tflops"] == pytest.approx(2 * 64 * 256 * 32 / stock["us"] / 1e6)
        assert stock["nmse"] < 1e-3
        assert (ours["us"], ours["failed"]) == (None, False)
        assert "declined" in ours["detail"]


def test_a_type_that_an_older_host_lacks(command, conda_host):
    done = command(*ON_CPU, "--host", conda_host.bin_dir, "--types", "q4_k", "f8_e4m3", "--shapes", "64x256")
    assert done.returncode == 0, done.stderr
    assert "stock, for 64x256, type f8_e4m3, 32 tokens: this llama.cpp has no f8_e4m3 type" in done.stdout
    assert "Worst NMSE against float64: stock" in done.stdout


def test_the_table():
    cells = {"stock": Cell(us=100.0, nmse=1e-3), "fp8-mma": Cell(detail="it is wrong", failed=True)}
    table = table_of("projection", [(Row("10240x5120", {"type": "f8_e4m3"}, 512), cells)], flops=2 * 10240 * 5120 * 512)
    assert table.rows == [["10240x5120", "f8_e4m3", "512", "100", "FAILED", "536.9, -"]]
    assert table.below[-1] == "fp8-mma, for 10240x5120, type f8_e4m3, 512 tokens: it is wrong"


def test_the_bounds_are_the_documented_ones():
    kinds = (*map(find_weight_type, ("q8_0", "q4_K")), BF16)
    assert [projection_bound(kind, "cublas") for kind in kinds] == [3e-7, 8e-7, 6e-6]
    assert [projection_bound(kind, "fp8-mma") for kind in (F8_E4M3, BF16)] == [2e-3, 3e-3]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--types", "tq1_0"), "choose from q4_0"),
        (("--shapes", "nano-9b"), "ROWSxCOLUMNS"),
        (("--shapes", "64x96"), "q4_K needs columns in multiples of 256"),
        (("--shapes", "999999999x256"), "too large"),
        (("--columns", "fused"), "no column 'fused' for projection"),
        (("--mixer",), "not allowed with"),
        (("--host", "/nowhere"), "not a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments(command, arguments, cause):
    command(*ON_CPU, *arguments).assert_error(cause)


def test_types_need_projection(command):
    command("bench", "--types", "f16").assert_error("--types needs --projection")


@pytest.mark.gpu
def test_the_fp8_paths(command, host):
    flags = ("--types", "f8_e4m3", "--shapes", "1024x1024", "--tokens", 256, "--samples", 1)
    (row,) = command("bench", "--projection", "--host", host.bin_dir, *flags, "--json").json()["rows"]
    assert list(row["cells"]) == ["stock", *FP8_PATHS]
    assert row["cells"]["fp8-mma"]["nmse"] == row["cells"]["fp8-scalar"]["nmse"] > 0


@pytest.mark.gpu
def test_the_backend_obeys_a_record_of_version_1(command, host, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "ggml-ssd" / "tune" / f"{record.in_file_name(library.describe()['cuda']['gpus'][0]['name'])}.txt"
    path.parent.mkdir(parents=True)
    path.write_text("ggml-ssd-tune 1\nq4_K 1000\nq8_0 0\n")
    flags = ("--types", "q4_K", "q8_0", "--shapes", "2048x2048", "--tokens", 999, 1000, "--columns", "auto")
    done = command("bench", "--projection", "--host", host.bin_dir, *flags, "--samples", 1, "--json")
    assert [bool(row["cells"]["auto"]["us"]) for row in done.json()["rows"]] == [False, True, False, False]
    assert "ignoring" not in done.stderr
