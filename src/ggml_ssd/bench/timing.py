"""One clock for every column: wall time around launches and a wait, long enough to hide the cost of both."""

import math
import time
from collections.abc import Mapping

from ggml_ssd.spec.benchmark import Runnable

_SAMPLE_SECONDS = 0.003


def _seconds(job: Runnable, n_launch: int) -> float:
    start = time.perf_counter()
    for _ in range(n_launch):
        job.launch()
    job.synchronize()
    return time.perf_counter() - start


def sample(jobs: Mapping[str, Runnable], n_sample: int) -> dict[str, list[float]]:
    """Seconds a call. The jobs take turns, so that a drift of the clocks falls on all of them alike."""
    n_launch = {}
    for name, job in jobs.items():
        quickest = min(_seconds(job, 1) for _ in range(2))  # by now the host has captured its CUDA graph
        n_launch[name] = math.ceil(_SAMPLE_SECONDS / quickest)
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(n_sample):
        for name, job in jobs.items():
            samples[name].append(_seconds(job, n_launch[name]) / (n_launch[name] * job.n_call))
    return samples
