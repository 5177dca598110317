"""The columns of one process. On each workload they are prepared and checked, and only then timed."""

import argparse
import contextlib
import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ggml_ssd.bench import timing
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ggml.graph import Tensor
from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.spec import Spec
from ggml_ssd.spec.benchmark import Column, Prepare, Prepared, Runnable, needing
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Measured, Workload


@dataclass(frozen=True)
class Cell:
    us: float | None = None  # the median
    us_min: float | None = None
    us_max: float | None = None
    nmse: float | None = None  # of the worst output
    bound: float | None = None
    detail: str = ""  # what ran, or why nothing was timed
    failed: bool = False


class Runner:
    def __init__(self, place: Place, spec: Spec, columns: Mapping[str, Column]) -> None:
        self._place, self._rules, self._columns = place, (spec.rule, *spec.inner_rules), columns
        self._started: dict[str, Prepare] = {}
        self._held = contextlib.ExitStack()
        self._graph: tuple[Graph, Sequence[Tensor]] | None = None
        self._cells: dict[str, Cell] = {}
        self._runnables: dict[str, Runnable] = {}

    def start(self, args: argparse.Namespace) -> dict[str, str]:
        """Gives the reason for each column that cannot be had."""
        dropped = {}
        for name, column in self._columns.items():
            start = column.start or needing("stock", functools.partial(self._in_host, name))
            try:
                self._started[name] = start(self._place, args)
            except (UserError, MemoryError) as error:
                dropped[name] = str(error)
        return dropped

    def prepare(self, workload: Workload) -> tuple[int, int]:
        """Gives the bytes that it moves and its FLOPs, or zeros if the host lacks its type."""
        self._place.empty_cache()
        work = workload.at(self._place)
        for name, prepare in self._started.items():
            try:
                self._runnables[name], found = prepare(work)
                self._cells[name] = Cell(nmse=found.nmse, bound=found.bound, detail=found.detail)
            except (UserError, MemoryError, RuntimeError) as error:  # the last is what frameworks raise for CUDA
                detail = str(error) or "there is too little memory"
                self._cells[name] = Cell(detail=detail, failed=not isinstance(error, UnsupportedError))
        try:
            return work.moved_bytes(), work.flops()
        except (UserError, MemoryError):
            return 0, 0

    def time(self, n_sample: int) -> dict[str, Cell]:
        """The cells of what was prepared, which is then freed."""
        with self._held:
            cells, samples = self._cells, timing.sample(self._runnables, n_sample)
            self._cells, self._runnables, self._graph = {}, {}, None
        for name, seconds in samples.items():
            us = [1e6 * each for each in seconds]
            cells[name] = replace(cells[name], us=statistics.median(us), us_min=min(us), us_max=max(us))
        return cells

    def _fresh_graph(self, work: Workload) -> tuple[Graph, Sequence[Tensor]]:
        """The columns share it. Each finds its inputs as drawn, and NaN in every node."""
        if self._graph:
            self._graph[0].reset()
        else:
            graph = self._held.enter_context(Graph(self._place.stock))
            tensors = work.add_calls(graph)
            graph.allocate()
            self._graph = graph, tensors
        return self._graph

    def _in_host(self, name: str, work: Workload) -> Prepared:
        """The counters show who ran the graph."""
        is_stock, wanted = name == "stock", self._columns[name].path
        if wanted and not work.has_path(wanted):
            raise UnsupportedError("the path is not for this type of weights")
        backend = self._place.stock if is_stock else self._place.backend
        graph, tensors = self._fresh_graph(work)
        by_rule = count_by_rule(lambda: graph.compute(backend))
        counts = [by_rule[rule] for rule in self._rules]
        path = ", ".join(counts[0].paths)
        if is_stock and any(each.paths for each in counts):
            raise UserError("the backend ran in the place of stock")
        if not is_stock and counts[0].paths.total() != work.n_call() * work.n_take():
            silent = "the rule does not apply" + " on the CPU" * (self._place.device == "cpu")
            reasons = next((each.declined for each in counts if each.declined), [silent])
            raise UnsupportedError(f"the backend declined: {', '.join(reasons)}")
        if wanted and path != wanted:
            raise UnsupportedError(f"the backend took the path {path} in its place")
        bound = work.peer_bound if is_stock else work.bound(path)
        error = work.error([graph.read(each) for each in tensors], bound)
        return Runnable.of(graph, backend, work.n_call()), Measured(error, bound, path or "the host's own kernels")
