"""Attention in float64, and a bound on each output, which docs/internals/attention.md derives."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ops.attention.planning import TILE_KEYS
from ggml_ssd.ops.attention.problems import AttentionProblem
from ggml_ssd.precision.roundings import MANTISSA_BITS, round_mantissa

Floats = NDArray[np.float64]

ULP = 2.0 ** -MANTISSA_BITS["float32"]  # the relative error of one F32 step, even one that truncates
SCORE_STEPS = 16  # from a product to an exponent: the scale, the cap, the slope, log2(e), the sums and the maximum
EXPONENTIAL_ULPS = 3  # ex2.approx, and the product that applies it
STEP_KEYS = 16  # of one tensor-core step; the running maximum changes no more often
F16_UNDERFLOW = 2.0**-25  # half the smallest F16 number
WEIGHT_SCALE = 2.0**15
DEVIATIONS = 8  # by Hoeffding's inequality a sum strays further with a chance of 2 exp(-8^2 / 2), or 3e-14

PEER_ATTENTION = 1e-2

AXES = ("seq", "query", "head", "channel")


@dataclass(frozen=True)
class AttentionReference:
    """Each array has the output's shape."""

    exact: Floats
    bound: Floats  # of the distance from `exact` of an F32 output

    def bound_for(self, stored_as: str) -> Floats:
        if stored_as == "float32":
            return self.bound
        underflow = F16_UNDERFLOW * (stored_as == "float16") * (self.bound > 0)
        bound: Floats = self.bound + unit_roundoff(stored_as) * (np.abs(self.exact) + self.bound) + underflow
        return bound

    def mismatch(self, actual: NDArray[Any], stored_as: str = "float32") -> str | None:
        """None if every output is within its bound, or else one line that says which are not."""
        if actual.shape != self.exact.shape:
            raise ValueError(f"cannot compare shape {actual.shape} with {self.exact.shape}")
        bound, values = self.bound_for(stored_as), actual.astype(np.float64)
        if not np.isfinite(bound).all():
            raise ValueError("the problem has no finite bound: its inputs are not finite, or its scores are too large")
        excess = np.where(np.isfinite(values), np.abs(values - self.exact) - bound, np.inf)
        if not (wrong := excess > 0).any():
            return None
        box = " ".join(f"{axis}[{at.min()}..{at.max()}]" for axis, at in zip(AXES, np.nonzero(wrong), strict=True))
        worst = tuple(int(index) for index in np.unravel_index(np.argmax(excess), excess.shape))
        return (
            f"{wrong.sum()} of {wrong.size} outputs are out of bounds ({np.isinf(excess).sum()} not finite) in {box}, "
            f"worst {worst} {values[worst]:.6g} for {self.exact[worst]:.6g} ± {bound[worst]:.2g}"
        )


def unit_roundoff(number_format: str) -> float:
    return 2.0 ** -(MANTISSA_BITS[number_format] + 1)


def alibi_slopes(n_head: int, max_bias: float) -> Floats:
    """Heads past the largest power of two take every other slope of the series for twice as many."""
    whole = 1 << (n_head.bit_length() - 1)
    heads = np.arange(n_head)
    slopes: Floats = np.exp2(-max_bias * np.where(heads < whole, heads + 1, heads - whole + 0.5) / whole)
    return slopes


def _biases(problem: AttentionProblem, seq: int, heads: NDArray[np.intp], positions: NDArray[np.intp]) -> Floats:
    """[query and head, key]: what is added to each score. It is -inf for a key that the query does not see."""
    shape = problem.shape
    biases = np.zeros((shape.n_query, len(heads), len(positions)))
    if (mask := problem.mask) is not None:
        slopes = alibi_slopes(shape.n_head, problem.max_bias)[heads, None]
        biases += slopes * mask[seq % len(mask), heads % mask.shape[1]][..., positions].swapaxes(0, 1)
    if problem.causal:
        age = problem.length(seq) - shape.n_query + np.arange(shape.n_query)[:, None, None] - positions
        biases += np.where((age >= 0) & (age < (problem.window or math.inf)), 0, -np.inf)
    return biases.reshape(shape.n_query * len(heads), len(positions))


def _softmax(scores: Floats) -> Floats:
    """A row of -inf gives zeros."""
    largest = scores.max(axis=1, keepdims=True)
    weights = np.exp(scores - np.where(np.isfinite(largest), largest, 0))
    normalised: Floats = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return normalised


