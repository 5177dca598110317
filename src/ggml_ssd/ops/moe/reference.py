"""A layer of experts in float64, with the weights as ggml decodes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.glu import GATE, glu_reference
from ggml_ssd.ops.moe.problems import Ids, Layer, Matrices
from ggml_ssd.ops.moe.shapes import GELU, SQUARED_RELU


def product_reference(matrices: Matrices, x: NDArray[Any], ids: Ids) -> NDArray[np.float64]:
    """[token, slot, row]. An id that names no expert gives zeros."""
    is_named = (ids >= 0) & (ids < len(matrices.rows))
    experts = np.where(is_named, ids, 0)
    with_pool = (x.reshape(-1, x.shape[-1]) @ matrices.pool_values.T).reshape(*x.shape[:2], -1)
    out = np.take_along_axis(with_pool, matrices.rows[experts], axis=-1)
    if matrices.scales is not None:
        out *= matrices.scales[experts, None]
    if matrices.biases is not None:
        out += matrices.biases[experts]
    return np.where(is_named[..., None], out, 0)


def hidden_reference(layer: Layer) -> NDArray[np.float64]:
    """What the down product reads."""
    up = product_reference(layer.up, layer.x, layer.ids)
    hidden: NDArray[np.float64]
    if layer.activation == SQUARED_RELU:
        hidden = np.maximum(up, 0) ** 2
    elif layer.activation == GELU:
        hidden = up / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3)))
    else:
        gate, up = (product_reference(layer.gate, layer.x, layer.ids), up) if layer.gate else np.split(up, 2, axis=-1)
        hidden = glu_reference(layer.activation if layer.gate else GATE, gate, up)
    return hidden


def experts_reference(layer: Layer) -> NDArray[np.float64]:
    """[token, row], or for a product alone, [token, slot, row]."""
    if not layer.down:
        return product_reference(layer.up, layer.x, layer.ids)
    outputs = product_reference(layer.down, hidden_reference(layer), layer.ids)
    return np.asarray((outputs * layer.router_weights).sum(1))
