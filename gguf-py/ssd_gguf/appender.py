"""Appends to a file in memory, such as one in /dev/shm, from many threads.

Linux lets one write() at a time into a file, and most of its time goes to finding fresh pages. Page faults in a shared
mapping run side by side.
"""

import ctypes
import fcntl
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_F_GET_SEALS = 1034
_MADV_POPULATE_WRITE = 23

# Unlike the mmap module's, it lets other threads run meanwhile.
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


@contextmanager
def appending(file: IO[bytes], n_byte: int, n_thread: int) -> Iterator[Callable[[NDArray[Any]], int]]:
    """Yields a function that appends an array and returns its size. The arrays must come to `n_byte` in all.

    With several threads, an array must not change once it has been handed over.
    """
    if n_thread == 1 or not _is_in_memory(file):
        yield lambda piece: file.write(np.ascontiguousarray(piece).data)
        return
    end = file.tell()
    file.truncate(end + n_byte)
    mapped = np.memmap(file.name, np.uint8, "r+")
    copies: deque[Future[None]] = deque()

    def append(piece: NDArray[Any]) -> int:
        nonlocal end
        if len(copies) > 2 * n_thread:
            copies.popleft().result()
        copies.append(threads.submit(_copy, np.ravel(piece).view(np.uint8), file, mapped, end))
        end += piece.nbytes
        return piece.nbytes

    with ThreadPoolExecutor(n_thread) as threads:
        yield append
        for copy in copies:
            copy.result()


def _is_in_memory(file: IO[bytes]) -> bool:
    """Only such files have seals."""
    try:
        fcntl.fcntl(file, _F_GET_SEALS)
    except OSError:
        return False
    return True


def _copy(data: NDArray[np.uint8], file: IO[bytes], mapped: NDArray[np.uint8], offset: int) -> None:
    pages = mapped.ctypes.data + offset - offset % mmap.PAGESIZE, offset % mmap.PAGESIZE + data.size
    if _madvise(*pages, _MADV_POPULATE_WRITE) == 0:
        ctypes.memmove(mapped.ctypes.data + offset, data.ctypes.data, data.size)
        _madvise(*pages, mmap.MADV_DONTNEED)  # or one thread would unmap them all at the end
        return
    # The kernel is older than 5.14, or there is no room: a store would raise SIGBUS, where a write gives the cause.
    while data.size:
        n_written = os.pwrite(file.fileno(), data.data, offset)
        data, offset = data[n_written:], offset + n_written
