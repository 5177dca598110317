"""The process that holds a host. It runs one size of a trial as stock, and then on each of our engines."""

import contextlib
import math
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.bench import timing
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Backend, Graph, count_by_rule
from ggml_ssd.ggml.graph import Tensor
from ggml_ssd.spec.benchmark import Runnable
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.trials import Trial
from ggml_ssd.spec.workload import Work

# In a long timing each contender runs alone, so that it meets the power limit at its own clocks.
LONG_SECONDS, _SETTLING_SECONDS = 0.3, 0.1
_SAMPLES = 5  # of each in a short timing, by turns
_ROTATED_BYTES = 256 << 20  # of the work's copies together. An RTX 4090's L2 has 72 MB, and a 5090's 96 MB.
_MOST_COPIES = 256
_RUN = 4096  # values that are judged together, so that one wrong tile shows
_HANG_SECONDS = 120

Values = NDArray[np.float32]


@dataclass(frozen=True)
class Point:
    trial: Trial
    build: int  # its index
    size: int
    engines: Sequence[str]
    is_long: bool = False

    @property
    def work(self) -> Work:
        return self.trial.builds[self.build](self.size)


@dataclass(frozen=True)
class Outcome:
    stock: Sequence[float] = ()  # samples, in seconds
    ours: Mapping[str, Sequence[float]] = field(default_factory=dict)  # the same, of each engine that took the work
    note: str = ""  # why there are none
    is_wrong: bool = False


def worst_nmse(actual: Values, wanted: Values) -> float:
    """Of any run of values, against the mean square of them all. It is not finite unless every value is."""
    starts = np.arange(0, len(wanted), _RUN)
    with np.errstate(all="ignore"):
        squares = actual - wanted
        squares *= squares
        errors = np.add.reduceat(squares, starts) / np.diff(starts, append=len(wanted))
        return float(errors.max() / np.square(wanted, out=squares).mean())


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
        self._backends: dict[str, Backend] = {}

    def start(self) -> None:
        self._backend("")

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

    def _backend(self, engine: str) -> Backend:
        """Each engine has a backend of its own, so that they can take turns on one graph."""
        if engine not in self._backends:
            os.environ["GGML_SSD_TRIAL_ENGINE"] = engine
            self._backends[engine] = self._place.new_backend()
        return self._backends[engine]

    def _why_declined(self, rule: str, engine: str) -> str:
        counts = count_by_rule(partial(self._graph.compute, self._backend(engine)))[rule]
        if counts.declined or not counts.paths:
            return ", ".join(counts.declined) or "the rule does not apply"
        return f"it has no path {engine} here" if engine and set(counts.paths) != {engine} else ""

    def _fault(self, engine: str, tolerance: float) -> str:
        self._graph.reset()
        self._graph.compute(self._backend(engine))
        for output, values in self._wanted:
            if not (error := worst_nmse(self._graph.read(output), values)) <= tolerance:
                return f"its NMSE against stock is {error:.2g}" + (engine and f" on {engine}")
        return ""

    @_ending_if_hung()
    def run_ours(self, rule: str, engines: Sequence[str], tolerance: float, is_long: bool) -> Outcome:
        """The results are judged last, when the host replays the graph."""
        reasons = {engine: self._why_declined(rule, engine) for engine in engines}
        if all(reasons.values()):
            return Outcome(note=f"the backend declined: {reasons[engines[0]]}")
        backends = {engine: self._backend(engine) for engine in engines if not reasons[engine]}
        jobs = {name: Runnable.of(self._graph, each) for name, each in {"stock": self._place.stock, **backends}.items()}
        if is_long:
            seconds = {name: timing.sustain(job, _SETTLING_SECONDS, LONG_SECONDS) for name, job in jobs.items()}
        else:
            seconds = timing.sample(jobs, _SAMPLES)
        for engine in backends:
            if fault := self._fault(engine, tolerance):
                return Outcome(note=fault, is_wrong=True)
        return Outcome(seconds.pop("stock"), seconds)
