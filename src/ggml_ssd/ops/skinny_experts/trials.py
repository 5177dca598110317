"""The skinny experts' trials for `ggml-ssd tune`, one for each type of weights. Their size is the tokens."""

from ggml_ssd.check.jobs import Card
from ggml_ssd.check.trials import Trial
from ggml_ssd.ops.experts.trials import layer_work
from ggml_ssd.ops.skinny.trials import skinny_trials

_TOKENS = (1, 4, 10)  # the last gives each expert two, which is the most that the rule takes


def for_card(card: Card) -> list[Trial]:
    return skinny_trials(card, "skinny_experts", layer_work, _TOKENS)
