"""Where `ggml-ssd host install` keeps its hosts."""

import os
from pathlib import Path

PYPI_VERSION = "0.3.38"
CONDA_BUILD = 9222


def hosts_dir() -> Path:
    """The folder of installed hosts. A folder in it whose name starts with a dot is unfinished work."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ggml-ssd" / "hosts"


def pypi_dir(*, cuda: bool) -> Path:
    """The place of the llama.cpp that is built from PyPI's llama-cpp-python."""
    return hosts_dir() / f"llama-cpp-python-{PYPI_VERSION}-{'cuda' if cuda else 'cpu'}"


def conda_dir(build: int) -> Path:
    """The place of one of conda-forge's builds."""
    return hosts_dir() / f"conda-forge-{build}"


def installed_dirs() -> list[Path]:
    """The hosts that are installed, the most capable first."""
    candidates = [pypi_dir(cuda=True), pypi_dir(cuda=False), *sorted(hosts_dir().glob("conda-forge-*"), reverse=True)]
    return [path for path in candidates if is_installed(path)]


def is_installed(directory: Path) -> bool:
    """Whether an installation into `directory` ran to its end."""
    return (directory / ".complete").exists()


def mark_installed(directory: Path) -> None:
    """Records that an installation ran to its end."""
    (directory / ".complete").touch()
