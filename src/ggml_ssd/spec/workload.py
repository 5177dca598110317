"""One call of an op on seeded inputs, and how its result is judged."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.errors import UserError
from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.precision.compare import mismatch, nmse
from ggml_ssd.spec.place import Place

Arrays = Sequence[NDArray[Any]]
_Self = TypeVar("_Self", bound="Work")


@dataclass(frozen=True)
class Measured:
    """What a run that passed has found."""

    nmse: float  # against float64, of its worst output
    bound: float | None = None  # of that; None where each element has a bound of its own
    detail: str = ""  # what ran
    digest: str = ""  # of the outputs' bytes


class WrongResultError(UserError):
    pass


def refuse(fault: str | None) -> None:
    if fault:
        raise WrongResultError(fault)


def hold(name: str, actual: NDArray[Any], exact: NDArray[Any], bound: float, axes: Sequence[str]) -> float:
    """The NMSE, once it is shown to be within `bound`. A value that is not finite never is."""
    refuse(mismatch(name, actual, exact, bound, axes))
    return nmse(actual, exact)


def hold_finite(*outputs: NDArray[Any]) -> None:
    """For outputs of which a slow reference covers only a part."""
    refuse(None if all(np.isfinite(each).all() for each in outputs) else "the result is not finite")


def hold_to_stock(measured: Measured, stock: float, factor: float) -> Measured:
    """`stock` is its NMSE on the same inputs, of which ours may be `factor` times."""
    if not measured.nmse <= factor * stock:
        refuse(f"its NMSE of {measured.nmse:.3g} is greater than {factor:.3g} times stock's {stock:.3g}")
    return replace(measured, detail=f"{measured.detail}; stock's NMSE is {stock:.2g}")


def digest_of(outputs: Arrays) -> str:
    return hashlib.sha256(b"".join(each.tobytes() for each in outputs)).hexdigest()[:16]


class Arguments:
    """For a dataclass of NumPy arrays and numbers, under the names that an op's function gives them."""

    def arguments(self, convert: Callable[[NDArray[Any]], Any] = np.asarray) -> dict[str, Any]:
        return {name: convert(value) if isinstance(value, np.ndarray) else value for name, value in vars(self).items()}


class Work(ABC):
    """Nodes to run. That is all that the tuner needs, as it compares with stock.

    A subclass is a dataclass of sizes, which can be pickled. It draws its inputs in cached properties.
    """

    place: Place

    def at(self: _Self, place: Place) -> _Self:
        """The copy that a driver runs. What it draws is freed with it."""
        placed = copy.copy(self)
        placed.place = place
        return placed

    @abstractmethod
    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        """Adds the nodes, with inputs of their own, and gives the outputs, which are dense F32."""

    @abstractmethod
    def moved_bytes(self) -> int:
        """The least that it reads and writes."""

    def footprint(self) -> int:
        """The bytes that it touches, which say how many copies of it defeat the cache."""
        return self.moved_bytes()


class Workload(Work):
    """Work that has a float64 reference."""

    # Stock's error, or a peer's, is reported and not judged. This limit only shows that it computes the same function.
    peer_bound: ClassVar[float | None]

    def bound(self, path: str) -> float | None:
        """Of our NMSE. None where each element has a bound of its own."""
        return None

    @abstractmethod
    def error(self, outputs: Arrays, bound: Any) -> float:
        """The NMSE of outputs, which may be flat. It raises `WrongResultError` past our bound, or a peer's."""

    def measure(self, outputs: Arrays, bound: float | None, detail: str) -> Measured:
        digest = digest_of(outputs)
        return Measured(self.error(outputs, bound), bound, detail, digest)

    def review(self, graph: Graph, tensors: Sequence[Tensor], measured: Measured) -> Measured:
        """Any further demand of a case, once it has passed in the host."""
        return measured

    def flops(self) -> int:
        """0 where only the bytes matter."""
        return 0

    def n_take(self) -> int:
        """How often its rule counts it."""
        return 1

    def has_path(self, path: str) -> bool:
        return True

    def n_call(self) -> int:
        """In one launch of a benchmark."""
        return self.place.count_sets(self.footprint())

    def add_calls(self, graph: Graph) -> Sequence[Tensor]:
        """The graph of such a launch. Gives the outputs of its last call."""
        return [self.add_to(graph) for _ in range(self.n_call())][-1]
