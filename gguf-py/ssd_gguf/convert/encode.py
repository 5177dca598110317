"""Turns runs of a checkpoint's values into the bytes of a ggml type, on several threads and in bounded memory."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

from ..errors import ModelError
from ..layout import Tensor
from ..tensor_types import TensorType
from .runs import Run
from .stored import StoredTensor, pieces, to_f32

_N_THREAD = min(8, os.cpu_count() or 1)
_F16_MAX = float(np.finfo(np.float16).max)
_LARGEST = {Type.F16: _F16_MAX, Type.Q8_0: 127 * _F16_MAX}  # a Q8_0 block's scale is an F16


class Encoder:
    def __init__(self, runs: Mapping[Tensor, Sequence[Run]]) -> None:
        self._runs = runs
        self._pool = ThreadPoolExecutor(_N_THREAD)

    def __enter__(self) -> "Encoder":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def data(self, tensor: Tensor, ggml_type: TensorType) -> Iterator[NDArray[Any]]:
        assert isinstance(ggml_type, Type)
        pending: deque[Future[NDArray[Any]]] = deque()
        for run in self._runs[tensor]:
            for start, count in pieces(run.start, run.count):
                pending.append(self._pool.submit(_encode, Run(run.source, start, count, run.scale), tensor, ggml_type))
                if len(pending) > 2 * _N_THREAD:
                    yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _encode(run: Run, tensor: Tensor, ggml_type: Type) -> NDArray[Any]:
    if run.source is None:
        return quants.quantize(np.zeros(run.count, np.float32), ggml_type)
    stored = run.source.read(run.start, run.count)
    with np.errstate(all="ignore"):  # overflow is reported below, by name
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
        raise ModelError(f"{source.name} in {source.path.name} gives NaN or infinity")
    if largest > _LARGEST.get(ggml_type, np.inf):
        raise ModelError(f"{source.name} holds {largest:g}, too large for {ggml_type.name}; use --type bf16")
