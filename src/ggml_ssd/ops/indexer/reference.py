"""The page indexer in float64, problems for it, and how far a kernel's scores and selections may stray."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ops.indexer.planning import HEAD_DIM, PAGE_KEYS, SELECTED_PAGES, IndexShape, count_pages
from ggml_ssd.spec.workload import Arguments
from ssd_gguf.small_floats import E4M3, to_e4m3

SCORE_TOLERANCE = 2e-4  # absolute for a score within 1 of zero, and relative beyond
SELECTION_TOLERANCE = 1.5 / 65534  # of the range of a row's scores
QUERY_ROUNDING = 2.0**-11  # of F16, and of TF32

_FLOAT_MAX = float(np.finfo(np.float32).max)
_PAGES_AT_ONCE = 16  # bounds the memory of the products


def encode(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The nearest values in "float16", or their codes in "float8_e4m3fn", which NumPy lacks, as uint8."""
    return values.astype(np.float16) if dtype == "float16" else to_e4m3(values)


def decode(stored: NDArray[Any]) -> NDArray[np.float64]:
    return (E4M3[stored] if stored.dtype == np.uint8 else stored).astype(np.float64)


@dataclass(frozen=True)
class IndexProblem(Arguments):
    """The arrays of `index_pages`."""

    q: NDArray[Any]
    keys: NDArray[Any]
    cu_queries: NDArray[np.int32]
    lengths: NDArray[np.int32]
    page_table: NDArray[np.int32]

    @property
    def shape(self) -> IndexShape:
        (n_token, n_head, _), (n_seq, n_column) = self.q.shape, self.page_table.shape
        dtype = "float16" if self.q.dtype == np.float16 else "float8_e4m3fn"
        return IndexShape(n_token, n_head, n_column * PAGE_KEYS, n_seq, dtype)

    def sequences(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise(self.cu_queries.tolist()))

    def local_pages(self) -> NDArray[np.int64]:
        """For each token."""
        shift = np.repeat(self.lengths - self.cu_queries[1:], np.diff(self.cu_queries))
        return (np.arange(len(self.q), dtype=np.int64) + shift) // PAGE_KEYS


def draw_index_problem(
    queries: Sequence[int], lengths: Sequence[int], n_head: int, dtype: str, *, seed: int = 0
) -> IndexProblem:
    """Unit normal values on shuffled pages. Table entries past a sequence's last page are -1."""
    rng = np.random.default_rng(seed)
    n_used = np.array([count_pages(length) for length in lengths])
    page_table = np.full((len(lengths), max(n_used.max(), 1)), -1, np.int32)
    page_table[np.arange(page_table.shape[1]) < n_used[:, None]] = rng.permutation(n_used.sum())
    q = rng.standard_normal((sum(queries), n_head, HEAD_DIM), np.float32)
    keys = rng.standard_normal((max(n_used.sum(), 1), PAGE_KEYS, HEAD_DIM), np.float32)
    cu_queries = np.cumsum([0, *queries], dtype=np.int32)
    return IndexProblem(encode(q, dtype), encode(keys, dtype), cu_queries, np.array(lengths, np.int32), page_table)


def _products(q: NDArray[np.float64], pages: NDArray[Any]) -> NDArray[np.float64]:
    """[token, head, page, key]"""
    products = q.reshape(-1, HEAD_DIM) @ decode(pages).reshape(-1, HEAD_DIM).T
    return products.reshape(*q.shape[:2], *pages.shape[:2])


def _spans(n_page: int) -> Iterator[slice]:
    return (slice(first, min(first + _PAGES_AT_ONCE, n_page)) for first in range(0, n_page, _PAGES_AT_ONCE))


def exact_scores(problem: IndexProblem) -> NDArray[np.float64]:
    """[head, token, page]. From a token's local page on, where no kernel writes, they are -inf."""
    q, local = decode(problem.q), problem.local_pages()
    n_column = problem.page_table.shape[1]
    scores = np.zeros((*q.shape[:2], n_column))
    for tokens, table in zip(problem.sequences(), problem.page_table, strict=True):
        for span in _spans(local[tokens].max(initial=0)):
            scores[tokens, :, span] = _products(q[tokens], problem.keys[table[span]]).max(axis=-1)
    return np.where(np.arange(n_column) < local[:, None], scores.swapaxes(0, 1), -np.inf)


def select_pages(scores: NDArray[Any], local: NDArray[np.int64]) -> NDArray[np.int32]:
    """[token, head, 16]: the selection that `scores` imply. Those from a token's local page on are ignored."""
    n_head, n_token, n_column = scores.shape
    ranks, long = np.arange(SELECTED_PAGES), local >= SELECTED_PAGES
    selected = np.empty((n_token, n_head, SELECTED_PAGES), np.int32)
    selected[...] = np.where(ranks <= local[:, None, None], ranks, -1)
    if long.any():
        earlier = np.where(np.arange(n_column) < local[long, None], scores[:, long], -np.inf)
        selected[long, :, :-1] = np.argsort(-earlier, kind="stable")[..., : SELECTED_PAGES - 1].swapaxes(0, 1)
        selected[long, :, -1] = local[long, None]
    return selected


