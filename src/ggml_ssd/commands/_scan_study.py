"""What the commands that run single scans share."""

import argparse
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ggml_ssd import library
from ggml_ssd.commands import add_host_argument, positive_int
from ggml_ssd.errors import UserError

if TYPE_CHECKING:
    from ggml_ssd.sweep.table import Table


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto", help="auto takes a GPU if any")
    parser.add_argument("--tokens", nargs="+", type=positive_int, metavar="N", help="the lengths to run")
    parser.add_argument("--format", choices=["table", "markdown"], default="table", help="what to print")
    add_host_argument(parser)


def use_one_blas_thread() -> None:
    """Call it before NumPy is imported. The references' products are small, and BLAS's threads spin while they wait:
    that is ten times slower where cores are busy, and disturbs timings."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def choose_device(wanted: str) -> tuple[str, str]:
    """The kind of device, "cuda" or "cpu", and the processor's name."""
    if wanted != "cpu":
        cuda = library.describe()["cuda"]
        if cuda["gpus"]:
            return "cuda", cuda["gpus"][0]["name"]
        if wanted == "cuda":
            raise UserError(f"--device cuda: {cuda['problem'] or 'there is no CUDA device'}")
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return "cpu", model[1] if model else "the CPU"


def parse_sizes(text: str) -> tuple[int, int, int, int]:
    """A model's name, or HEADSxDIMxGROUPSxSTATE."""
    from ggml_ssd.precision.problems import MODELS

    if text.lower() in MODELS:
        return MODELS[text.lower()]
    if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*){3}", text):
        raise UserError(f"{text!r} is no shape: give HEADSxDIMxGROUPSxSTATE, or one of {', '.join(MODELS)}")
    n_head, head_dim, n_group, d_state = map(int, text.split("x"))
    if n_head % n_group:
        raise UserError(f"in the shape {text}, {n_group} groups do not divide {n_head} heads")
    return n_head, head_dim, n_group, d_state


def print_table(table: "Table", style: str) -> None:
    print(table.markdown() if style == "markdown" else table.terminal(), end="")
