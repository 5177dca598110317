"""Graphs in the host's ggml: the column `stock` as it is, and `host` with the backend attached."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from ggml_ssd import library
from ggml_ssd.bench.workload import PEER_LIMIT, Contender, Job, Workload
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Backend, Ggml, Graph, add_scan, count_by_rule
from ggml_ssd.hosts import Host
from ggml_ssd.ops import UnsupportedError
from ggml_ssd.precision.bounds import bound


class InHost:
    def __init__(self, host: Host, device: str, n_thread: int) -> None:
        self._ggml, self._device, self._n_thread = Ggml(host), device, n_thread
        self.stock = self._ggml.stock(device, n_thread)

    @functools.cached_property
    def _ours(self) -> Backend:
        return self._ggml.ours(self._device, self._n_thread)

    def backend(self, column: str) -> Backend:
        return self.stock if column == "stock" else self._ours

    def run_once(self, graph: Graph, column: str, rule: str, n_call: int) -> tuple[Job, float, str]:
        """Computes a graph that has `n_call` matches of `rule`. Gives its job, the limit of its error, and what ran."""
        backend = self.backend(column)
        counts = count_by_rule(lambda: graph.compute(backend))
        job = Job(lambda: graph.launch(backend), backend.synchronize, n_call)
        if column == "stock":
            if counts["scan"].paths:
                raise UserError("the backend ran in the place of stock")
            return job, PEER_LIMIT, "the host's own kernels"
        if counts[rule].paths.total() != n_call:
            reasons = counts[rule].declined or counts["scan"].declined
            raise UnsupportedError(f"the backend declined: {', '.join(reasons) or 'it is not attached here'}")
        (path,) = counts[rule].paths
        precision = library.describe()["settings"]["precision"]
        return job, bound(path, precision), f"{path}, {precision}"

    @contextlib.contextmanager
    def open(self, workload: Workload) -> Iterator[Callable[[str], Contender]]:
        with Graph(self.stock) as graph:
            nodes = [add_scan(graph, workload.problem) for _ in range(workload.n_set)]
            graph.allocate()

            def prepare(column: str) -> Contender:
                graph.poison(nodes[-1].tensor)
                job, limit, detail = self.run_once(graph, column, "scan", len(nodes))
                return Contender(job, nodes[-1].outputs(), limit, detail)

            yield prepare
