"""The choice of a token from a row of logits, in float64."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Chain:
    """Samplers in llama.cpp's default order, and with its default values. None leaves one out."""

    top_k: int = 40
    top_p: float | None = 0.95
    min_p: float | None = 0.05
    temperature: float | None = 0.8  # 0 keeps only the best
    draws: bool = True


@dataclass
class Row:
    logits: NDArray[np.float32]
    bias_ids: NDArray[np.int32]  # may be empty
    biases: NDArray[np.float32]
    uniform: float  # between 0 and 1


@dataclass
class Choice:
    """The first two are descending by logit. A candidate that a sampler has dropped has -inf."""

    ids: NDArray[Any]
    logits: NDArray[Any]
    probabilities: NDArray[Any] | None = None
    token: int | None = None


def _softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    powers: NDArray[np.float64] = np.exp(logits - logits.max())
    return powers / float(powers.sum())


def choose(chain: Chain, row: Row) -> Choice:
    """Of equal logits, the first is the better."""
    biased = row.logits.copy()
    biased[row.bias_ids] += row.biases
    ids = np.argsort(-biased, kind="stable")[: chain.top_k]
    logits = biased[ids].astype(np.float64)
    if chain.top_p is not None:
        logits[np.searchsorted(np.cumsum(_softmax(logits)), chain.top_p) + 1 :] = -np.inf
    if chain.min_p is not None:
        logits[logits <= logits[0] + np.log(chain.min_p)] = -np.inf
    if chain.temperature == 0:
        ids, logits = ids[:1], logits[:1]
    elif chain.temperature is not None:
        logits /= chain.temperature
    if not chain.draws:
        return Choice(ids, logits)
    probabilities = _softmax(logits)
    place = int(np.searchsorted(np.cumsum(probabilities), row.uniform, side="right"))
    return Choice(ids, logits, probabilities, int(ids[min(place, len(ids) - 1)]))
