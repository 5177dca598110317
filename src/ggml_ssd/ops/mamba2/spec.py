"""The specs of the rules for Mamba-2. The size of their trials is a sequence's tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.bench import replay
from ggml_ssd.console import positive_int
from ggml_ssd.interop.frameworks import Array
from ggml_ssd.ops.mamba2 import problems, samples
from ggml_ssd.ops.mamba2.bounds import bound
from ggml_ssd.ops.mamba2.hard_inputs import HARD_INPUTS, of_ranges, of_values
from ggml_ssd.ops.mamba2.launch import scan
from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.ops.mamba2.problems import ROW_INPUTS, VALUE_RANGES, Problem, Ranges, draw, parse_sizes
from ggml_ssd.ops.mamba2.reference import Outputs
from ggml_ssd.ops.mamba2.samples import FUSED, Sample, Variant, variants
from ggml_ssd.ops.mamba2.torch_columns import TORCH_COLUMNS, TRITON_CHUNKS
from ggml_ssd.ops.mamba2.workload import Mixing, Scan, Source
from ggml_ssd.spec import Card, Case, Column, Job, Option, Row, Spec, Trial
from ggml_ssd.spec.benchmark import ANY_DEVICE, CPU, FLOOR, GPU, HOST, REPLAYED, STOCK, Prepared, needing
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Measured, digest_of, refuse

_GUARD_ELEMENTS = 1 << 17  # of NaN after an array: a chunk of the hard inputs' rows
_CUTS = (1, 63, 64, 65, 127, 128, 129, 298, 299)  # of the next
_WHOLE = partial(of_ranges, Shape(8, 80, 2, 128, 300), Ranges(A=(-0.01, -0.01)))
_REPEATS = 2000
_ALSO_IN_HOST = ("decay-past-f32-in-a-chunk", "first-state-alone", "one-token-past-64", "tokens-of-unlike-size")

_TUNED_HEADS = (64, 64, 8, 128)  # the 30B's, which gain least
_TUNED_TOKENS = (65, 256, 1024)


def _call(place: Place, problem: Problem, variant: Variant, offset: int = 0) -> tuple[Outputs, str]:
    """The outputs, which start as NaN, and the plan's text."""
    framework, shape = place.framework, problem.shape

    def upload(values: NDArray[Any], before: int = offset) -> Array:
        after = 0 if place.sanitized else _GUARD_ELEMENTS
        memory = np.full((before + values.size + after) * values.itemsize, 0xFF, np.uint8).view(values.dtype)
        memory[before : before + values.size] = values.ravel()
        return framework.upload(memory)[before : before + values.size].reshape(values.shape)

    result = scan(
        **problem.arguments(upload),
        path=variant.path,
        precision=variant.precision,
        out=upload(np.full_like(problem.x, np.nan)),
        state_out=upload(np.full((shape.n_snapshot, shape.n_seq, *shape.state_axes), np.nan, np.float32), 0),
        n_thread=2,
    )
    if result.plan.path != variant.counted_as:
        refuse(f"another path ran: {result.plan}")
    return Outputs(*map(framework.download, result)), result.plan.text


def _through_the_api(source: Source, variant: Variant, offset: int, place: Place) -> Measured:
    work = Scan(source)
    actual, plan = _call(place, work.problem, variant, offset)
    return replace(work.measure(actual, bound(*variant), plan), bound=bound(*variant, actual.y.dtype.name))


def _repeats(shape: Shape, place: Place) -> Measured:
    """With one stage, TMA writes the next chunk's B and C as soon as the warps have released the last one's."""
    framework = place.framework
    arguments = draw(shape).arguments(framework.upload)
    first = scan(**arguments, path="fused")
    if "TMA, 1 stages" not in first.plan.text:
        refuse(f"the plan has no single stage for TMA to fill: {first.plan.text}")
    for run in range(_REPEATS):
        if any(bool((now != then).any()) for now, then in zip(scan(**arguments, path="fused"), first, strict=True)):
            refuse(f"run {run + 2} differs from the first")
    return Measured(0, None, first.plan.text, digest_of([framework.download(each) for each in first]))


