"""A tensor in a checkpoint's file, read a piece at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layout import Shape

# By safetensors' names. NumPy has no BF16, so its bits stand in for it.
DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}

PIECE = 1 << 18  # values; a multiple of every block size, and small enough for the CPU's cache


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: Shape
    dtype: str
    read: Callable[[int, int], NDArray[Any]]  # (start, count) in row-major order, as DTYPES[dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def pieces(start: int, count: int) -> Iterator[tuple[int, int]]:
    return ((start + done, min(PIECE, count - done)) for done in range(0, count, PIECE))


def to_f32(values: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":
        bits: NDArray[np.uint32] = np.left_shift(values, 16, dtype=np.uint32)
        return bits.view(np.float32)
    return values.astype(np.float32, copy=False)


def have_equal_values(one: StoredTensor, other: StoredTensor) -> bool:
    return all(
        np.array_equal(to_f32(one.read(*piece), one.dtype), to_f32(other.read(*piece), other.dtype))
        for piece in pieces(0, one.size)
    )
