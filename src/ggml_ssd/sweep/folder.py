"""A sweep's folder: who may write there, and the reports beside sweep.json, which never replace a user's file."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ggml_ssd import files
from ggml_ssd.errors import UserError
from ggml_ssd.signals import exit_on_termination
from ggml_ssd.sweep import report, store
from ggml_ssd.sweep.results import Sweep
from ggml_ssd.sweep.table import to_csv
from ssd_gguf.staging import remove_leftovers

_REPORTS = ("sweep.md", "sweep.csv", "sweep.png")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Creates `folder`, and keeps other sweeps out of it. It is removed again if nothing was put there."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and -o names the folder for a sweep's files")
    existed = folder.exists()
    if folder.is_symlink():
        folder.stat()  # names a loop or a missing target, where mkdir would say that the folder exists
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a lock file would stay among the results
        except BlockingIOError:
            raise UserError(f"another sweep is writing to {folder}") from None
        except OSError:
            pass  # NFS cannot lock a folder
        for name in (store.RESULTS_NAME, *_REPORTS):
            remove_leftovers(folder / name)
        try:
            yield
        finally:
            if not existed and not any(folder.iterdir()):
                folder.rmdir()
    finally:
        os.close(descriptor)


def present_reports(folder: Path) -> dict[str, str]:
    """What has each report's name, as `Sweep.reports` would hold it."""
    paths = filter(os.path.lexists, (folder / name for name in _REPORTS))
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "" for path in paths}


def check_reports(sweep: Sweep, folder: Path) -> None:
    for name, digest in present_reports(folder).items():
        if (sweep.reports or {}).get(name) != digest:
            raise UserError(
                f"{folder / name} is not as this sweep wrote it: move it away, name another folder with -o, or "
                "replace it and start again with --force"
            )


def save_reports(sweep: Sweep, folder: Path) -> None:
    from ggml_ssd.sweep import chart  # matplotlib takes a second to load

    made = report.table(sweep).markdown().encode(), to_csv(report.records(sweep)).encode(), chart.draw(sweep)
    check_reports(sweep, folder)  # a sweep can take hours, and a file may have appeared meanwhile
    with exit_on_termination():
        try:
            for name, contents in zip(_REPORTS, made, strict=True):
                files.replace(folder / name, contents)
        finally:
            sweep.reports = present_reports(folder)
            store.save(sweep, folder)
