"""Checks and times every column on every workload."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np

from ggml_ssd.bench import timing
from ggml_ssd.bench.columns import Columns
from ggml_ssd.bench.settings import Settings
from ggml_ssd.bench.workload import Contender, Job, Source, SourceOf, Workload, moved_bytes
from ggml_ssd.errors import UserError
from ggml_ssd.ops import Shape, UnsupportedError
from ggml_ssd.precision.compare import STATE_AXES, Y_AXES, mismatch, nmse
from ggml_ssd.precision.problems import ROW_INPUTS, draw
from ggml_ssd.precision.reference import Outputs, reference

# The sets together are several times the last-level cache. A GPU gets more, to hide the launch of its graph.
_ROTATED_BYTES = 256 << 20
_SETS = {"cuda": (4, 32), "cpu": (2, 8)}


@dataclass(frozen=True)
class Cell:
    us: float | None = None  # the median
    us_min: float | None = None
    us_max: float | None = None
    nmse: float | None = None  # of y or the state, whichever is worse
    detail: str = ""  # what ran, or why nothing was timed
    failed: bool = False


@dataclass(frozen=True)
class Row:
    shape: str
    n_token: int
    moved_bytes: int
    cells: dict[str, Cell]

    def with_floor(self, copy_rate: float | None) -> "Row":
        floor = {"floor": Cell(us=1e6 * self.moved_bytes / copy_rate)} if copy_rate else {}
        return replace(self, cells=self.cells | floor)


def count_sets(device: str, n_byte: int) -> int:
    fewest, most = _SETS[device]
    return min(max(math.ceil(_ROTATED_BYTES / n_byte), fewest), most)


def failure(error: Exception) -> Cell:
    return Cell(detail=str(error), failed=not isinstance(error, UnsupportedError))


def timed(cells: dict[str, Cell], jobs: dict[str, Job], n_sample: int) -> dict[str, Cell]:
    """`cells`, with the times of those that have a job."""
    cells = dict(cells)
    for column, seconds in timing.sample(jobs, n_sample).items():
        us = [1e6 * each for each in seconds]
        cells[column] = replace(cells[column], us=statistics.median(us), us_min=min(us), us_max=max(us))
    return cells


class _HasJob(Protocol):
    @property
    def job(self) -> Job: ...


_Workload = TypeVar("_Workload")
_Contender = TypeVar("_Contender", bound=_HasJob)


def check_and_time(
    workload: _Workload,
    sources: Mapping[str, SourceOf[_Workload, _Contender]],
    judge: Callable[[str, _Contender], Cell],
    n_sample: int,
) -> dict[str, Cell]:
    """Prepares each column from its source, and times those whose results `judge` passes."""
    cells: dict[str, Cell] = {}
    jobs: dict[str, Job] = {}
    with contextlib.ExitStack() as stack:
        opened: dict[object, Callable[[str], _Contender]] = {}
        for column, source in sources.items():
            try:
                if source not in opened:
                    opened[source] = stack.enter_context(source.open(workload))
                contender = opened[source](column)
            except (UserError, MemoryError, RuntimeError) as error:  # the last is what frameworks raise for CUDA
                cells[column] = failure(error)
                continue
            cells[column] = judge(column, contender)
            if not cells[column].failed:
                jobs[column] = contender.job
        return timed(cells, jobs, n_sample)


def check(contender: Contender, exact: Outputs, heads: slice) -> Cell:
    """The reference is slow, so it covers some heads. The others must at least be finite."""
    errors = []
    for name, actual, wanted, axes in zip(("y", "state"), contender.outputs, exact, (Y_AXES, STATE_AXES), strict=True):
        if not np.isfinite(actual).all():
            return Cell(detail=f"{name} is not finite", failed=True)
        if fault := mismatch(name, actual[:, :, heads], wanted, contender.limit, axes):
            return Cell(detail=fault, failed=True)
        errors.append(nmse(actual[:, :, heads], wanted))
    return Cell(nmse=max(errors), detail=contender.detail)


def _measure_workload(workload: Workload, sources: dict[str, Source], n_sample: int) -> dict[str, Cell]:
    heads = slice(None, None, max(1, workload.problem.shape.n_head - 1))
    exact = reference(workload.problem.heads(heads))
    return check_and_time(workload, sources, lambda _, contender: check(contender, exact, heads), n_sample)


def measure(settings: Settings, columns: Columns) -> Iterator[Row]:
    for name, sizes in settings.shapes.items():
        longest = draw(Shape(*sizes, max(settings.tokens)))
        for n_token in settings.tokens:
            problem = replace(longest, **{rows: getattr(longest, rows)[:, :n_token] for rows in ROW_INPUTS})
            n_byte = moved_bytes(problem)
            workload = Workload(problem, count_sets(settings.device, n_byte))
            cells = _measure_workload(workload, columns.sources, settings.n_sample)
            yield Row(name, n_token, n_byte, cells).with_floor(columns.copy_rate)
