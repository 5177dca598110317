"""A layer of experts in the host, and in PyTorch."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ggml.weights import stored_bytes
from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.interop.frameworks import Array, Torch
from ggml_ssd.ops.moe.bounds import PEER_EXPERTS, experts_bound, int8_experts_bound, skinny_experts_bound
from ggml_ssd.ops.moe.problems import Layer, Matrices
from ggml_ssd.ops.moe.reference import experts_reference, hidden_reference, product_reference
from ggml_ssd.ops.moe.samples import Sample
from ggml_ssd.ops.moe.shapes import SQUARED_RELU
from ggml_ssd.precision.products import beside_stock
from ggml_ssd.spec.benchmark import Prepared, Runnable
from ggml_ssd.spec.workload import Arrays, Measured, Workload, hold, hold_finite, hold_to_stock, refuse

_AXES = ("token", "slot", "row")

_draw = functools.lru_cache(maxsize=1)(Sample.draw)  # a trial keeps its layer for all its sizes


def _exact(layer: Layer, name: str) -> NDArray[np.float64]:
    if name == "out":
        return experts_reference(layer)
    assert layer.down
    hidden = hidden_reference(layer)
    return hidden if name == "hidden" else product_reference(layer.down, hidden, layer.ids)


@dataclass
class Experts(Workload):
    sample: Sample
    n_token: int | None = None  # the first of the sample's that it has; by default all
    token_step: int = 1  # between those that are held to float64

    peer_bound = PEER_EXPERTS

    @functools.cached_property
    def layer(self) -> Layer:
        return _draw(self.sample, self.place.api).of_tokens(slice(self.n_token))

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        return list(self.sample.build(graph, self.layer).values())

    def bound(self, path: str) -> float:
        activation = self.sample.form.activation
        return int8_experts_bound(activation) if path == "int8" else experts_bound(self.sample.kind, activation)

    def has_path(self, path: str) -> bool:
        return path != "int8" or self.sample.kind.suits_int8

    def error_of_checked(self, name: str, values: NDArray[Any], bound: float) -> float:
        """Where the tokens' magnitudes differ, each counts alike."""
        exact = _exact(self.layer.of_tokens(slice(None, None, self.token_step)), name)
        actual = values.reshape(exact.shape)
        if self.sample.most_exponent:
            sizes = np.sqrt((exact**2).mean(tuple(range(1, exact.ndim)), keepdims=True))
            actual, exact = actual / sizes, exact / sizes
        if np.any(actual[~exact.any(-1)]):
            refuse(f"{name} has other values in a row that must be zeros")
        return hold(name, actual, exact, bound, _AXES if exact.ndim == 3 else _AXES[::2])

    def error(self, outputs: Arrays, bound: float) -> float:
        checked = [each.reshape(len(self.layer.ids), -1)[:: self.token_step] for each in outputs]
        named = zip(("out", self.sample.read), checked, strict=False)
        error = max(self.error_of_checked(name, values, bound) for name, values in named)
        hold_finite(*outputs)
        return error

    def review(self, graph: Graph, tensors: Sequence[Tensor], measured: Measured) -> Measured:
        """Stock can round the activations of unquantized weights as we do. So there our error may be greater by four
        standard deviations of the ratio of two samples of that error."""
        sample = self.sample
        if not sample.beside_stock or self.place.sanitized:
            return measured
        graph.reset()
        graph.compute(self.place.stock)
        stock = self.error([graph.read(tensors[0])], PEER_EXPERTS)
        scatter = 0 if sample.kind.is_quantized else 20 / math.sqrt(sample.shape.n_token * sample.shape.n_embd)
        return hold_to_stock(measured, stock, beside_stock(measured.detail) + scatter)

    def _expert_weights(self) -> int:
        return sum(each.rows.shape[1] * each.pool.shape[1] for each in self.layer.matrices)

    def moved_bytes(self) -> int:
        """Those of the experts that are used."""
        return len(np.unique(self.layer.ids)) * stored_bytes(self.place.api, self.sample.kind, self._expert_weights())

    def flops(self) -> int:
        return 2 * self._expert_weights() * self.layer.ids.size

    def n_take(self) -> int:
        return len(self.layer.matrices)

    def n_call(self) -> int:
        """A model's experts are many times the cache, so one layer serves every launch."""
        return 1


class SkinnyExperts(Experts):
    def bound(self, path: str) -> float:
        return skinny_experts_bound(self.sample.kind, self.sample.form)


def _in_bf16(framework: Torch, matrices: Matrices) -> Array:
    """[expert, row, column], with the scales multiplied in."""
    weights = framework.upload(matrices.pool_values).bfloat16()[framework.upload(matrices.rows)]
    return weights if matrices.scales is None else weights.mul_(framework.upload(matrices.scales)[:, None, None])


def grouped_products(work: Experts) -> Prepared:
    """The column `torch`: the up and the down product alone, on sorted BF16 rows."""
    framework, layer, shape = work.place.torch, work.layer, work.sample.shape
    torch = framework.module
    if not hasattr(torch, "_grouped_mm"):
        raise UnsupportedError("this PyTorch has no _grouped_mm")
    order, tokens = np.argsort(layer.ids, axis=None, kind="stable"), slice(None, None, work.token_step)

    def launch() -> Array:
        torch._grouped_mm(x, up, ends)
        return torch._grouped_mm(hidden, down, ends)

    try:
        *ups, down = (_in_bf16(framework, each) for each in layer.matrices)
        up, down = (torch.cat(ups, 1) if layer.gate else ups[0]).mT, down.mT
        ends = framework.upload(np.bincount(layer.ids.ravel(), minlength=shape.n_expert).cumsum().astype(np.int32))
        x = framework.upload(layer.x[:, 0]).bfloat16()[framework.upload(order // shape.n_used)]
        first = torch._grouped_mm(x, up, ends)
        if layer.activation == SQUARED_RELU:
            hidden = first.relu().square()
        else:
            hidden = torch.nn.functional.silu(first[:, : shape.n_ff]) * first[:, shape.n_ff :]
        outputs = framework.download(launch()[framework.upload(np.argsort(order).reshape(layer.ids.shape)[tokens])])
    except RuntimeError as error:  # as for a card or a size that it has no kernel for
        raise UnsupportedError(str(error).partition("\n")[0]) from None
    nmse = work.error_of_checked("out", (outputs * layer.router_weights[tokens]).sum(1), PEER_EXPERTS)
    runnable = Runnable(launch, torch.get_device_module(x.device).synchronize, 1)
    return runnable, Measured(nmse, PEER_EXPERTS, f"PyTorch {torch.__version__}")
