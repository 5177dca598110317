"""The options that the commands which time or study one op share."""

import argparse
import re
from pathlib import Path

from ggml_ssd import library
from ggml_ssd.console import add_host_argument, positive_int
from ggml_ssd.errors import UserError
from ggml_ssd.sweep.table import Table


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto", help="auto takes a GPU if any")
    parser.add_argument("--tokens", nargs="+", type=positive_int, metavar="N", help="the lengths to run")
    parser.add_argument("--format", choices=["table", "markdown"], default="table", help="what to print")
    add_host_argument(parser)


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


def print_table(table: Table, style: str) -> None:
    print(table.markdown() if style == "markdown" else table.terminal(), end="")
