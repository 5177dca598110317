"""Times each split of many shapes on a GPU, and keeps the timings in a file."""

import itertools
import json
import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggml_ssd.bench import replay, timing
from ggml_ssd.errors import UserError
from ggml_ssd.interop.device import Device
from ggml_ssd.interop.frameworks import Framework
from ggml_ssd.ops.attention.launch import decode_attention
from ggml_ssd.ops.attention.planning import MOST_SPLITS, AttentionShape, plan_attention
from ggml_ssd.ops.attention.reference import PEER_ATTENTION
from ggml_ssd.precision.compare import nmse

FORMAT = "ggml-ssd-attention-splits 1"
_HEADS = ((16, 2), (32, 2), (32, 8), (40, 8), (48, 4), (64, 4))
_BATCHES = (  # sequences, queries
    *((n_seq, 1) for n_seq in (1, 2, 3, 4, 5, 6, 8, 12, 16)),
    *((1, n_query) for n_query in (2, 3, 4, 8, 16)),
    (3, 2),
    (4, 4),
)
KEYS = (1024, 2048, 3072, 4096, 8192, 12288, 20480, 32768, 65536, 131072)
_KEY_GRAIN = 16  # the kernel gives each block a multiple of this
_FEWEST_KEYS_TRIED, _FEWEST_KEYS_PLANNED = 32, 64  # for a block
_SPLITS_ALWAYS_TRIED = 12
_LARGEST_CACHE = 256 << 20
_ROTATED_BYTES = 256 << 20  # several times any card's L2
_CALLS = (4, 64)  # in one launch, at least and at most
_RANDOM_VALUES = 1_000_003  # the caches repeat these; a prime, so that no two rows are alike


@dataclass(frozen=True)
class ShapeTimes:
    shape: AttentionShape
    held_out: bool  # from the fit
    us: dict[int, float]  # by split


@dataclass(frozen=True)
class Timings:
    name: str
    device: Device
    shapes: list[ShapeTimes]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT} | asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Timings":
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is not {FORMAT!r}")
            return Timings(stored["name"], Device(**stored["device"]), list(map(_parse_times, stored["shapes"])))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} holds no timings of splits: {error!r}") from None


def _parse_times(stored: dict[str, Any]) -> ShapeTimes:
    us = {int(split): float(time) for split, time in stored["us"].items()}
    if not all(0 < time < math.inf for time in us.values()):
        raise ValueError("a time is not positive and finite")
    return ShapeTimes(AttentionShape(**stored["shape"]), bool(stored["held_out"]), us)


def _cache_bytes(shape: AttentionShape) -> int:
    return 4 * math.prod(shape.cache_axes)


def choose_shapes(count: int, keys: Sequence[int] = KEYS) -> list[tuple[AttentionShape, bool]]:
    """The same sample of decodes every time, each with whether it is held out, as every third is."""
    combinations = itertools.product(_HEADS, _BATCHES, keys)
    shapes = [AttentionShape(*heads, n_key, n_query, n_seq) for heads, (n_seq, n_query), n_key in combinations]
    shapes = [shape for shape in shapes if _cache_bytes(shape) <= _LARGEST_CACHE]
    random.Random(0).shuffle(shapes)
    return [(shape, index % 3 == 2) for index, shape in enumerate(shapes[:count])]


def tried_splits(shape: AttentionShape, device: Device) -> list[int]:
    """All up to two waves of blocks, or a dozen. Of those that give a block the same keys, it is the least."""
    two_waves = 2 * device.n_processor // plan_attention(shape, device).n_unit
    most = min(max(two_waves, _SPLITS_ALWAYS_TRIED), shape.n_key // _FEWEST_KEYS_TRIED, MOST_SPLITS)
    by_keys = {math.ceil(shape.n_key / split / _KEY_GRAIN): split for split in range(max(most, 1), 0, -1)}
    return sorted(by_keys.values())


def planned_splits(shape: AttentionShape, device: Device) -> list[int]:
    """Those of them that the planner may choose."""
    most = min(max(shape.n_key // _FEWEST_KEYS_PLANNED, 1), 2 * device.n_processor - 1)
    return [split for split in tried_splits(shape, device) if split <= most]


class SplitTimer:
    """The calls of a launch take their caches from one pool in turn, so that none finds its keys in L2."""

    def __init__(self, framework: Framework, shapes: Sequence[AttentionShape], calls: tuple[int, int] = _CALLS) -> None:
        self._framework, self._calls = framework, calls
        self.device = Device.cuda(framework.ordinal or 0)
        self._rng = np.random.default_rng(0)
        n_value = max(self._count_calls(shape) * _cache_bytes(shape) // 2 for shape in shapes)
        self._pool = framework.upload(np.resize(self._rng.standard_normal(_RANDOM_VALUES).astype(np.float16), n_value))

    def _count_calls(self, shape: AttentionShape) -> int:
        return min(max(math.ceil(_ROTATED_BYTES / _cache_bytes(shape)), self._calls[0]), self._calls[1])

    def time(self, shape: AttentionShape, n_sample: int) -> dict[int, float]:
        """Median µs a call, by split. Each must give the unsplit result."""
        framework, n_call, splits = self._framework, self._count_calls(shape), tried_splits(shape, self.device)
        caches = self._pool[: n_call * _cache_bytes(shape) // 2].reshape(n_call, 2, *shape.cache_axes)
        sets = [{"k": caches[call, 0], "v": caches[call, 1]} for call in range(n_call)]
        q = framework.upload(self._rng.standard_normal(shape.query_axes, np.float32))
        out = framework.empty(shape.query_axes, "float32")
        scratch = decode_attention(q, **sets[0], n_split=splits[-1]).scratch
        unsplit = framework.download(decode_attention(q, **sets[-1], n_split=1).out).astype(np.float64)

        def time_split(split: int) -> float:
            runnable, (actual,) = replay.replayed(
                framework, lambda k, v: [decode_attention(q, k, v, n_split=split, out=out, scratch=scratch).out], sets
            )
            if not nmse(actual, unsplit) <= PEER_ATTENTION:
                raise UserError(f"split {split} does not give the unsplit result for {shape}")
            return 1e6 * statistics.median(timing.sample({"split": runnable}, n_sample)["split"])

        return {split: time_split(split) for split in splits}
