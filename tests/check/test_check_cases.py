"""The ops' cases for tools/gpu-check, as far as they run with no GPU: on the CPU, and on the emulated library."""

import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import toy_cases
from host_process import EMULATED

from ggml_ssd.check.launcher import Launcher
from ggml_ssd.check.runner import Run, run_job
from ggml_ssd.check.timings import run_timing
from ggml_ssd.check.worker import run_case
from ggml_ssd.interop.device import SHARED_KIB
from ggml_ssd.ops import Device, Shape, plan
from ggml_ssd.ops.mamba2.hard_inputs import HARD_INPUTS
from ggml_ssd.ops.registry import SPECS, specs
from ggml_ssd.spec.jobs import Card, Case
from ggml_ssd.spec.place import Place
from ggml_ssd.weight_types import WEIGHT_TYPES

TOOL = Path(__file__).parents[2] / "tools/gpu-check"
H100 = Card("H100", 90)


def jobs_of(op, in_host):
    return [job for job in specs()[op].jobs_on(H100) if job.in_host == in_host]


def faults(results):
    assert results
    return [f"{each.name}: {each.detail}" for each in results if each.status != "passed"]


def on_cpu(host, job, **settings):
    launcher = Launcher(600, settings={"GGML_SSD_HOST": str(host.bin_dir), "CUDA_VISIBLE_DEVICES": "", **settings})
    return run_job(Run("", job), "cpu", launcher)


