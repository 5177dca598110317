"""The spec of the rule indexer, and the same kernels through the C API."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.bench import replay
from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.interop.device import Device
from ggml_ssd.ops.indexer import reference
from ggml_ssd.ops.indexer.graph import add_chain
from ggml_ssd.ops.indexer.launch import index_pages
from ggml_ssd.ops.indexer.planning import SELECTED_PAGES, plan_index
from ggml_ssd.precision.compare import nmse
from ggml_ssd.spec import Card, Case, Column, Job, Row, Spec, Trial, require
from ggml_ssd.spec.benchmark import GPU, HOST, REPLAYED, STOCK, Prepared, needing
from ggml_ssd.spec.jobs import ADA
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Arrays, Measured, Workload, digest_of, refuse


class Batch(NamedTuple):
    queries: list[int]  # of each sequence
    lengths: list[int]
    n_head: int

    def __str__(self) -> str:
        return f"{max(self.lengths)}x{self.n_head}, {sum(self.queries)} queries in {len(self.queries)} sequences"


_BATCHES = [Batch([70, 0, 3], [2500, 0, 130], 4), Batch([257], [2200], 1), Batch([1] * 40, [300] * 40, 2)]
_LONG_BATCH = Batch([5, 700, 130], [300, 9000, 5140], 4)
_CHAIN, _LONG_CHAIN = Batch([70], [700], 4), Batch([129], [5012], 2)

_F16, _E4M3 = "float16", "float8_e4m3fn"


def _error(scores: NDArray[Any], exact: NDArray[np.float64]) -> float:
    """Of the pages that have a score."""
    scored = exact > np.finfo(np.float32).min
    return nmse(scores[scored], exact[scored])


@dataclass
class Scoring(Workload):
    """In the host it is the chain from GET_ROWS to TOP_K. Stock's scores have the same bounds as ours."""

    batch: Batch
    dtype: str = _F16

    peer_bound = None

    @cached_property
    def problem(self) -> reference.IndexProblem:
        return reference.draw_index_problem(*self.batch, self.dtype)

    @cached_property
    def exact(self) -> NDArray[np.float64]:
        return reference.exact_scores(self.problem)

    @cached_property
    def chain(self) -> reference.Chain:
        return reference.chain_of(self.problem)

    @cached_property
    def chain_exact(self) -> NDArray[np.float64]:
        return self.chain.exact_scores()

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        return [add_chain(graph, self.chain)]

    def error(self, outputs: Arrays, bound: None) -> float:
        scores = outputs[0].reshape(self.chain_exact.shape)
        refuse(self.chain.mismatch(scores, self.chain_exact, reference.QUERY_ROUNDING))
        return _error(scores, self.chain_exact)

    def error_of_op(self, selected: NDArray[Any], scores: NDArray[Any]) -> float:
        refuse(reference.score_mismatch(scores, self.exact))
        refuse(reference.selection_mismatch(selected, self.exact, self.problem.local_pages()))
        return _error(scores, self.exact)

    def moved_bytes(self) -> int:
        return self.chain.keys.nbytes + self.chain.mask.nbytes


class _FiniteScoring(Scoring):
    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        """For the tuner. A page that is masked has no finite score."""
        return [graph.output(graph.op("relu", *super().add_to(graph)))]


def _through_the_api(batch: Batch, dtype: str, place: Place) -> Measured:
    """The scores stay in scratch in one call, and go to the caller's array in another."""
    work, framework = Scoring(batch, dtype), place.framework
    arguments = work.problem.arguments(framework.upload)
    result, poisoned = index_pages(**arguments), framework.upload(np.full(work.exact.shape, np.nan, np.float32))
    scores = index_pages(**arguments, scores=poisoned, select=False).scores
    outputs = [framework.download(each) for each in (result.selected, scores)]
    return Measured(work.error_of_op(*outputs), None, result.plan.text, digest_of(outputs))


def _replayed(dtype: str, run_pages: int | None, work: Scoring) -> Prepared:
    """With its selection. The problem's values are E4M3's, so both types have the same exact scores."""
    framework, problem = work.place.framework, work.problem
    if dtype == _F16:
        q, keys = (reference.encode(reference.decode(each), _F16) for each in (problem.q, problem.keys))
        problem = replace(problem, q=q, keys=keys)
    call = partial(index_pages, plan=plan_index(problem.shape, Device.cuda(0), run_pages=run_pages))
    sets = [problem.arguments(framework.upload) for _ in range(work.place.count_sets(problem.keys.nbytes))]
    first = call(**sets[0], scores=framework.upload(np.full(work.exact.shape, np.nan, np.float32)))
    out = framework.empty((*problem.q.shape[:2], SELECTED_PAGES), "int32")
    runnable, (selected,) = replay.replayed(
        framework, lambda **each: [call(**each, out=out, scratch=first.scratch).selected], sets
    )
    return runnable, Measured(work.error_of_op(selected, framework.download(first.scores)), None, first.plan.text)


class IndexerSpec(Spec):
    rule, on = "indexer", "1"
    subject = "the page indexer"
    columns = {
        "stock": STOCK,
        "host": HOST,
        "f16": Column(REPLAYED, needing("framework", partial(_replayed, _F16, None)), GPU),
        "e4m3": Column(REPLAYED, needing("framework", partial(_replayed, _E4M3, None)), GPU),
        "f16-128": Column("with 128 pages in each task", needing("framework", partial(_replayed, _F16, 128)), GPU),
        "e4m3-128": Column("with 128 pages in each task", needing("framework", partial(_replayed, _E4M3, 128)), GPU),
    }
    shape_form = "KEYSxHEADS"
    shapes = ("32768x4",)
    unit = "queries"
    sizes = {"cuda": (512, 128, 16, 1), "cpu": (128,)}
    example = "--shapes 32768x4 --tokens 512"

    def workload(self, row: Row) -> Scoring:
        """One sequence, whose last tokens are the queries."""
        n_key, n_head = self.parse(row.shape)
        require(n_head in (1, 2, 4), f"{row.shape!r} is no shape: give KEYSxHEADS, with 1, 2 or 4 heads")
        require(row.size <= n_key, f"{row.size} queries are more than the {n_key} keys, which include theirs")
        fits = n_key <= 1 << 20 and row.size * n_key * n_head < 1 << 31  # stock writes every product out
        require(fits, f"{row.shape} at {row.size} queries is too large: the limits are 2^20 keys and 2^31 products")
        return Scoring(Batch([row.size], [n_key], n_head), _E4M3)

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        batches, chains = (_BATCHES, [_CHAIN]) if sanitized else ([*_BATCHES, _LONG_BATCH], [_CHAIN, _LONG_CHAIN])
        calls = [
            Case(f"{batch}, {dtype}", partial(_through_the_api, batch, dtype), large=batch == _LONG_BATCH)
            for batch, dtype in product(batches, [_F16, _E4M3] if card.compute_capability >= ADA else [_F16])
        ]
        in_host = [self.case("mma", str(batch), Scoring(batch), large=batch == _LONG_CHAIN) for batch in chains]
        return [Job("indexer", calls), self.job(in_host, "-chain")]

    def trials(self, card: Card) -> list[Trial]:
        """Its size is the tokens."""
        return [self.trial([lambda size: _FiniteScoring(Batch([size], [32768], 4))], (65, 256, 512), common=False)]
