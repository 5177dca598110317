"""Chains of samplers on seeded logits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.ops.sampler.graph import add_chain
from ggml_ssd.ops.sampler.reference import Chain, Choice, Row, choose
from ggml_ssd.spec.workload import Arrays, Workload, hold, refuse

PATH = "top-k"
# Of the logits' and the probabilities' NMSE. F32 holds a scaled logit near 30 to 1e-6, which is then its probability's
# relative error. Ids and tokens are exact.
BOUND = 1e-11


def draw_row(n_logit: int, n_bias: int = 0, seed: int = 0) -> Row:
    """Of the biases, the first bans the best token, and the others lift theirs among the best."""
    generator = np.random.default_rng(seed)
    logits = 3 * generator.standard_normal(n_logit, np.float32)
    ids = np.argsort(-logits)[:: n_logit // n_bias][:n_bias] if n_bias else np.arange(0)
    biases = logits.max() - logits[ids] - generator.uniform(0, 2, n_bias).astype(np.float32)
    biases[:1] = -np.inf
    return Row(logits, ids.astype(np.int32), biases, generator.uniform())


def choice_of(outputs: Arrays) -> Choice:
    """From what `add_chain` gives, read as floats. The host leaves the order of a bare top k open."""
    ids, logits, *drawn = outputs
    if drawn:
        return Choice(ids.view(np.int32), logits, drawn[0], int(drawn[1].view(np.int32)[0]))
    order = np.argsort(-logits, kind="stable")
    return Choice(ids.view(np.int32)[order], logits[order])


def hold_choice(actual: Choice, exact: Choice, bound: float) -> float:
    """The worse NMSE."""
    is_kept = exact.logits > -np.inf
    refuse(None if np.array_equal(actual.ids, exact.ids) else f"the candidates are {actual.ids}, not {exact.ids}")
    refuse(None if (actual.logits[~is_kept] == -np.inf).all() else "a candidate was not dropped")
    refuse(None if actual.token == exact.token else f"the token is {actual.token}, not {exact.token}")
    error = hold("the logits'", actual.logits[is_kept], exact.logits[is_kept], bound, ["rank"])
    if actual.probabilities is None or exact.probabilities is None:
        return error
    return max(error, hold("the probabilities'", actual.probabilities, exact.probabilities, bound, ["rank"]))


@dataclass
class Sampling(Workload):
    n_logit: int
    n_sequence: int
    chain: Chain = field(default_factory=Chain)
    n_bias: int = 0

    peer_bound = 1e-10

    @cached_property
    def rows(self) -> list[Row]:
        return [draw_row(self.n_logit, self.n_bias, seed) for seed in range(self.n_sequence)]

    def add_to(self, graph: Graph) -> Sequence[Tensor]:
        return [each for row in self.rows for each in add_chain(graph, self.chain, row)]

    def bound(self, path: str) -> float:
        return BOUND

    def error(self, outputs: Arrays, bound: float) -> float:
        n = len(outputs) // self.n_sequence
        choices = (choice_of(outputs[first : first + n]) for first in range(0, len(outputs), n))
        return max(
            hold_choice(own, choose(self.chain, row), bound) for own, row in zip(choices, self.rows, strict=True)
        )

    def moved_bytes(self) -> int:
        return 4 * self.n_logit * self.n_sequence

    def n_take(self) -> int:
        return self.n_sequence

    def n_call(self) -> int:
        return 1  # further calls would share its launches
