"""How the page indexer would share its work on a device. Nothing here needs arrays or a GPU."""

from ctypes import Structure
from dataclasses import dataclass

from ggml_ssd.interop import capi
from ggml_ssd.interop.capi import ArgumentError
from ggml_ssd.interop.device import UNREAD_POINTER, Device, check_count
from ggml_ssd.interop.header import struct

HEAD_DIM = 128
PAGE_KEYS = 128
SELECTED_PAGES = 16
HEAD_COUNTS = (1, 2, 4)
RUN_PAGES = range(8, 129)
INDEX_TYPES = {"float8_e4m3fn": 3, "float16": 1}


def count_pages(n_key: int) -> int:
    return -(-n_key // PAGE_KEYS)


@dataclass(frozen=True)
class IndexShape:
    """The sizes of a call of `index_pages`."""

    n_token: int  # the queries of all sequences together
    n_head: int
    max_keys: int  # the most that a sequence has
    n_seq: int = 1
    dtype: str = "float8_e4m3fn"
    own_scores: bool = False  # the call has `scores`, or no selection, so scratch need not hold them

    def __post_init__(self) -> None:
        check_count("n_token", self.n_token, least=0)
        for name in ("n_head", "max_keys", "n_seq"):
            check_count(name, getattr(self, name))
        if self.n_head not in HEAD_COUNTS:
            raise ArgumentError(f"n_head: expected 1, 2 or 4, got {self.n_head}")
        if self.dtype not in INDEX_TYPES:
            raise ArgumentError(f"dtype: expected {' or '.join(INDEX_TYPES)}, got {self.dtype!r}")

    @property
    def max_pages(self) -> int:
        """The columns of the page table, and the least pitch of the scores."""
        return count_pages(self.max_keys)

    def params(self) -> Structure:
        """The C struct with these sizes and no tensors."""
        kind, scores = INDEX_TYPES[self.dtype], UNREAD_POINTER if self.own_scores else None
        return struct("index_params", self, n_page=1, type=kind, scores=scores, score_pitch=self.max_pages)


@dataclass(frozen=True)
class IndexPlan:
    run_pages: int  # in one task
    n_block: int
    scratch_bytes: int
    text: str

    def __str__(self) -> str:
        return self.text

    def struct(self) -> Structure:
        return struct("index_plan", self, text=b"")


def _check_run(name: str, run_pages: int) -> None:
    if run_pages not in RUN_PAGES or isinstance(run_pages, float):
        raise ArgumentError(f"{name}: expected a run of {RUN_PAGES[0]} to {RUN_PAGES[-1]} pages, got {run_pages!r}")


def plan_index(shape: IndexShape, device: Device, *, run_pages: int | None = None) -> IndexPlan:
    """Plans `index_pages`, or raises UnsupportedError if `device` has no MMA instruction for the type.

    A task scores a tile of 256 pairs of a query and a head against a run of 8 to 128 pages. By default the run is
    chosen to give each SM about one task. The results do not depend on it.
    """
    if run_pages is not None:
        _check_run("run_pages", run_pages)
    chosen = struct("index_plan")
    capi.library().ggml_ssd_plan_index(shape.params(), run_pages or 0, device.facts(), chosen)
    return IndexPlan(chosen.run_pages, chosen.n_block, chosen.scratch_bytes, chosen.text.decode())


def check_plan(plan: object, shape: IndexShape, device: Device) -> None:
    """A plan serves any call that its scratch is large enough for."""
    if not isinstance(plan, IndexPlan):
        raise ArgumentError(f"plan: expected one from plan_index, got {type(plan).__name__}")
    _check_run("plan", plan.run_pages)
    needed = plan_index(shape, device, run_pages=plan.run_pages).scratch_bytes
    if plan.scratch_bytes < needed:
        raise ArgumentError(f"plan: has {plan.scratch_bytes} bytes of scratch, but this call needs {needed}")