def _first(wrong: NDArray[np.bool_]) -> tuple[int, ...]:
    return tuple(np.argwhere(wrong)[0].tolist())


def _excess(actual: NDArray[Any], exact: NDArray[np.float64], allowed: NDArray[np.float64], axes: str) -> str | None:
    wrong = ~(np.abs(actual - exact) <= allowed)
    if not wrong.any():
        return None
    at = _first(wrong)
    return f"{wrong.sum()} scores are wrong; the first, at ({axes}) = {at}, is {actual[at]:.8g} for {exact[at]:.8g}"


def score_mismatch(scores: NDArray[Any], exact: NDArray[np.float64]) -> str | None:
    """None if every score that a kernel must write is within the tolerance, or else one line that locates the error."""
    written = exact != -np.inf
    actual, exact = (np.where(written, each, 0) for each in (scores[..., : exact.shape[-1]], exact))
    return _excess(actual, exact, SCORE_TOLERANCE * np.maximum(1, np.abs(exact)), "head, token, page")


def selection_mismatch(selected: NDArray[Any], exact: NDArray[np.float64], local: NDArray[np.int64]) -> str | None:
    """The same for a selection. An earlier page may stand in for one whose exact score is within the tolerance."""
    wanted, long = select_pages(exact, local), local >= SELECTED_PAGES
    wrong = selected != wanted
    if long.any():
        rows, chosen = exact[:, long].swapaxes(0, 1), selected[long, :, :-1]
        spread = rows.max(axis=-1) - rows.min(axis=-1, where=rows != -np.inf, initial=np.inf)
        known = chosen.clip(0, local[long, None, None] - 1)
        got, best = (np.take_along_axis(rows, pages, -1) for pages in (known, wanted[long, :, :-1]))
        close = np.abs(got - best) <= SELECTION_TOLERANCE * spread[..., None]
        repeated = np.diff(np.sort(chosen)).min(axis=-1, keepdims=True) == 0
        wrong[long, :, :-1] = (known != chosen) | ~close | repeated
    if not wrong.any():
        return None
    at = _first(wrong)[:2]
    return (
        f"{wrong.any(axis=-1).sum()} selections are wrong; the first, at (token, head) = {at}, "
        f"is {selected[at].tolist()} for {wanted[at].tolist()}"
    )


@dataclass(frozen=True)
class Chain:
    """The inputs of the nodes that score pages in llama.cpp's graph. There every page is scored, under a mask."""

    q: NDArray[np.float32]  # [token, head, 128]
    keys: NDArray[Any]  # [cell, 128]
    cells: NDArray[np.int32]  # [position]
    mask: NDArray[np.float32]  # [token, position]
    bias: NDArray[np.float32]  # [token, page]

    def exact_scores(self) -> NDArray[np.float64]:
        """[token, head, page]. As in ggml's pool, a page that is wholly masked scores -FLT_MAX."""
        q, cells = self.q.astype(np.float64), self.cells.reshape(-1, PAGE_KEYS)
        mask = self.mask.reshape(len(q), 1, *cells.shape)
        parts = ((_products(q, self.keys[cells[span]]) + mask[:, :, span]).max(axis=-1) for span in _spans(len(cells)))
        scores: NDArray[np.float64] = np.concatenate(list(parts), axis=-1)
        return scores.clip(min=-_FLOAT_MAX)

    def mismatch(self, scores: NDArray[Any], exact: NDArray[np.float64], rounding: float) -> str | None:
        """Each value of q may be off by the share `rounding`. That moves a product by at most rounding |q| |key|."""
        longest = np.linalg.norm(decode(self.keys[self.cells]), axis=-1).reshape(-1, PAGE_KEYS).max(axis=-1)
        reach = np.linalg.norm(self.q.astype(np.float64), axis=-1, keepdims=True) * longest
        allowed = rounding * reach + 2.0**-23 * np.abs(exact)  # the second term is for the sum with the mask
        return _excess(scores, exact, np.where(exact == -_FLOAT_MAX, 0, allowed), "token, head, page")


def chain_of(problem: IndexProblem) -> Chain:
    """A problem's first sequence as llama.cpp would pose it: with a causal mask, and a bias for the local page."""
    tokens, length = next(problem.sequences()), int(problem.lengths[0])
    q, pages = decode(problem.q[tokens]).astype(np.float32), problem.page_table[0, : count_pages(length)]
    cells = (pages[:, None] * PAGE_KEYS + np.arange(PAGE_KEYS)).reshape(-1).astype(np.int32)
    positions = np.arange(length - len(q), length)[:, None]
    mask = np.where(np.arange(len(cells)) <= positions, np.float32(0), np.float32(-np.inf))
    bias = np.where(np.arange(len(pages)) == positions // PAGE_KEYS, np.float32(1e30), np.float32(0))
    return Chain(q, decode(problem.keys).astype(np.float16).reshape(-1, HEAD_DIM), cells, mask, bias)
