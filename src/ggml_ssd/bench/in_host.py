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

    def run_counted(self, graph: Graph, column: str, rule: str, n_call: int, if_silent: str) -> tuple[Job, str]:
        """Computes a graph that has `n_call` matches of `rule`, and shows by the counters who ran them.

        Gives its job, and what ran. `if_silent` stands for the reason where the backend declines without one.
        """
        backend = self.stock if column == "stock" else self._ours
        counts = count_by_rule(lambda: graph.compute(backend))
        own, scans = counts[rule], counts["scan"]
        if column == "stock" and (own.paths or scans.paths):
            raise UserError("the backend ran in the place of stock")
        if column != "stock" and own.paths.total() != n_call:
            raise UnsupportedError(f"the backend declined: {', '.join(own.declined or scans.declined) or if_silent}")
        job = Job(lambda: graph.launch(backend), backend.synchronize, n_call)
        return job, ", ".join(own.paths) or "the host's own kernels"

    def run_once(self, graph: Graph, column: str, rule: str, n_call: int) -> tuple[Job, float, str]:
        """The same for scans and mixers. Gives the job, the limit of its error, and what ran."""
        job, path = self.run_counted(graph, column, rule, n_call, "it is not attached here")
        if column == "stock":
            return job, PEER_LIMIT, path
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
