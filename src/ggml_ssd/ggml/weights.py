"""Random weight matrices in the host's types."""

import ctypes
import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.weight_types import F32, WeightType

# Quantizing a whole matrix would take up to a minute. So its rows are random sequences of runs from a pool.
_POOL_VALUES = 1 << 17
_SCALED_SPREAD = 32  # of the stored values of weights that have a scale; the largest in FP8 is 448


@dataclass(frozen=True)
class _Pool:
    encoded: NDArray[np.uint8]  # [run, byte]
    values: NDArray[np.float64]  # [run, column], as the host decodes them


@dataclass(frozen=True, eq=False)
class Weights:
    type: WeightType
    pool: _Pool
    runs: NDArray[np.int32]  # [row, run]
    scale: float | None  # multiplies the product

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.runs), self.runs.shape[1] * self.type.column_unit

    @functools.cached_property
    def encoded(self) -> NDArray[np.uint8]:
        return self.pool.encoded.take(self.runs, axis=0)

    def values(self, rows: slice = slice(None)) -> NDArray[np.float64]:
        """What the rows stand for, with the scale."""
        return (self.pool.values * (self.scale or 1)).take(self.runs[rows], axis=0).reshape(-1, self.shape[1])


def require_type(api: ctypes.CDLL, kind: WeightType) -> None:
    """Older hosts lack the types that have a scale."""
    if kind.is_scaled and not hasattr(api, f"quantize_{kind.name}"):
        raise UnsupportedError(f"this llama.cpp has no {kind.name} type")


def stored_bytes(api: ctypes.CDLL, kind: WeightType, n_weight: int) -> int:
    require_type(api, kind)
    return int(api.ggml_row_size(kind.number, n_weight))


def _encode(api: ctypes.CDLL, kind: WeightType, spread: float) -> NDArray[np.uint8]:
    rng = np.random.default_rng(kind.number)
    if kind.has_codebook:  # the host takes up to 20 seconds to set up such a quantizer
        from gguf import GGMLQuantizationType

        from ssd_gguf.synth.blocks import random_blocks

        blocks = random_blocks(rng, _POOL_VALUES, GGMLQuantizationType(kind.number), spread)
        return blocks.reshape(_POOL_VALUES // kind.column_unit, -1)
    # Each block of 32 has a magnitude of its own, so that a kernel must find the right scale.
    sizes = spread * rng.uniform(0.5, 1.5, (_POOL_VALUES // 32, 1))
    drawn = (rng.standard_normal((len(sizes), 32)) * sizes).astype(np.float32).reshape(-1, kind.column_unit)
    encoded = np.empty((len(drawn), api.ggml_row_size(kind.number, kind.column_unit)), np.uint8)
    api.ggml_quantize_chunk(kind.number, drawn.ctypes.data, encoded.ctypes.data, 0, *drawn.shape, None)
    return encoded


@functools.cache
def _pool(api: ctypes.CDLL, kind: WeightType, spread: float) -> _Pool:
    require_type(api, kind)
    encoded = _encode(api, kind, spread)
    if kind == F32:
        return _Pool(encoded, encoded.view(np.float32).astype(np.float64))
    decoded = np.empty((len(encoded), kind.column_unit), np.float32)
    api.ggml_get_type_traits(kind.number).contents.to_float(encoded.ctypes.data, decoded.ctypes.data, decoded.size)
    return _Pool(encoded, decoded.astype(np.float64))


def draw_weights(
    api: ctypes.CDLL, kind: WeightType, n_row: int, n_column: int, *, seed: int = 0, scaled: bool = True
) -> Weights:
    """A product with them about keeps the variance of its input. Types that have a scale get one if `scaled`."""
    if n_column % kind.column_unit:
        raise UnsupportedError(f"{kind.name} needs columns in multiples of {kind.column_unit}")
    spread = 2.0 ** -(n_column.bit_length() // 2)  # few pools serve every length
    scale = float(np.float32(n_column**-0.5 / _SCALED_SPREAD)) if scaled and kind.is_scaled else None
    pool = _pool(api, kind, _SCALED_SPREAD if scale else spread)
    runs = np.random.default_rng(seed).integers(len(pool.values), size=(n_row, n_column // kind.column_unit))
    return Weights(kind, pool, runs.astype(np.int32), scale)
