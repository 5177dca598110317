"""The short mixer's trial for `ggml-ssd tune`. Its size is a sequence's tokens."""

from functools import partial

from ggml_ssd.check.jobs import Card
from ggml_ssd.check.trials import Rank, Trial
from ggml_ssd.ops.mixer.trials import mixer_work


def for_card(_: Card) -> list[Trial]:
    builds = [partial(mixer_work, n_seq=n_seq) for n_seq in (1, 8)]
    settings = {"GGML_SSD_SHORT_MIXER": "on"}
    return [Trial("short_mixer", builds, (1, 16, 64), Rank.COMMON_FEW_TOKENS, settings=settings, has_most=True)]
