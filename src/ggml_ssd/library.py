"""Finds libggml-ssd.so, and reads what it reports."""

import ctypes
import json
import mmap
import os
from pathlib import Path
from typing import Any

from ggml_ssd.errors import UserError, say

LIBRARY_NAME = "libggml-ssd.so"
PRELOAD_NAME = "libggml-ssd-preload.so"

_MOST_STATS_BYTES = 1 << 20
# The objects around each one's counts.
_COUNTER_DEPTHS = {"scratch_bytes": 0, "taken": 1, "uploads": 1, "inputs": 1, "declined": 2, "paths": 2}


def library_path() -> Path:
    """The absolute path of the backend: GGML_SSD_LIBRARY if that is set, or else the installed copy."""
    if override := os.environ.get("GGML_SSD_LIBRARY"):
        if not Path(override).is_file():
            raise UserError(f"GGML_SSD_LIBRARY names {override}, which is not a file")
        return Path(override).absolute()
    if path := _installed(LIBRARY_NAME):
        return path
    raise UserError(f"{LIBRARY_NAME} is not installed: run `pip install .` in the checkout, or set GGML_SSD_LIBRARY")


def preload_path() -> Path:
    """The absolute path of the library that makes every llama.cpp tool read GGML_BACKEND_PATH."""
    beside = library_path().with_name(PRELOAD_NAME)
    if path := beside if beside.is_file() else _installed(PRELOAD_NAME):
        return path
    raise UserError(f"{beside} is missing: it is built with the backend, and belongs beside it")


def _installed(name: str) -> Path | None:
    # An editable install spreads the package over two folders: the source's and the built files'.
    from ggml_ssd import __path__ as package_dirs

    return next(filter(Path.is_file, (Path(directory, "lib", name).absolute() for directory in package_dirs)), None)


def has_cuda_kernels() -> bool:
    """Whether the backend was built with CUDA. Unlike `describe`, this does not wait for the driver to start."""
    with library_path().open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return contents.rfind(b".nv_fatbin\0") >= 0  # the name of the ELF section that holds device code


def _report(function_name: str) -> dict[str, Any]:
    function = ctypes.CDLL(str(library_path()))[function_name]
    function.restype = ctypes.c_char_p
    report: dict[str, Any] = json.loads(function())
    return report


def describe() -> dict[str, Any]:
    """The build, the GPUs, the settings, and the host that has loaded the backend in this process, if one has."""
    return _report("ggml_ssd_describe")


def stats() -> dict[str, Any]:
    """This process's counters: what was taken, on which path, and what was declined."""
    return _report("ggml_ssd_stats")


def read_stats(stats_file: Path) -> dict[str, Any] | None:
    """The counters that another process wrote to its GGML_SSD_STATS. None if it has written none.

    A pipe or a device is not read. A file that is torn, or holds anything else, gives None and a line on stderr.
    """
    try:
        if not (stats_file.is_file() and stats_file.stat().st_size):  # it may have been killed as it began to write
            return None
        with stats_file.open("rb") as file:
            return _checked_counters(json.loads(file.read(_MOST_STATS_BYTES)))
    except (OSError, ValueError, RecursionError) as error:
        say(f"warning: cannot read the counters in {stats_file}: {error}")
        return None


def _checked_counters(counters: object) -> dict[str, Any]:
    if not isinstance(counters, dict):
        raise ValueError("they are not a JSON object")
    for key, depth in _COUNTER_DEPTHS.items():
        if key in counters and not _holds_counts(counters[key], depth):
            raise ValueError(f"{key} does not hold counts")
    json.dumps(counters, allow_nan=False)  # raises for NaN or infinity under any other key
    return counters


def _holds_counts(value: object, depth: int) -> bool:
    if depth:
        return isinstance(value, dict) and all(_holds_counts(inner, depth - 1) for inner in value.values())
    return type(value) is int and 0 <= value < 2**63


def paths_taken(counters: dict[str, Any], rule: str = "scan") -> dict[str, int]:
    """How often `rule` ran on each path, for the paths that ran it. The scans include those inside mixers."""
    return {path: count for path, count in counters.get("paths", {}).get(rule, {}).items() if count}
