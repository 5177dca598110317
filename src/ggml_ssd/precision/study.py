"""One op against float64: our paths, stock's, and emulated number formats, each beside its bound."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Backend, Ggml, Graph
from ggml_ssd.ggml.graph import Tensor
from ggml_ssd.hosts import find_host
from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.precision.compare import nmse
from ggml_ssd.precision.formats import Format
from ggml_ssd.sweep.table import Table

_Problem = TypeVar("_Problem")
Outputs = Sequence[Any]  # y, and then the states


@dataclass(frozen=True)
class Subject:
    name: str
    kind: str  # "ours", "stock" or "emulated"
    bound: float
    run: Callable[[Any], Outputs]


@dataclass(frozen=True)
class Errors:
    """NMSE; infinite for an output that is not finite."""

    y: float
    state: float

    @property
    def worst(self) -> float:
        return max(self.y, self.state)


@dataclass(frozen=True)
class Row:
    values: str
    n_token: int
    errors: dict[str, Errors]


class Study(ABC, Generic[_Problem]):
    """The subjects that can run a shape on this machine. `dropped` says why the others cannot."""

    default_shape: str
    value_ranges: Sequence[str]  # "usual" is one
    stock_bound: float
    formats: Mapping[str, Format]

    def __init__(self, device: str, host_dir: Path | None, shape: str) -> None:
        self.sizes, self.shape_text = self._parse(shape)
        self.subjects: list[Subject] = []
        self.dropped: dict[str, str] = {}
        self._add_our_paths(device)
        host = find_host(host_dir) if host_dir else None  # one that was named must exist
        try:
            backend = Ggml(host or find_host()).stock("CPU" if device == "cpu" else "CUDA0")
            self._add(Subject("stock", "stock", self.stock_bound, partial(self._run_stock, backend)))
        except UserError as error:
            self.dropped["stock"] = str(error)
        for name, form in self.formats.items():
            self.subjects.append(Subject(name, "emulated", form.bound, partial(self._emulate, form=form)))

    @abstractmethod
    def _parse(self, shape: str) -> tuple[dict[str, int], str]:
        """The sizes by name, and in words."""

    @abstractmethod
    def _problem(self, values: str, n_token: int) -> _Problem: ...

    @abstractmethod
    def _reference(self, problem: _Problem) -> Outputs: ...

    @abstractmethod
    def _emulate(self, problem: _Problem, form: Format) -> Outputs: ...

    @abstractmethod
    def _add_our_paths(self, device: str) -> None: ...

    @abstractmethod
    def _node(self, graph: Graph, problem: _Problem) -> Tensor: ...

    @abstractmethod
    def _split(self, node: NDArray[Any], problem: _Problem) -> Outputs: ...

    def _run_stock(self, backend: Backend, problem: _Problem) -> Outputs:
        with Graph(backend) as graph:
            node = self._node(graph, problem)
            graph.allocate()
            graph.compute(backend)
            return self._split(graph.read(node), problem)

    def _add(self, subject: Subject) -> None:
        try:
            subject.run(self._problem("usual", 1))
            self.subjects.append(subject)
        except UnsupportedError as error:
            self.dropped[subject.name] = str(error)

    def measure(self, values: str, n_token: int) -> Row:
        problem = self._problem(values, n_token)
        exact = self._reference(problem)[:2]
        return Row(values, n_token, {each.name: Errors(*map(nmse, each.run(problem), exact)) for each in self.subjects})

    def failures(self, rows: Sequence[Row]) -> list[str]:
        """Where one of our paths is over its bound. Stock and the emulations are there to compare with."""
        return [
            f"{each.name} on {row.values} at {row.n_token} tokens: NMSE {error:.2g} is over {each.bound:.0e}"
            for row in rows
            for each in self.subjects
            if each.kind == "ours" and (error := row.errors[each.name].worst) > each.bound
        ]

    def table(self, rows: Sequence[Row], device_name: str) -> Table:
        def cell(error: float, bound: float) -> str:
            return (f"{error:.1e}" if math.isfinite(error) else "NaN") + (" !" if error > bound else "")

        lines = [["bound", "", *(f"{each.bound:.0e}" for each in self.subjects)]]
        for row in rows:
            cells = (cell(row.errors[each.name].worst, each.bound) for each in self.subjects)
            lines.append([row.values, str(row.n_token), *cells])
        emulated = ", ".join(each.name for each in self.subjects if each.kind == "emulated")
        return Table(
            [f"NMSE against float64, the worse of y and the state; {self.shape_text}; {device_name}"],
            ["values", "tokens", *(each.name for each in self.subjects)],
            "<>" + "<" * len(self.subjects),
            lines,
            [
                f"! marks an error over its bound. Emulated: {emulated}.",
                *(f"Left out {name}: {reason}" for name, reason in self.dropped.items()),
            ],
        )
