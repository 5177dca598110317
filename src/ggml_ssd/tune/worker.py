"""The process that holds a host. It runs one size of a trial as stock, and then with the backend."""

import contextlib
import math
import signal
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.bench import timing
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ggml.graph import Tensor
from ggml_ssd.spec.benchmark import Runnable
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.trials import Build, Trial
from ggml_ssd.spec.workload import Work

_ROTATED_BYTES = 192 << 20  # the copies of the work together are larger than any card's cache
_MOST_COPIES = 16
_SAMPLES = 3
_RUN = 4096  # values that are judged together, so that one wrong tile shows
_HANG_SECONDS = 120

Values = NDArray[np.float32]


@dataclass(frozen=True)
class Point:
    trial: Trial
    build: Build
    size: int


@dataclass(frozen=True)
class Outcome:
    speedup: float | None = None
    note: str = ""  # why there is none
    is_wrong: bool = False


def worst_nmse(actual: Values, wanted: Values) -> float:
    """Of any run of values, against the mean square of them all. It is not finite unless every value is."""
    starts = np.arange(0, len(wanted), _RUN)
    with np.errstate(all="ignore"):
        errors = np.add.reduceat(np.square(actual - wanted), starts) / np.diff(starts, append=len(wanted))
        return float(errors.max() / np.square(wanted).mean())


def fill(graph: Graph, work: Work) -> Sequence[Tensor]:
    """Gives the last copy's outputs. A node of the host's follows each, so that ours pay for getting into the graph."""
    for _ in range(min(math.ceil(_ROTATED_BYTES / work.footprint()), _MOST_COPIES)):
        outputs = work.add_to(graph)
        graph.output(graph.op("relu", graph.view(outputs[0], (1, 4), (4,))))
        if not graph.is_half_empty:
            break
    graph.allocate()
    return outputs


@contextlib.contextmanager
def _ending_if_hung() -> Iterator[None]:
    signal.alarm(_HANG_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


class Worker:
    """It holds one graph at a time: `run_stock` makes it, and `run_ours` may follow."""

    def __init__(self, place: Place) -> None:
        self._place, self._held = place, contextlib.ExitStack()

    def start(self) -> None:
        self._backends = {"stock": self._place.stock, "ours": self._place.backend}

    @_ending_if_hung()
    def run_stock(self, work: Work) -> str:
        """What kept stock from running it, if anything."""
        self._held.close()
        graph = self._graph = self._held.enter_context(Graph(self._place.stock))
        try:
            outputs = fill(graph, work.at(self._place))
            graph.compute(self._place.stock)
            self._wanted = [(output, graph.read(output)) for output in outputs]
        except (UserError, MemoryError) as error:
            return str(error) or "there is too little memory"
        return "" if all(np.isfinite(each).all() for _, each in self._wanted) else "stock's own result is not finite"

    @_ending_if_hung()
    def run_ours(self, rule: str, tolerance: float) -> Outcome:
        """The result is judged last, when the host replays the graph."""
        graph, backend = self._graph, self._place.backend
        counts = count_by_rule(partial(graph.compute, backend))[rule]
        if counts.declined or not counts.paths:
            return Outcome(note=f"the backend declined: {', '.join(counts.declined) or 'the rule does not apply'}")
        jobs = {name: Runnable.of(graph, each) for name, each in self._backends.items()}
        stock, ours = map(statistics.median, timing.sample(jobs, _SAMPLES).values())
        graph.reset()
        graph.compute(backend)
        for output, values in self._wanted:
            if not (error := worst_nmse(graph.read(output), values)) <= tolerance:
                return Outcome(note=f"its NMSE against stock is {error:.2g}", is_wrong=True)
        return Outcome(stock / ours)
