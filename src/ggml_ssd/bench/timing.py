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


def _launches_in_sample(job: Runnable) -> int:
    quickest = min(_seconds(job, 1) for _ in range(2))  # by now the host has captured its CUDA graph
    return math.ceil(_SAMPLE_SECONDS / quickest)


def sustain(job: Runnable, unheeded: float, seconds: float) -> list[float]:
    """Seconds a call, while the job has the device to itself. The clocks get the first `unheeded` seconds to settle."""
    start = time.perf_counter()
    n_launch = _launches_in_sample(job)
    while time.perf_counter() < start + unheeded:
        _seconds(job, n_launch)
    samples: list[float] = []
    while not samples or time.perf_counter() < start + seconds:
        samples.append(_seconds(job, n_launch) / (n_launch * job.n_call))
    return samples


def sample(jobs: Mapping[str, Runnable], n_sample: int) -> dict[str, list[float]]:
    """Seconds a call. The jobs take turns, so that a drift of the clocks falls on all of them alike."""
    n_launch = {name: _launches_in_sample(job) for name, job in jobs.items()}
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(n_sample):
        for name, job in jobs.items():
            samples[name].append(_seconds(job, n_launch[name]) / (n_launch[name] * job.n_call))
    return samples