def gpu_check(host, tmp_path, *arguments, **environment):
    command = [sys.executable, TOOL, "--host", host.bin_dir, "-o", tmp_path / "out.json", *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (tmp_path / "out.json").exists(), done.stderr
    return done, json.loads((tmp_path / "out.json").read_text())


@pytest.mark.parametrize("op", SPECS)
def test_every_op_has_every_stage(op):
    spec = specs()[op]
    jobs, sanitized = spec.jobs_on(H100), spec.jobs_on(H100, sanitized=True)
    assert any(job.in_host for job in jobs)
    assert sanitized
    assert spec.example
    for job in pickle.loads(pickle.dumps([*jobs, *sanitized])):
        assert len({case.name for case in job.cases}) == len(job.cases)
        assert not all(case.large for case in job.cases)


def test_every_hard_input_runs_on_every_path():
    names = {case.name for job in jobs_of("scan", in_host=False) for case in job.cases}
    variants = [f"{path} {precision}" for path in ("fused", "fused-mma", "gemm") for precision in ("fast", "strict")]
    assert {f"{name}, {variant}" for name in HARD_INPUTS for variant in variants} <= names


@pytest.mark.parametrize(("capability", "kib"), SHARED_KIB.items())
def test_the_scans_cases_suit_the_paths_that_they_force(capability, kib):
    card, device = Card("", capability), Device(capability, 132, kib << 10)
    cases = [case for job in specs()["scan"].jobs_on(card, sanitized=True) for case in job.cases]
    assert cases
    for source, variant, _ in (case.run.args for case in cases):
        chosen = plan(Shape(*source.func.__self__.sizes), device, path=variant.path, precision=variant.precision)
        assert chosen.path == variant.counted_as
    assert bool(specs()["mixer"].jobs_on(card)) == (capability > 75)


@pytest.mark.parametrize(("capability", "left_out"), [(90, set()), (80, {"f32"}), (86, {"f32", "bf16"})])
def test_experts_are_checked_in_the_types_that_fit_shared_memory(capability, left_out):
    def types_on(card):
        jobs = [job for job in specs()["experts"].jobs_on(card) if not job.name.endswith("blocks")]
        return {case.run.args[-1].sample.kind.name for job in jobs for case in job.cases}

    assert types_on(H100) - types_on(Card("", capability)) == left_out


def test_every_type_of_weights_is_sanitized_on_each_of_its_paths():
    jobs = specs()["projection"].jobs_on(H100, sanitized=True)
    found = {(job.settings["GGML_SSD_PROJECTION"], case.name.split()[0]) for job in jobs for case in job.cases}
    assert found == {(path, kind.name) for kind in WEIGHT_TYPES for path in kind.paths if path != "fp8-scalar"}


@pytest.mark.parametrize(("capability", "paths"), [(75, ["cublas"]), (89, ["cublas", "fp8-mma", "mma", "int8"])])
def test_a_card_gets_only_the_paths_that_it_has(capability, paths):
    assert [job.name.split()[1] for job in specs()["projection"].jobs_on(Card("", capability))] == paths


@pytest.mark.parametrize("op", ["attention", "indexer"])
def test_the_c_api_in_emulation(emulated_target, op):
    place = Place("cuda")
    place.framework = emulated_target.framework
    (job,) = jobs_of(op, in_host=False)
    cases = [case for case in job.cases if not case.large][:: 7 if op == "attention" else 5]
    assert faults([run_case(case, place) for case in cases]) == []


@pytest.mark.parametrize(
    "op", ["attention", "prefill-attention", "indexer", "short-mixer", "router", "skinny", "skinny-experts", "sampler"]
)
def test_the_host_in_emulation(host, op):
    jobs = [job for job in jobs_of(op, in_host=True) if not job.name.endswith("blocks")]  # those have their own tests
    results = [on_cpu(host, job, **EMULATED.settings) for job in jobs]
    assert {(result.problem, *faults(result.cases)) for result in results} == {("",)}


def test_experts_of_few_tokens_on_an_emulated_consumer_card(host):
    (job,) = (job for job in jobs_of("skinny-experts", in_host=True) if job.name.endswith("few"))
    cases = [
        case for case in job.cases if case.name.startswith(("q6_K", "mxfp4", "rows", "a down", "merged gate with"))
    ]
    result = on_cpu(host, replace(job, cases=cases), EMULATE_CONSUMER_CARD="1", **EMULATED.settings)
    assert (result.problem, faults(result.cases)) == ("", [])


def test_products_of_few_tokens_on_an_emulated_consumer_card(host):
    (job,) = specs()["skinny"].jobs_on(Card("RTX 4090", 89))
    result = on_cpu(host, job, EMULATE_CONSUMER_CARD="1", **EMULATED.settings)
    assert (result.problem, faults(result.cases)) == ("", [])


@pytest.mark.parametrize(
    ("op", "sizes", "label"),
    [
        ("attention", "--shapes 8x2x1 --tokens 256", "8x2x1, 256 keys"),
        ("prefill-attention", "--shapes 4x2x32x64 --tokens 256", "4x2x32x64, 256 keys"),
        ("indexer", "--shapes 200x1 --tokens 65", "200x1, 65 queries"),
        ("short-mixer", "--shapes 4x64x2x64 --batch 2", "4x64x2x64, batch 2, 1 tokens"),
        ("delta-net", "--shapes 1x2 --tokens 65", "1x2, 65 tokens"),
        ("short-delta-net", "--shapes 1x2 --tokens 1 --batch 2", "1x2, batch 2, 1 tokens"),
        ("router", "--shapes 8x2x64 --tokens 2", "8x2x64, 2 tokens"),
        ("sampler", "--shapes 300x8 --tokens 2", "300x8, 2 sequences"),
        ("skinny", "--types q4_K --shapes 32x256 --tokens 2", "32x256, type q4_K, 2 tokens"),
        ("skinny-experts", "--shapes 4x2x64x32 --tokens 2", "4x2x64x32, type q5_0, routing even, 2 tokens"),
        ("projection", "--types q4_K --shapes 64x256 --tokens 16", "64x256, type q4_K, 16 tokens"),
    ],
)
def test_the_timings_in_emulation(host, op, sizes, label):
    """Later flags override the op's own."""
    spec = specs()[op]
    spec.cpu_example = f"{spec.example} {sizes} --samples 1 --threads 1"
    launcher = Launcher(600, settings={"GGML_SSD_HOST": str(host.bin_dir), **EMULATED.settings})
    result = run_timing(spec, "cpu", launcher)
    assert (result.problems, [row.case for row in result.rows]) == ([], [label])


def test_a_product_that_stock_made_does_not_pass(host):
    job = jobs_of("projection", in_host=True)[0]
    (case,) = on_cpu(host, replace(job, cases=job.cases[:1])).cases
    assert (case.status, case.detail) == ("failed", "the rule projection took nothing, not 1 on wgmma")


def test_the_projections_references_are_what_stock_computes(host):
    job = specs()["projection"].jobs_on(H100, sanitized=True)[-1]
    cases = [Case(case.name, partial(toy_cases.on_stock, case.run)) for case in job.cases]
    result = on_cpu(host, replace(job, cases=cases))
    assert (result.problem, faults(result.cases)) == ("", [])


def test_the_tool_on_the_cpu(host, tmp_path):
    done, document = gpu_check(
        host, tmp_path, "--device", "cpu", "--processes", "2", "--budget", "1200", "--timeout", "600"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    stages = {(result["op"], result["stage"], result["status"]) for result in document["checks"]}
    assert stages == {("scan", "api", "passed"), ("scan", "host", "passed"), ("mixer", "host", "passed")}
    assert all(len(case["digest"]) == 16 for result in document["checks"] for case in result["cases"])
    assert [(timing["op"], len(timing["rows"])) for timing in document["timings"]] == [("scan", 1), ("mixer", 1)]


def test_a_wrong_kernel_fails(host, faulty_library):
    job = specs()["scan"].jobs_on(Card("the CPU", 0))[-1]
    result = on_cpu(
        host, replace(job, cases=job.cases[:1]), GGML_SSD_LIBRARY=str(faulty_library), GGML_SSD_FAULT="kernel"
    )
    assert (result.status, "NMSE" in result.cases[0].detail) == ("failed", True)


def test_a_digest_repeats_and_shows_other_bits(host):
    """The CPU's scan and stock's agree closely, but not bit for bit."""
    job = specs()["scan"].jobs_on(Card("the CPU", 0))[-1]
    ours = job.cases[:2]
    stock = Case("stock", partial(toy_cases.on_stock, ours[0].run))
    first, again = (on_cpu(host, replace(job, cases=cases)).cases for cases in (ours, [*ours, stock]))
    assert faults([*first, *again]) == []
    assert [case.digest for case in first] == [case.digest for case in again[:2]]
    assert len({case.digest for case in again}) == 3


def test_it_needs_a_gpu(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, TOOL], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("gpu-check: --device cuda: ")) == (1, True)
