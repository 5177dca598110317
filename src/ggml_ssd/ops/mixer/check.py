"""The mixer's cases for tools/gpu-check and tools/sanitize."""

from functools import partial
from typing import NamedTuple

from ggml_ssd.check.jobs import Card, Case, Check, Job, Measured, Timing, refuse
from ggml_ssd.check.place import Place
from ggml_ssd.ops.mixer.graph import add_mixer
from ggml_ssd.ops.mixer.reference import draw_mixer, mixer_mismatch, mixer_reference
from ggml_ssd.ops.ssm_scan.bounds import bound
from ggml_ssd.ops.ssm_scan.check import FUSED, Sample, Variant, variants
from ggml_ssd.ops.ssm_scan.planning import Shape
from ggml_ssd.ops.ssm_scan.problems import VALUE_RANGES
from ggml_ssd.precision.compare import nmse

_SAMPLES = [
    *(Sample((8, head_dim, 2, d_state, 70)) for head_dim, d_state in [(80, 128), (64, 64), (48, 96), (128, 256)]),
    Sample((4, 64, 2, 64, 2), {"norm": False}),
    Sample((4, 64, 2, 64, 129, 2), {"ids": (1, 0)}),
    Sample((4, 64, 2, 64, 65, 1, 3), {"ids": (2,)}),
    Sample((4, 64, 2, 64, 66, 2, 3), {"ids": (5, 1), "first_cell": 1}),
    Sample((64, 80, 8, 128, 130)),
    Sample((80, 64, 1, 128, 200)),  # warp-specialised, for more chunks than it has stages
    Sample((80, 64, 1, 64, 66, 1, 3), {"ids": (2,)}),
    Sample((16, 80, 8, 128, 1100), large=True),
    Sample((128, 80, 8, 128, 300), large=True),
]
# The norm would magnify a row whose terms cancelled, with its error.
_HARD = Sample((8, 80, 2, 128, 512), {"norm": False})


class Taken(NamedTuple):
    """What the counters must show, and the bound of the error."""

    rule: str
    path: str
    bound: float


def check_mixer(sample: Sample, values: str, taken: Taken, place: Place) -> Measured:
    mixer = draw_mixer(Shape(*sample.sizes), VALUE_RANGES[values], **sample.draw)
    with place.graph() as graph:
        nodes = add_mixer(graph, mixer)
        graph.allocate()
        place.compute(graph, taken.rule, taken.path)
        actual = nodes.outputs()
    exact, rows = mixer_reference(mixer), mixer.written_rows
    refuse(mixer_mismatch(mixer, actual, exact, taken.bound))
    error = max(nmse(actual.out, exact.out), nmse(actual.states[rows], exact.states[rows]))
    return Measured(error, taken.bound, taken.path)


def _job(variant: Variant, with_hard_inputs: bool) -> Job:
    taken = Taken("mixer", variant.counted_as, bound(*variant))
    samples = [sample for sample in _SAMPLES if sample.suits(variant)]
    cases = [Case(str(sample), partial(check_mixer, sample, "usual", taken), sample.large) for sample in samples]
    if with_hard_inputs:
        cases += [Case(values, partial(check_mixer, _HARD, values, taken)) for values in VALUE_RANGES]
    return Job(f"mixer {variant}", cases, variant.settings | {"GGML_SSD_MIN_TOKENS": "1"}, in_host=True)


def for_card(card: Card) -> Check:
    if not (chosen := variants(card, FUSED)):
        return Check()
    sizes = "--shapes nano-9b --tokens 2048" if card.is_gpu else "--shapes 8x80x2x128 --tokens 128"
    return Check(
        [_job(variant, with_hard_inputs=True) for variant in chosen],
        [_job(variant, with_hard_inputs=False) for variant in chosen],
        Timing(f"--mixer {sizes}", "{shape}, {n_token} tokens"),
    )
