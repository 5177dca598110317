"""The types of weights that the rules for products take, and the projection's paths."""

from dataclasses import dataclass

from ggml_ssd.errors import UserError

FP8_PATHS = ("fp8-cublas", "fp8-mma", "fp8-scalar")
PATHS = ("wgmma", "mma", "cublas", "int8", *FP8_PATHS)


@dataclass(frozen=True)
class WeightType:
    name: str  # as ggml has it
    number: int  # GGUF files store it, so it does not drift
    block_length: int
    has_minima: bool = False
    has_codebook: bool = False

    @property
    def is_quantized(self) -> bool:
        return self.block_length > 1

    @property
    def is_scaled(self) -> bool:
        """Whether models multiply its products by a scale."""
        return self in (F8_E4M3, NVFP4)

    @property
    def column_unit(self) -> int:
        """The rules take rows whose length is a multiple of this."""
        return max(32, self.block_length)

    @property
    def suits_int8(self) -> bool:
        return self.is_quantized and not self.has_codebook and (not self.has_minima or self.name in ("q4_K", "q5_K"))

    @property
    def paths(self) -> tuple[str, ...]:
        if self == F8_E4M3:
            return FP8_PATHS
        if not self.is_quantized or self.has_codebook:
            return ("cublas", *FP8_PATHS)
        return tuple(path for path in PATHS if path != "int8" or self.suits_int8)


F32 = WeightType("f32", 0, 1)  # only for GGML_SSD_EXPERTS=on
BF16 = WeightType("bf16", 30, 1)
F8_E4M3 = WeightType("f8_e4m3", 43, 1)
NVFP4 = WeightType("nvfp4", 40, 64)
WEIGHT_TYPES = (
    WeightType("q4_0", 2, 32),
    WeightType("q4_1", 3, 32, has_minima=True),
    WeightType("q5_0", 6, 32),
    WeightType("q5_1", 7, 32, has_minima=True),
    WeightType("q8_0", 8, 32),
    WeightType("q2_K", 10, 256, has_minima=True),
    WeightType("q3_K", 11, 256),
    WeightType("q4_K", 12, 256, has_minima=True),
    WeightType("q5_K", 13, 256, has_minima=True),
    WeightType("q6_K", 14, 256),
    WeightType("iq4_nl", 20, 32),
    WeightType("iq4_xs", 23, 256),
    WeightType("mxfp4", 39, 32),
    NVFP4,
    WeightType("iq1_s", 19, 256, has_codebook=True),
    WeightType("iq1_m", 29, 256, has_codebook=True),
    WeightType("iq2_xxs", 16, 256, has_codebook=True),
    WeightType("iq2_xs", 17, 256, has_codebook=True),
    WeightType("iq2_s", 22, 256, has_codebook=True),
    WeightType("iq3_xxs", 18, 256, has_codebook=True),
    WeightType("iq3_s", 21, 256, has_codebook=True),
    WeightType("f16", 1, 1),
    BF16,
    F8_E4M3,
)
SKINNY_TYPES = tuple(kind for kind in WEIGHT_TYPES if kind.is_quantized)
EXACT_TYPES = tuple(kind for kind in WEIGHT_TYPES if not kind.is_quantized)  # `skinny` takes up to 8 tokens of these


def find_weight_type(name: str) -> WeightType:
    for each in WEIGHT_TYPES:
        if each.name.lower() == name.lower():
            return each
    raise UserError(f"there is no weight type {name!r}: choose from {', '.join(each.name for each in WEIGHT_TYPES)}")
