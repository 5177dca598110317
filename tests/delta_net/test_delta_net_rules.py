"""Both rules on graphs of one mixer: what they take gives float64's results, and what they leave gives stock's."""

import re
import subprocess
from dataclasses import replace
from functools import partial

import delta_net_graphs as graphs
import numpy as np
import pytest
from host_process import EMULATED, Child
from trained_model import BOTH_ON

from ggml_ssd import library
from ggml_ssd.check.launcher import Launcher
from ggml_ssd.check.runner import Run, run_job
from ggml_ssd.ops.delta_net.bounds import CHUNKED, RECURRENT
from ggml_ssd.ops.delta_net.in_host import Mixing
from ggml_ssd.ops.delta_net.problems import Shape
from ggml_ssd.ops.registry import specs
from ggml_ssd.precision.compare import nmse
from ggml_ssd.spec.jobs import Card

SEEN = "another node, or the caller, reads one of its intermediates"


@pytest.mark.parametrize("op", ["delta-net", "short-delta-net"])
def test_the_cases_of_gpu_check_in_emulation(host, op, measured):
    (job,) = specs()[op].jobs_on(Card("H100", 90))
    launcher = Launcher(600, settings={"GGML_SSD_HOST": str(host.bin_dir), **EMULATED.settings})
    result = run_job(Run("", replace(job, cases=[case for case in job.cases if not case.large])), "cpu", launcher)
    assert (result.problem, [(each.name, each.detail) for each in result.cases if each.status != "passed"]) == ("", [])
    measured(f"{len(result.cases)} cases, NMSE up to {max(each.nmse for each in result.cases):.1e}")


def counts_beside_stock(child, work, change, bound):
    ours, stock, counts = child(graphs.beside_stock, work, change)
    for actual, wanted in zip(ours, stock, strict=True):
        assert nmse(actual, wanted.astype(np.float64)) <= bound
    return counts


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        *(((op, 0, None), SEEN) for op in ("concat", "silu", "scale", "softplus", "sigmoid")),
        (("rms_norm", 2, None), SEEN),
        (("scale", 0, graphs.doubled), "q and k are not given unit length here in a known way"),
        (("rms_norm", 1, graphs.doubled), "q and k are not normalised alike"),
        (("mul", 2, graphs.swapped), "the output is not followed here by a gated norm"),
    ],
    ids=lambda value: f"{value[0]}-{value[1]}" if isinstance(value, tuple) else "",
)
def test_of_another_mixer_only_the_node_is_taken(host, variant, change, reason):
    counts = counts_beside_stock(Child(host, variant, **BOTH_ON), Mixing(Shape(1, 2, 5)), change, CHUNKED)
    short = counts["short_delta_net"]
    assert (short.paths, short.declined, counts["delta_net"].paths) == ({}, {reason: 1}, {"node": 1})


@pytest.mark.parametrize("gather", [0, 1], ids=["histories", "states"])
def test_a_gather_that_another_node_needs_stays_with_the_host(host, variant, gather):
    work = Mixing(Shape(1, 2, 5, 3), ids=(1, 2, 0))
    counts = counts_beside_stock(Child(host, variant, **BOTH_ON), work, ("get_rows", gather, None), RECURRENT)
    assert counts["short_delta_net"].paths == {"recurrent": 1}


def test_crossed_states_wait_in_scratch_where_their_node_lies_over_an_input(host, variant, capfd):
    """This child starts here, so its log is this test's."""
    work, child = Mixing(Shape(1, 2, 5, 3), 2, ids=(1, 2, 0)), Child(host, variant, **BOTH_ON, GGML_SSD_LOG="1")
    counts = counts_beside_stock(child, work, ("add", 0, partial(graphs.in_wide_rows, work.shape)), RECURRENT)
    assert counts["short_delta_net"].paths == {"recurrent": 1}
    assert "crossed states wait in scratch" in capfd.readouterr().err


def test_llama_cpps_own_cases(host, variant, tmp_path, monkeypatch, measured):
    """Under emulation, those of few heads and tokens. Padded heads are not aligned, so they stay with the host."""
    monkeypatch.setenv("GGML_SSD_LIBRARY", variant.settings.get("GGML_SSD_LIBRARY", str(library.library_path())))
    chosen = () if variant.on_gpu else ("-p", r"head_count=[2348],head_size=(64|128),n_seq_tokens=\d\d?,")
    done = subprocess.run(
        [host.tool("test-backend-ops"), "-o", "GATED_DELTA_NET", "-b", "CUDA0" if variant.on_gpu else "CPU", *chosen],
        env=host.backend_environment(tmp_path / "stats") | variant.settings | BOTH_ON,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=600,
    )
    cases = re.findall(r"GATED_DELTA_NET\((.*?)\): .*?(OK|FAIL)\x1b", done.stdout)
    assert ([case for case, verdict in cases if verdict != "OK"], done.returncode) == ([], 0), done.stdout[-2000:]
    n_ours = sum("head_size=128" in case and not re.search("padded_.=1", case) for case, _ in cases)
    assert library.read_stats(tmp_path / "stats")["paths"]["delta_net"]["node"] == n_ours > 0
    measured(f"all {len(cases)} cases passed, and {n_ours} were ours")
