"""The short mixer's cases for tools/gpu-check and tools/sanitize."""

from functools import partial

from ggml_ssd.check.jobs import Card, Case, Check, Job, Timing
from ggml_ssd.ops.mixer.check import Taken, check_mixer
from ggml_ssd.ops.ssm_scan.bounds import STRICT
from ggml_ssd.ops.ssm_scan.check import Sample
from ggml_ssd.ops.ssm_scan.problems import VALUE_RANGES

TAKEN = Taken("short_mixer", "recurrent", STRICT)

_SAMPLES = [
    *(Sample((8, head_dim, 2, d_state, 19)) for head_dim, d_state in [(80, 128), (64, 64), (96, 96), (256, 256)]),
    Sample((4, 64, 2, 64, 1), {"norm": False}),
    Sample((4, 64, 2, 64, 1, 3), {"ids": (1, 0, 2)}),
    Sample((4, 64, 2, 64, 64, 1, 3), {"ids": (2,)}),
    Sample((4, 64, 2, 64, 2, 2, 3), {"ids": (5, 1), "first_cell": 1}),
    Sample((128, 80, 8, 128, 1, 8), {"ids": (7, 1, 2, 3, 4, 4, 6, 0)}, large=True),
    Sample((80, 64, 1, 128, 32), large=True),
]
# The norm would magnify a row whose terms cancelled, with its error.
_HARD = Sample((4, 64, 2, 64, 64), {"norm": False})


def _job(with_hard_inputs: bool) -> Job:
    cases = [Case(str(sample), partial(check_mixer, sample, "usual", TAKEN), sample.large) for sample in _SAMPLES]
    if with_hard_inputs:
        cases += [Case(values, partial(check_mixer, _HARD, values, TAKEN)) for values in VALUE_RANGES]
    return Job("short-mixer", cases, {"GGML_SSD_SHORT_MIXER": "on"}, in_host=True)


def for_card(card: Card) -> Check:
    if not card.is_gpu:
        return Check()
    return Check(
        [_job(with_hard_inputs=True)],
        [_job(with_hard_inputs=False)],
        Timing("--short-mixer --shapes nano-9b --tokens 1 --batch 1 8", "{shape}"),
    )
