"""Random numbers of mean zero and a given spread, encoded in a ggml type."""

import math

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ..small_floats import E2M1_LEVELS, to_e4m3
from ..tensor_types import CODEBOOK_TYPES, NewerType, TensorType

_K_QUANT_BITS = {Type.Q4_K: 4, Type.Q5_K: 5, Type.Q6_K: 6}
_ONE_FACTOR_TYPES = (Type.Q2_K, Type.Q3_K, Type.IQ4_NL, Type.IQ4_XS, *CODEBOOK_TYPES)


def random_blocks(rng: np.random.Generator, n_element: int, ggml_type: TensorType, std: float) -> NDArray[np.uint8]:
    """The bytes of `n_element` values, a multiple of the type's block size."""
    if isinstance(ggml_type, NewerType) or ggml_type not in (*_K_QUANT_BITS, *_ONE_FACTOR_TYPES, Type.NVFP4):
        values = rng.standard_normal(n_element, dtype=np.float32) * np.float32(std)
        return (
            to_e4m3(values) if isinstance(ggml_type, NewerType) else quants.quantize(values, ggml_type).view(np.uint8)
        )

    # The gguf package cannot encode these. Random bytes are uniform quants, so only the scales need setting.
    block_size, block_bytes = GGML_QUANT_SIZES[ggml_type]
    blocks = rng.integers(0, 256, (n_element // block_size, block_bytes), dtype=np.uint8)
    if ggml_type in _K_QUANT_BITS:
        _set_k_quant_scales(rng, blocks, ggml_type, std)
    elif ggml_type is Type.NVFP4:  # a block starts with four E4M3 scales
        scales = _sizes(rng, len(blocks), 4) * std / np.sqrt((E2M1_LEVELS**2).mean())
        blocks[:, :4] = to_e4m3(scales.astype(np.float32))
    else:
        factors = _sizes(rng, len(blocks), 1) * rng.choice([-1, 1], (len(blocks), 1))  # either sign centres them
        _set_factors(blocks, ggml_type, factors)
        _set_factors(blocks, ggml_type, factors * std / quants.dequantize(blocks, ggml_type).std())
    return blocks.reshape(-1)


def _sizes(rng: np.random.Generator, *shape: int) -> NDArray[np.float64]:
    """Their mean square is 1."""
    return rng.uniform(0.5, 1.5, shape) * math.sqrt(12 / 13)


def _set_factors(blocks: NDArray[np.uint8], ggml_type: Type, factors: NDArray[np.float64]) -> None:
    """Sets the F16 that multiplies all of a block's values."""
    d = factors.astype(np.float16)
    if ggml_type is Type.Q2_K:
        # value = d * scale * q - dmin * min, centred by min = scale and dmin = 1.5 d. Each is a nibble of 16 bytes.
        blocks[:, :16] = (blocks[:, :16] & 0xF) * 0x11
        blocks[:, -4:] = np.hstack([d, (1.5 * factors).astype(np.float16)]).view(np.uint8)
    elif ggml_type is Type.Q3_K:
        blocks[:, -2:] = d.view(np.uint8)
    elif ggml_type is Type.IQ1_M:  # its nibbles are the highest of the last four 16-bit words
        blocks[:, -7::2] = blocks[:, -7::2] & 0xF | (d.view(np.uint16) >> np.arange(0, 16, 4) & 0xF) << 4
    else:
        blocks[:, :2] = d.view(np.uint8)


def _set_k_quant_scales(rng: np.random.Generator, blocks: NDArray[np.uint8], ggml_type: Type, std: float) -> None:
    top = 2 ** _K_QUANT_BITS[ggml_type] - 1
    step = std / float(np.arange(top + 1).std())
    if ggml_type is Type.Q6_K:
        # value = d * scale * (q - 32). The block ends in 16 int8 scales and d; scales of either sign centre it.
        blocks[:, -18:-2] = rng.choice(np.array([-1, 1], np.int8), (len(blocks), 16)).view(np.uint8)
        blocks[:, -2:] = np.array([step], np.float16).view(np.uint8)
    else:
        # value = d * scale * q - dmin * min, centred by d = dmin, scale = 2 and min = top. The block starts with d,
        # dmin, and eight 6-bit scales and mins: four of each whole, and four split into low and high bits.
        blocks[:, :4] = np.array([step / 2, step / 2], np.float16).view(np.uint8)
        blocks[:, 4:16] = np.repeat([2, top | (top >> 4) << 6, 2 | (top & 0xF) << 4], 4)
