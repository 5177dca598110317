"""Made-up cards, whose timings follow a table of speed-ups and use up a made-up clock."""

import random
from dataclasses import dataclass, field

import numpy as np

from ggml_ssd.tune.worker import LONG_SECONDS, Outcome


def timed(point, speedup):
    """Every engine has this speed-up, with no noise."""
    return Outcome([speedup], dict.fromkeys(point.engines, (1,)))


@dataclass
class MadeUpCard:
    speedups: dict  # in the long run, by engine and size. Between sizes they are interpolated.
    bursts: dict = field(default_factory=dict)  # by engine: how much faster it is until the power limit bites
    jitter: float = 0  # the standard deviation of every sample
    stalls: float = 0  # the share of samples that another program holds up
    seed: int = 0
    point_seconds: float = 0.2  # to build a graph, time it briefly and judge its results
    now: float = 0

    def __post_init__(self):
        self._random = random.Random(self.seed)
        self.long_timings = []

    def monotonic(self):
        return self.now

    def speedup(self, engine, size):
        by_size = self.speedups.get(engine, {1: 2})
        return float(np.interp(np.log(size), np.log(list(by_size)), list(by_size.values())))

    def _sample(self, seconds):
        stall = self._random.uniform(1.2, 3) if self._random.random() < self.stalls else 1
        return seconds * stall * self._random.gauss(1, self.jitter)

    def measure(self, point):
        self.now += self.point_seconds + point.is_long * LONG_SECONDS * (1 + len(point.engines))
        self.long_timings += [point] * point.is_long

        def samples(speed):
            return [self._sample(1 / speed) for _ in range(40 if point.is_long else 5)]

        bursts = {} if point.is_long else self.bursts
        ours = {name: samples(self.speedup(name, point.size) * bursts.get(name, 1)) for name in point.engines}
        return Outcome(samples(1), ours)
