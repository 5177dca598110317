"""Has `ggml-ssd tune --once` run before a first command. It imports nothing heavy, as every `run` comes here."""

import contextlib
import hashlib
import os
import subprocess
import sys
from pathlib import Path

from ggml_ssd import library
from ggml_ssd.errors import say
from ggml_ssd.hosts import Host, cache, gpus
from ggml_ssd.signals import exit_on_termination

TUNE_ONCE = (sys.executable, "-m", "ggml_ssd", "tune", "--once")


def _stamp(host: Host) -> Path | None:
    """A file that stands for these cards and libraries. Asking CUDA which records they have would take seconds."""
    ggml = host.library("libggml.so")
    if not (ggml and library.has_cuda_kernels() and (cards := gpus.names())):
        return None
    files = [(str(path), path.stat().st_mtime_ns) for path in (ggml, library.library_path())]
    digest = hashlib.sha256(ascii((cards, os.environ.get("CUDA_VISIBLE_DEVICES"), files)).encode())
    return cache.tuning_dir() / f".tried-{digest.hexdigest()[:16]}"


def _tune(host: Host, stamp: Path) -> None:
    stamp.parent.mkdir(parents=True, exist_ok=True)
    waiting = "ggml-ssd: waiting for another process that is tuning; Ctrl-C goes on without"
    with exit_on_termination(), cache.locked(stamp.with_name(".lock"), waiting):
        if stamp.exists():
            return
        command = [*TUNE_ONCE, "--host", str(host.bin_dir)]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True) as child:
            try:
                child.wait()
            finally:
                child.terminate()
        stamp.touch()  # after a failure too, which would only be repeated


def tune_if_new(host: Host) -> None:
    """Whatever happens, the command can follow."""
    if os.environ.get("GGML_SSD_TUNE") == "0" or os.environ.get("GGML_SSD") == "0":
        return
    try:
        with contextlib.suppress(KeyboardInterrupt):
            if (stamp := _stamp(host)) and not stamp.exists():
                _tune(host, stamp)
    except OSError as error:
        say(f"cannot tune, as {error.filename}: {error.strerror}; --no-tune skips it")
