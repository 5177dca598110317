"""Repeatability, threads, streams and CUDA graphs."""

import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scan_harness import Call, Runner, assert_same_bits, exact, small, usual

from ggml_ssd.ops.mamba2.problems import draw


def new_stream(runner):
    return contextlib.nullcontext() if runner.path == "cpu" else runner.memory.cupy.cuda.Stream(non_blocking=True)


def test_repeats_bit_for_bit_whatever_the_scratch_held(runner):
    problem = draw(usual(700, n_head=32, n_snapshot=2))
    first = runner.run(problem)
    for fill in (0x00, 0x7B, 0xFF):
        assert_same_bits(runner.run(problem, scratch_fill=fill), first)


@pytest.mark.parametrize("n_thread", [1, 3, 7, 40])
def test_cpu_result_does_not_depend_on_the_thread_count(n_thread):
    runner, problem = Runner("cpu", "fast"), draw(usual(n_snapshot=2), lengths=(100, 2, 45))
    assert_same_bits(runner.check(problem, n_thread=n_thread), runner.run(problem, n_thread=2))


def test_callers_on_several_threads(runner):
    problems = [draw(small(130 + 50 * index, d_state=(64, 128)[index % 2]), seed=index) for index in range(4)]

    def work(problem):
        with new_stream(runner):
            call = Call(runner, problem)
            for _ in range(20):
                call.launch()
            return call.results()

    with ThreadPoolExecutor(len(problems)) as pool:
        for problem, outputs in zip(problems, list(pool.map(work, problems)), strict=True):
            runner.compare(outputs, exact(problem))


def test_runs_on_the_current_stream(gpu_runner):
    """The inputs arrive on the stream after a pause. A kernel on any other stream would find zeros."""
    problem = draw(small(300))
    with new_stream(gpu_runner) as stream:
        call = Call(gpu_runner, problem).launch()
        copies = {name: gpu_runner.memory.allocate(each.buffer.size) for name, each in call.inputs.items()}
        for name, each in call.inputs.items():
            copies[name].data.copy_from_device_async(each.buffer.data, each.buffer.size, stream)
            each.buffer.data.memset_async(0, each.buffer.size, stream)
        for each in call.outputs.values():
            each.store()
        stream.synchronize()
        stream.launch_host_func(time.sleep, 0.05)
        for name, each in call.inputs.items():
            each.buffer.data.copy_from_device_async(copies[name].data, each.buffer.size, stream)
        call.launch()
        stream.synchronize()
        gpu_runner.compare(call.results(), exact(problem))


@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_graph_replays_on_new_inputs(gpu_runner, ragged):
    """Lengths and ids are read when the graph runs, not when it is captured."""
    shape = small(150, n_seq=2, n_snapshot=2)
    captured = draw(shape, ids=(0, 1), lengths=(150, 150) if ragged else None)
    later = draw(shape, seed=1, ids=(1, 1), lengths=(29, 271) if ragged else None)
    with new_stream(gpu_runner) as stream:
        call = Call(gpu_runner, captured)
        stream.synchronize()
        stream.begin_capture()
        try:
            call.launch()
        finally:
            graph = stream.end_capture()
        assert np.isnan(call.results().y).all(), "the scan ran during the capture"
        for problem in (captured, later, replace(later, state=captured.state)):
            for name, each in call.inputs.items():
                each.store(getattr(problem, name))
            call.problem = problem
            graph.launch(stream)
            gpu_runner.compare(call.results(), exact(problem))


@pytest.mark.parametrize("later", ["threading.Thread(target=work).start()", "atexit.register(work)"])
def test_a_scan_after_the_main_thread_has_ended(later):
    program = f"""
import atexit, threading
from ggml_ssd.ops import Shape, scan
from ggml_ssd.ops.mamba2.problems import draw
arguments = draw(Shape(4, 16, 1, 16, 70)).arguments()
wanted = scan(**arguments, n_thread=1).y
def work():
    if threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()
    print((scan(**arguments, n_thread=3).y == wanted).all())
{later}
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


def test_a_process_that_gets_no_more_threads(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    Runner("cpu", "fast").check(draw(small(70)), n_thread=3)
