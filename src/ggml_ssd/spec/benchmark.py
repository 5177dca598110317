"""What a rule gives `ggml-ssd bench`: the rows of a table, and its columns."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ggml_ssd.ggml import Backend, Graph
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Measured

ANY_DEVICE, GPU, CPU = ("cuda", "cpu"), ("cuda",), ("cpu",)


@dataclass(frozen=True)
class Runnable:
    launch: Callable[[], object]  # may return before the work is done
    synchronize: Callable[[], object]
    n_call: int  # in one launch
    keeps: object = None  # the memory of a captured graph, which does not keep that alive

    @staticmethod
    def of(graph: Graph, backend: Backend, n_call: int = 1) -> "Runnable":
        return Runnable(partial(graph.launch, backend), backend.synchronize, n_call)


Prepared = tuple[Runnable, Measured]  # it has been run, and its result is right
Prepare = Callable[[Any], Prepared]  # of the rule's own kind of workload
Start = Callable[[Place, argparse.Namespace], Prepare]  # raises UserError if the column cannot be had


@dataclass(frozen=True)
class Column:
    help: str
    start: Start | None = None  # None: it runs the workload's graph in the host
    devices: Sequence[str] = ANY_DEVICE  # on which it can be chosen
    usual_on: Sequence[str] = ANY_DEVICE  # those of them on which it need not be
    setting: str = ""  # a value of the rule's own. The backend reads it once, so the column gets a process.
    path: str = ""  # that the rule must take


def needing(part: str, prepare: Prepare) -> Start:
    """For a column that needs only a part of its `Place`, such as "framework" or "torch"."""

    def start(place: Place, _args: argparse.Namespace) -> Prepare:
        getattr(place, part)
        return prepare

    return start


# The driver knows the columns `stock` and `floor` by those names.
STOCK = Column("the host's own nodes")
HOST = Column("ours, attached to that host")
REPLAYED = "ours through the C API, replayed from a CUDA graph (needs CuPy or PyTorch)"
FLOOR = Column("the bytes that must be moved, at the device's measured copy rate")


@dataclass(frozen=True)
class Option:
    """A flag that not every benchmark has. Several may offer the same one, with the same settings."""

    flag: str
    help: str
    default: object
    settings: Mapping[str, Any]  # for add_argument
    heading: str = ""  # if each of its values gives rows

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")


def types_option(*default: str) -> Option:
    return Option("--types", "of the weights", default, {"nargs": "+", "metavar": "TYPE"}, "type")


class Row(NamedTuple):
    shape: str
    choices: Mapping[str, Any]  # of the options, by heading
    size: int  # a value of --tokens
