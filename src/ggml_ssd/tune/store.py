"""The folder of tuning records."""

import os
import re
from pathlib import Path

from ggml_ssd.errors import UserError
from ggml_ssd.hosts.cache import tuning_dir


def in_file_name(text: str) -> str:
    return re.sub(rb"[^0-9A-Za-z]", b"-", text.encode()).decode()


def file_of(card: str) -> Path:
    """Where the backend looks for a record of version 1."""
    return tuning_dir() / f"{in_file_name(card)}.txt"


def check_writable(path: Path) -> None:
    """To be called before the measurement, so that it is not made in vain."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {path.parent}: {error.strerror}; XDG_CACHE_HOME names another place") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"cannot write {path}; XDG_CACHE_HOME names another place")
