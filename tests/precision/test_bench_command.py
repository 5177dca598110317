"""`ggml-ssd bench`: what it runs, checks and reports. No test judges a speed."""

import gc
from unittest.mock import MagicMock

import pytest
from benchmarks import cells_of

from ggml_ssd.bench import replay, timing
from ggml_ssd.interop.frameworks import CuPy, Torch
from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.ops.registry import specs
from ggml_ssd.spec import Row
from ggml_ssd.spec.benchmark import Runnable
from ggml_ssd.spec.place import Place

SMALL = ("--shapes", "4x32x2x64", "--samples", 3, "--threads", 2)
CPU = ("bench", "--device", "cpu", *SMALL)


def test_cpu_columns(command, host):
    report = command(*CPU, "--host", host.bin_dir, "--tokens", 100, 200, "--json").json()
    assert report["dropped"] == {}
    assert [row["n_token"] for row in report["rows"]] == [100, 200]
    for row in report["rows"]:
        cells = row["cells"]
        assert list(cells) == ["stock", "host", "cpu", "floor"]
        assert cells["host"]["detail"].startswith("cpu")
        assert cells["floor"]["us"] == pytest.approx(1e6 * row["moved_bytes"] / report["copy_bytes_per_s"])
        for cell in map(cells.get, ("stock", "host", "cpu")):
            assert 0 < cell["us_min"] <= cell["us"] <= cell["us_max"]
            assert 0 < cell["nmse"] <= bounds.STRICT


@pytest.mark.gpu
def test_gpu_columns(command, host):
    columns = ["stock", "host", "fused", "fused-mma", "gemm", "strict", "gemm-strict", "floor"]
    report = command("bench", *SMALL, "--host", host.bin_dir, "--tokens", 200, "--columns", *columns, "--json").json()
    cells = report["rows"][0]["cells"]
    assert [name for name, cell in cells.items() if cell["us"]] == columns
    assert cells["strict"]["nmse"] <= bounds.STRICT < cells["fused"]["nmse"] <= bounds.FAST


@pytest.mark.parametrize(
    ("device", "columns"),
    [
        ("cpu", ["cpu", "adapter"]),
        pytest.param("cuda", ["fused", "adapter", "adapter-compiled"], marks=pytest.mark.gpu),
        pytest.param("cuda", ["adapter", "triton-gated"], marks=pytest.mark.gpu),
    ],
)
def test_gated_columns(command, device, columns):
    report = command("bench", "--device", device, *SMALL, "--tokens", 100, "--columns", *columns, "--json").json()
    if device == "cuda" and report["dropped"]:
        pytest.skip(str(report["dropped"]))
    cells = report["rows"][0]["cells"]
    assert [name for name, cell in cells.items() if cell["us"]] == columns
    assert bounds.FAST < cells["adapter"]["nmse"] <= bounds.gated_bound(columns[0], "bfloat16")


@pytest.mark.parametrize("term", ["D", "z", "dt_bias", "initial_states"])
def test_an_adapter_that_omits_a_term_is_not_timed(monkeypatch, term):
    import torch

    from ggml_ssd.ops.mamba2 import combined

    whole = combined.mamba_chunk_scan_combined
    monkeypatch.setattr(combined, "mamba_chunk_scan_combined", lambda **given: whole(**given | {term: None}))
    place = Place("cpu", n_thread=torch.get_num_threads())
    cell = cells_of("scan", Row("4x32x2x64", {}, 100), ["adapter"], place)["adapter"]
    assert (cell.us, cell.failed) == (None, True)
    assert cell.detail.startswith("y NMSE")


