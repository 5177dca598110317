"""The inputs of a prompt's attention, with any head dim, and changes that each lead the kernel another way."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ops.attention.problems import LATENT_DIM, AttentionProblem, causal_mask, in_rows

FIRST_PATH = "classify+wgmma"  # of the first node with a mask. The later ones count as "wgmma".
HEAD_DIMS = (64, 128, 256)
LATENT_HEAD_DIMS = (LATENT_DIM, LATENT_DIM + 64)
STORED_TYPES = ("f16", "bf16", "q8_0", "q4_0")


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
    """Standard normal values and llama.cpp's causal mask. The cache is F16."""
    rng, dim = np.random.default_rng(seed), prompt.head_dim
    q = rng.standard_normal((prompt.n_seq, prompt.n_query, prompt.n_head, dim), np.float32)
    shape = prompt.n_seq, prompt.n_key, prompt.n_kv_head, dim
    k, v = (rng.standard_normal(shape, np.float32).astype(np.float16) for _ in "kv")
    v = k[..., :LATENT_DIM] if dim in LATENT_HEAD_DIMS else v
    mask = causal_mask(prompt.n_query, prompt.n_key).repeat(prompt.n_seq, axis=0)
    return AttentionProblem(q, k, v, mask=mask, scale=dim**-0.5)


def _mask_of(problem: AttentionProblem) -> NDArray[np.float16]:
    assert problem.mask is not None
    return problem.mask


def _hiding(problem: AttentionProblem, hidden: NDArray[np.bool_]) -> AttentionProblem:
    """The rows of the keys that no query then sees get NaN."""
    mask = np.where(hidden, np.float16(-np.inf), _mask_of(problem))
    k, v = problem.k.copy(), problem.v.copy()
    unseen = np.isneginf(mask).all(axis=(1, 2))
    k[unseen] = v[unseen] = np.nan
    return replace(problem, k=k, v=v, mask=mask)


def _window(problem: AttentionProblem) -> AttentionProblem:
    shape = problem.shape
    positions = np.arange(shape.n_key - shape.n_query, shape.n_key)[:, None]
    return _hiding(problem, np.arange(shape.n_key) <= positions - shape.n_key // 3)


def _holes(problem: AttentionProblem) -> AttentionProblem:
    """Unused cells amid the keys, a stretch of them, and a query that sees nothing."""
    hidden, n_key = np.zeros(_mask_of(problem).shape, bool), problem.shape.n_key
    hidden[..., 5 : n_key // 4 : 7] = hidden[..., n_key // 2 : 3 * n_key // 4] = hidden[:, :, 3] = True
    return _hiding(problem, hidden)


def _alibi(problem: AttentionProblem) -> AttentionProblem:
    biases = np.random.default_rng(0).standard_normal(_mask_of(problem).shape).astype(np.float16)
    return replace(problem, mask=_mask_of(problem) + biases, max_bias=8)


def _sinks(problem: AttentionProblem) -> AttentionProblem:
    """Each weighs about as much as all the keys together."""
    shape = problem.shape
    sinks = np.log(shape.n_key) + np.linspace(-2, 2, shape.n_head)
    return replace(_holes(problem), sinks=sinks.astype(np.float32))


def _slots(problem: AttentionProblem) -> AttentionProblem:
    """A server's one cache. A sequence's rows come in runs, and each later one has fewer keys, with padding after."""
    shape = problem.shape
    keys, lengths = np.arange(shape.n_key), shape.n_key - 70 * np.arange(shape.n_seq)[:, None]
    rows = (2 * shape.n_key * np.arange(shape.n_seq)[:, None] + keys + 3 + 11 * (keys // 300)).astype(np.int32)
    shorter = _hiding(problem, (keys >= lengths)[:, None, None])
    n_row = 2 * shape.n_seq * shape.n_key
    k, v = (np.full((n_row, *each.shape[2:]), np.nan, each.dtype) for each in (problem.k, problem.v))
    k[rows], v[rows] = shorter.k, shorter.v
    return replace(shorter, k=k, v=v, kv_rows=np.where(keys < lengths, rows, np.int32(-1)))


FORMS: dict[str, Callable[[AttentionProblem], AttentionProblem]] = {
    "causal": lambda problem: problem,
    "no mask": lambda problem: replace(problem, mask=None),
    "window": _window,
    "holes": _holes,
    "alibi": _alibi,
    "sinks": _sinks,
    "soft cap": lambda problem: replace(problem, soft_cap=5, scale=3 * problem.scale),
    "slots": _slots,
    "shuffled rows": in_rows,
}
LATENT_FORMS = tuple(form for form in FORMS if form not in ("no mask", "alibi"))  # which the CUDA host takes


def draw_form(prompt: Prompt, form: str) -> AttentionProblem:
    return FORMS[form](draw_prompt(prompt))
