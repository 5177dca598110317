"""A checkpoint's tensors by name, with an account of which have found a use."""

import re
from collections.abc import Iterable
from functools import partial

from ..errors import ModelError
from ..layout import Shape
from ..text import listed
from .quantization_config import Quantization
from .quantized import with_scales
from .report import Report
from .stored import CODE_DTYPES, DTYPES, StoredTensor

EMBEDDING_NAMES = ("embeddings.weight", "embedding.weight", "embed_tokens.weight")
OUTPUT_NAME = "lm_head.weight"

# What torch.compile, FSDP, activation checkpointing, PEFT and NeMo AutoModel wrap a module in, at any depth.
_WRAPPERS = re.compile(r"\b(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer|_fp32_params)\.")
_PREFIXES = re.compile(r"^(?:(?:module|base_model|language_model|llm|model|backbone)\.)+")
# Buffers that follow from the config, and Transformer Engine's record of its training.
_DERIVED = ("rotary_emb.inv_freq", "mup_vector", "._extra_state")
# How activations and the attention's cache were quantized. The weights do not depend on these.
_CALIBRATION = (
    *("input_scale", "input_global_scale", "activation_scale", "output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".prob_scale", ".k_bias", ".v_bias"),
)
_DRAFT = "mtp."


class Inventory:
    """Names are given without their prefix, such as "backbone."."""

    def __init__(self, tensors: Iterable[StoredTensor], quantization: Quantization) -> None:
        self._scale_blocks = quantization.blocks
        self._tensors: dict[str, StoredTensor] = {}
        self._used: set[str] = set()
        for tensor in tensors:
            name = _PREFIXES.sub("", _WRAPPERS.sub("", tensor.name)).replace(".weight_packed", ".weight")
            first = self._tensors.setdefault(name, tensor)
            if first is not tensor:
                raise ModelError(f"{tensor.place} repeats {first.place}")
            if quantization.refusal and tensor.dtype not in DTYPES and not name.endswith(_DERIVED):
                raise quantization.refusal

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def has_draft_head(self) -> bool:
        return any(name.startswith(_DRAFT) for name in self._tensors)

    def leave_out_draft_head(self) -> None:
        self._used.update(name for name in self._tensors if name.startswith(_DRAFT))

    def tie(self) -> None:
        """Of a tied pair, a checkpoint may keep either name. The embedding's is the one that is asked for."""
        if OUTPUT_NAME in self and not any(name in self for name in EMBEDDING_NAMES):
            for name in [name for name in self._tensors if name.startswith(OUTPUT_NAME)]:  # with its scales
                self._tensors[name.replace(OUTPUT_NAME, EMBEDDING_NAMES[0])] = self._tensors.pop(name)

    def peek(self, name: str) -> StoredTensor | None:
        return self._tensors.get(name)

    def take(self, names: str | tuple[str, ...], shape: Shape) -> StoredTensor:
        """The tensor with one of these names, which must have the shape that the config implies."""
        names = (names,) if isinstance(names, str) else names
        name = next((name for name in names if name in self), None)
        if name is None:
            raise ModelError(f"the config calls for the tensor {names[0]}, which the checkpoint lacks")
        tensor = self._tensors[name]
        if tensor.dtype in CODE_DTYPES:
            tensor = with_scales(tensor, partial(self._companion, name), self._scale_blocks)
        if tensor.dtype not in DTYPES:
            raise ModelError(
                f"{tensor.place} has type {tensor.dtype}: of the quantized formats, only FP8 and NVFP4 convert"
            )
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise ModelError(f"{tensor.place} has shape {list(tensor.shape)}, but the config implies {list(shape)}")
        self._used.add(name)
        return tensor

    def _companion(self, name: str, *endings: str) -> StoredTensor | None:
        """A stack of experts has no ".weight" in its name, and its scales are NAME_scale or NAME_weight_scale."""
        for ending in endings:
            for other in (
                name + ending.removeprefix("weight"),
                name.removesuffix("weight") + ending,
                f"{name}_{ending}",
            ):
                if other in self:
                    self._used.add(other)
                    return self._tensors[other]
        return None

    def check_all_used(self, report: Report) -> None:
        unused = {name: tensor for name, tensor in self._tensors.items() if name not in self._used and tensor.size}
        unused = {name: tensor for name, tensor in unused.items() if not name.endswith(_DERIVED + _CALIBRATION)}
        if unknown := [tensor.place for name, tensor in unused.items() if not name.startswith(_DRAFT)]:
            raise ModelError(f"unknown tensor {listed(unknown, 1)}: the config's model has no such part")
        if unused:
            report.warn(f"llama.cpp has no use for {listed(list(unused), 1)}, of multi-token prediction")


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
