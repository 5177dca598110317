"""The experts' cases for tools/gpu-check and tools/sanitize."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.check.jobs import ADA, AMPERE, HOPPER, Card, Case, Check, Job, Measured, Timing, hold, refuse
from ggml_ssd.check.place import Place
from ggml_ssd.interop.device import SHARED_KIB
from ggml_ssd.ops.experts.bounds import PEER_EXPERTS, experts_bound
from ggml_ssd.ops.experts.problems import Layer
from ggml_ssd.ops.experts.reference import experts_reference, hidden_reference, product_reference
from ggml_ssd.ops.experts.samples import FORMS, GROUPS, RAGGED, ROUTINGS, SIZES, Sample
from ggml_ssd.weight_types import BF16, F8_E4M3, F32

SETTINGS = {"wgmma": "on", "mma": "mma"}  # the value of GGML_SSD_EXPERTS for each path

_N_REPEAT = 2  # the host replays a graph from its third run
_AXES = ("token", "slot", "row")

# racecheck is slow, and the types differ only in how they are decoded. So it gets these, and memcheck the rest too.
_RACED = (
    *(f"{name} among garbage" for name in ("q5_0", "q6_K", "iq2_xs", "bf16")),
    "squared ReLU with both",
    "merged gate with both",
    "ids out of range, gate",
    "all on one, squared ReLU",
)


def _exact(layer: Layer, name: str) -> NDArray[np.float64]:
    if name == "out":
        return experts_reference(layer)
    assert layer.down
    hidden = hidden_reference(layer)
    return hidden if name == "hidden" else product_reference(layer.down, hidden, layer.ids)


def _error(name: str, flat: NDArray[Any], exact: NDArray[np.float64], bound: float, sample: Sample) -> float:
    """Where the tokens' magnitudes differ, each counts alike."""
    actual = flat.reshape(exact.shape)
    if sample.most_exponent:
        sizes = np.sqrt((exact**2).mean(tuple(range(1, exact.ndim)), keepdims=True))
        actual, exact = actual / sizes, exact / sizes
    if np.any(actual[~exact.any(-1)]):
        refuse(f"{name} has other values in a row that must be zeros")
    return hold(name, actual, exact, bound, _AXES if exact.ndim == 3 else _AXES[::2])


def _scatter(sample: Sample) -> float:
    """Stock can round the activations of unquantized weights as we do. This is four standard deviations of the ratio of
    two samples of that error."""
    return 0 if sample.kind.is_quantized else 20 / math.sqrt(sample.shape.n_token * sample.shape.n_embd)


def run_sample(sample: Sample, path: str, place: Place, rule: str = "experts", limit: float = 0) -> Measured:
    """Every run starts on memory that is full of NaN. A sanitizer sees only the first."""
    limit, detail = limit or experts_bound(sample.kind, sample.form.activation), path
    with place.graph() as graph:
        layer = sample.draw(place.backend.api)
        nodes = sample.build(graph, layer)
        graph.allocate()
        place.compute(graph, rule, path, len(layer.matrices))
        first = {name: graph.read(node) for name, node in nodes.items()}
        exact = {name: _exact(layer, name) for name in nodes}
        errors = {name: _error(name, first[name], exact[name], limit, sample) for name in nodes}

        for _ in range(0 if place.sanitized else _N_REPEAT):
            graph.reset()
            graph.compute(place.backend)
            if graph.read(nodes["out"]).tobytes() != first["out"].tobytes():
                refuse("a second run gives other bits")

        if sample.beside_stock and not place.sanitized:
            graph.reset()
            graph.compute(place.stock)
            stock = _error("stock's", graph.read(nodes["out"]), exact["out"], PEER_EXPERTS, sample)
            if errors["out"] > stock * (1 + _scatter(sample)):
                refuse(f"its NMSE of {errors['out']:.2g} is greater than stock's {stock:.2g}")
            detail += f"; stock's NMSE is {stock:.2g}"
    return Measured(max(errors.values()), limit, detail)


def _job(name: str, path: str, samples: Mapping[str, Sample], sanitized: bool = False) -> Job:
    cases = [
        Case(label, partial(run_sample, sample, path), label not in _RACED if sanitized else sample.large)
        for label, sample in samples.items()
    ]
    return Job(name, cases, {"GGML_SSD_EXPERTS": SETTINGS[path]}, in_host=True)


def _suited(samples: Mapping[str, Sample], card: Card) -> dict[str, Sample]:
    """On a card with no FP8, stock multiplies such weights in F16, which is finer than BF16. F32 weights need more
    shared memory than most cards have, and BF16 weights more than a GeForce has."""
    capability = card.compute_capability
    lacks_fp8 = capability < ADA
    too_wide = () if capability == HOPPER else (F32, BF16) if SHARED_KIB.get(capability) == 99 else (F32,)
    return {
        name: replace(sample, beside_stock=False) if lacks_fp8 and sample.kind == F8_E4M3 else sample
        for name, sample in samples.items()
        if sample.kind not in too_wide
    }


def paths_of(card: Card) -> list[str]:
    capability = card.compute_capability
    return ["wgmma", "mma"] if capability == HOPPER else ["mma"] if capability >= AMPERE else []


def for_card(card: Card) -> Check:
    if not (paths := paths_of(card)):
        return Check()
    small = {name: sample for name, sample in (RAGGED | FORMS | ROUTINGS | SIZES).items() if not sample.large}
    return Check(
        [
            _job(f"experts {path} {group}", path, _suited(samples, card))
            for path in paths
            for group, samples in GROUPS.items()
        ],
        [_job(f"experts {path}", path, _suited(small, card), sanitized=True) for path in paths],
        Timing("--experts", "{shape} {type}, {n_token} tokens"),
    )
