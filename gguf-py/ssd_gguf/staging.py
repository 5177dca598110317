"""The NAME.PID.partial file that is written in a file's stead, and then takes its place."""

import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields an empty file, which replaces `target` if the block ends without an error, and is otherwise removed.

    Nobody gains access by that: the new file takes the old one's permissions.
    """
    remove_leftovers(target)
    with scratch_file(target) as staged:
        yield staged
        if target.exists():
            _copy_access(target, staged)
        staged.replace(target)


@contextmanager
def scratch_file(target: Path, *, unquantized: bool = False) -> Iterator[Path]:
    """Yields an empty file beside `target`, and removes it. The quantizer's input has a name of its own."""
    staged = target.with_name(f"{target.name}.{os.getpid()}{'.unquantized' if unquantized else ''}.partial")
    mode = 0o600 if target.exists() else 0o666  # what it is to replace may be private
    is_ours = True  # from before it is made, so that a signal at any moment finds it
    try:
        try:
            lock = open(staged, "xb", opener=lambda path, flags: os.open(path, flags, mode))  # noqa: SIM115
        except OSError:
            is_ours = False
            raise
        with lock:
            with suppress(OSError):  # not every file system has locks
                _lock(lock)
            yield staged
    finally:
        if is_ours:
            staged.unlink(missing_ok=True)


def remove_leftovers(target: Path) -> None:
    """Removes what killed writers of `target` left. One in another container or machine shows by its lock."""
    pattern = re.compile(rf"{re.escape(target.name)}\.([0-9]+)(\.unquantized)?\.partial")
    for path in target.parent.glob("*.partial"):
        match = pattern.fullmatch(path.name)
        if match and not _is_another_process(int(match[1])) and path.is_file():
            with suppress(OSError), path.open("r+b") as file:
                _lock(file)
                path.unlink()


def _copy_access(old: Path, new: Path) -> None:
    """The owner, the group, the mode and the ACL. A group that cannot be kept passes its rights to no other."""
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # only root gives a file away
            os.chown(new, owner, group)
    with suppress(OSError):
        os.removexattr(new, "system.posix_acl_access")  # the folder's default
    with suppress(PermissionError):  # FAT and some mounts have one mode for all files
        shutil.copystat(old, new)
        os.utime(new)
        if new.stat().st_gid != status.st_gid:
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def _lock(file: BinaryIO) -> None:
    """Locks a byte far past the end: on SMB, a lock on the data would stop the writer's own descriptor."""
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 2**62)


def _is_another_process(pid: int) -> bool:
    return pid != os.getpid() and Path(f"/proc/{pid}").exists()
