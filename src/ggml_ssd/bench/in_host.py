"""SSM_SCAN nodes in the host's ggml: the column `stock` as it is, and `host` with the backend attached."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from ggml_ssd import library
from ggml_ssd.bench.workload import PEER_LIMIT, Contender, Job, Workload
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Backend, Ggml, Graph, add_scan, count_scans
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

    @contextlib.contextmanager
    def open(self, workload: Workload) -> Iterator[Callable[[str], Contender]]:
        with Graph(self.stock) as graph:
            nodes = [add_scan(graph, workload.problem) for _ in range(workload.n_set)]
            graph.allocate()

            def prepare(column: str) -> Contender:
                backend = self.stock if column == "stock" else self._ours
                graph.poison(nodes[-1].tensor)
                scans = count_scans(lambda: graph.compute(backend))
                job = Job(lambda: graph.launch(backend), backend.synchronize, len(nodes))
                if column == "stock":
                    if scans.paths:
                        raise UserError("the backend ran in the place of stock")
                    return Contender(job, nodes[-1].outputs(), PEER_LIMIT, "the host's own kernels")
                if scans.paths.total() != len(nodes):
                    raise UnsupportedError(
                        f"the backend declined: {', '.join(scans.declined) or 'it is not attached here'}"
                    )
                (path,) = scans.paths
                precision = library.describe()["settings"]["precision"]
                return Contender(job, nodes[-1].outputs(), bound(path, precision), f"{path}, {precision}")

            yield prepare
