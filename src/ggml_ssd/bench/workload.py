"""What is timed, and what times it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ggml_ssd.precision.problems import Problem
from ggml_ssd.precision.reference import Outputs

# A peer's error is reported, not judged. This limit only shows that it computes the same function.
PEER_LIMIT = 1e-3


@dataclass(frozen=True)
class Workload:
    """One problem, to be copied `n_set` times, so that no scan finds its inputs in the cache."""

    problem: Problem
    n_set: int


def moved_bytes(problem: Problem) -> int:
    """The least that an F32 scan reads and writes: x, y, dt, B, C and both states."""
    states = 4 * problem.shape.n_seq * math.prod(problem.shape.state_axes)
    return 2 * problem.x.nbytes + problem.dt.nbytes + problem.B.nbytes + problem.C.nbytes + 2 * states


@dataclass(frozen=True)
class Job:
    launch: Callable[[], object]  # may return before the work is done
    synchronize: Callable[[], object]
    n_call: int  # in one launch


@dataclass(frozen=True)
class Contender:
    job: Job
    outputs: Outputs  # of the job, run once on poisoned memory
    limit: float  # of their NMSE
    detail: str  # what ran


_Workload = TypeVar("_Workload", contravariant=True)
_Contender = TypeVar("_Contender", covariant=True)


class SourceOf(Protocol[_Workload, _Contender]):
    def open(self, workload: _Workload) -> AbstractContextManager[Callable[[str], _Contender]]:
        """Holds the workload's memory, and gives a function that prepares one of this source's columns."""


Source = SourceOf[Workload, Contender]