def _scatter(sizes: Floats, values: Floats, out: Floats) -> Floats:
    """Bounds |sum of e[j] (values[j] - out)|, for errors e of up to `sizes` whose signs do not follow the values'."""
    squares = values**2

    def moment(weights: Floats) -> Floats:
        total: Floats = weights @ squares - 2 * out * (weights @ values) + out**2 * weights.sum(axis=1, keepdims=True)
        return total.clip(min=0)

    worst = np.sqrt(sizes.sum(axis=1, keepdims=True) * moment(sizes))
    scatter: Floats = np.minimum(worst, DEVIATIONS * np.sqrt(moment(sizes**2)))
    return scatter


def _attend(
    problem: AttentionProblem, q: Floats, k: Floats, v: Floats, biases: Floats, n_sum: int
) -> tuple[Floats, Floats]:
    """The rows that share a KV head: their outputs and bounds. A sum in the kernel has at most `n_sum` terms."""
    cache_type, cap = problem.k.dtype.name, problem.soft_cap

    def score(rows: Floats) -> Floats:
        products = problem.scale * (rows @ k.T)
        scores: Floats = (cap * np.tanh(products / cap) if cap else products) + biases
        return scores

    exact = _softmax(score(q)) @ v
    scores = score(rounded := round_mantissa(q, MANTISSA_BITS[cache_type]))
    weights, seen = _softmax(scores), np.isfinite(scores)
    out = weights @ v

    q_errors = q.shape[1] * ULP * np.abs(rounded) + 2 * F16_UNDERFLOW * np.abs(q).max(axis=1, keepdims=True)
    sizes = np.abs(scores) + np.abs(biases) + np.abs(scores.max(axis=1, keepdims=True)) + cap
    n_exponential = n_sum // STEP_KEYS + 3  # its own, each change of the maximum, and the merges
    f32_steps = SCORE_STEPS * sizes + EXPONENTIAL_ULPS * n_exponential
    drift = np.where(seen, abs(problem.scale) * (q_errors @ np.abs(k).T) + ULP * f32_steps, 0)
    # However large the scores, it does not matter how a key drifts that still underflows, or that is alone.
    counts = scores + drift > (scores - drift).max(axis=1, keepdims=True) + math.log(F16_UNDERFLOW / WEIGHT_SCALE) - 1
    drift *= counts & (counts.sum(axis=1, keepdims=True) > 1)
    least_sum = (weights * np.exp(-drift)).sum(axis=1, keepdims=True)
    moved = weights * np.expm1(drift) / np.where(least_sum > 0, least_sum, 1)

    roundoff = unit_roundoff(cache_type)
    bound = (
        np.abs(out - exact)
        + _scatter(moved + roundoff * (weights + moved), v, out)
        + roundoff * np.abs(out)
        + (F16_UNDERFLOW / WEIGHT_SCALE * seen + n_sum * ULP * (weights + moved)) @ np.abs(v)
        + n_sum * ULP * np.abs(out)
    )
    return exact, bound


def attention_reference(problem: AttentionProblem, n_split: int = 1) -> AttentionReference:
    """A larger split makes the kernel's sums shorter, and so the bound tighter."""
    shape, dim = problem.shape, problem.q.shape[-1]
    group = shape.n_head // shape.n_kv_head
    n_sum = TILE_KEYS * math.ceil(shape.n_key / TILE_KEYS / n_split) + n_split + STEP_KEYS
    sinks = np.full(shape.n_head, -np.inf) if problem.sinks is None else problem.sinks
    exact, bound = np.empty((2, *problem.output_shape))
    for seq in range(shape.n_seq):
        positions, index = problem.locate(seq)
        for kv_head, heads in enumerate(np.arange(shape.n_head).reshape(-1, group)):
            # The sink is one more key. It and its value are zero, and its logit is its bias.
            k, v = (np.zeros((len(positions) + 1, each.shape[-1])) for each in (problem.k, problem.v))
            k[:-1], v[:-1] = problem.k[(*index, kv_head)], problem.v[(*index, kv_head)]
            biases = np.column_stack([_biases(problem, seq, heads, positions), np.tile(sinks[heads], shape.n_query)])
            unseen = np.isneginf(biases).all(axis=0)  # their rows may hold NaN
            k[unseen] = v[unseen] = 0
            q = problem.q[seq][:, heads].astype(np.float64).reshape(-1, dim)
            for whole, part in zip((exact, bound), _attend(problem, q, k, v, biases, n_sum), strict=True):
                whole[seq][:, heads] = part.reshape(shape.n_query, group, -1)
    return AttentionReference(exact, bound)
