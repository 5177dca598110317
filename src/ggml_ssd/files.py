"""Reading a user's text, and writing a result at no cost to any file of the user's."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ggml_ssd.errors import UserError
from ggml_ssd.signals import exit_on_termination
from ssd_gguf.staging import replacing

_MOST_JSON_BYTES = 1 << 26  # not all of a model, if one was named by mistake


def read_text(path: Path) -> str:
    """UTF-8, without any byte order mark, and with plain line ends."""
    problem = UserError(f"{path} is not UTF-8 text: if it is UTF-16 or in another encoding, save it as UTF-8")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise problem from None
    if "\0" in text:
        raise problem
    return text


def read_json(path: Path) -> Any:
    """Raises ValueError if it is not JSON."""
    with path.open("rb") as file:
        try:
            return json.loads(file.read(_MOST_JSON_BYTES))
        except RecursionError as error:
            raise ValueError(str(error)) from None


def check_own_json(path: Path, is_own: Callable[[dict[str, Any]], bool]) -> None:
    """Refuses an output file that holds anything but an earlier result of the same kind."""
    if path.is_block_device() or (path.is_file() and path.stat().st_size):
        try:
            document = read_json(path)
        except ValueError:
            document = None
        if not (isinstance(document, dict) and is_own(document)):
            raise UserError(f"{path} holds something else than this tool's results: name another file")


def replace(path: Path, contents: bytes) -> None:
    """A reader finds the old file or the new one, whole, and with the same permissions."""
    try:
        with exit_on_termination(), replacing(path) as staged, staged.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
