"""Puts libggml-ssd-preload.so into LD_PRELOAD, and takes it out again."""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

from ggml_ssd import library
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import cache

# The loader splits LD_PRELOAD at these, and has no way to quote them.
_SEPARATOR = re.compile(r"[ :]")


def loadable_path() -> Path:
    """The preload library's path, or a link to it where LD_PRELOAD cannot hold that."""
    target = library.preload_path()
    if not _SEPARATOR.search(str(target)):
        return target
    for folder in (cache.root() / "links", Path(tempfile.gettempdir(), f"ggml-ssd-{os.getuid()}")):
        with contextlib.suppress(OSError):
            if not _SEPARATOR.search(str(folder)) and _make_private(folder):
                return _link(target, folder)
    raise UserError(
        f"LD_PRELOAD cannot hold the space or colon in {target}, and there is no place for a link to it: "
        "set XDG_CACHE_HOME to a folder of yours that has neither"
    )


def added(entries: str) -> str:
    """A value of LD_PRELOAD with ours last, because a sanitizer or an allocator has to come first."""
    return ":".join(filter(None, (removed(entries), str(loadable_path()))))


def removed(entries: str) -> str:
    """A value of LD_PRELOAD without any copy of ours."""
    if library.PRELOAD_NAME not in entries:
        return entries
    return ":".join(entry for entry in _SEPARATOR.split(entries) if entry and not entry.endswith(library.PRELOAD_NAME))


def _make_private(folder: Path) -> bool:
    """Creates `folder`, and returns whether this user alone can put code into it."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022


def _link(target: Path, folder: Path) -> Path:
    link = folder / f"{hashlib.sha256(bytes(target)).hexdigest()[:16]}-{target.name}"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(target)
    return link
