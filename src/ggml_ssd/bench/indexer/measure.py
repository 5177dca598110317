"""Checks and times every column on one case."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Protocol

from ggml_ssd.bench.indexer.settings import Case
from ggml_ssd.bench.measure import Cell, failure, timed
from ggml_ssd.bench.workload import Job
from ggml_ssd.errors import UserError
from ggml_ssd.precision.indexer import IndexProblem, draw_index_problem

Prepare = Callable[[str], tuple[Job, str]]  # gives a column's job and what it runs, or raises if its result is wrong


class Source(Protocol):
    def open(self, problem: IndexProblem) -> contextlib.AbstractContextManager[Prepare]:
        """Holds the problem's memory."""


def measure(case: Case, sources: Mapping[str, Source], n_sample: int) -> dict[str, Cell]:
    problem = draw_index_problem([case.n_query], [case.n_key], case.n_head, "float8_e4m3fn")
    cells: dict[str, Cell] = {}
    jobs: dict[str, Job] = {}
    with contextlib.ExitStack() as stack:
        opened: dict[Source, Prepare] = {}
        for column, source in sources.items():
            try:
                if source not in opened:
                    opened[source] = stack.enter_context(source.open(problem))
                jobs[column], detail = opened[source](column)
                cells[column] = Cell(detail=detail)
            except (UserError, MemoryError, RuntimeError) as error:  # the last is what frameworks raise for CUDA
                cells[column] = failure(error)
        return timed(cells, jobs, n_sample)
