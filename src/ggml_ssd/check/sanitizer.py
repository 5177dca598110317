"""Finds compute-sanitizer, starts a program under it, and reads its verdict."""

import os
import re
import shutil
from pathlib import Path

from ggml_ssd.errors import UserError

TOOLS = ("memcheck", "racecheck", "synccheck")
DEFAULT_TOOLS = TOOLS[:2]
_OUR_KERNELS = "kns=_ZN3ssd"  # the namespace ssd, mangled
# racecheck takes correct forms in these for races; docs/internals/testing.md lists them. The last stands for the latent
# heads of 512 and 576.
_BEYOND_RACECHECK = "regex=few_kernel|few_grouped_kernel|matvec_kernel|prefill_kernelILi5"
_SUPPRESSIONS = Path(__file__).with_name("suppressions.xml")


def find() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if path := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit):
        return path
    raise UserError("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")


def prefix(tool: str, uses_cublas: bool) -> list[str]:
    """What goes before the program."""
    command = [find(), "--tool", tool, "--error-exitcode", "9", "--print-limit", "3", "--show-backtrace", "no"]
    command += ["--suppressions", str(_SUPPRESSIONS)]
    # memcheck also checks the pointers that cuBLAS is given. And CUDA 13.0's racecheck fails in any program where it
    # has to pass over cuBLAS's kernels.
    if tool == "memcheck" or uses_cublas:
        return command
    excluded = ["--kernel-name-exclude", _BEYOND_RACECHECK] if tool == "racecheck" else []
    return [*command, "--kernel-name", _OUR_KERNELS, *excluded]


def is_clean(log: str) -> bool:
    """racecheck's warnings do not change the exit status, so the summary has the last word."""
    return set(re.findall(r"SUMMARY: (\d+) (?:error|hazard)", log)) == {"0"}
