"""The process that holds a host. It runs one size of a trial as stock, and then with the backend."""

import signal
import statistics
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.bench import timing
from ggml_ssd.bench.jobs import Job
from ggml_ssd.check.trials import Build, Trial, Work
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Ggml, Graph, count_by_rule
from ggml_ssd.hosts import Host

_ROTATED_BYTES = 192 << 20  # the copies of the work together are larger than any card's cache
_MOST_COPIES = 16
_SAMPLES = 3
_RUN = 4096  # values that are judged together, so that one wrong tile shows
_HANG_SECONDS = 120

Values = NDArray[np.float32]


@dataclass(frozen=True)
class Setup:
    host: Host
    device: str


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


def fill(graph: Graph, point: Point) -> list[Work]:
    """A node of the host's follows each copy, so that ours pay for getting into the graph."""
    copies: list[Work] = []
    while len(copies) < _MOST_COPIES and sum(work.n_byte for work in copies) < _ROTATED_BYTES and graph.is_half_empty:
        copies.append(point.build(graph, point.size))
        graph.output(graph.op("relu", graph.view(copies[-1].outputs[0], (1, 4), (4,))))
    graph.allocate()
    return copies


class Worker:
    def __init__(self, setup: Setup, _column: str) -> None:
        ggml = Ggml(setup.host)
        ggml.log_only_errors()
        self._stock = ggml.stock(setup.device)
        self._ours = ggml.ours(setup.device)

    def serve(self, connection: Connection) -> None:
        """For each point it answers twice: with what kept stock from running it, if anything, and then the outcome."""
        while True:
            signal.alarm(0)
            point: Point = connection.recv()
            signal.alarm(_HANG_SECONDS)
            with Graph(self._stock) as graph:
                try:
                    copies = fill(graph, point)
                    wanted = self._run_stock(graph, copies[-1])
                except (UserError, MemoryError) as error:
                    connection.send(str(error) or "there is too little memory")
                    continue
                connection.send("")
                connection.recv()
                connection.send(self._run_ours(graph, point, copies[-1], wanted))

    def _run_stock(self, graph: Graph, work: Work) -> list[Values]:
        graph.compute(self._stock)
        wanted = [graph.read(output) for output in work.outputs]
        if not all(np.isfinite(values).all() for values in wanted):
            raise UserError("stock's own result is not finite")
        return wanted

    def _run_ours(self, graph: Graph, point: Point, work: Work, wanted: list[Values]) -> Outcome:
        """The result is judged last, when the host replays the graph."""
        counts = count_by_rule(partial(graph.compute, self._ours))[point.trial.rule]
        if counts.declined or not counts.paths:
            return Outcome(note=f"the backend declined: {', '.join(counts.declined) or 'the rule does not apply'}")
        speedup = self._time(graph)
        graph.reset()
        graph.compute(self._ours)
        for output, values in zip(work.outputs, wanted, strict=True):
            if not (error := worst_nmse(graph.read(output), values)) <= point.trial.tolerance:
                return Outcome(note=f"its NMSE against stock is {error:.2g}", is_wrong=True)
        return Outcome(speedup)

    def _time(self, graph: Graph) -> float:
        backends = {"stock": self._stock, "ours": self._ours}
        jobs = {name: Job(partial(graph.launch, each), each.synchronize, 1) for name, each in backends.items()}
        stock, ours = map(statistics.median, timing.sample(jobs, _SAMPLES).values())
        return stock / ours
