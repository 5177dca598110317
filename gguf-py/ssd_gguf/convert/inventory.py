"""A checkpoint's tensors by name, with an account of which have found a use."""

import re
from collections.abc import Iterable

from ..errors import ModelError
from ..layout import Shape
from .stored import DTYPES, StoredTensor

EMBEDDING_NAMES = ("embeddings.weight", "embedding.weight", "embed_tokens.weight")
OUTPUT_NAME = "lm_head.weight"

_PREFIXES = re.compile(r"^(?:_orig_mod\.|module\.|model\.|backbone\.)+")  # the first two: torch.compile's and DDP's
_DERIVED = ("rotary_emb.inv_freq", "mup_vector")  # buffers that follow from the config


class Inventory:
    """Names are given without their prefix, such as "backbone."."""

    def __init__(self, tensors: Iterable[StoredTensor]) -> None:
        self._tensors: dict[str, StoredTensor] = {}
        self._used: set[str] = set()
        for tensor in tensors:
            first = self._tensors.setdefault(_PREFIXES.sub("", tensor.name), tensor)
            if first is not tensor:
                raise ModelError(f"{_locate(tensor)} repeats {_locate(first)}")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, names: str | tuple[str, ...], shape: Shape) -> StoredTensor:
        """The tensor with one of these names, which must have the shape that the config implies."""
        names = (names,) if isinstance(names, str) else names
        name = next((name for name in names if name in self), None)
        if name is None:
            raise ModelError(f"the config calls for the tensor {names[0]}, which the checkpoint lacks")
        tensor = self._tensors[name]
        if tensor.dtype not in DTYPES:
            raise ModelError(f"{_locate(tensor)} has type {tensor.dtype}; convert the unquantized checkpoint")
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise ModelError(f"{_locate(tensor)} has shape {list(tensor.shape)}, but the config implies {list(shape)}")
        self._used.add(name)
        return tensor

    def check_all_used(self, warnings: list[str]) -> None:
        unused = {name: tensor for name, tensor in self._tensors.items() if name not in self._used and tensor.size}
        if any(name.startswith("mtp.") for name in unused):
            warnings.append("the multi-token prediction head (mtp.*) is left out; only speculative decoding uses it")
        unknown = [t for name, t in unused.items() if not name.startswith("mtp.") and not name.endswith(_DERIVED)]
        if unknown:
            others = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise ModelError(f"unknown tensor {_locate(unknown[0])}{others}: the config's model has no such part")


def _locate(tensor: StoredTensor) -> str:
    return f"{tensor.name} in {tensor.path.name}"


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
