"""The column of Humming, a peer for products of 4-bit weights.

It rounds the row's Q4_0 weights again, to its own 4 bits in groups of 32, and is held to float64 with those. It works
in F16, so its time includes PyTorch's conversions from F32 and back.
"""

import importlib
import importlib.util
from argparse import Namespace
from typing import Any

import numpy as np

from ggml_ssd.bench import replay
from ggml_ssd.errors import UserError, require
from ggml_ssd.interop.frameworks import Array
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


def _multiply(layer: Any, x: Array) -> list[Array]:
    return [layer(x.half()).float()]


def _prepare(work: Product) -> Prepared:
    require(work.kind.name == "q4_0", "Humming is compared only for q4_0")
    framework, (n_row, n_column, n_token) = work.place.torch, work.sizes
    half, x = framework.module.float16, draw_activations(n_token, n_column)
    try:
        layers = [
            _layer_class()(n_row, n_column, {"dtype": "int4", "group_size": 32}, torch_dtype=half).to(framework.device)
            for _ in range(work.place.count_sets(work.moved_bytes()))
        ]
        schema = layers[0].weight_schema
        tensors = schema.quant_tensor(framework.upload(work.weights.values().astype(np.float32)), schema, half)
        matrix = framework.download(schema.dequant_tensors(tensors)[:: work.row_step]).astype(np.float64)
        for layer in layers:
            layer.load_from_tensors(tensors)
            layer.transform()
        sets = [{"layer": layer, "x": framework.upload(x)} for layer in layers]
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
