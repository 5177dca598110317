"""Loads the backend into a host's libraries and asks what it found.

That happens in a child process, which runs this module: the host's libraries cannot be unloaded, and may crash.
"""

import ctypes
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from ggml_ssd import library
from ggml_ssd.errors import UserError
from ggml_ssd.hosts.host import BASE_LIBRARY, STATIC_REMEDY, Host, describe_exit, run_captured


def probe(host: Host) -> dict[str, Any]:
    """What `library.describe` says inside `host`, and under "messages" the lines that the backend printed there."""
    if not (ggml := host.library("libggml.so")):
        raise UserError(
            f"the llama.cpp in {host.bin_dir} has no libggml.so, so it is a static build and cannot take a backend: "
            f"{STATIC_REMEDY}"
        )
    environment = host.environment() | {
        "GGML_SSD_LIBRARY": str(library.library_path()),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    for name in ("GGML_SSD_STATS", "GGML_SSD_LOG", "GGML_BACKEND_PATH"):
        environment.pop(name, None)
    child = run_captured([sys.executable, "-m", __name__, ggml, host.bin_dir], environment)
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or describe_exit(child.returncode)
        raise UserError(f"the libraries in {host.lib_dir} do not load: {reason}")
    description: dict[str, Any] = json.loads(child.stdout.splitlines()[-1])
    return description | {"messages": re.findall(r"^ggml-ssd: (.*)", child.stderr, re.MULTILINE)}


def attach_problem(description: dict[str, Any]) -> str | None:
    """Why the backend did not attach, given a result of `probe`. None if it did."""
    if description["host"]["attached"]:
        return None
    if not description["settings"]["enabled"]:
        return "GGML_SSD=0 turns the backend off"
    return description["host"]["problem"] or "the host did not load the backend"


def has_attached_gpu(description: dict[str, Any]) -> bool:
    return any(each["name"].startswith("CUDA") and not each["problem"] for each in description["host"]["devices"])


def probe_attached(host: Host) -> dict[str, Any]:
    """`probe`, for callers whose figures would mean nothing without the backend."""
    description = probe(host)
    if problem := attach_problem(description):
        raise UserError(f"the backend does not attach to the llama.cpp in {host.bin_dir}: {problem}")
    return description


def load_backend(ggml: ctypes.CDLL) -> bool:
    """Has the ggml behind this handle load the backend, and returns whether it attached."""
    load = ggml["ggml_backend_load"]
    load.restype = ctypes.c_void_p
    return load(os.fsencode(library.library_path())) is not None


def _main(ggml_path: Path, bin_dir: Path) -> None:
    ctypes.CDLL(str(min(ggml_path.parent.glob(f"{BASE_LIBRARY}*"))))  # libggml may have no run path to it
    ggml = ctypes.CDLL(str(ggml_path))
    ggml.ggml_backend_load_all_from_path(os.fsencode(bin_dir))  # where the CPU and CUDA backends are plug-ins
    if not ggml.ggml_backend_dev_count():
        ggml.ggml_backend_load_all()  # the plug-ins' folder is compiled in
    ctypes.CDLL(str(library.library_path()))  # keeps the reason in memory if ggml refuses and closes the backend
    load_backend(ggml)
    print(json.dumps(library.describe()))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]))
