"""Which ggml type each tensor has in a file of a given type. The choices are llama-quantize's."""

from collections.abc import Sequence
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from .errors import ModelError
from .layout import EMBEDDING, OUTPUT, Tensor
from .spec import ModelSpec
from .tensor_types import NewerType, TensorType, block_of


@dataclass(frozen=True)
class FileType:
    code: int  # of general.file_type
    base: TensorType  # of most matrices
    output: Type  # of the output matrix, or of the embedding when the two are tied
    boosted: Type | None = None  # of about half the attn_v and ffn_down matrices


FILE_TYPES = {
    "f32": FileType(LlamaFileType.ALL_F32, Type.F32, Type.F32),
    "f16": FileType(LlamaFileType.MOSTLY_F16, Type.F16, Type.F16),
    "bf16": FileType(LlamaFileType.MOSTLY_BF16, Type.BF16, Type.BF16),
    "q8_0": FileType(LlamaFileType.MOSTLY_Q8_0, Type.Q8_0, Type.Q8_0),
    "q6_k": FileType(LlamaFileType.MOSTLY_Q6_K, Type.Q6_K, Type.Q6_K),
    "q5_k_m": FileType(LlamaFileType.MOSTLY_Q5_K_M, Type.Q5_K, Type.Q6_K, boosted=Type.Q6_K),
    "q5_0": FileType(LlamaFileType.MOSTLY_Q5_0, Type.Q5_0, Type.Q6_K),
    "q4_k_m": FileType(LlamaFileType.MOSTLY_Q4_K_M, Type.Q4_K, Type.Q6_K, boosted=Type.Q6_K),
    "q4_0": FileType(LlamaFileType.MOSTLY_Q4_0, Type.Q4_0, Type.Q6_K),
    "f8_e4m3": FileType(42, NewerType.F8_E4M3, Type.BF16),
}

# What a type becomes when its block does not divide the row.
_SMALLER_BLOCK: dict[TensorType, TensorType] = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_ALWAYS_F32 = ("ssm_conv1d.weight", "ssm_norm.weight", "ffn_gate_inp.weight")
# llama-quantize leaves these as it finds them, which is taken to be F16.
_NEVER_QUANTIZED = ("indexer.q_proj.weight", "indexer.k_proj.weight")
# llama.cpp reads no scale for these, and FP8 needs one.
_NEVER_FP8 = (EMBEDDING, "ffn_latent_down.weight", "ffn_latent_up.weight")


def find_file_type(name: str, allowed: Sequence[str] = tuple(FILE_TYPES)) -> FileType:
    if name.lower() not in allowed:
        raise ModelError(f"unknown type {name!r}; choose one of {', '.join(allowed)}")
    return FILE_TYPES[name.lower()]


def is_matrix(tensor: Tensor) -> bool:
    """Whether the tensor is stored in the file's type. The rest, all small, stay F32."""
    return len(tensor.shape) > 1 and tensor.role.endswith(".weight") and tensor.role not in _ALWAYS_F32


def byte_size(n_element: int, ggml_type: TensorType) -> int:
    block_size, block_bytes = block_of(ggml_type)
    return n_element // block_size * block_bytes


def assign_types(spec: ModelSpec, tensors: Sequence[Tensor], file_type: FileType) -> dict[Tensor, TensorType]:
    """The tensors of the file: these, and a scale for each FP8 matrix."""
    boosted = _boosted_tensors(spec, tensors)
    output = EMBEDDING if spec.tied_output else OUTPUT

    def choose(tensor: Tensor) -> TensorType:
        if not is_matrix(tensor):
            return Type.F32
        if tensor.role in _NEVER_QUANTIZED:
            return file_type.base if file_type.base in (Type.F32, Type.BF16) else Type.F16
        if tensor.role == output or (file_type.base is NewerType.F8_E4M3 and tensor.role in _NEVER_FP8):
            return file_type.output
        return file_type.boosted if file_type.boosted and tensor in boosted else file_type.base

    types = {tensor: _fit_to_row(choose(tensor), tensor.shape[-1]) for tensor in tensors}
    return types | {tensor.scale: Type.F32 for tensor in tensors if types[tensor] is NewerType.F8_E4M3}


def _boosted_tensors(spec: ModelSpec, tensors: Sequence[Tensor]) -> set[Tensor]:
    values = [tensor for tensor in tensors if tensor.role == "attn_v.weight"]
    downs = [tensor for tensor in tensors if tensor.role.startswith("ffn_down")]
    boosted = {tensor for index, tensor in enumerate(values) if _is_sensitive(index, len(values))}
    for index, tensor in enumerate(downs):
        # A dense model's ffn_down are counted off against the number of layers, even if only some layers have one.
        position = tensor.layer if spec.experts and tensor.layer is not None else index
        if _is_sensitive(position, len(spec.layers)):
            boosted.add(tensor)
    return boosted


def _is_sensitive(position: int, count: int) -> bool:
    """The first and last eighth of a sequence, and every third one between."""
    middle = range(count // 8, 7 * count // 8)
    return position not in middle or position in middle[2::3]


def _fit_to_row(ggml_type: TensorType, row_length: int) -> TensorType:
    for candidate in (ggml_type, _SMALLER_BLOCK.get(ggml_type, ggml_type)):
        if row_length % block_of(candidate)[0] == 0:
            return candidate
    return Type.F16
