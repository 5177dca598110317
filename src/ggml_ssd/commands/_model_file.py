"""What the commands that write a GGUF file share."""

import argparse
import dataclasses
import json
from pathlib import Path

from ggml_ssd.errors import say
from ssd_gguf.writer import Summary


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="the GGUF file to write")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def report(summary: Summary, as_json: bool) -> int:
    for warning in (*summary.warnings, *(f"unlike the checkpoint: {each}" for each in summary.differences)):
        say(f"warning: {warning}")
    print(json.dumps(dataclasses.asdict(summary), indent=2) if as_json else summary)
    return 0
