"""Reads the log-probabilities that llama-perplexity saves, and compares two runs' files.

Its own --kl-divergence takes the saved 16-bit values as they are, so their rounding shows in the result, and it prints
six decimals. Normalising both sides again cancels that rounding to first order.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.errors import UserError

_HEADER = struct.Struct("<8s3i")  # the magic, n_ctx, n_vocab, n_chunk; then the tokens, then the predictions
_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class Agreement:
    n_prediction: int
    mean_kl: float  # infinite if either run's logits were not finite
    worst_kl: float
    same_top: float  # percent


def _open(path: Path) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """One record a prediction, and the tokens that came.

    A level counts steps up from the floor, and 0 stands for anything at or below it.
    """
    with path.open("rb") as file:
        magic, n_ctx, n_vocab, n_chunk = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if magic != b"_logits_" or min(n_ctx - 2, n_vocab, n_chunk) < 1:
        raise UserError("llama-perplexity saved no predictions, or saved them in a format that is not known")
    record = np.dtype([("step", "<f4"), ("floor", "<f4"), ("levels", "<u2", n_vocab), ("", "<u2", n_vocab % 2)])
    offset, count = _HEADER.size + 4 * n_ctx * n_chunk, n_chunk * (n_ctx - 1 - n_ctx // 2)
    if (size := path.stat().st_size) != (expected := offset + count * record.itemsize):
        raise UserError(f"{path} has {size} bytes, not {expected}: if that disk is full, set TMPDIR to another")
    tokens = np.fromfile(path, "<i4", n_ctx * n_chunk, offset=_HEADER.size).reshape(n_chunk, n_ctx)
    return np.memmap(path, record, "r", offset, count), tokens[:, n_ctx // 2 + 1 :].ravel()


def context_of_empty(path: Path) -> int | None:
    """The context length, if the file ends after it: the tool then found too few tokens to predict any."""
    return int.from_bytes(path.read_bytes()[8:], "little") if path.stat().st_size == 12 else None


def perplexity(path: Path) -> float:
    """The tool also logs it, but to four decimals, and from a thread that may not get to run before the exit."""
    records, tokens = _open(path)
    levels = records["levels"][np.arange(len(tokens)), tokens]
    with np.errstate(all="ignore"):
        return float(np.exp(-np.mean(records["floor"] + levels * records["step"].astype(np.float64))))


def _log_softmax(records: NDArray[Any], support: NDArray[np.bool_]) -> NDArray[np.float64]:
    logits = records["levels"] * records["step"][:, None].astype(np.float64)  # at most 16, so exp is safe
    return np.asarray(logits - np.log(np.sum(np.exp(logits), axis=1, where=support, keepdims=True)))


def compare(reference_file: Path, other_file: Path) -> Agreement:
    """KL(reference || other) at each position, over the tokens whose probability the reference's file resolves."""
    (reference, _), (other, _) = _open(reference_file), _open(other_file)
    if (reference.shape, reference.dtype) != (other.shape, other.dtype):
        raise UserError(
            "two runs of llama-perplexity saved different numbers of predictions, or have other vocabularies"
        )
    divergences, n_same = [], 0
    block = max(1, _BLOCK_VALUES // reference["levels"].shape[1])
    for start in range(0, len(reference), block):
        first, second = reference[start : start + block], other[start : start + block]
        support = (first["levels"] > 0) | (first["step"] == 0)[:, None]
        with np.errstate(all="ignore"):
            log_p, log_q = _log_softmax(first, support), _log_softmax(second, support)
            divergence = np.sum(np.exp(log_p) * (log_p - log_q), axis=1, where=support)
        finite = np.isfinite(divergence + first["floor"] + second["floor"])
        divergences.append(np.where(finite, np.maximum(divergence, 0), np.inf))
        n_same += int(np.sum(finite & (first["levels"].argmax(axis=1) == second["levels"].argmax(axis=1))))
    every = np.concatenate(divergences)
    return Agreement(every.size, float(every.mean()), float(every.max()), 100 * n_same / every.size)