def _in_two_calls(cut: int, variant: Variant, place: Place) -> Measured:
    work = Scan(_WHOLE)

    def piece(tokens: slice, state: Array) -> tuple[Outputs, str]:
        rows = {name: getattr(work.problem, name)[:, tokens] for name in ROW_INPUTS}
        return _call(place, replace(work.problem, state=state, **rows), variant)

    first, _ = piece(slice(cut), work.problem.state)
    second, plan = piece(slice(cut, None), first.state[0])
    return work.measure([np.concatenate([first.y, second.y], axis=1), second.state], bound(*variant), plan)


def _api_cases(name: object, source: Source, chosen: list[Variant], offset: int = 0, large: bool = False) -> list[Case]:
    return [Case(f"{name}, {each}", partial(_through_the_api, source, each, offset), large) for each in chosen]


def _sample_cases(chosen: list[Variant]) -> list[Case]:
    return [
        case
        for each in samples.SCANS
        for case in _api_cases(each, partial(each.drawn), [*filter(each.suits, chosen)], each.offset, each.large)
    ]


def _replayed(variant: Variant, work: Scan) -> Prepared:
    call = partial(scan, path=variant.path, precision=variant.precision, n_thread=work.place.n_thread)
    first = call(**work.sets[0])
    runnable, outputs = replay.replayed(work.place.framework, partial(call, scratch=first.scratch), work.sets)
    limit = bound(first.plan.path, variant.precision)
    return runnable, Measured(work.error(outputs, limit), limit, first.plan.text)


def _on_gpu(path: str, precision: str = "fast", usual_on: Sequence[str] = GPU) -> Column:
    return Column(REPLAYED, needing("framework", partial(_replayed, Variant(path, precision))), GPU, usual_on)


class _Mamba2Spec(Spec):
    least_capability = 0
    columns = {"stock": STOCK, "host": HOST, "floor": FLOOR}
    shape_form, models = problems.SHAPE_FORM, problems.MODELS
    shapes = ("nano-9b", "mamba2-2.7b", "nano-4b", "nano-30b")
    sizes = {"cuda": (128, 512, 2048, 8192), "cpu": (128, 512)}
    cpu_example = "--shapes 8x80x2x128 --tokens 128"


class ScanSpec(_Mamba2Spec):
    rule, on = "scan", ""
    subject = "one scan"
    columns = {
        "stock": STOCK,
        "host": HOST,
        "fused": _on_gpu("fused"),
        "fused-mma": _on_gpu("fused-mma", usual_on=()),
        "gemm": _on_gpu("gemm"),
        "strict": _on_gpu("auto", "strict"),
        "gemm-strict": _on_gpu("gemm", "strict", usual_on=()),
        "cpu": Column("ours through the C API", needing("framework", partial(_replayed, Variant("cpu"))), CPU),
        **TORCH_COLUMNS,
        "floor": FLOOR,
    }
    options = (TRITON_CHUNKS,)
    example = "--shapes nano-9b nano-30b --tokens 2048"

    def workload(self, row: Row) -> Scan:
        return Scan(partial(of_values, Shape(*parse_sizes(row.shape), row.size)), ends_only=True)

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        first, *_ = chosen = variants(card)
        if sanitized:
            return [Job(f"scan {each}", _sample_cases([each]), uses_cublas=each.path == "gemm") for each in chosen]
        hard = [case for name in HARD_INPUTS for case in _api_cases(name, HARD_INPUTS[name], chosen)]
        hard += [Case(f"cut-at-{cut}, {each}", partial(_in_two_calls, cut, each)) for cut in _CUTS for each in chosen]
        names = (*VALUE_RANGES, *_ALSO_IN_HOST)
        in_host = [self.case(first.counted_as, name, Scan(HARD_INPUTS[name], first.precision)) for name in names]
        jobs = [Job("scan hard inputs", hard), Job("scan shapes", _sample_cases(chosen))]
        jobs.append(Job(f"scan {first}", in_host, first.settings, in_host=True))
        for head_dim in (64, 80) if card.is_gpu else ():  # only a full GPU runs the wider blocks, and wgmma
            shape = Shape(128, head_dim, 4, 128, 400)
            full = [case for name in VALUE_RANGES for case in _api_cases(name, partial(of_values, shape, name), chosen)]
            jobs.append(Job(f"scan hard inputs of 128 heads x {head_dim}", full))
        if card.compute_capability in (120, 121):  # they have TMA, and 99 KB
            shapes = (Shape(128, 80, 8, 128, 1024), Shape(24, 128, 1, 256, 1024))
            jobs.append(Job("scan repeats", [Case(f"d_state {one.d_state}", partial(_repeats, one)) for one in shapes]))
        return jobs

    def trials(self, card: Card) -> list[Trial]:
        return [self.trial([lambda n_token: Scan(partial(of_values, Shape(*_TUNED_HEADS, n_token)))], _TUNED_TOKENS)]


