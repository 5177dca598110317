"""What a rule gives tools/gpu-check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ggml_ssd.ggml import Graph
from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Measured, Workload, digest_of, refuse

AMPERE, ADA, HOPPER = 80, 89, 90
HOST_RUNS = 3  # the host launches a graph, then captures it, and then replays it


@dataclass(frozen=True)
class Card:
    name: str
    compute_capability: int  # 0 for the CPU

    @property
    def is_gpu(self) -> bool:
        return self.compute_capability > 0


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[Place], Measured]  # raises if it fails. It is pickled: use a `partial` of a module's function.
    large: bool = False  # too slow for racecheck, and for a CPU


@dataclass(frozen=True)
class Job:
    """The cases of one process. The backend reads its settings once, so each choice of them is a job."""

    name: str  # its first word is what `tools/sanitize --rules` calls it
    cases: Sequence[Case]
    settings: Mapping[str, str] = field(default_factory=dict)
    in_host: bool = False
    uses_cublas: bool = False


class HostLacksError(Exception):
    """The case is skipped, because this llama.cpp has no such op or type."""


def in_host(rule: str, path: str, n_run: int, workload: Workload, place: Place) -> Measured:
    """Every run starts on memory that is full of NaN, and must give the bits of the first."""
    work = workload.at(place)
    with Graph(place.backend) as graph:
        try:
            tensors = work.add_to(graph)
        except UnsupportedError as error:
            raise HostLacksError(str(error)) from None
        graph.allocate()
        place.compute(graph, rule, path, work.n_take())
        measured = work.measure([graph.read(each) for each in tensors], work.bound(path), path)
        for _ in range(n_run - 1):
            graph.reset()
            place.compute(graph, rule, path, work.n_take())
            if digest_of([graph.read(each) for each in tensors]) != measured.digest:
                refuse("a second run gives other bits")
        return work.review(graph, tensors, measured)
