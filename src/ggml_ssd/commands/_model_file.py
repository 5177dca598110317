"""What the commands that write a GGUF file share."""

import argparse
import dataclasses
import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ggml_ssd.errors import UserError
from ssd_gguf.errors import ModelError

if TYPE_CHECKING:
    from ssd_gguf.writer import Summary


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="the GGUF file to write")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def write_and_report(write: "Callable[[], Summary]", as_json: bool) -> int:
    # These signals' default action would leave the partial file behind; an exception removes it.
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        summary = write()
    except ModelError as error:
        raise UserError(str(error)) from error
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
    for warning in summary.warnings:
        print(f"ggml-ssd: warning: {warning}", file=sys.stderr)
    print(json.dumps(dataclasses.asdict(summary), indent=2) if as_json else summary)
    return 0
