"""The prompts that both sides get, sized to the model's speed, and the timing of one round of them."""

import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ggml_ssd.compare.client import Arrivals, Client
from ggml_ssd.errors import require

_TEXT = Path(__file__).parents[1] / "data" / "demo.txt"
_PROMPT_LENGTHS = [16 << doubling for doubling in range(9)]
TELLING_LENGTH = 256  # the backend may leave a shorter prompt to the host, so this one is worth a longer wait
_FEWEST_TOKENS, _MOST_TOKENS = 4, 128
_CONCURRENT_TOKENS = 400  # long enough that the first slot is still generating when the last begins
_WARM_UP_PIECES = 8  # of each answer, while the host captures its graph


class Timing(NamedTuple):
    first_token: float  # seconds, the mean over the round
    prompt: float  # tokens a second
    generation: float | None  # None if the slots were never all generating


@dataclass(frozen=True)
class Workload:
    text: list[int]  # real text, since experts and drafts behave otherwise on random tokens
    rounds: list[list[int]]  # the lengths of prompts that are sent at once
    n_token: int  # of each answer

    def prompts(self, lengths: Sequence[int], seed: int) -> list[list[int]]:
        rng = random.Random(seed)
        starts = [(rng.randrange(len(self.text)), length) for length in lengths]
        return [list(itertools.islice(itertools.cycle(self.text), start, start + n)) for start, n in starts]

    def time(self, client: Client, lengths: Sequence[int], seed: int) -> Timing:
        prompts = self.prompts(lengths, seed)
        sent = time.perf_counter()
        return timing_of(sent, sum(lengths), client.complete_all(prompts, [self.n_token] * len(prompts), seed))


def timing_of(sent: float, n_prompt: int, slots: Sequence[Arrivals]) -> Timing:
    """Generation is that of all slots together, from when the last has warmed up until the first ends."""
    waits = [slot[0][0] - sent for slot in slots]
    begin = max(slot[min(_WARM_UP_PIECES, len(slot) // 4)][0] for slot in slots)
    end = min(slot[-1][0] for slot in slots)
    spans = [[piece for piece in slot if begin <= piece[0] <= end] for slot in slots]
    generation = None
    if all(span and span[-1][0] > span[0][0] and span[-1][1] > span[0][1] for span in spans):
        generation = sum((span[-1][1] - span[0][1]) / (span[-1][0] - span[0][0]) for span in spans)
    return Timing(fmean(waits), n_prompt / max(waits), generation)


def fit(client: Client, n_context: int, rounds: list[list[int]], n_token: int | None, seconds: float) -> Workload:
    """Chooses the sizes that were not given, so that a prompt and an answer each take about `seconds`."""
    text = client.ask("/tokenize", {"content": _TEXT.read_text(encoding="utf-8")})["tokens"]
    require(text, "the model's tokenizer gives no tokens for English text")
    probe = Workload(text, [], _FEWEST_TOKENS)
    probe.time(client, _PROMPT_LENGTHS[:1], 0)  # the first request pays for loading
    if not n_token and any(len(lengths) > 1 for lengths in rounds):
        n_token = _CONCURRENT_TOKENS
    if not n_token:
        speed = probe.time(client, _PROMPT_LENGTHS[:1], 0).generation or 0
        n_token = max(_FEWEST_TOKENS, min(_MOST_TOKENS, n_context // 4, int(speed * seconds)))
    if not rounds:
        for length in _PROMPT_LENGTHS:
            is_last = length == _PROMPT_LENGTHS[-1] or 2 * length + n_token >= n_context
            patience = seconds * (3 if length < TELLING_LENGTH else 2 / 3)
            if is_last or Workload(text, [], 1).time(client, [length], 0).first_token > patience:
                break
        rounds = [[length]]
    longest = max(map(max, rounds))
    require(
        longest + n_token < n_context,
        f"a prompt of {longest} tokens and an answer of {n_token} do not fit a slot's context of {n_context}: "
        "lower --prompts or --tokens, or raise -c after the --",
    )
    return Workload(text, rounds, n_token)
