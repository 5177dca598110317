"""The inputs of a prompt's attention, with any head dim, and the graph that has them in any type of cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ops.attention.graph import add_attention, with_quantized_cache
from ggml_ssd.ops.attention.problems import AttentionProblem, causal_mask

RULE = "prefill_attention"
FORCED = {"GGML_SSD_PREFILL_ATTENTION": "on"}
FIRST_PATH = "classify+wgmma"  # of the first node with a mask. The later ones count as "wgmma".
HEAD_DIMS = (64, 128, 256)
CACHE_TYPES = ("f16", "bf16", "q8_0", "q4_0")


@dataclass(frozen=True)
class Prompt:
    """The queries are the last of each sequence's keys."""

    n_head: int
    n_kv_head: int
    n_query: int
    n_key: int
    n_seq: int = 1
    head_dim: int = 128

    def __str__(self) -> str:
        sequences = f"{self.n_seq} x " if self.n_seq > 1 else ""
        return f"{self.n_head}/{self.n_kv_head} heads of {self.head_dim}, {sequences}{self.n_query} queries"


def draw_prompt(prompt: Prompt, *, seed: int = 0) -> AttentionProblem:
    """Standard normal values and llama.cpp's causal mask. The cache is F16, which `add_prompt` can convert."""
    rng, dim = np.random.default_rng(seed), prompt.head_dim
    q = rng.standard_normal((prompt.n_seq, prompt.n_query, prompt.n_head, dim), np.float32)
    shape = prompt.n_seq, prompt.n_key, prompt.n_kv_head, dim
    k, v = (rng.standard_normal(shape, np.float32).astype(np.float16) for _ in "kv")
    mask = causal_mask(prompt.n_query, prompt.n_key).repeat(prompt.n_seq, axis=0)
    return AttentionProblem(q, k, v, mask=mask, scale=dim**-0.5)


def add_prompt(graph: Graph, problem: AttentionProblem, cache_type: str) -> tuple[Tensor, AttentionProblem]:
    """The node, and the problem with the values that its cache holds. `cache_type` may be K's and V's: "q8_0 f16"."""
    problem, tensors = with_quantized_cache(graph, problem, *cache_type.split())
    return graph.output(add_attention(graph, problem, **tensors)), problem


def spread_queries(n_query: int, most: int) -> list[int]:
    """From the first to the last."""
    return [round(each) for each in np.linspace(0, n_query - 1, min(n_query, most))]


def with_queries(problem: AttentionProblem, queries: Sequence[int]) -> AttentionProblem:
    """For a problem whose reference would take too long whole."""
    mask = None if problem.mask is None else problem.mask[:, :, queries]
    return replace(problem, q=problem.q[:, queries], mask=mask)
