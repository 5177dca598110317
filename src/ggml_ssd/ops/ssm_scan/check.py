"""The scan's cases for tools/gpu-check and tools/sanitize."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.check.jobs import AMPERE, Card, Case, Check, Job, Measured, Timing, hold, refuse
from ggml_ssd.check.place import Place
from ggml_ssd.interop.frameworks import Array
from ggml_ssd.ops.ssm_scan.bounds import bound
from ggml_ssd.ops.ssm_scan.graph import add_scan
from ggml_ssd.ops.ssm_scan.hard_inputs import HARD_INPUTS, HardInput
from ggml_ssd.ops.ssm_scan.launch import scan
from ggml_ssd.ops.ssm_scan.planning import Shape
from ggml_ssd.ops.ssm_scan.problems import ROW_INPUTS, VALUE_RANGES, Problem, Ranges, draw
from ggml_ssd.ops.ssm_scan.reference import STATE_AXES, Y_AXES, Outputs, reference

FUSED = ("fused", "fused-mma")
PATHS = (*FUSED, "gemm")

_GUARD_ELEMENTS = 1 << 17  # of NaN after an array: a chunk of the hard inputs' rows
_CUTS = (1, 63, 64, 65, 127, 128, 129, 298, 299)  # of 300 tokens
_REPEATS = 2000
_IN_HOST = (
    *VALUE_RANGES,
    "decay-past-f32-in-a-chunk",
    "first-state-alone",
    "one-token-past-64",
    "tokens-of-unlike-size",
)

_Source = tuple[Any, ...]  # a function that gives a HardInput, and then its arguments


class Variant(NamedTuple):
    path: str
    precision: str = "fast"

    def __str__(self) -> str:
        return f"{self.path} {self.precision}"

    @property
    def counted_as(self) -> str:
        """The path in a plan, and in the counters."""
        return self.path.removesuffix("-mma")

    @property
    def settings(self) -> dict[str, str]:
        return {"GGML_SSD_SCAN": "auto" if self.path == "cpu" else self.path, "GGML_SSD_PRECISION": self.precision}


def variants(card: Card, paths: tuple[str, ...] = PATHS) -> list[Variant]:
    if not card.is_gpu:
        return [Variant("cpu")]
    present = [path for path in paths if path not in FUSED or card.compute_capability >= AMPERE]
    return [Variant(path, each) for path in present for each in ("fast", "strict")]


@dataclass(frozen=True)
class Sample:
    """Sizes and layouts that reach some part of a kernel."""

    sizes: tuple[Any, ...]  # n_head, head_dim, n_group, d_state, n_token, n_seq, n_snapshot
    draw: dict[str, Any] = field(default_factory=dict, hash=False)
    dtype: str = "float32"
    offset: int = 0  # elements before each array's first
    paths: tuple[str, ...] = PATHS
    large: bool = False

    def __str__(self) -> str:
        details = {**self.draw, "dtype": self.dtype != "float32" and self.dtype, "offset": self.offset}
        shown = (f" {name}={value}" for name, value in details.items() if value or name in self.draw)
        return "x".join(map(str, self.sizes)) + "".join(shown)

    def suits(self, variant: Variant) -> bool:
        has_no_kernel = variant.path in FUSED and variant.precision == "strict" and self.sizes[3] == 256
        return variant.path in (*self.paths, "cpu") and not has_no_kernel


_SAMPLES = [
    *(Sample((2, head_dim, 1, d_state, 200)) for head_dim, d_state in [(80, 128), (64, 64), (48, 96), (128, 256)]),
    Sample((2, 16, 2, 128, 129, 2, 3), {"ids": (1, -1)}),
    Sample((2, 64, 1, 128, 0), {"lengths": (65, 0, 1, 130), "ids": (2, 0, -1, 2), "n_slot": 3}),
    Sample((2, 64, 1, 128, 0, 1, 2), {"lengths": (65, 2, 130)}),
    Sample((2, 80, 1, 128, 130), offset=1),
    Sample((2, 32, 1, 64, 130), dtype="float16"),
    Sample((2, 32, 1, 64, 130), dtype="float16", offset=1),
    Sample((3, 7, 1, 3, 130), paths=("gemm",)),
    Sample((2, 33, 2, 300, 130), paths=("gemm",)),
    # With a head for each SM, a plan no longer splits the head dimension.
    Sample((128, 80, 8, 128, 70), paths=FUSED),
    Sample((64, 64, 8, 128, 200), paths=FUSED),
    Sample((16, 80, 8, 128, 600), paths=FUSED),  # B and C are prepared beside the scan
    Sample((4, 64, 2, 128, 0), {"lengths": (900, 70, 0, 800)}, paths=FUSED),  # relays
    Sample((24, 128, 1, 256, 70), paths=FUSED, large=True),
    Sample((128, 80, 8, 128, 1100), large=True),
]


def _sampled(sample: Sample) -> HardInput:
    problem = draw(Shape(*sample.sizes), **sample.draw)
    return HardInput(replace(problem, **{name: getattr(problem, name).astype(sample.dtype) for name in ROW_INPUTS}))


def _hard(name: str) -> HardInput:
    return HARD_INPUTS[name]()


def _full(values: str, head_dim: int) -> HardInput:
    """Only a full GPU runs the wider blocks, and wgmma."""
    return HardInput(VALUE_RANGES[values](Shape(128, head_dim, 4, 128, 400)))


def _whole() -> HardInput:
    return HardInput(draw(Shape(8, 80, 2, 128, 300), Ranges(A=(-0.01, -0.01))))


def _checked_heads(problem: Problem) -> slice:
    """The reference is slow, so of many heads it covers some. The others must at least be finite."""
    return slice(None) if problem.shape.n_head <= 8 else slice(None, None, -9)


@lru_cache(maxsize=1)
def _solved(make: Callable[..., HardInput], *arguments: Any) -> tuple[HardInput, Outputs]:
    """The variants of one input run in a row, and share this."""
    given = make(*arguments)
    with np.errstate(invalid="ignore"):
        return given, reference(given.problem.heads(_checked_heads(given.problem)))


def _judge(source: _Source, actual: Outputs, variant: Variant, detail: str) -> Measured:
    (problem, judged), exact = _solved(*source)
    (y, state), exact, heads = judged(actual), judged(exact), _checked_heads(problem)
    y_bound, state_bound = bound(*variant, actual.y.dtype.name), bound(*variant)
    errors = (
        hold("y", y[..., heads, :], exact.y, y_bound, Y_AXES),
        hold("state", state[:, :, heads], exact.state, state_bound, STATE_AXES),
    )
    if not (np.isfinite(y).all() and np.isfinite(state).all()):
        refuse("the outputs are not finite")
    return Measured(max(errors), y_bound, detail)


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


def _through_the_api(source: _Source, variant: Variant, offset: int, place: Place) -> Measured:
    actual, plan = _call(place, _solved(*source)[0].problem, variant, offset)
    return _judge(source, actual, variant, plan)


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
    return Measured(0, detail=first.plan.text)


def _in_two_calls(cut: int, variant: Variant, place: Place) -> Measured:
    whole = _solved(_whole)[0].problem

    def piece(tokens: slice, state: Array) -> tuple[Outputs, str]:
        rows = {name: getattr(whole, name)[:, tokens] for name in ROW_INPUTS}
        return _call(place, replace(whole, state=state, **rows), variant)

    first, _ = piece(slice(cut), whole.state)
    second, plan = piece(slice(cut, None), first.state[0])
    return _judge((_whole,), Outputs(np.concatenate([first.y, second.y], axis=1), second.state), variant, plan)


def _in_host(source: _Source, variant: Variant, place: Place) -> Measured:
    with place.graph() as graph:
        node = add_scan(graph, _solved(*source)[0].problem)
        graph.allocate()
        place.compute(graph, "scan", variant.counted_as)
        return _judge(source, node.outputs(), variant, variant.counted_as)


def _sample_cases(chosen: list[Variant]) -> list[Case]:
    return [
        Case(f"{sample}, {each}", partial(_through_the_api, (_sampled, sample), each, sample.offset), sample.large)
        for sample in _SAMPLES
        for each in chosen
        if sample.suits(each)
    ]


def for_card(card: Card) -> Check:
    chosen = variants(card)

    def on_each_variant(name: str, *source: Any) -> list[Case]:
        return [Case(f"{name}, {each}", partial(_through_the_api, source, each, 0)) for each in chosen]

    hard = [case for name in HARD_INPUTS for case in on_each_variant(name, _hard, name)]
    hard += [Case(f"cut-at-{cut}, {each}", partial(_in_two_calls, cut, each)) for cut in _CUTS for each in chosen]
    in_host = [Case(name, partial(_in_host, (_hard, name), chosen[0])) for name in _IN_HOST]
    jobs = [
        Job("scan hard inputs", hard),
        Job("scan shapes", _sample_cases(chosen)),
        Job(f"scan {chosen[0]}", in_host, chosen[0].settings, in_host=True),
    ]
    label = "{shape}, {n_token} tokens"
    if not card.is_gpu:
        return Check(jobs, timing=Timing("--shapes 8x80x2x128 --tokens 128", label))
    for head_dim in (64, 80):
        full = [case for name in VALUE_RANGES for case in on_each_variant(name, _full, name, head_dim)]
        jobs.append(Job(f"scan hard inputs of 128 heads x {head_dim}", full))
    if card.compute_capability in (120, 121):  # they have TMA, and 99 KB
        shapes = (Shape(128, 80, 8, 128, 1024), Shape(24, 128, 1, 256, 1024))
        jobs.append(Job("scan repeats", [Case(f"d_state {each.d_state}", partial(_repeats, each)) for each in shapes]))
    sanitized = [Job(f"scan {each}", _sample_cases([each]), uses_cublas=each.path == "gemm") for each in chosen]
    return Check(jobs, sanitized, Timing("--shapes nano-9b nano-30b --tokens 2048", label))
