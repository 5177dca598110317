"""The rule sampler, for the three drivers."""

from ggml_ssd.ops.sampler.reference import Chain
from ggml_ssd.ops.sampler.workload import PATH, Sampling
from ggml_ssd.spec import Card, Case, Job, Row, Spec, Trial, require
from ggml_ssd.spec.jobs import HOST_RUNS

CHAINS = {
    "the default chain": Chain(),
    "the greedy chain": Chain(temperature=0),
    "Qwen's chain": Chain(20, min_p=None, temperature=0.6),
    "a draft's chain": Chain(10, None, None, None, draws=False),
}
_MOST_SEQUENCES = 64  # that a graph has room for


class SamplerSpec(Spec):
    rule = "sampler"
    least_capability = 1
    has_few_tokens = True
    subject = "the default chain of samplers, for each sequence"
    shape_form = "VOCABULARYxKEPT"
    shapes = ("131072x40", "248320x40")  # Nemotron's and Qwen's
    unit = "sequences"
    sizes = dict.fromkeys(("cuda", "cpu"), (1, 4, 32))
    example = "--shapes 248320x40 --tokens 1 32"

    def workload(self, row: Row) -> Sampling:
        n_logit, k = self.parse(row.shape)
        require(k <= n_logit <= 1 << 20, f"{row.shape} must keep no more logits than it has, which are 2^20 at most")
        require(row.size <= _MOST_SEQUENCES, f"{row.size} sequences are more than {_MOST_SEQUENCES}")
        return Sampling(n_logit, row.size, Chain(k))

    def _case(self, name: str, work: Sampling) -> Case:
        name = f"{name}, {work.n_logit} logits, {work.n_bias} biases, {work.n_sequence} sequences"
        return self.case(PATH, name, work, work.n_logit * work.n_sequence > 1 << 16, HOST_RUNS)

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        cases = [self._case(name, Sampling(9001, 2, chain, n)) for name, chain in CHAINS.items() for n in (0, 3)]
        edges = [(1, 5, 0), (128, 128, 0), (128, 8193, 300), (128, 1 << 19, 1)]
        cases += [self._case(f"top {k}", Sampling(n_logit, 1, Chain(k), n_bias)) for k, n_logit, n_bias in edges]
        return [self.job([*cases, self._case("two pairs of launches", Sampling(248320, 35, n_bias=2))])]

    def trials(self, card: Card) -> list[Trial]:
        """Two launches stand for ten to fifty, which needs no tuning."""
        return []
