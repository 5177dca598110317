"""A card's tuning record, in version 3. ggml/src/runtime/tuning_file.cpp reads it."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ggml_ssd import files
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import cache
from ggml_ssd.tune.findings import Finding

HEADER = "ggml-ssd-tune 3"
_COMMENT = "# A rule and its runs of sizes: the least (0 is never), perhaps the most, perhaps an engine; or `wrong`."
_COMMENT_OF_VERSION_2 = (
    "# A rule, and the least size at which the backend takes it (0 is never) and perhaps the most; or `wrong`."
)


def in_file_name(text: str) -> str:
    return re.sub(rb"[^0-9A-Za-z]", b"-", text.encode()).decode()


def check_updatable(path: Path) -> None:
    """To be called before the measurement, so that it is not made in vain."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {path.parent}: {error.strerror}; XDG_CACHE_HOME names another place") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"cannot write {path}; XDG_CACHE_HOME names another place")
    _entries(path)


def _entries(path: Path) -> dict[str, str]:
    """Each line, by its key. A comment is its own key. A line of version 2 means the same in version 3."""
    header, *lines = (path.exists() and files.read_text(path).splitlines()) or [HEADER]
    if header.split() not in (HEADER.split(), ["ggml-ssd-tune", "2"]):
        raise UserError(f'{path} does not start with "{HEADER}", so it is left as it is: move it away')
    lines = [_COMMENT, *(line for line in map(str.strip, lines) if line and line != _COMMENT_OF_VERSION_2)]
    return {line if line.startswith("#") else line.split()[0]: line for line in lines}


def _line(finding: Finding) -> str:
    runs = (" ".join(str(word) for word in (run.least, run.most, run.engine) if word) for run in finding.runs or ())
    return f"{finding.key} {', '.join(runs) or 0}"


def update(path: Path, findings: Sequence[Finding], retried: Collection[str] = ()) -> None:
    """What was not measured again is kept, as is what another process stores meanwhile.

    A wrong rule stays so unless it is in `retried`, the rules that were wrong, in any record, before `findings` were
    measured. One of those that passes is listed as such, which overrules the other records.
    """
    with cache.locked(path.with_name(".records.lock"), "ggml-ssd: waiting for another process that is storing"):
        entries = _entries(path)
        still_wrong = {key for key, line in entries.items() if line.split()[1:] == ["wrong"]} - set(retried)
        passed = set(entries.pop("passed", "").split()[1:])
        for each in findings:
            if each.runs is not None and each.rule not in still_wrong:
                entries.pop(each.rule, None)
                entries[each.key] = _line(each)
                passed |= {each.rule} & set(retried)
        wrong = [each.rule for each in findings if each.is_wrong]
        entries |= {rule: f"{rule} wrong" for rule in wrong}
        if passed := passed.difference(wrong):
            entries["passed"] = " ".join(["passed", *sorted(passed)])
        files.replace(path.resolve(), "".join(f"{line}\n" for line in (HEADER, *entries.values())).encode())
