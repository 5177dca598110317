"""How decode attention would be tiled and split on a device. Nothing here needs arrays or a GPU."""

import math
from ctypes import Structure, pointer
from dataclasses import dataclass
from numbers import Real

from ggml_ssd.interop import capi
from ggml_ssd.interop.capi import ArgumentError
from ggml_ssd.interop.device import Device, check_count
from ggml_ssd.interop.header import struct

HEAD_DIM = 128
TILE_KEYS = 128  # the cost model's unit
MOST_SPLITS = 1024
_FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127


def check_number(name: str, value: object, *, signed: bool = False) -> float:
    """ctypes would make infinity of a number that does not fit a float, without a word."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (-_FLOAT32_MAX if signed else 0) <= number <= _FLOAT32_MAX:
        raise ArgumentError(f"{name}: expected a finite number{'' if signed else ' of at least 0'}, got {value!r}")
    return number


@dataclass(frozen=True)
class AttentionShape:
    """The sizes of a call. Each sequence has `n_query` queries, and at most `n_key` keys."""

    n_head: int
    n_kv_head: int
    n_key: int
    n_query: int = 1
    n_seq: int = 1
    causal: bool = False
    window: int = 0  # none

    def __post_init__(self) -> None:
        for name in ("n_head", "n_kv_head", "n_query", "n_seq"):
            check_count(name, getattr(self, name))
        for name in ("n_key", "window"):
            check_count(name, getattr(self, name), least=0)
        if self.n_head % self.n_kv_head:
            raise ArgumentError(f"n_kv_head: {self.n_kv_head} does not divide the {self.n_head} heads")
        if self.window and not self.causal:
            raise ArgumentError("window: ends with a query's own key, so it needs causal=True")

    @property
    def query_axes(self) -> tuple[int, int, int, int]:
        """The axes of q and of the output."""
        return (self.n_seq, self.n_query, self.n_head, HEAD_DIM)

    @property
    def cache_axes(self) -> tuple[int, int, int, int]:
        """The axes of k and of v, where they are not paged."""
        return (self.n_seq, self.n_key, self.n_kv_head, HEAD_DIM)

    def params(self) -> Structure:
        """The C struct with these sizes and no tensors."""
        return struct("attention_params", self, causal=bool(self.causal))


@dataclass(frozen=True)
class AttentionCosts:
    """The planner's constants, in units of the time that a block takes for 128 keys."""

    block: float  # what a block costs besides its keys
    combine_wave: float  # for each split, a wave of the combining kernel
    combine_floor: float  # for each split, the least that combining costs
    least_tiles: int = 2  # of 128 keys, that a split must leave each block
    any_split: bool = False  # not only the powers of two; a block then needs 64 keys, whatever least_tiles says

    def __post_init__(self) -> None:
        for name in ("block", "combine_wave", "combine_floor"):
            check_number(name, getattr(self, name))
        check_count("least_tiles", self.least_tiles)
        if not isinstance(self.any_split, bool):
            raise ArgumentError(f"any_split: expected True or False, got {self.any_split!r}")


@dataclass(frozen=True)
class AttentionPlan:
    tile_rows: int  # pairs of a query and a head that one block takes
    n_unit: int  # blocks when unsplit
    n_split: int
    longest_first: bool
    cost: float  # by the model
    scratch_bytes: int
    text: str

    def __str__(self) -> str:
        return self.text


def attention_options(n_split: int | None, costs: AttentionCosts | None = None) -> Structure:
    options = struct("attention_options")
    if n_split is not None:
        check_count("n_split", n_split, most=MOST_SPLITS)
        options.n_split = n_split
    if costs is not None:
        if not isinstance(costs, AttentionCosts):
            raise ArgumentError(f"costs: expected AttentionCosts, got {type(costs).__name__}")
        options.costs = pointer(struct("attention_costs", costs))
    return options


def plan_attention(
    shape: AttentionShape, device: Device, *, n_split: int | None = None, costs: AttentionCosts | None = None
) -> AttentionPlan:
    """Plans `shape` on `device`, or raises UnsupportedError with the reason why it cannot run there.

    `n_split` overrides the planner's split, and `costs` the library's constants.
    """
    chosen = struct("attention_plan")
    capi.library().ggml_ssd_plan_attention(shape.params(), attention_options(n_split, costs), device.facts(), chosen)
    return AttentionPlan(
        chosen.tile_rows,
        chosen.n_unit,
        chosen.n_split,
        bool(chosen.longest_first),
        chosen.cost,
        chosen.scratch_bytes,
        chosen.text.decode(),
    )
