"""One scan against float64: our paths, stock's, and emulated number formats, each beside its bound."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Backend, Ggml, Graph
from ggml_ssd.hosts import find_host
from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.interop.frameworks import Framework, NumPy, framework_for
from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.ops.mamba2.emulation import FORMATS, emulate
from ggml_ssd.ops.mamba2.graph import add_scan, split_outputs
from ggml_ssd.ops.mamba2.launch import scan
from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.ops.mamba2.problems import VALUE_RANGES, Problem
from ggml_ssd.ops.mamba2.reference import Outputs, reference
from ggml_ssd.precision.compare import nmse
from ggml_ssd.sweep.table import Table


@dataclass(frozen=True)
class Subject:
    name: str
    kind: str  # "ours", "stock" or "emulated"
    bound: float
    run: Callable[[Problem], Outputs]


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


def _run_ours(framework: Framework, path: str, precision: str, problem: Problem) -> Outputs:
    result = scan(**problem.arguments(framework.upload), path=path, precision=precision)
    return Outputs(*map(framework.download, result))


def _run_stock(backend: Backend, problem: Problem) -> Outputs:
    with Graph(backend) as graph:
        node = add_scan(graph, problem)
        graph.allocate()
        graph.compute(backend)
        return split_outputs(graph.read(node), problem.shape)


class Study:
    """The subjects that can run `sizes` on this machine. `dropped` says why the others cannot."""

    def __init__(self, device: str, host_dir: Path | None, sizes: tuple[int, int, int, int]) -> None:
        self.sizes = sizes
        self.subjects: list[Subject] = []
        self.dropped: dict[str, str] = {}
        if device == "cuda":
            framework = framework_for(device)
            for precision, suffix in (("fast", ""), ("strict", "-strict")):
                for path in ("fused", "gemm"):
                    self._add_ours(path + suffix, framework, path, precision)
        self._add_ours("cpu", NumPy(), "cpu", "fast")
        host = find_host(host_dir) if host_dir else None  # one that was named must exist
        try:
            backend = Ggml(host or find_host()).stock("CPU" if device == "cpu" else "CUDA0")
            _run_stock(backend, self._problem("usual", 1))
            self.subjects.append(Subject("stock", "stock", bounds.FAST, partial(_run_stock, backend)))
        except UserError as error:
            self.dropped["stock"] = str(error)
        for name, form in FORMATS.items():
            self.subjects.append(Subject(name, "emulated", form.bound, partial(emulate, form=form)))

    def _add_ours(self, name: str, framework: Framework, path: str, precision: str) -> None:
        run = partial(_run_ours, framework, path, precision)
        try:
            run(self._problem("usual", 1))
            self.subjects.append(Subject(name, "ours", bounds.bound(path, precision), run))
        except UnsupportedError as error:
            self.dropped[name] = str(error)

    def _problem(self, values: str, n_token: int) -> Problem:
        return VALUE_RANGES[values](Shape(*self.sizes, n_token))

    def measure(self, values: str, n_token: int) -> Row:
        problem = self._problem(values, n_token)
        exact = reference(problem)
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
        shape = "{} heads x {}, {} groups, d_state {}".format(*self.sizes)
        emulated = ", ".join(each.name for each in self.subjects if each.kind == "emulated")
        return Table(
            [f"NMSE against float64, the worse of y and the state; {shape}; {device_name}"],
            ["values", "tokens", *(each.name for each in self.subjects)],
            "<>" + "<" * len(self.subjects),
            lines,
            [
                f"! marks an error over its bound. Emulated: {emulated}.",
                *(f"Left out {name}: {reason}" for name, reason in self.dropped.items()),
            ],
        )
