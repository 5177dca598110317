"""Random numbers of mean zero and a given spread, encoded in a ggml type."""

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ..tensor_types import NewerType, TensorType

_K_QUANT_BITS = {Type.Q4_K: 4, Type.Q5_K: 5, Type.Q6_K: 6}


def _to_e4m3(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """A sign, 4 bits of exponent and 3 of mantissa. The codes below 127, which is NaN, ascend to 448."""
    exponent, mantissa = np.divmod(np.arange(127), 8)
    levels = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    nearest = np.searchsorted((levels[:-1] + levels[1:]) / 2, np.abs(values))
    return (nearest + 128 * (values < 0)).astype(np.uint8)


def random_blocks(rng: np.random.Generator, n_element: int, ggml_type: TensorType, std: float) -> NDArray[np.uint8]:
    """The bytes of `n_element` values, a multiple of the type's block size."""
    if isinstance(ggml_type, NewerType) or ggml_type not in _K_QUANT_BITS:
        values = rng.standard_normal(n_element, dtype=np.float32) * np.float32(std)
        return (
            _to_e4m3(values) if isinstance(ggml_type, NewerType) else quants.quantize(values, ggml_type).view(np.uint8)
        )

    # The gguf package cannot encode K-quants. Random bytes are uniform quants, so only the scales need setting.
    block_size, block_bytes = GGML_QUANT_SIZES[ggml_type]
    blocks = rng.integers(0, 256, (n_element // block_size, block_bytes), dtype=np.uint8)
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
    return blocks.reshape(-1)
