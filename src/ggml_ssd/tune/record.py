"""A card's tuning record, in version 2. ggml/src/runtime/tuning.cpp reads it."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ggml_ssd import files
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import cache
from ggml_ssd.tune.findings import Finding

HEADER = "ggml-ssd-tune 2"
_COMMENT = "# A rule, and the least size at which the backend takes it (0 is never) and perhaps the most; or `wrong`."


def in_file_name(text: str) -> str:
    return re.sub(rb"[^0-9A-Za-z]", b"-", text.encode()).decode()


def file_of(card: str) -> Path:
    """Where the backend looks for a record of version 1."""
    return cache.tuning_dir() / f"{in_file_name(card)}.txt"


def check_writable(path: Path) -> None:
    """To be called before the measurement, so that it is not made in vain."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {path.parent}: {error.strerror}; XDG_CACHE_HOME names another place") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"cannot write {path}; XDG_CACHE_HOME names another place")


def _entries(path: Path) -> dict[str, str]:
    """Each line, by its key. A comment is its own key."""
    header, *lines = (path.exists() and files.read_text(path).splitlines()) or [HEADER]
    if header.rstrip() != HEADER:
        raise UserError(f'{path} does not start with "{HEADER}", so it is left as it is: move it away')
    lines = [_COMMENT, *filter(None, map(str.strip, lines))]
    return {line if line.startswith("#") else line.split()[0]: line for line in lines}


def wrong_rules(path: Path) -> set[str]:
    return {key for key, line in _entries(path).items() if line.split()[1:] == ["wrong"]}


def update(path: Path, findings: Sequence[Finding], retried: Collection[str] = ()) -> None:
    """What was not measured again is kept, as is what another process stores meanwhile.

    A wrong rule stays so unless it is in `retried`, the rules that were wrong before `findings` were measured.
    """
    with cache.locked(path.with_name(".records.lock"), "ggml-ssd: waiting for another process that is storing"):
        entries, still_wrong = _entries(path), wrong_rules(path) - set(retried)
        for each in findings:
            if each.least is not None and each.rule not in still_wrong:
                entries.pop(each.rule, None)
                entries[each.key] = f"{each.key} {each.least}" + (f" {each.most}" if each.most else "")
        entries |= {each.rule: f"{each.rule} wrong" for each in findings if each.is_wrong}
        files.replace(path.resolve(), "".join(f"{line}\n" for line in (HEADER, *entries.values())).encode())
