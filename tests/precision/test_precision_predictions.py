"""The comparison of llama-perplexity's saved predictions, and the gate on it."""

import math
import struct

import numpy as np
import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.precision.model_level import Limits, Result, Run, failures
from ggml_ssd.precision.predictions import Agreement, compare, perplexity

N_CTX, N_CHUNK, N_PREDICTION = 64, 2, 62
TOKENS = np.arange(N_CHUNK * N_CTX, dtype="<i4").reshape(N_CHUNK, N_CTX)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def save(path, logits):
    """In llama-perplexity's format."""
    n_vocab = logits.shape[1]
    with path.open("wb") as file, np.errstate(invalid="ignore"):
        file.write(struct.pack("<8s3i", b"_logits_", N_CTX, n_vocab, N_CHUNK) + TOKENS.tobytes())
        for row in log_softmax(logits):
            floor = max(row.min(), row.max() - 16)
            step = (row.max() - floor) / 65535
            levels = np.nan_to_num(np.rint(np.maximum(row - floor, 0) / step)).astype("<u2")
            file.write(struct.pack("<2f", step, floor) + levels.tobytes() + bytes(2 * (n_vocab % 2)))
    return path


def logits(n_vocab=500, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal((N_PREDICTION, n_vocab))


@pytest.mark.parametrize("n_vocab", [500, 20001])
@pytest.mark.parametrize("noise", [1e-3, 0.1])
def test_divergence_matches_the_unrounded_one(tmp_path, n_vocab, noise):
    first = logits(n_vocab)
    second = first + noise * logits(n_vocab, seed=1)
    exact = (np.exp(log_softmax(first)) * (log_softmax(first) - log_softmax(second))).sum(axis=1)
    agreement = compare(save(tmp_path / "a", first), save(tmp_path / "b", second))
    assert agreement.n_prediction == N_PREDICTION
    assert agreement.mean_kl == pytest.approx(exact.mean(), rel=0.02)
    assert agreement.worst_kl == pytest.approx(exact.max(), rel=0.05)
    assert agreement.same_top == pytest.approx(100 * np.mean(first.argmax(axis=1) == second.argmax(axis=1)))


def test_perplexity_is_of_each_chunk_s_second_half(tmp_path):
    values = logits() / 2
    surprises = -log_softmax(values)[np.arange(N_PREDICTION), TOKENS[:, 33:].ravel()]
    assert perplexity(save(tmp_path / "a", values)) == pytest.approx(np.exp(surprises.mean()), rel=1e-4)


def test_a_file_agrees_with_itself(tmp_path):
    values = logits()
    values[3] = 0  # a flat distribution has a step of zero
    path = save(tmp_path / "a", values)
    assert compare(path, path) == Agreement(N_PREDICTION, 0, 0, 100)


def test_one_nan_is_infinitely_far(tmp_path):
    broken = logits()
    broken[5, 7] = np.nan
    agreement = compare(save(tmp_path / "a", logits()), save(tmp_path / "b", broken))
    assert agreement.mean_kl == agreement.worst_kl == math.inf
    assert math.isnan(perplexity(tmp_path / "b"))


@pytest.mark.parametrize(("size", "cause"), [(0, "no predictions"), (12, "no predictions"), (5000, "TMPDIR")])
def test_a_cut_file_is_named(tmp_path, size, cause):
    whole, cut = save(tmp_path / "a", logits()), tmp_path / "b"
    cut.write_bytes(whole.read_bytes()[:size])
    with pytest.raises(UserError, match=cause):
        compare(whole, cut)


@pytest.mark.parametrize(
    ("change", "agreement", "cause"),
    [
        (-0.2, Agreement(9, 0, 0, 100), "perplexity"),
        (math.nan, Agreement(9, 0, 0, 100), "perplexity"),
        (0, Agreement(9, 0.01, 0, 100), "mean KL"),
        (0, Agreement(9, 0, math.inf, 100), "worst KL"),
        (0, Agreement(9, 0, 0, 90), "top-1"),
    ],
)
def test_each_limit_gates_us_and_not_stock(change, agreement, cause):
    results = [Result(run, 10, change, agreement, {}, {}) for run in (Run("stock", 512), Run("ours", 512, "fast"))]
    (failure,) = failures(results, Limits())
    assert failure.startswith(f"ours at ubatch 512: {cause}")
