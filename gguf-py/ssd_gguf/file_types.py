"""Which ggml type each tensor has in a file of a given type. The choices are llama-quantize's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from . import mixes
from .errors import ModelError
from .layout import EMBEDDING, OUTPUT, Tensor
from .spec import ModelSpec
from .tensor_types import CODEBOOK_TYPES, SCALED_TYPES, NewerType, TensorType, block_of


@dataclass(frozen=True)
class FileType:
    code: int  # of general.file_type
    base: TensorType  # of most matrices
    output: Type  # of the output matrix, or of the embedding when the two are tied
    mix: mixes.Mix = ()


FILE_TYPES = {
    "f32": FileType(LlamaFileType.ALL_F32, Type.F32, Type.F32),
    "f16": FileType(LlamaFileType.MOSTLY_F16, Type.F16, Type.F16),
    "bf16": FileType(LlamaFileType.MOSTLY_BF16, Type.BF16, Type.BF16),
    "q8_0": FileType(LlamaFileType.MOSTLY_Q8_0, Type.Q8_0, Type.Q8_0),
    "q6_k": FileType(LlamaFileType.MOSTLY_Q6_K, Type.Q6_K, Type.Q6_K),
    "q5_k_m": FileType(LlamaFileType.MOSTLY_Q5_K_M, Type.Q5_K, Type.Q6_K, mix=mixes.K_M),
    "q5_0": FileType(LlamaFileType.MOSTLY_Q5_0, Type.Q5_0, Type.Q6_K),
    "q4_k_m": FileType(LlamaFileType.MOSTLY_Q4_K_M, Type.Q4_K, Type.Q6_K, mix=mixes.K_M),
    "q4_0": FileType(LlamaFileType.MOSTLY_Q4_0, Type.Q4_0, Type.Q6_K),
    "f8_e4m3": FileType(42, NewerType.F8_E4M3, Type.BF16),
    "q5_1": FileType(LlamaFileType.MOSTLY_Q5_1, Type.Q5_1, Type.Q6_K),
    "q4_1": FileType(LlamaFileType.MOSTLY_Q4_1, Type.Q4_1, Type.Q6_K),
    "q3_k_m": FileType(LlamaFileType.MOSTLY_Q3_K_M, Type.Q3_K, Type.Q6_K, mix=mixes.Q3_K_M),
    "q2_k": FileType(LlamaFileType.MOSTLY_Q2_K, Type.Q2_K, Type.Q6_K, mix=mixes.Q2_K),
    "mxfp4_moe": FileType(LlamaFileType.MOSTLY_MXFP4_MOE, Type.Q8_0, Type.Q8_0, mix=mixes.MXFP4_MOE),
    "nvfp4": FileType(LlamaFileType.MOSTLY_NVFP4, Type.NVFP4, Type.BF16),
    "iq4_nl": FileType(LlamaFileType.MOSTLY_IQ4_NL, Type.IQ4_NL, Type.Q6_K, mix=mixes.IQ4),
    "iq4_xs": FileType(LlamaFileType.MOSTLY_IQ4_XS, Type.IQ4_XS, Type.Q6_K, mix=mixes.IQ4),
    "iq3_m": FileType(LlamaFileType.MOSTLY_IQ3_M, Type.IQ3_S, Type.Q6_K, mix=mixes.IQ3_M),
    "iq3_s": FileType(LlamaFileType.MOSTLY_IQ3_S, Type.IQ3_S, Type.Q6_K, mix=mixes.IQ3_S),
    # llama-quantize makes the rest only with an importance matrix.
    "iq3_xs": FileType(LlamaFileType.MOSTLY_IQ3_XS, Type.IQ3_S, Type.Q6_K, mix=mixes.IQ3_XS),
    "iq3_xxs": FileType(LlamaFileType.MOSTLY_IQ3_XXS, Type.IQ3_XXS, Type.Q5_K, mix=mixes.IQ3_XXS),
    "iq2_m": FileType(LlamaFileType.MOSTLY_IQ2_M, Type.IQ2_S, Type.Q5_K, mix=mixes.IQ2_S),
    "iq2_s": FileType(LlamaFileType.MOSTLY_IQ2_S, Type.IQ2_XS, Type.Q5_K, mix=mixes.IQ2_S),
    "iq2_xs": FileType(LlamaFileType.MOSTLY_IQ2_XS, Type.IQ2_XS, Type.Q5_K, mix=mixes.IQ2_XS),
    "iq2_xxs": FileType(LlamaFileType.MOSTLY_IQ2_XXS, Type.IQ2_XXS, Type.Q5_K, mix=mixes.IQ2_XS),
    "iq1_m": FileType(LlamaFileType.MOSTLY_IQ1_M, Type.IQ1_M, Type.Q5_K, mix=mixes.IQ1),
    "iq1_s": FileType(LlamaFileType.MOSTLY_IQ1_S, Type.IQ1_S, Type.Q5_K, mix=mixes.IQ1),
}

# What a type becomes when its block does not divide the row.
_SMALLER_BLOCK: dict[TensorType, TensorType] = {
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
    **dict.fromkeys((*CODEBOOK_TYPES, Type.IQ4_XS), Type.IQ4_NL),
}
_ALWAYS_F32 = ("ssm_conv1d", "ssm_norm.weight", "ffn_gate_inp.weight")
# llama-quantize leaves these as it finds them, which is taken to be F16.
_NEVER_QUANTIZED = ("indexer.q_proj.weight", "indexer.k_proj.weight")
# llama.cpp reads no scale for these, and FP8 and NVFP4 need one.
_NEVER_SCALED = (EMBEDDING, "ffn_latent_down.weight", "ffn_latent_up.weight", "ssm_x.weight", "ssm_dt.weight")


def find_file_type(name: str) -> FileType:
    if name.lower() not in FILE_TYPES:
        raise ModelError(f"unknown type {name!r}; choose one of {', '.join(FILE_TYPES)}")
    return FILE_TYPES[name.lower()]


def is_matrix(tensor: Tensor) -> bool:
    """Whether the tensor is stored in the file's type. The rest, all small, stay F32."""
    return len(tensor.shape) > 1 and tensor.role.endswith(".weight") and not tensor.role.startswith(_ALWAYS_F32)


