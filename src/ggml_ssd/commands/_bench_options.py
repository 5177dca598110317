"""The checks and defaults that every subject of `ggml-ssd bench` shares."""

import argparse
import os
from collections.abc import Mapping, Sequence

from ggml_ssd.errors import UserError


def check_columns(wanted: Sequence[str] | None, known: Sequence[str], place: str) -> None:
    if unknown := [name for name in wanted or () if name not in known]:
        raise UserError(f"there is no column {unknown[0]!r} {place}: choose from {', '.join(known)}")


def count_threads(args: argparse.Namespace) -> int:
    return int(args.threads or len(os.sched_getaffinity(0)))


def nothing_to_time(dropped: Mapping[str, str]) -> UserError:
    """For when every column was dropped, each with its reason."""
    return UserError(f"nothing to time: {'; '.join(dict.fromkeys(dropped.values()))}")
