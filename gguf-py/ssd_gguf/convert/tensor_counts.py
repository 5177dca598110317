"""The types of a GGUF file's tensors. GGUFReader would first make two arrays for each string of the vocabulary."""

from collections import Counter
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType


def count_tensor_types(path: Path) -> dict[str, int]:
    """By ggml's name, the most common first."""
    with path.open("rb") as file:
        file.seek(8)  # the magic and the version
        n_tensor, n_key = _integer(file, 8), _integer(file, 8)
        for _ in range(n_key):
            _skip(file, GGUFValueType.STRING)
            _skip(file, GGUFValueType(_integer(file, 4)))
        types: Counter[str] = Counter()
        for _ in range(n_tensor):
            _skip(file, GGUFValueType.STRING)
            _skip(file, GGUFValueType.UINT64, count=_integer(file, 4))  # the shape
            types[GGMLQuantizationType(_integer(file, 4)).name] += 1
            _skip(file, GGUFValueType.UINT64)  # the offset
    return dict(types.most_common())


def _integer(file: BinaryIO, n_byte: int) -> int:
    return int.from_bytes(file.read(n_byte), "little")


def _skip(file: BinaryIO, kind: GGUFValueType, count: int = 1) -> None:
    if scalar := GGUFReader.gguf_scalar_to_np.get(kind):
        file.seek(count * np.dtype(scalar).itemsize, 1)
        return
    for _ in range(count):
        if kind is GGUFValueType.STRING:
            file.seek(_integer(file, 8), 1)
        else:
            _skip(file, GGUFValueType(_integer(file, 4)), _integer(file, 8))
