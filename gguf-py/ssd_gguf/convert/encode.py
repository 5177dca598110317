"""Turns runs of a checkpoint's values into the bytes of a ggml type, on several threads and in bounded memory."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

from ..errors import ModelError
from ..layout import Tensor
from ..tensor_types import SCALED_TYPES, TensorType
from .runs import Run
from .stored import StoredTensor, pieces, to_f32

_N_THREAD = min(8, os.cpu_count() or 1)
_BATCH = 1 << 20  # values
_F16_MAX = float(np.finfo(np.float16).max)
_LARGEST = {Type.F16: _F16_MAX, Type.Q8_0: 127 * _F16_MAX}  # a Q8_0 block's scale is an F16


class Encoder(AbstractContextManager["Encoder"]):
    def __init__(self, runs: Mapping[Tensor, Sequence[Run]]) -> None:
        self._runs = runs
        self._pool = ThreadPoolExecutor(_N_THREAD)

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def data(self, tensor: Tensor, ggml_type: TensorType) -> Iterator[NDArray[Any]]:
        def encode(batch: list[Run]) -> list[NDArray[Any]]:
            return [_encode(run, tensor, ggml_type) for run in batch]

        pending: deque[Future[list[NDArray[Any]]]] = deque()
        for batch in _batches(self._runs[tensor]):
            pending.append(self._pool.submit(encode, batch))
            if len(pending) > 2 * _N_THREAD:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _batches(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """The runs in pieces. A thread gets enough for the hand-over to cost little, also where each run is one row."""
    batch, n_value = [], 0
    for run in runs:
        for start, count in pieces(run.start, run.count):
            batch.append(Run(run.source, start, count, run.scale))
            n_value += count
            if n_value >= _BATCH:
                yield batch
                batch, n_value = [], 0
    if batch:
        yield batch


def _encode(run: Run, tensor: Tensor, ggml_type: TensorType) -> NDArray[Any]:
    if ggml_type in SCALED_TYPES:
        assert run.source
        assert run.source.codes
        return run.source.codes.read(run.start, run.count)
    assert isinstance(ggml_type, Type)
    if run.source is None:
        return quants.quantize(np.zeros(run.count, np.float32), ggml_type)
    with np.errstate(all="ignore"):  # overflow is reported below, by name
        stored = run.source.read(run.start, run.count)
        values = to_f32(stored, run.source.dtype)
        if tensor.role == "ssm_a":
            values = -np.exp(values, dtype=np.float64).astype(np.float32)  # checkpoints hold log(-A)
        if run.scale != 1:
            values = values * np.float32(run.scale)
        _check_range(values, run.source, ggml_type)
        if ggml_type.name == run.source.dtype and run.scale == 1 and tensor.role != "ssm_a":
            return stored
        return quants.quantize(values, ggml_type)


def _check_range(values: NDArray[np.float32], source: StoredTensor, ggml_type: Type) -> None:
    largest = float(np.maximum(values.max(), -values.min()))
    if not np.isfinite(largest):
        raise ModelError(f"{source.place} gives NaN or infinity")
    if largest > _LARGEST.get(ggml_type, np.inf):
        raise ModelError(f"{source.name} holds {largest:g}, too large for {ggml_type.name}; use --type bf16")
