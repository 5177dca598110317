"""Attention with its neighbours, as llama.cpp builds them: the norms, RoPE, the cache's writes and the gate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ops.attention.graph import add_attention
from ggml_ssd.ops.attention.problems import AttentionProblem
from ggml_ssd.ops.attention.reference import AXES, PEER_ATTENTION, ULP, Floats, attention_reference
from ggml_ssd.ops.attention.rope import AXES_IN_TURN, HALVES, Rope
from ggml_ssd.spec.workload import Arrays, Workload, hold, hold_finite

MOST_QUERIES = 16  # of a sequence, in a decode
ROUNDINGS = 1e-6  # the NMSE of rounding q, k, v and the softmax weights to F16, with logits that vary by up to 2
_EPSILON = 1e-6
_DRAWN_ROWS = 509  # a longer cache repeats them
_FEWEST_GPU_CALLS = 16  # of a decode, which takes no longer than launching a CUDA graph


@dataclass(frozen=True)
class Design:
    """What a model's attention layers have."""

    n_head: int
    n_kv_head: int
    head_dim: int
    rope: Rope | None = None
    has_norms: bool = False
    has_gate: bool = False  # which lies after each head of q
    has_sinks: bool = False
    window: int = 0
    soft_cap: float = 0.0
    max_bias: float = 0.0  # of ALiBi


_QWEN = Design(16, 2, 256, Rope(64, AXES_IN_TURN, 1e7, sections=(11, 11, 10, 0)), has_norms=True, has_gate=True)
MODELS = {
    "qwen-35b": _QWEN,
    "qwen-27b": replace(_QWEN, n_head=24, n_kv_head=4),
    "gpt-oss": Design(64, 8, 64, Rope(64, HALVES, 1.5e5, yarn_factor=32), has_sinks=True),
    "llama-8b": Design(32, 8, 128, Rope(128, base=5e5, has_divisors=True)),
    "nano-30b": Design(32, 2, 128),
}


