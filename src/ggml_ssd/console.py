"""The arguments and the output that commands and tools share."""

import argparse
import json
import re
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ggml_ssd.errors import UserError, require
from ggml_ssd.signals import exit_on_termination


def add_host_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--host`, whose value is for `ggml_ssd.hosts.find_host`."""
    parser.add_argument(
        "--host",
        type=Path,
        metavar="DIR",
        help="the llama.cpp to use (default: GGML_SSD_HOST, then PATH, then the one from `ggml-ssd host install`)",
    )


def positive_int(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def parse_shape(text: str, form: str, models: Mapping[str, Sequence[int]]) -> Sequence[int]:
    """The sizes of a model's name, or of a text whose form is like HEADSxQUERIES[xSEQUENCES]."""
    counts = f"{form.partition('[')[0].count('x')},{form.count('x')}"
    is_valid = text.lower() in models or re.fullmatch(rf"[1-9][0-9]{{0,9}}(x[1-9][0-9]{{0,9}}){{{counts}}}", text)
    require(is_valid, f"{text!r} is no shape: give {form}" + f", or one of {', '.join(models)}" * bool(models))
    return models.get(text.lower()) or list(map(int, text.split("x")))


def run_tool(name: str, work: Callable[[], int]) -> int:
    """Reports an error in one line. SIGTERM unwinds as Ctrl-C does, so that no job outlives the tool."""
    try:
        with exit_on_termination():
            return work()
    except (UserError, OSError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def print_json(value: object) -> None:
    """Prints the result of a command run with `--json`."""
    print(json.dumps(value, indent=2, allow_nan=False))
