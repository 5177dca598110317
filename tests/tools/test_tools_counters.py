"""GGML_SSD_STATS as each kind of file, and shared by several processes."""

import fcntl
import json
import os
import subprocess
import sys

import pytest

from ggml_ssd import library

# It attaches, and scans once for each line of its input.
PROGRAM = """
import sys
from ggml_ssd.ggml import Ggml, Graph
from ggml_ssd.hosts import find_host
from ggml_ssd.ops import Shape
from ggml_ssd.ops.mamba2.mixer import add_mixer
from ggml_ssd.ops.mamba2.mixer import draw_mixer
import signal
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
backend = Ggml(find_host()).ours("CPU", 1)
graph = Graph(backend)
add_mixer(graph, draw_mixer(Shape(4, 16, 1, 64, 70)))
graph.allocate()
print(flush=True)
for _ in sys.stdin:
    graph.compute(backend)
    print(flush=True)
"""


@pytest.fixture
def start(host):
    started = []

    def start(path, **options):
        settings = {"GGML_SSD_STATS": str(path), "GGML_SSD_HOST": str(host.bin_dir), "CUDA_VISIBLE_DEVICES": ""}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        started.append(subprocess.Popen([sys.executable, "-c", PROGRAM], env=os.environ | settings, text=True, **pipes))
        assert started[-1].stdout.readline() == "\n"
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def scan(process, count=1):
    process.stdin.write("\n" * count)
    process.stdin.flush()
    for _ in range(count):
        assert process.stdout.readline() == "\n"


def end(process):
    errors = process.communicate(timeout=30)[1]
    assert process.returncode == 0, errors
    return errors


def scans(path):
    return json.loads(path.read_text())["taken"]["scan"]


@pytest.mark.parametrize("name", ["/dev/stderr", "/dev/fd/2", "the log"])
def test_a_log_keeps_its_lines(start, tmp_path, name):
    log = tmp_path / "log"
    log.write_text("an earlier line\n")
    with log.open("a") as stream:
        scan(process := start(log if name == "the log" else name, stderr=stream), 2)
        end(process)
    first, *others = log.read_text().splitlines()
    assert first == "an earlier line"
    assert [json.loads(line)["taken"]["scan"] for line in others if line.startswith("{")] == [2]


COUNTERS = '{"taken": {"scan": 9}, "declined": {}, "paths": {"scan": {"cpu": 9}}, "scratch_bytes": 0}\n'


@pytest.mark.parametrize("text", ["GGUF" * 99, '{"taken": true}', 2 * COUNTERS], ids=["model", "json", "collection"])
def test_a_file_of_another_kind_is_left_as_it_is(start, tmp_path, text):
    (path := tmp_path / "mine").write_text(text)
    scan(process := start(path))
    assert end(process).count("something other than counters") == 1
    assert path.read_text() == text


def test_a_file_that_its_owner_has_locked_holds_nothing_up(start, tmp_path):
    with (path := tmp_path / "mine").open("w") as file:
        print("mine", file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "something other than counters" in end(start(path))


def test_an_earlier_versions_file_is_used_until_it_becomes_another(start, tmp_path):
    (path := tmp_path / "stats").write_text(COUNTERS)
    scan(process := start(path))
    assert scans(path) == 1
    path.write_text("mine")
    scan(process)
    assert "something other than counters" in end(process)
    assert path.read_text() == "mine"


def test_a_killed_run_leaves_no_stale_counts(start, tmp_path):
    scan(first := start(path := tmp_path / "stats"), 3)
    first.kill()
    first.wait()
    assert scans(path) == 3
    start(path).kill()
    assert scans(path) == 0


def test_processes_that_run_together_add_up(start, tmp_path):
    """As in llama-server's router mode, the first computes nothing and ends last."""
    router, *workers = (start(path := tmp_path / "stats") for _ in range(3))
    for worker in workers:
        worker.stdin.write("\n" * 50)
        worker.stdin.flush()
    for worker in workers:
        end(worker)
    scan(late := start(path))
    end(late)
    end(router)
    assert library.read_stats(path)["paths"] == {"mixer": {"cpu": 101}, "scan": {"cpu": 101}}
    assert path.read_text().endswith("}\n")


def test_the_file_keeps_its_length_while_it_changes(start, tmp_path):
    """A reader takes the length first, so a text that grew would be cut off."""
    process, lengths = start(path := tmp_path / "stats"), set()
    with path.open() as handle:
        for count in range(0, 15, 5):
            lengths.add(path.stat().st_size)
            assert json.loads(os.pread(handle.fileno(), 1 << 16, 0))["taken"]["scan"] == count
            scan(process, 5)
    assert len(lengths) == 1


def test_a_deleted_file_comes_back(start, tmp_path):
    scan(process := start(path := tmp_path / "stats"))
    path.unlink()
    scan(process)
    assert scans(path) == 2


def test_a_fifo_with_a_reader(start, tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        scan(process := start(path))
        end(process)
        assert json.loads(reader.read())["taken"]["scan"] == 1


def test_a_fifo_with_no_reader_does_not_hold_up_the_exit(start, tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    assert f"cannot write GGML_SSD_STATS={path}" in end(start(path))


def test_a_closed_pipe_does_not_end_the_host(start):
    reading, writing = os.pipe()
    process = start(f"/dev/fd/{writing}", pass_fds=[writing])
    os.close(reading)
    os.close(writing)
    assert "Broken pipe" in end(process)