@pytest.mark.parametrize("form", ["float32", "bfloat16", "gated"])
def test_tritons_columns_with_our_function_in_its_place(monkeypatch, form):
    """Both take mamba_ssm's arguments."""
    import torch

    from ggml_ssd.ops.mamba2 import combined, torch_columns

    monkeypatch.setattr(torch_columns, "_kernel", lambda: combined.mamba_chunk_scan_combined)
    monkeypatch.setattr(torch_columns, "Torch", lambda _ordinal=None: Torch())
    work = specs()["scan"].workload(Row("4x32x2x64", {}, 100)).at(Place("cpu", n_thread=torch.get_num_threads()))
    _, measured = torch_columns._triton(form, [64, 128], work)
    assert measured.detail in ("chunk 64", "chunk 128")
    assert 0 < measured.nmse <= (bounds.STRICT if form == "float32" else bounds.PEER_SCAN)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixer_columns(command, host, device):
    report = command("bench", "--mixer", "--device", device, *SMALL, "--host", host.bin_dir, "--tokens", 100, "--json")
    (row,) = report.json()["rows"]
    assert list(row["cells"]) == ["stock", "host", "floor"]
    z, channels, states = 4 * 32, 4 * 32 + 2 * 2 * 64, 4 * 32 * 64
    assert row["moved_bytes"] == 4 * (100 * (z + channels + 4 + z) + 2 * (3 * channels + states))
    for cell in map(row["cells"].get, ("stock", "host")):
        assert cell["us"] > 0
        assert 0 < cell["nmse"] <= (bounds.STRICT if device == "cpu" else bounds.FAST)


def test_a_declined_mixer_is_not_timed_as_ours(command, host):
    done = command(*CPU, "--mixer", "--host", host.bin_dir, "--tokens", 100, "--columns", "host", GGML_SSD_MIXER=0)
    assert "the backend declined: GGML_SSD_MIXER is 0" in done.stdout


@pytest.mark.parametrize("subject", [(), ("--mixer",)], ids=["scan", "mixer"])
def test_a_wrong_kernel_is_not_timed(command, host, wrong_kernel, subject):
    done = command(
        *CPU, *subject, "--host", host.bin_dir, "--tokens", 100, "--columns", "stock", "host", "--json", **wrong_kernel
    )
    stock, ours = done.json(status=1)["rows"][0]["cells"].values()
    assert stock["us"] > 0
    assert (ours["us"], ours["failed"]) == (None, True)
    assert "NMSE" in ours["detail"]


def test_a_declined_scan_is_not_timed_as_ours(command, host):
    done = command(*CPU, "--host", host.bin_dir, "--tokens", 64, "--columns", "host", "--json")
    cell = done.json()["rows"][0]["cells"]["host"]
    assert cell["us"] is None
    assert "declined" in cell["detail"]


def test_stock_is_stock_with_the_backend_in_the_environment(command, host):
    arguments = (*CPU, "--host", host.bin_dir, "--tokens", 100, "--columns", "stock", "--json")
    done = command(*arguments, GGML_BACKEND_PATH=host.backend_environment()["GGML_BACKEND_PATH"])
    assert done.json()["rows"][0]["cells"]["stock"]["us"] > 0


def test_a_missing_host_drops_its_columns(command, no_host):
    done = command(*CPU, "--tokens", 100, "--columns", "stock", "host", "cpu", **no_host)
    assert done.returncode == 0
    assert done.stdout.splitlines()[2].split() == ["shape", "tokens", "cpu"]
    assert "Left out stock, host: " in done.stdout
    command(*CPU, "--columns", "stock", **no_host).assert_error("nothing to time")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--columns", "fused"), "no column 'fused'"),
        (("--mixer", "--columns", "cpu"), "no column 'cpu' for mixer"),
        (("--shapes", "gpt"), "nano-9b"),
        (("--host", "nowhere"), "nowhere"),
    ],
)
def test_wrong_arguments(command, arguments, cause):
    command(*CPU, *arguments).assert_error(cause)


def test_moved_bytes():
    x, dt, B, state = 10 * 4 * 16, 10 * 4, 10 * 2 * 8, 4 * 16 * 8
    assert specs()["scan"].workload(Row("4x16x2x8", {}, 10)).moved_bytes() == 4 * (2 * x + dt + 2 * B + 2 * state)


def test_clock_waits_for_queued_work_and_counts_calls(monkeypatch):
    clock = {"now": 0.0, "queued": 0.0}
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock["now"])
    job = Runnable(
        launch=lambda: clock.update(queued=clock["queued"] + 4e-4),
        synchronize=lambda: clock.update(now=clock["now"] + clock["queued"], queued=0),
        n_call=4,
    )
    assert timing.sample({"job": job}, 3)["job"] == pytest.approx([1e-4] * 3)


@pytest.mark.parametrize("kind", [CuPy, Torch])
def test_nothing_is_collected_during_a_capture(kind):
    framework, collecting = MagicMock(spec=kind, module=MagicMock(), ordinal=0), []
    replay.record(framework, lambda: collecting.append(gc.isenabled()), 1)
    assert (collecting, gc.isenabled()) == ([False], True)