def _tuned_mixer(n_token: int, n_seq: int = 1) -> Mixing:
    return Mixing(Shape(*_TUNED_HEADS, n_token, n_seq))


class _AnyMixerSpec(_Mamba2Spec):
    inner_rules = ("scan",)

    def workload(self, row: Row) -> Mixing:
        return Mixing(Shape(*parse_sizes(row.shape), row.size, row.choices.get("batch", 1)), exact_on_gpu=True)

    def _cases(self, variant: Variant, usual: Sequence[Sample], hard: Sample | None) -> list[Case]:
        named = [(str(sample), sample, "usual") for sample in usual]
        named += [(values, hard, values) for values in VALUE_RANGES] if hard else []
        path, precision = variant.counted_as, variant.precision
        return [
            self.case(path, name, Mixing(Shape(*sample.sizes), values, sample.draw, precision), sample.large)
            for name, sample, values in named
        ]


class MixerSpec(_AnyMixerSpec):
    rule, on = "mixer", ""
    subject = "one mixer: all between a layer's projections"
    example = "--shapes nano-9b --tokens 2048"

    def runs_on(self, card: Card) -> bool:
        return bool(variants(card, FUSED))

    def _job(self, variant: Variant, hard: Sample | None) -> Job:
        cases = self._cases(variant, [sample for sample in samples.MIXERS if sample.suits(variant)], hard)
        return Job(f"mixer {variant}", cases, variant.settings | {"GGML_SSD_MIN_TOKENS": "1"}, in_host=True)

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        return [self._job(variant, None if sanitized else samples.HARD_MIXER) for variant in variants(card, FUSED)]

    def trials(self, card: Card) -> list[Trial]:
        return [self.trial([_tuned_mixer], _TUNED_TOKENS)]


class ShortMixerSpec(_AnyMixerSpec):
    rule = "short_mixer"
    least_capability = 1
    has_few_tokens = True
    subject = "one mixer of short sequences"
    sizes = dict.fromkeys(ANY_DEVICE, (1, 4, 32))
    options = (
        Option("--batch", "sequences", (1, 4, 32), {"nargs": "+", "type": positive_int, "metavar": "N"}, "batch"),
    )
    example = "--shapes nano-9b --tokens 1 --batch 1 8"

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        hard = None if sanitized else samples.HARD_SHORT_MIXER
        return [self.job(self._cases(Variant("recurrent", "strict"), samples.SHORT_MIXERS, hard))]

    def trials(self, card: Card) -> list[Trial]:
        return [self.trial([partial(_tuned_mixer, n_seq=n_seq) for n_seq in (1, 8)], (1, 16, 64))]
