"""How far a model's predictions may move before `ggml-ssd precision` fails. Each field is a flag of that command."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Limits:
    max_ppl_change: float = field(default=0.1, metadata={"help": "percent of the reference's perplexity, either way"})
    max_mean_kl: float = field(default=1e-3, metadata={"help": "nats, over all positions"})
    max_kl: float = field(default=0.1, metadata={"help": "nats, at the worst position"})
    min_top1: float = field(default=98, metadata={"help": "percent of positions with the same likeliest token"})
