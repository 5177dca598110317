"""The inputs of decode attention as NumPy arrays: random ones, and the same keys in another kind of cache."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.interop.frameworks import numpy_dtype
from ggml_ssd.ops.attention.launch import DEFAULT_SCALE
from ggml_ssd.ops.attention.planning import AttentionShape
from ggml_ssd.spec.workload import Arguments

LATENT_DIM = 512


@dataclass(frozen=True)
class AttentionProblem(Arguments):
    """The fields are the arguments of `decode_attention`."""

    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    lengths: NDArray[np.int32] | None = None
    kv_rows: NDArray[np.int32] | None = None
    page_table: NDArray[np.int32] | None = None
    mask: NDArray[np.float16] | None = None
    sinks: NDArray[np.float32] | None = None
    causal: bool = False
    window: int = 0
    scale: float = DEFAULT_SCALE
    soft_cap: float = 0.0
    max_bias: float = 0.0

    @property
    def shape(self) -> AttentionShape:
        if self.mask is not None:
            n_key = self.mask.shape[3]
        elif self.kv_rows is not None:
            n_key = self.kv_rows.shape[1]
        else:
            n_key = self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])
        n_seq, n_query, n_head, _ = self.q.shape
        return AttentionShape(n_head, self.k.shape[-2], n_key, n_query, n_seq, self.causal, self.window)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.v.shape[-1])

    @property
    def is_latent(self) -> bool:
        """Whether v is the first channels of k. Only the host's graphs can have such heads."""
        return self.v.shape[-1] == LATENT_DIM and np.array_equal(self.v, self.k[..., :LATENT_DIM], equal_nan=True)

    def length(self, seq: int) -> int:
        n_key = self.shape.n_key
        return n_key if self.lengths is None else int(np.clip(self.lengths[seq], 0, n_key))

    def locate(self, seq: int) -> tuple[NDArray[np.intp], tuple[NDArray[np.intp], ...]]:
        """The positions of the keys that a sequence has, and the index of each in k and v."""
        positions = np.arange(self.length(seq))
        index: tuple[NDArray[np.intp], ...]
        if self.kv_rows is not None:
            index = (self.kv_rows[seq, positions].astype(np.intp),)
        elif self.page_table is not None:
            entries, places = np.divmod(positions, self.k.shape[1])
            index = (self.page_table[seq, entries].astype(np.intp), places)
        else:
            index = (np.full_like(positions, seq), positions)
        present = (index[0] >= 0) & (index[0] < len(self.k))
        return positions[present], tuple(part[present] for part in index)


def draw_attention(
    shape: AttentionShape, cache_type: str = "float16", query_type: str = "float32", *, seed: int = 0
) -> AttentionProblem:
    """Standard normal q, k and v, so that the scores are standard normal too. The cache is not paged."""
    rng = np.random.default_rng(seed)
    q = rng.standard_normal(shape.query_axes, np.float32).astype(numpy_dtype(query_type))
    k, v = (rng.standard_normal(shape.cache_axes, np.float32).astype(numpy_dtype(cache_type)) for _ in range(2))
    return AttentionProblem(q, k, v, causal=shape.causal, window=shape.window)


def causal_mask(n_query: int, n_key: int) -> NDArray[np.float16]:
    """The mask that llama.cpp gives a sequence's last tokens."""
    later = np.arange(n_key) > np.arange(n_key - n_query, n_key)[:, None]
    return np.where(later, -np.inf, 0).astype(np.float16)[None, None]


def in_pages(problem: AttentionProblem, page_size: int, *, seed: int = 0) -> AttentionProblem:
    """The same keys on shuffled pages, among spare pages of zeros."""
    shape = problem.shape
    n_entry = -(-shape.n_key // page_size)
    n_page = shape.n_seq * n_entry + 3
    table = np.random.default_rng(seed).permutation(n_page)[: shape.n_seq * n_entry].reshape(shape.n_seq, n_entry)
    entries, places = np.divmod(np.arange(shape.n_key), page_size)
    k, v = (np.zeros((n_page, page_size, *each.shape[2:]), each.dtype) for each in (problem.k, problem.v))
    k[table[:, entries], places], v[table[:, entries], places] = problem.k, problem.v
    lengths = np.array([problem.length(seq) for seq in range(shape.n_seq)], np.int32)
    needs_lengths = problem.lengths is not None or (problem.mask is None and shape.n_key % page_size)
    return replace(problem, k=k, v=v, page_table=table.astype(np.int32), lengths=lengths if needs_lengths else None)


def in_rows(problem: AttentionProblem, *, seed: int = 0) -> AttentionProblem:
    """The same keys in shuffled rows of one cache, as llama.cpp's `kv_rows` has them."""
    paged = in_pages(problem, 1, seed=seed)
    return replace(paged, k=paged.k[:, 0], v=paged.v[:, 0], kv_rows=paged.page_table, page_table=None)
