"""Where `ggml-ssd host install` keeps its hosts."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

PYPI_VERSION = "0.3.38"
CONDA_BUILD = 9222

_COMPLETE = ".complete"


def root() -> Path:
    """The user's cache folder for ggml-ssd."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "ggml-ssd"


def hosts_dir() -> Path:
    """The folder of installed hosts."""
    return root() / "hosts"


def tuning_dir() -> Path:
    """The folder of tuning records. The backend looks for it by the variables alone, even where HOME is unset."""
    return Path(os.environ.get("XDG_CACHE_HOME") or f"{os.environ.get('HOME', '')}/.cache", "ggml-ssd", "tune")


def pypi_dir(*, cuda: bool) -> Path:
    """The place of the llama.cpp that is built from PyPI's llama-cpp-python."""
    return hosts_dir() / f"llama-cpp-python-{PYPI_VERSION}-{'cuda' if cuda else 'cpu'}"


def conda_dir(build: int) -> Path:
    """The place of one of conda-forge's builds."""
    return hosts_dir() / f"conda-forge-{build}"


def installed_dirs() -> list[Path]:
    """The hosts that are installed, the most capable first."""
    conda_dirs = sorted(hosts_dir().glob("conda-forge-*"), key=lambda path: (len(path.name), path.name), reverse=True)
    candidates = [pypi_dir(cuda=True), pypi_dir(cuda=False), *conda_dirs]
    return [path for path in candidates if is_installed(path)]


def is_installed(directory: Path) -> bool:
    """Whether an installation into `directory` ran to its end."""
    return (directory / _COMPLETE).exists()


@contextmanager
def locked(path: Path, if_waiting: str) -> Iterator[None]:
    """One process at a time is in the block. One that must wait says so on stderr."""
    import filelock  # it is slow to load, and every command imports this module

    lock = filelock.FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        print(if_waiting, file=sys.stderr)
        held = lock.acquire()
    with held:
        yield


def install(directory: Path, fill: Callable[[Path], None], *, force: bool) -> None:
    """Has `fill` create `directory`, unless it is installed. If that fails, whatever was there before is kept.

    The work is done in place, because a conda prefix cannot be moved.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    lock = directory.with_name(f".{directory.name}.lock")
    with locked(lock, f"waiting for another installation of {directory.name}"):
        previous = directory.with_name(f".{directory.name}.previous")
        _settle(directory, previous)  # after an installation that was killed
        if is_installed(directory):
            if not force:
                return
            directory.rename(previous)
        try:
            fill(directory)
            (directory / _COMPLETE).touch()
        finally:
            _settle(directory, previous)


def _settle(directory: Path, previous: Path) -> None:
    """Keeps the newer of the two that is complete, as `directory`."""
    if not is_installed(directory):
        shutil.rmtree(directory, ignore_errors=True)
        if is_installed(previous):
            previous.rename(directory)
    shutil.rmtree(previous, ignore_errors=True)
