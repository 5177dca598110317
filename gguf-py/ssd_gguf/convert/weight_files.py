"""Finds the files that hold a checkpoint's weights, and lists their tensors."""

import re
from collections import Counter
from pathlib import Path

from ..errors import ModelError
from ..text import listed
from .config import check_not_lfs_pointer, read_json
from .report import Report
from .safetensors_file import read_safetensors
from .source import Source
from .stored import DTYPES, READABLE_DTYPES, StoredTensor, have_equal_values
from .torch_file import TorchFiles

# In order of preference: some checkpoints hold their weights in several of these.
_NAMES = ("model.safetensors", "consolidated.safetensors", "pytorch_model.bin")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TRAINER_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")


class WeightFiles:
    """The files that an index names, or else a whole file, or else numbered shards. Choosing downloads none."""

    def __init__(self, source: Source, report: Report) -> None:
        self._source = source
        self._report = report
        self._homes: dict[str, str] = {}  # each tensor's file, by the index
        self._rival: list[str] = []  # a whole file beside the index, which transformers loads in the shards' stead
        self._names = self._choose()
        others = [name for name in source.names() if name not in self._names + self._rival and _may_hold_weights(name)]
        if others:
            used = "the shards that the index names" if self._homes else listed(self._names, 1)
            report.warn(f"the weights are taken from {used}; left out: {listed(others)}")

    def preview(self) -> list[StoredTensor] | None:
        """The tensors, which cannot be read yet. None if no download is due, or only it can show them."""
        absent = [name for name in self._names if not self._source.find(name)]
        if not absent or not all(name.endswith(".safetensors") for name in absent):
            return None
        present = [name for name in self._names if name not in absent]
        return self._as_indexed(self._source.peek(absent) + self._list(present))[0]

    def read(self) -> list[StoredTensor]:
        self._source.fetch(self._names + self._rival)
        tensors, stale = self._as_indexed(self._list(self._names))
        by_name = {tensor.name: tensor for tensor in tensors}
        if changed := [tensor.place for tensor in stale if not _is_copy(tensor, by_name.get(tensor.name))]:
            self._report.differ(f"the index names another copy, with other values, of {listed(changed, 1)}")
        if not all(_is_copy(tensor, by_name.get(tensor.name)) for tensor in self._list(self._rival)):
            self._report.differ(
                f"{self._rival[0]}, which transformers loads, has other weights than the shards that the index names, "
                "which other tools load; remove one set, or the shards are taken"
            )
        return tensors

    def _choose(self) -> list[str]:
        source = self._source
        for name in _NAMES:
            if index := source.find(f"{name}.index.json"):
                try:
                    homes = _read_index(index)
                    shards = self._complete(sorted(set(homes.values())))
                except ModelError as error:
                    if not source.has(name):
                        raise
                    self._report.warn(f"{index.name} is ignored, and {name} is used: {error}")
                else:
                    self._homes = homes
                    self._rival = [name] if source.has(name) and name not in shards else []
                    return shards
            if source.has(name):
                return [name]
            if shards := _numbered_shards(source, name):
                return self._complete(shards)
        raise ModelError(f"{source.name} has no weights: expected {', '.join(_NAMES)}, or shards of one")

    def _complete(self, shards: list[str]) -> list[str]:
        if missing := [shard for shard in shards if not self._source.has(shard)]:
            raise ModelError(f"{self._source.name} is missing the shard {listed(missing, 1)}")
        return shards

    def _list(self, names: list[str]) -> list[StoredTensor]:
        torch_files = TorchFiles()
        tensors = []
        for name in names:
            path = self._source.find(name) or self._source.folder / name
            check_not_lfs_pointer(path)
            tensors += read_safetensors(path) if path.suffix == ".safetensors" else torch_files.list_tensors(path)
        return tensors

    def _as_indexed(self, tensors: list[StoredTensor]) -> tuple[list[StoredTensor], list[StoredTensor]]:
        """Of a tensor that several shards hold, the copy that the index names. The other copies come second."""
        n_copy = Counter(tensor.name for tensor in tensors)

        def is_stale(tensor: StoredTensor) -> bool:
            return n_copy[tensor.name] > 1 and self._homes.get(tensor.name, tensor.path.name) != tensor.path.name

        return [tensor for tensor in tensors if not is_stale(tensor)], list(filter(is_stale, tensors))


def _is_copy(one: StoredTensor, other: StoredTensor | None) -> bool:
    if not other or one.shape != other.shape:
        return False
    is_comparable = {one.dtype, other.dtype} <= DTYPES.keys() or one.dtype == other.dtype in READABLE_DTYPES
    return is_comparable and have_equal_values(one, other)


def _may_hold_weights(name: str) -> bool:
    return name.endswith(_WEIGHT_SUFFIXES) and not name.startswith((".", *_TRAINER_STATE))  # "._": macOS's metadata


def _read_index(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map")
    for shard in weight_map.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ModelError(f"{index} names {shard!r}, which is not a file of its folder")
    return weight_map


def _numbered_shards(source: Source, name: str) -> list[str]:
    """With no index, a name such as model-00001-of-00004.safetensors still tells all the others."""
    stem, suffix = name.split(".")
    matches = (re.fullmatch(rf"{stem}-(\d+)-of-(\d{{1,6}})\.{suffix}", found) for found in source.names())
    sets = sorted({(len(match[1]), match[2]) for match in matches if match})
    if len(sets) > 1:
        counts = " and of ".join(total for _, total in sets)
        raise ModelError(f"{source.name} has no index, and shards of {counts}; remove the older set")
    return [f"{stem}-{n:0{width}}-of-{total}.{suffix}" for width, total in sets for n in range(1, int(total) + 1)]
