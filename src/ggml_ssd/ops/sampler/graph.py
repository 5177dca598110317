"""A chain of samplers as the nodes that llama.cpp gives its backend."""

import math

import numpy as np

from ggml_ssd.ggml.graph import TYPES, Graph, Tensor
from ggml_ssd.ops.sampler.reference import Chain, Row

_DESCENDING = 1


class _Candidates:
    def __init__(self, graph: Graph, logits: Tensor, k: int) -> None:
        self.graph, self.op = graph, graph.op
        self.ids = self.op("top_k", self.flat(logits), k)
        self.logits = self.pick(logits, self.ids)

    def flat(self, values: Tensor) -> Tensor:
        return self.graph.reshape(values, self.graph.size(values))

    def column(self, values: Tensor) -> Tensor:
        return self.graph.reshape(values, self.graph.size(values), 1)

    def pick(self, values: Tensor, places: Tensor) -> Tensor:
        return self.op("get_rows", self.column(values), places)

    def keep(self, places: Tensor) -> None:
        self.ids, self.logits = self.pick(self.ids, places), self.pick(self.logits, places)

    def drop(self, is_kept: Tensor) -> None:
        self.logits = self.op("add", self.flat(self.logits), self.op("log", is_kept))

    def softmax(self) -> Tensor:
        return self.op("soft_max", self.flat(self.logits))

    def best(self) -> Tensor:
        return self.op("argmax", self.flat(self.logits))

    def top_p(self, p: float) -> None:
        self.keep(self.op("argsort", self.flat(self.logits), _DESCENDING))
        is_short = self.op("step", self.op("scale_bias", self.op("cumsum", self.softmax()), -1, p))
        n_short = self.op("clamp", self.op("sum", is_short), 0, self.graph.size(is_short) - 1)
        one, place = self.op("scale_bias", n_short, 0, 1), self.op("cast", n_short, TYPES["int32"])
        self.drop(self.flat(self.op("set_rows", self.column(is_short), one, place)))

    def min_p(self, p: float) -> None:
        least = self.op("scale_bias", self.pick(self.logits, self.best()), 1, math.log(p))
        self.drop(self.op("step", self.op("sub", self.flat(self.logits), least)))

    def draw(self, uniform: float) -> tuple[Tensor, Tensor]:
        probabilities, n = self.softmax(), self.graph.size(self.logits)
        excess = self.op("sub", self.op("cumsum", probabilities), self.graph.input(np.array([uniform], np.float32)))
        n_past = self.op("clamp", self.op("sum", self.op("step", excess)), 1, n)
        return probabilities, self.pick(self.ids, self.op("cast", self.op("scale_bias", n_past, -1, n), TYPES["int32"]))


def _biased(graph: Graph, logits: Tensor, row: Row) -> Tensor:
    zeros = graph.reshape(graph.op("fill", logits, 0), len(row.logits), 1)
    spread = graph.op("set_rows", zeros, graph.input(row.biases[:, None]), graph.input(row.bias_ids))
    return graph.op("add", logits, graph.reshape(spread, len(row.logits)))


def add_chain(graph: Graph, chain: Chain, row: Row) -> list[Tensor]:
    """Gives the members of a `Choice` that the chain has. The ids and the token are int32."""
    logits = graph.input(row.logits)
    kept = _Candidates(graph, _biased(graph, logits, row) if len(row.biases) else logits, chain.top_k)
    if chain.top_p is not None:
        kept.top_p(chain.top_p)
    if chain.min_p is not None:
        kept.min_p(chain.min_p)
    if chain.temperature == 0:
        kept.keep(kept.best())
    elif chain.temperature is not None:
        kept.logits = graph.op("scale", kept.logits, 1 / chain.temperature)
    results = [kept.ids, kept.logits, *(kept.draw(row.uniform) if chain.draws else ())]
    return [graph.output(each) for each in reversed(results)][::-1]
