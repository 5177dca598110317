"""The subcommands of `ggml-ssd`, one a module.

A command has a docstring, whose first line is its summary, `add_arguments(parser)` and `run(args) -> exit status`.
Every command is imported at start-up, so heavy imports go inside `run`. Modules named with a leading underscore are
not commands.
"""

import argparse
import json
from pathlib import Path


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


def print_json(value: object) -> None:
    """Prints the result of a command run with `--json`."""
    print(json.dumps(value, indent=2, allow_nan=False))
