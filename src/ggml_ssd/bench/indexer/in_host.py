"""The chain from GET_ROWS to TOP_K in the host: the column `stock` as it is, and `host` with the rule."""

import contextlib
from collections.abc import Callable, Iterator

from ggml_ssd.bench.in_host import InHost
from ggml_ssd.bench.indexer.measure import Contender
from ggml_ssd.bench.measure import count_sets
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Graph
from ggml_ssd.ggml.indexer import add_chain
from ggml_ssd.precision.indexer import QUERY_ROUNDING, IndexProblem, chain_of


class HostSource:
    def __init__(self, in_host: InHost, device: str) -> None:
        self._in_host, self._device = in_host, device

    @contextlib.contextmanager
    def open(self, problem: IndexProblem) -> Iterator[Callable[[str], Contender]]:
        chain = chain_of(problem)
        n_set = count_sets(self._device, chain.keys.nbytes + chain.mask.nbytes)
        with Graph(self._in_host.stock) as graph:
            last = [add_chain(graph, chain) for _ in range(n_set)][-1]
            graph.allocate()
            exact = chain.exact_scores()

            def prepare(column: str) -> Contender:
                graph.poison(last.pooled)
                job, detail = self._in_host.run_counted(graph, column, "indexer", n_set, "it needs a GPU")
                if fault := chain.mismatch(last.scores(), exact, QUERY_ROUNDING):
                    raise UserError(fault)
                return Contender(job, detail)

            yield prepare
