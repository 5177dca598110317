"""The error measure, and an account of where a wrong output is wrong."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.interop.frameworks import Array


def nmse(actual: Array, exact: Array) -> float:
    """sum((actual - exact)^2) / sum(exact^2), for a float64 `exact` of the same framework.

    Anything that is not finite gives infinity, so that no comparison lets it pass.
    """
    if tuple(actual.shape) != tuple(exact.shape):
        raise ValueError(f"cannot compare shape {tuple(actual.shape)} with {tuple(exact.shape)}")
    with np.errstate(invalid="ignore", over="ignore"):
        error, energy = float(((actual - exact) ** 2).sum()), float((exact**2).sum())
    if error == 0:
        return 0.0
    return error / energy if math.isfinite(error) and energy > 0 else math.inf


def _runs(indices: NDArray[np.intp], size: int, most: int = 5) -> str:
    """Ascending indices as ranges, such as "0-3,64-79/80"."""
    if len(indices) == size:
        return f"all {size}"
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(texts) > most:
        texts[most - 1 : -1] = [".."]
    return f"{','.join(texts)}/{size}"


def mismatch(name: str, actual: NDArray[Any], exact: NDArray[Any], bound: float, axes: Sequence[str]) -> str | None:
    """None if the NMSE is within `bound`, or else one line that locates the error. The last of `axes` are used."""
    error = nmse(actual, exact)
    if error <= bound:
        return None
    broken = ~np.isfinite(actual)
    distance = np.where(broken, np.inf, np.abs(actual - exact))
    # A fault stands far out of the rounding noise. If nothing does, the noise itself is too large: show its peaks.
    wrong = distance > 30 * np.sqrt(bound * np.maximum(exact**2, np.mean(exact**2)))
    kind = "wrong" if wrong.any() else "noisiest"
    if not wrong.any():
        wrong = distance >= distance.max() / 2
    places = np.nonzero(wrong)
    box = " ".join(
        f"{axis}[{_runs(np.unique(indices), size)}]"
        for axis, indices, size in zip(axes[-actual.ndim :], places, actual.shape, strict=True)
        if size > 1
    )
    worst = tuple(int(index) for index in np.unravel_index(np.argmax(distance), distance.shape))
    not_finite = f" ({broken.sum()} not finite)" if broken.any() else ""
    return (
        f"{name} NMSE {error:.2g} > {bound:.2g}: {wrong.sum()} {kind}{not_finite} in {box}, "
        f"worst {worst} {actual[worst]:.6g} for {exact[worst]:.6g}"
    )