def takes_scale(tensor: Tensor) -> bool:
    """Whether the tensor can be FP8 or NVFP4."""
    return is_matrix(tensor) and tensor.role not in _NEVER_SCALED


def byte_size(n_element: int, ggml_type: TensorType) -> int:
    block_size, block_bytes = block_of(ggml_type)
    return n_element // block_size * block_bytes


def total_bytes(types: Mapping[Tensor, TensorType]) -> int:
    return sum(byte_size(tensor.size, ggml_type) for tensor, ggml_type in types.items())


def assign_types(spec: ModelSpec, tensors: Sequence[Tensor], file_type: FileType) -> dict[Tensor, TensorType]:
    """The tensors of the file: these, and a scale for each FP8 or NVFP4 matrix."""
    special = mixes.overridden(spec, list(filter(is_matrix, tensors)), file_type.mix)
    output = EMBEDDING if spec.tied_output else OUTPUT

    def choose(tensor: Tensor) -> TensorType:
        if not is_matrix(tensor):
            return Type.F32
        if tensor.role in _NEVER_QUANTIZED:
            return file_type.base if file_type.base in (Type.F32, Type.BF16) else Type.F16
        if tensor.role == output or (file_type.base in SCALED_TYPES and not takes_scale(tensor)):
            return Type.Q8_0 if tensor.shape[-1] % block_of(file_type.output)[0] else file_type.output
        return special.get(tensor, file_type.base)

    types = {tensor: _fit_to_row(choose(tensor), tensor.shape[-1]) for tensor in tensors}
    return types | {tensor.scale: Type.F32 for tensor in tensors if types[tensor] in SCALED_TYPES}


def _fit_to_row(ggml_type: TensorType, row_length: int) -> TensorType:
    for candidate in (ggml_type, _SMALLER_BLOCK.get(ggml_type, ggml_type)):
        if row_length % block_of(candidate)[0] == 0:
            return candidate
    return Type.F16
