"""Finds the files that hold a checkpoint's weights, and lists their tensors."""

import re
from pathlib import Path

from ..errors import ModelError
from .config import check_not_lfs_pointer, read_json
from .safetensors_file import read_safetensors
from .source import Source
from .stored import StoredTensor
from .torch_file import TorchFiles

# In order of preference: some checkpoints hold their weights in several of these.
_NAMES = ("model.safetensors", "consolidated.safetensors", "pytorch_model.bin")


def read_weight_files(source: Source) -> list[StoredTensor]:
    torch_files = TorchFiles()
    tensors = []
    for path in _find_files(source):
        check_not_lfs_pointer(path)
        tensors += read_safetensors(path) if path.suffix == ".safetensors" else torch_files.list_tensors(path)
    return tensors


def _find_files(source: Source) -> list[Path]:
    for name in _NAMES:
        if not source.find(name) and (index := source.find(f"{name}.index.json")):
            shards = _listed_shards(index)
            source.fetch(shards)
            return _present(source, shards)
        source.fetch([name])
        if path := source.find(name):
            return [path]
        if shards := _numbered_shards(source, name):
            return _present(source, shards)
    raise ModelError(f"{source.name} has no weights: expected {', '.join(_NAMES)}, or shards of one")


def _listed_shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map")
    for shard in weight_map.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ModelError(f"{index} names {shard!r}, which is not a file of its folder")
    return sorted(set(weight_map.values()))


def _numbered_shards(source: Source, name: str) -> list[str]:
    """With no index, a name such as model-00001-of-00004.safetensors still tells all the others."""
    stem, suffix = name.split(".")
    for path in source.files():
        if match := re.fullmatch(rf"{stem}-(\d+)-of-(\d{{1,6}})\.{suffix}", path.name):
            return [f"{stem}-{n:0{len(match[1])}}-of-{match[2]}.{suffix}" for n in range(1, int(match[2]) + 1)]
    return []


def _present(source: Source, shards: list[str]) -> list[Path]:
    if missing := [shard for shard in shards if not source.find(shard)]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"{source.name} is missing the shard {missing[0]}{others}")
    return [source.folder / shard for shard in shards]
