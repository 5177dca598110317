"""A peer's Triton kernels, whose candidates take most of a benchmark's time to compile and tune."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from ggml_ssd.errors import UserError

_TUNING_MS = {"warmup": 5, "rep": 20}  # for each candidate, which is still dozens of runs

Tuners = Callable[[], Sequence[Any]]


def find_tuners(pattern: str) -> list[Any]:
    """Those of the loaded kernels whose MODULE.NAME matches, set to spend less time on each candidate."""
    triton, tuners = importlib.import_module("triton"), []
    package = re.split(r"\W", pattern)[0]
    modules = {name: module for name, module in sys.modules.items() if name.startswith(package)}
    for home, module in modules.items():
        for name, kernel in vars(module).items():
            while isinstance(kernel, triton.runtime.Heuristics):
                kernel = kernel.fn
            if isinstance(kernel, triton.runtime.Autotuner) and re.fullmatch(pattern, f"{home}.{name}"):
                kernel.do_bench = functools.partial(triton.testing.do_bench, **_TUNING_MS)
                kernel.cache_results = False  # one on disk may be from a busy card
                tuners.append(kernel)
    return tuners


def _compile_share(tuners: Tuners, calls: Sequence[Callable[[], object]], worker: int, n_worker: int) -> None:
    """Most calls run the same binaries, so the workers divide each kernel's candidates."""
    for tuner in tuners():
        tuner.configs = tuner.configs[worker % len(tuner.configs) :: n_worker]
    for call in calls:
        with contextlib.suppress(Exception):  # one that matters comes again in the parent, which reports it
            call()


def compile_ahead(tuners: Tuners, calls: Sequence[Callable[[], object]]) -> None:
    """Fills Triton's disk cache from several processes. They disturb each other, so their tuning is not kept."""
    n_worker = min(max((len(tuner.configs) for tuner in tuners()), default=1), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(n_worker, multiprocessing.get_context("spawn")) as pool:
        for worker in range(n_worker):
            pool.submit(_compile_share, tuners, calls, worker, n_worker)


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton's errors have no common base
        raise UserError(f"{type(error).__name__}: {str(error).strip()[-200:]}") from error
