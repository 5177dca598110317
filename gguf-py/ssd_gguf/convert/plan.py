"""Everything about the file that the config and the tensors' headers decide: its tensors, their types and sources."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gguf import GGMLQuantizationType as Type

from ..errors import ModelError
from ..file_types import FILE_TYPES, FileType, assign_types, takes_scale
from ..layout import Tensor, tensors_of
from ..spec import DRAFT, ModelSpec
from ..tensor_types import SCALED_TYPES, TensorType, block_of
from .families.recipe import Recipe
from .inventory import EMBEDDING_NAMES, OUTPUT_NAME, Inventory
from .language_model import language_tensors
from .llama_cpp import CURRENT, Feature, LlamaCpp, feature_for, features_of
from .report import Report
from .runs import Run, whole
from .stored import Codes, StoredTensor, have_equal_values

_CACHE_SCALES = {"attn_k.weight": "k_scale", "attn_v.weight": "v_scale"}


@dataclass
class Plan:
    """`choose_types` completes it."""

    spec: ModelSpec
    inventory: Inventory
    runs: dict[Tensor, list[Run]]
    dtype: str  # the checkpoint's, where it is not quantized
    file_type: FileType = FILE_TYPES["f32"]
    types: dict[Tensor, TensorType] = field(default_factory=dict)
    weight_only: list[Tensor] = field(default_factory=list)  # NVFP4 that was not calibrated for 4-bit activations

    @property
    def needs(self) -> set[Feature]:
        needed = features_of(self.spec)
        needed |= {feature_for(each, self.spec.family) for each in self.types.values() if each in SCALED_TYPES}
        if any(tensor.role.endswith(tuple(_CACHE_SCALES.values())) for tensor in self.types):
            needed.add(Feature.CACHE_SCALES)
        return needed

    def choose_types(self, file_type: FileType) -> None:
        self.file_type = file_type
        self.types = assign_types(self.spec, tensors_of(self.spec), file_type)

    def keep_codes(self, recipe: Recipe, llama_cpp: LlamaCpp, report: Report) -> None:
        """Gives FP8 and NVFP4 matrices their own type, where they can keep it. The others stay unquantized."""
        reasons: Counter[str] = Counter()
        n_value: Counter[TensorType] = Counter()
        for tensor in tensors_of(self.spec):
            codes = [run.source.codes if run.source else None for run in self.runs[tensor]]
            if not any(codes) or self.types[tensor] is Type.F32:
                continue
            if reason := self._keep(tensor, codes, llama_cpp):
                reasons[f"{self.types[tensor].name}, as {reason}"] += 1
            n_value[self.types[tensor]] += tensor.size
        for outcome, count in reasons.items():
            report.warn(f"{count} quantized tensor(s) are widened to {outcome}; --type chooses a smaller type")
        for most, _ in n_value.most_common(1):
            self.file_type = FILE_TYPES[most.name.lower()]
        if not llama_cpp.lacks(Feature.CACHE_SCALES):
            self._keep_cache_scales(recipe)

    def _keep(self, tensor: Tensor, codes: Sequence[Codes | None], llama_cpp: LlamaCpp) -> str | None:
        """Returns why not, if the bits cannot be kept."""
        if not (first := codes[0]) or any(not each or each.type is not first.type for each in codes):
            return "their experts differ in format"
        if reason := _why_no_scale(tensor, self.spec):
            return reason
        if tensor.shape[-1] % block_of(first.type)[0]:
            return "ggml's NVFP4 needs rows that 64 divides"
        if not (scales := _scale_runs(tensor, self.runs[tensor])):
            return "llama.cpp has one scale for a matrix, and theirs differ by row or block"
        if llama_cpp.lacks(feature := feature_for(first.type, self.spec.family)):
            return f"{llama_cpp.name} does not run {feature.words}, though {CURRENT} does"
        self.types |= {tensor: first.type, tensor.scale: Type.F32}
        self.runs[tensor.scale] = scales
        if first.is_weight_only:
            self.weight_only.append(tensor)
        return None

    def _keep_cache_scales(self, recipe: Recipe) -> None:
        """llama.cpp divides keys and values by these before it stores them in an FP8 cache."""
        for tensor in (tensor for tensor in tensors_of(self.spec) if tensor.role in _CACHE_SCALES):
            ending = _CACHE_SCALES[tensor.role]
            module = recipe.spellings(tensor)[0].removesuffix(".weight")
            for name in (f"{module}.{ending}", f"{module.rpartition('.')[0]}.{ending}"):
                if (source := self.inventory.peek(name)) and source.size == 1:
                    scale = Tensor(tensor.role.replace("weight", ending), (1,), tensor.layer, scale_of=tensor)
                    self.types[scale], self.runs[scale] = Type.F32, whole(self.inventory.take(name, (1,)))


def make_plan(
    recipe: Recipe,
    tensors: Sequence[StoredTensor],
    llama_cpp: LlamaCpp,
    report: Report,
    are_equal: Callable[[StoredTensor, StoredTensor], bool] = have_equal_values,
) -> Plan:
    """Only `are_equal` reads a tensor."""
    inventory = Inventory(language_tensors(tensors, report) if recipe.is_wrapped else tensors, recipe.quantization)
    if recipe.may_tie:
        inventory.tie()
    shape = (recipe.spec.n_vocab, recipe.spec.n_embd)
    embedding = inventory.take(EMBEDDING_NAMES, shape)
    # Some formats store a tied output matrix a second time. One that differs from the embedding is not tied.
    is_tied = recipe.may_tie and (
        OUTPUT_NAME not in inventory or are_equal(embedding, inventory.take(OUTPUT_NAME, shape))
    )
    spec = replace(recipe.spec, tied_output=is_tied)
    runs = {tensor: recipe.runs(tensor, inventory, spec) for tensor in tensors_of(spec)}
    if inventory.has_draft_head:
        try:
            drafting = replace(recipe.with_draft_head(), tied_output=is_tied)
            if llama_cpp.lacks(Feature.DRAFT_HEAD):
                raise ModelError(f"{llama_cpp.name} does not load one, though {CURRENT} does")
            runs |= {new: recipe.runs(new, inventory, drafting) for new in tensors_of(drafting) if new not in runs}
            spec = drafting
        except ModelError as error:  # the model is whole without it
            report.warn(f"the multi-token prediction head (mtp.*) is left out, so it cannot draft: {error}")
            inventory.leave_out_draft_head()
    inventory.check_all_used(report)
    return Plan(spec, inventory, runs, "BF16" if embedding.codes else embedding.dtype)


def _why_no_scale(tensor: Tensor, spec: ModelSpec) -> str | None:
    """llama.cpp refuses a file with a scale that its loader does not ask for, or asks for in another shape."""
    if not takes_scale(tensor):
        return "llama.cpp reads no scale for embeddings and latent projections"
    if tensor.layer is not None and spec.layers[tensor.layer] == DRAFT and not tensor.role.startswith("ffn_"):
        return "llama.cpp reads their scales, in the multi-token prediction head, only when it drafts"
    if "_exps." in tensor.role and spec.experts and tensor.shape[0] != spec.experts.n_expert:
        return "llama.cpp reads no scales for a layer with fewer experts than the others"
    return None


def _scale_runs(tensor: Tensor, runs: Sequence[Run]) -> list[Run]:
    """The scale of each matrix in `tensor`. Empty if one has several."""
    size, position = math.prod(tensor.shape[-2:]), 0
    scales: dict[int, Run] = {}
    for run in runs:
        if not (run.source and run.source.codes and (scale := run.source.codes.scale)):
            return []
        for offset in range(0, run.count, size):
            found = Run(scale, (run.start + offset) * scale.size // run.source.size, 1, run.scale)
            if scales.setdefault((position + offset) // size, found) != found:
                return []
        position += run.count
    return list(scales.values())
