"""Whether two servers predict alike. Greedy answers are compared for as long as both have the same text behind them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from ggml_ssd.compare.client import Client
from ggml_ssd.compare.workload import Workload

_N_ANSWER, _MOST_TOKENS, _LONGEST_PROMPT, _N_CANDIDATE = 2, 32, 4096, 20
# In nats, and a judgement: wide enough for rounding that sends a token to another expert.
_TOLERANCE = 0.25


class Prediction(NamedTuple):
    token: int
    candidates: dict[int, float | None]  # log-probabilities; None is NaN. Some servers give none for a drafted token


@dataclass(frozen=True)
class Agreement:
    agrees: bool | None  # None if the server gave no probabilities
    n_prediction: int
    n_same: int
    mean_gap: float | None  # in the log-probability of stock's token; None if either side has none for it


def predict(client: Client, workload: Workload) -> list[list[Prediction]]:
    answers = []
    for prompt in workload.prompts([min(workload.rounds[0][0], _LONGEST_PROMPT)] * _N_ANSWER, 0):
        # Under --spec-synth-len the seed decides which drafts are accepted.
        events = client.complete(
            prompt, min(workload.n_token, _MOST_TOKENS), temperature=0, seed=0, n_probs=_N_CANDIDATE
        )
        steps = (step for _, event in events for step in event.get("completion_probabilities", ()))
        answers.append(
            [Prediction(step["id"], {top["id"]: top["logprob"] for top in step["top_logprobs"]}) for step in steps]
        )
    return answers


def _gap(stock: Prediction, ours: Prediction) -> float:
    """Stock's first candidate is its token, unless that is a draft's which was accepted by chance."""
    best, before = next(iter(stock.candidates.items()))
    after = ours.candidates.get(best)
    return math.inf if before is None or after is None else abs(before - after)


def judge(stock: Sequence[Sequence[Prediction]], ours: Sequence[Sequence[Prediction]]) -> Agreement:
    pairs = []
    for answers in zip(stock, ours, strict=True):
        for first, second in zip(*answers, strict=False):
            pairs.append((first, second))
            if first.token != second.token:
                break
    n_same = sum(first.token == second.token for first, second in pairs)
    if not (gaps := [_gap(first, second) for first, second in pairs if first.candidates and second.candidates]):
        return Agreement(None, len(pairs), n_same, None)
    gap = fmean(gaps)
    return Agreement(gap <= _TOLERANCE, len(pairs), n_same, gap if math.isfinite(gap) else None)
