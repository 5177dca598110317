"""The column of Humming, a peer for products of 4-bit weights.

It rounds the row's Q4_0 weights again, to its own 4 bits in groups of 32, and is held to float64 with those. It works
in F16, so its time includes PyTorch's conversions from F32 and back.
"""

import functools
import importlib
import importlib.util
from argparse import Namespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.bench import replay
from ggml_ssd.errors import UserError, require
from ggml_ssd.ggml.weights import Weights
from ggml_ssd.interop.frameworks import Array, Torch
from ggml_ssd.ops.linear.workload import Product, draw_activations
from ggml_ssd.spec.benchmark import GPU, Column, Prepare, Prepared, needing
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Measured, hold, hold_finite


def _layer_class() -> Any:
    if not importlib.util.find_spec("humming"):
        raise UserError("Humming is not installed; it is the extra ggml-ssd[humming]")
    try:
        return importlib.import_module("humming.layer").HummingLayer
    except (ImportError, RuntimeError) as error:
        raise UserError(f"Humming does not load: {error}") from None


def _tuning(layer: Any, n_token: int) -> Any:
    """Its own choice for so many tokens. Without one, it compiles its kernels for every count."""
    choices = importlib.import_module("humming.tune").get_heuristics_config(layer.humming_config)
    return next(config for fewer, most, config in choices if fewer < n_token <= most)


def _multiply(layer: Any, x: Array, tuning: Any) -> list[Array]:
    return [layer(x.half(), tuning_config=tuning).float()]


@functools.lru_cache(maxsize=1)  # the rows of one shape share them
def _load(framework: Torch, weights: Weights, n_layer: int, row_step: int) -> tuple[list[Any], NDArray[np.float64]]:
    """Copies of the layer, and the exact values of the rows that are checked."""
    half, config = framework.module.float16, {"dtype": "int4", "group_size": 32}
    layers = [_layer_class()(*weights.shape, config, torch_dtype=half).to(framework.device) for _ in range(n_layer)]
    schema = layers[0].weight_schema
    values = framework.upload(weights.pool.values.astype(np.float32))[framework.upload(weights.runs)]
    tensors = schema.quant_tensor(values.reshape(weights.shape), schema, half)
    matrix = framework.download(schema.dequant_tensors(tensors)[::row_step].contiguous()).astype(np.float64)
    for layer in layers:
        layer.load_from_tensors(tensors)
        layer.transform()
    return layers, matrix


def _prepare(work: Product) -> Prepared:
    require(work.kind.name == "q4_0", "Humming is compared only for q4_0")
    framework, (_, n_column, n_token) = work.place.torch, work.sizes
    x = draw_activations(n_token, n_column)
    try:
        layers, matrix = _load(framework, work.weights, work.place.count_sets(work.moved_bytes()), work.row_step)
        tuning = _tuning(layers[0], n_token)
        sets = [{"layer": layer, "x": framework.upload(x), "tuning": tuning} for layer in layers]
        runnable, (out,) = replay.replayed(framework, _multiply, sets)
    except (AssertionError, RuntimeError, ValueError) as error:  # the first is how it refuses a shape
        raise UserError(f"Humming failed: {error!r}") from None
    hold_finite(out)
    nmse = hold("the product's", out[:, :: work.row_step], x @ matrix.T, work.peer_bound, ("token", "row"))
    return runnable, Measured(nmse, work.peer_bound, "in F16, with the conversions from F32 and back")


def _start(place: Place, args: Namespace) -> Prepare:
    prepare = needing("torch", _prepare)(place, args)
    _layer_class()
    return prepare


HUMMING = Column("Humming, for q4_0 (the extra ggml-ssd[humming])", _start, GPU, usual_on=())
