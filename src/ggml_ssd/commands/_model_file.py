"""What the commands that write a GGUF file share."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path

from ggml_ssd.errors import UserError
from ggml_ssd.signals import exit_on_termination
from ssd_gguf.errors import ModelError
from ssd_gguf.writer import Summary


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="the GGUF file to write")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def write_and_report(write: Callable[[], Summary], as_json: bool) -> int:
    try:
        with exit_on_termination():
            summary = write()
    except ModelError as error:
        raise UserError(str(error)) from error
    for warning in (*summary.warnings, *(f"unlike the checkpoint: {each}" for each in summary.differences)):
        print(f"ggml-ssd: warning: {warning}", file=sys.stderr)
    print(json.dumps(dataclasses.asdict(summary), indent=2) if as_json else summary)
    return 0
