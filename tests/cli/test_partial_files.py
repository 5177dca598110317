"""No writer leaves its .partial file behind, and none removes that of a writer at work."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ggml_ssd import files
from ggml_ssd.errors import UserError
from ggml_ssd.sweep import store as sweep_store
from ssd_gguf.synth import synthesize

NO_PROCESS = 2**22 + 1  # above Linux's highest process id

# Each writes the file of its first argument.
WRITERS = {
    "synth": "from ggml_ssd.cli import main; main(['synth', 'tiny', '--force', '-o', sys.argv[1]])",
    "tune and sweep": "from ggml_ssd.files import replace; replace(pathlib.Path(sys.argv[1]), b'new')",
}
# The other arguments are signals: the first comes when the partial file is whole, the second as it is removed.
SIGNALLED = """
import os, pathlib, signal, sys
numbers = list(map(int, sys.argv[2:]))
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
def send(event, arguments):
    if numbers and event in ("os.rename", "os.remove") and str(arguments[0]).endswith(".partial"):
        signal.raise_signal(numbers.pop(0))
sys.addaudithook(send)
"""


def _write_in_a_process(writer, path, *signals):
    command = [sys.executable, "-c", SIGNALLED + WRITERS[writer], path, *(str(number.value) for number in signals)]
    return subprocess.run(command).returncode


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGHUP], [signal.SIGTERM, signal.SIGHUP]])
def test_signals_leave_only_the_old_file(writer, signals, tmp_path):
    (path := tmp_path / "out").write_text("old")
    assert _write_in_a_process(writer, path, *signals) == 128 + signals[0]
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


@pytest.mark.parametrize("writer", WRITERS)
def test_the_next_run_removes_what_a_killed_one_left(writer, tmp_path):
    path = tmp_path / "out[1]"
    assert _write_in_a_process(writer, path, signal.SIGKILL) == -signal.SIGKILL
    assert [left.suffix for left in tmp_path.iterdir()] == [".partial"]
    assert _write_in_a_process(writer, path) == 0
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("write", [lambda out: synthesize("tiny", out), lambda out: files.replace(out, b"")])
def test_only_leftovers_of_the_same_file_are_removed(write, tmp_path):
    kept = {f"out.{os.getppid()}.partial", "out.mine.partial", f"other.{NO_PROCESS}.partial"}
    for name in (*kept, f"out.{NO_PROCESS}.partial", f"out.{os.getpid()}.partial"):
        (tmp_path / name).write_text("part")
    write(tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {*kept, "out"}


def test_a_writer_in_another_container_keeps_its_file(tmp_path):
    program = f"""
import os, pathlib, sys
from ssd_gguf.output import staged_file
os.getpid = lambda: {NO_PROCESS}
with staged_file(pathlib.Path(sys.argv[1]), 0, force=True) as staged, staged.open("w") as file:
    print("theirs", file=file, flush=True)
    print("writing", flush=True)
    sys.stdin.read()
"""
    path = tmp_path / "out"
    with subprocess.Popen(
        [sys.executable, "-c", program, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert other.stdout.readline() == b"writing\n"
        synthesize("tiny", path)
    assert other.returncode == 0
    assert path.read_text() == "theirs\n"


@pytest.mark.parametrize(
    ("error", "raised"), [(OSError(28, "No space left on device"), UserError), (SystemExit(143), SystemExit)]
)
def test_a_sweep_that_cannot_be_saved_keeps_its_old_file(error, raised, tmp_path, monkeypatch):
    def fail(_):
        raise error

    sweep = sweep_store.load(Path(__file__).parents[2] / "docs" / "nano-9b-sweep")
    (path := tmp_path / "sweep.json").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        sweep_store.save(sweep, tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"