@dataclass
class Layer(Workload):
    """A sequence's new tokens are the last of its keys. Until they are stored, their rows hold NaN."""

    design: Design
    n_query: int
    n_key: int
    n_seq: int = 1
    has_rows: bool = False  # the sequences share one cache, through kv_rows
    makes_mask: bool = False  # a node of the graph does, so no launch may read it early
    most_queries: int = 300  # that are held to float64, from the first to the last

    peer_bound = PEER_ATTENTION

    @property
    def _n_token(self) -> int:
        return self.n_seq * self.n_query

    @cached_property
    def _rows(self) -> NDArray[np.int64]:
        """[seq, key], in a cache of all the sequences."""
        count = self.n_seq * self.n_key
        rows = np.random.default_rng(0).permutation(count) if self.has_rows else np.arange(count)
        return rows.astype(np.int64).reshape(self.n_seq, self.n_key)

    @cached_property
    def _inputs(self) -> dict[str, NDArray[Any]]:
        rng, design, dim = np.random.default_rng(0), self.design, self.design.head_dim
        new_rows, own_keys = self._rows[:, -self.n_query :].ravel(), np.arange(self.n_key - self.n_query, self.n_key)
        inputs: dict[str, NDArray[Any]] = {"new_rows": new_rows}
        inputs["q"] = rng.standard_normal((self._n_token, design.n_head, dim * (1 + design.has_gate)), np.float32)
        for name in "kv":
            inputs[name] = rng.standard_normal((self._n_token, design.n_kv_head, dim), np.float32)
            drawn = rng.standard_normal((_DRAWN_ROWS, design.n_kv_head * dim), np.float32).astype(np.float16)
            inputs[f"{name}_cache"] = drawn.take(np.arange(self._rows.size), axis=0, mode="wrap")
            inputs[f"{name}_cache"][new_rows] = np.nan
        ages = own_keys[:, None] - np.arange(self.n_key)
        mask = np.where((ages >= 0) & (ages < (design.window or self.n_key)), np.float16(0), np.float16(-np.inf))
        if design.max_bias:
            mask -= ages.astype(np.float16)
        inputs["mask"] = mask[None, None].repeat(self.n_seq, axis=0)
        if self.has_rows:
            inputs["kv_rows"] = self._rows.astype(np.int32)
        if design.has_norms:
            inputs |= {f"{name}_norm": rng.uniform(0.5, 1.5, dim).astype(np.float32) for name in "qk"}
        if design.has_sinks:
            inputs["sinks"] = (math.log(self.n_key) + np.linspace(-2, 2, design.n_head)).astype(np.float32)
        if design.rope:
            positions = own_keys + 3 * np.arange(self.n_seq)[:, None]
            inputs |= design.rope.draw(positions.ravel(), rng)
        return inputs

    def _problem(self, q: NDArray[Any], k: NDArray[Any], v: NDArray[Any]) -> AttentionProblem:
        heads = self.design.n_kv_head, self.design.head_dim
        cache_axes = (-1, *heads) if self.has_rows else (self.n_seq, -1, *heads)
        return AttentionProblem(
            q.reshape(self.n_seq, self.n_query, self.design.n_head, -1),
            k.reshape(cache_axes),
            v.reshape(cache_axes),
            kv_rows=self._inputs.get("kv_rows"),
            mask=self._inputs["mask"],
            sinks=self._inputs.get("sinks"),
            scale=self.design.head_dim**-0.5,
            soft_cap=self.design.soft_cap,
            max_bias=self.design.max_bias,
        )

    def _prepared(self, name: str) -> Floats:
        """q or k."""
        values: Floats = self._inputs[name][..., : self.design.head_dim].astype(np.float64)
        if self.design.has_norms:
            values *= self._inputs[f"{name}_norm"] / np.sqrt((values**2).mean(axis=-1, keepdims=True) + _EPSILON)
        return self.design.rope.rotate(values, self._inputs) if self.design.rope else values

    @cached_property
    def _exact(self) -> tuple[list[int], Floats, Floats, Floats]:
        """The queries that are checked, their output, and the new rows of K and V."""
        inputs, k, v = self._inputs, self._prepared("k"), self._inputs["v"].astype(np.float64)
        caches = inputs["k_cache"].copy(), inputs["v_cache"].copy()
        for cache, values in zip(caches, (k, v), strict=True):
            cache[inputs["new_rows"]] = values.reshape(self._n_token, -1)
        queries = [round(each) for each in np.linspace(0, self.n_query - 1, min(self.n_query, self.most_queries))]
        problem = self._problem(self._prepared("q"), *caches)
        out = attention_reference(replace(problem, q=problem.q[:, queries], mask=inputs["mask"][:, :, queries])).exact
        if self.design.has_gate:
            gate = inputs["q"][..., self.design.head_dim :].reshape(problem.q.shape)[:, queries]
            out /= 1 + np.exp(-gate.astype(np.float64))
        return queries, out, k, v

    def _add_layer(self, graph: Graph, given: dict[str, Tensor]) -> Tensor:
        design, dim = self.design, self.design.head_dim
        pitch, width = self._inputs["q"].shape[-1], design.n_kv_head * dim

        def of_q(offset: int) -> Tensor:
            return graph.view(given["q"], (self._n_token, design.n_head, dim), (design.n_head * pitch, pitch), offset)

        def prepared(name: str, node: Tensor) -> Tensor:
            if design.has_norms:
                node = graph.op("mul", graph.op("rms_norm", node, _EPSILON), given[f"{name}_norm"])
            return design.rope.add_to(graph, node, given) if design.rope else node

        graph.expand(q := prepared("q", of_q(0)))
        for name, node in (("k", prepared("k", given["k"])), ("v", given["v"])):
            new = graph.view(node, (self._n_token, width), (width,))
            graph.expand(graph.op("set_rows", given[f"{name}_cache"], new, given["new_rows"]))
        problem = self._problem(*(self._inputs[name] for name in ("q", "k_cache", "v_cache")))
        tensors = {name: tensor for name, tensor in given.items() if name in ("mask", "sinks", "kv_rows")}
        if self.makes_mask:
            tensors["mask"] = graph.op("cont", given["mask"])
        tensors |= {name: graph.reshape(given[f"{name}_cache"], *problem.k.shape) for name in "kv"}
        q = q if design.rope or design.has_norms else given["q"]
        node = add_attention(graph, problem, q=graph.reshape(q, *problem.q.shape[:3], dim), **tensors)
        if design.has_gate:
            gate = graph.op("sigmoid", graph.op("cont", of_q(dim)))
            node = graph.op("mul", graph.reshape(node, self._n_token, design.n_head, dim), gate)
        return graph.output(node)

    def _add_inputs(self, graph: Graph, *names: str) -> dict[str, Tensor]:
        return {name: graph.input(self._inputs[name]) for name in names or self._inputs}

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        given = self._add_inputs(graph)
        out, rows = self._add_layer(graph, given), graph.input(self._inputs["new_rows"].astype(np.int32))
        return [out, *(graph.output(graph.op("get_rows", given[f"{name}_cache"], rows)) for name in "kv")]

    def add_calls(self, graph: Graph) -> Sequence[Tensor]:
        """As in a model, each layer has a cache of its own, and they share the mask and the positions."""
        shared, own = self._add_inputs(graph), ("k_cache", "v_cache")
        given = [shared, *(shared | self._add_inputs(graph, *own) for _ in range(self.n_call() - 1))]
        return [self._add_layer(graph, each) for each in given][-1:]

    def n_call(self) -> int:
        is_short = self.place.device == "cuda" and self.n_query <= MOST_QUERIES
        return max(super().n_call(), _FEWEST_GPU_CALLS * is_short)

    def bound(self, path: str) -> float:
        """A frequency is rounded to F32, and a position multiplies that error."""
        return ROUNDINGS + (ULP * float(self._inputs["positions"].max()) if self.design.rope else 0) ** 2

    def error(self, outputs: Arrays, bound: float) -> float:
        queries, out, *new_rows = self._exact
        hold_finite(*outputs)
        actual = outputs[0].reshape(self.n_seq, self.n_query, *out.shape[2:])[:, queries]
        errors = [hold("its", actual, out, bound, AXES)]
        for name, stored, exact in zip("KV", outputs[1:], new_rows, strict=False):
            errors.append(hold(f"{name}'s", stored.reshape(exact.shape), exact, bound, ("token", *AXES[2:])))
        return max(errors)

    def moved_bytes(self) -> int:
        written = 4 * self._n_token * self.design.n_head * self.design.head_dim
        return written + sum(each.nbytes for each in self._inputs.values())
