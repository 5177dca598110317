"""The machine's GPUs, as the driver's own tool reports them: this works with a CPU-only build of the backend too."""

import re
import shutil

from ggml_ssd import library
from ggml_ssd.errors import say
from ggml_ssd.hosts.host import run_captured

CPU_ONLY_WARNING = (
    "this machine has a GPU, but the backend was built for the CPU alone: put nvcc on PATH and install ggml-ssd again"
)


def _query(field: str) -> str:
    """A line for each GPU."""
    if not (program := shutil.which("nvidia-smi")):
        return ""
    return run_captured([program, f"--query-gpu={field}", "--format=csv,noheader"]).stdout


def compute_capabilities() -> list[int]:
    """One number a GPU, 90 for 9.0. Empty with no driver or no GPU."""
    return [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", _query("compute_cap"), re.MULTILINE)]


def names() -> list[str]:
    return re.findall(r"^(.+), \d+\.\d$", _query("name,compute_cap"), re.MULTILINE)  # an error has no such end


def used_mebibytes() -> list[int]:
    """Of each GPU's memory, by all processes. One with unified memory reports none."""
    return [int(used) for used in re.findall(r"^(\d+) MiB$", _query("memory.used"), re.MULTILINE)]


def backend_misses_gpu() -> bool:
    """Whether there is a GPU that the backend was built without kernels for."""
    return not library.has_cuda_kernels() and bool(compute_capabilities())


def warn_if_backend_misses_gpu() -> None:
    """Says so on stderr, since the host would otherwise just run as stock."""
    if backend_misses_gpu():
        say(CPU_ONLY_WARNING)
