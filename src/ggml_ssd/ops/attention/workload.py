"""Attention in the host. Ours has a bound for each output."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ops.attention.graph import add_attention, with_quantized_cache
from ggml_ssd.ops.attention.problems import AttentionProblem
from ggml_ssd.ops.attention.reference import AXES, PEER_ATTENTION, AttentionReference, attention_reference
from ggml_ssd.precision.compare import nmse
from ggml_ssd.spec.workload import Arrays, Workload, hold, hold_finite, refuse

_GPU_CALLS = 32  # in one launch, at least: a call takes microseconds, and so does launching a CUDA graph


@dataclass
class Attention(Workload):
    draw: Callable[[], AttentionProblem]
    converted_to: str = ""  # the cache's type in the host, or K's and V's, as in "q8_0 f16"
    most_queries: int | None = None  # that are held to float64, from the first to the last
    n_split: int = 1  # where it is known, which makes the bound tighter

    peer_bound = PEER_ATTENTION

    @cached_property
    def problem(self) -> AttentionProblem:
        return self.draw()

    @cached_property
    def _as_stored(self) -> AttentionProblem:
        """`add_to` gives it the values of a cache that it converts."""
        return self.problem

    @cached_property
    def _checked(self) -> tuple[list[int], AttentionReference]:
        problem, n_query = self._as_stored, self.problem.shape.n_query
        queries = [round(each) for each in np.linspace(0, n_query - 1, min(n_query, self.most_queries or n_query))]
        mask = None if problem.mask is None else problem.mask[:, :, queries]
        return queries, attention_reference(replace(problem, q=problem.q[:, queries], mask=mask), self.n_split)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {name: value for name, value in vars(self.problem).items() if isinstance(value, np.ndarray)}
        return {name: value for name, value in arrays.items() if name != "v" or not self.problem.is_latent}

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        tensors: dict[str, Tensor] = {}
        if self.converted_to:
            self._as_stored, tensors = with_quantized_cache(graph, self.problem, *self.converted_to.split())
        return [graph.output(add_attention(graph, self._as_stored, **tensors))]

    def error(self, outputs: Arrays, bound: float | None) -> float:
        queries, wanted = self._checked
        actual = outputs[0].reshape(self.problem.output_shape)[:, queries]
        refuse(None if bound else wanted.mismatch(actual))
        error = hold("its", actual, wanted.exact, bound, AXES) if bound else nmse(actual, wanted.exact)
        hold_finite(*outputs)
        return error

    def moved_bytes(self) -> int:
        return self.problem.q.nbytes + sum(each.nbytes for each in self._arrays().values())

    def n_set(self) -> int:
        """The copies of the inputs that the calls of a launch rotate through."""
        return super().n_call()

    def n_call(self) -> int:
        return self.n_set() * (math.ceil(_GPU_CALLS / self.n_set()) if self.place.device == "cuda" else 1)

    def add_calls(self, graph: Graph) -> Sequence[Tensor]:
        sets = [{name: graph.input(each) for name, each in self._arrays().items()} for _ in range(self.n_set())]
        calls = itertools.islice(itertools.cycle(sets), self.n_call())
        return [graph.output(add_attention(graph, self.problem, **tensors)) for tensors in calls][-1:]


class Layers(Attention):
    """Four share their inputs, and so their mask, as in the 9B."""

    def n_set(self) -> int:
        return 1

    def n_call(self) -> int:
        return 4

    def flops(self) -> int:
        shape, n_channel = self.problem.shape, self.problem.q.size + math.prod(self.problem.output_shape)
        return (1 if shape.n_query == shape.n_key else 2) * n_channel * shape.n_key
