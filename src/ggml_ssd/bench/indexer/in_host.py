"""The chain from GET_ROWS to TOP_K in the host: the column `stock` as it is, and `host` with the rule."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from ggml_ssd.bench.indexer.measure import Contender
from ggml_ssd.bench.measure import count_sets
from ggml_ssd.bench.workload import Job
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Backend, Ggml, Graph, count_by_rule
from ggml_ssd.ggml.indexer import add_chain
from ggml_ssd.hosts import Host
from ggml_ssd.ops import UnsupportedError
from ggml_ssd.precision.indexer import QUERY_ROUNDING, IndexProblem, chain_of


class InHost:
    def __init__(self, host: Host, device: str, n_thread: int) -> None:
        self._ggml, self._device = Ggml(host), device
        self._place = ("CUDA0" if device == "cuda" else "CPU", n_thread)
        self._stock = self._ggml.stock(*self._place)

    @functools.cached_property
    def _ours(self) -> Backend:
        return self._ggml.ours(*self._place)

    @contextlib.contextmanager
    def open(self, problem: IndexProblem) -> Iterator[Callable[[str], Contender]]:
        chain = chain_of(problem)
        n_set = count_sets(self._device, chain.keys.nbytes + chain.mask.nbytes)
        with Graph(self._stock) as graph:
            last = [add_chain(graph, chain) for _ in range(n_set)][-1]
            graph.allocate()
            exact = chain.exact_scores()

            def prepare(column: str) -> Contender:
                backend = self._stock if column == "stock" else self._ours
                graph.poison(last.pooled)
                counts = count_by_rule(lambda: graph.compute(backend))["indexer"]
                if column == "stock" and counts.paths:
                    raise UserError("the backend ran in the place of stock")
                if column == "host" and counts.paths.total() != n_set:
                    raise UnsupportedError(f"the backend declined: {', '.join(counts.declined) or 'it needs a GPU'}")
                if fault := chain.mismatch(last.scores(), exact, QUERY_ROUNDING):
                    raise UserError(fault)
                job = Job(lambda: graph.launch(backend), backend.synchronize, n_set)
                return Contender(job, ", ".join(counts.paths) or "the host's own kernels")

            yield prepare
