"""Finds the planner's three constants from timings, and says what its choices then cost. It needs no GPU."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.errors import UserError
from ggml_ssd.interop.device import Device
from ggml_ssd.ops.attention.planning import AttentionCosts, plan_attention
from ggml_ssd.ops.attention.splits import ShapeTimes, planned_splits

Floats = NDArray[np.float64]

_LOG_RANGES = np.log([(0.05, 200), (1e-4, 5), (1e-4, 5)])  # of the constants, in AttentionCosts' order
_GRID_POINTS = 25
_ZOOMS = 5
_ZOOM = 4
# Regret is the aim, but whole regions make the same choices. Among them, follow the timings most closely.
_MISFIT_WEIGHT = 0.05


class _Curve:
    """One shape's times at the splits that the planner has, and the terms of the model's cost of each."""

    def __init__(self, times: ShapeTimes, device: Device) -> None:
        splits = planned_splits(times.shape, device)
        if missing := [split for split in splits if split not in times.us]:
            raise UserError(f"the timings lack split {missing[0]} of {times.shape}")

        def costs(block: float, wave: float, floor: float) -> Floats:
            chosen = AttentionCosts(block, wave, floor, any_split=True)
            return np.array([plan_attention(times.shape, device, n_split=each, costs=chosen).cost for each in splits])

        # With one constant at 1 and the others at 0, the library itself gives that constant's factor.
        self._keys = costs(0, 0, 0)
        self._factors = np.array([costs(*unit) - self._keys for unit in np.eye(3)])
        self._log_us = np.log([times.us[split] for split in splits])

    def errors(self, constants: Floats) -> tuple[Floats, Floats]:
        """For each row of constants: the log of the regret, and the variance of the log of time over cost."""
        block, wave, floor = constants.T[:, :, None] * self._factors[:, None]
        costs = self._keys + block + np.maximum(wave, floor)
        regret = self._log_us[costs.argmin(axis=1)] - self._log_us.min()
        return regret, np.var(self._log_us - np.log(costs), axis=1)


def fit_costs(shapes: Sequence[ShapeTimes], device: Device) -> AttentionCosts:
    """Searches ever finer grids, on the shapes that are not held out. Each shape has its own unit of time."""
    curves = [_Curve(times, device) for times in shapes if not times.held_out]
    if not curves:
        raise UserError("the timings have no shape to fit on")
    centre, reach = _LOG_RANGES.mean(axis=1), np.ptp(_LOG_RANGES, axis=1) / 2
    offsets = np.array(list(itertools.product(np.linspace(-1, 1, _GRID_POINTS), repeat=3)))
    for _ in range(_ZOOMS):
        # Three digits are what gets copied into the planner, so those are what is judged.
        exact = np.exp(centre + reach * offsets)
        unit = 10 ** (np.floor(np.log10(exact)) - 2)
        grid = np.rint(exact / unit) * unit
        regrets, misfits = np.array([curve.errors(grid) for curve in curves]).swapaxes(0, 1)
        loss = np.sqrt(np.mean(regrets**2, axis=0)) + _MISFIT_WEIGHT * np.sqrt(misfits.mean(axis=0))
        best = grid[loss.argmin()]
        centre, reach = np.log(best), reach / _ZOOM
    block, wave, floor = (float(f"{value:.3g}") for value in best)
    return AttentionCosts(block, wave, floor, any_split=True)


@dataclass(frozen=True)
class Choice:
    """A regret is how much longer the chosen split took, as a fraction."""

    split: int
    best_split: int  # of all that were tried
    regret: float  # against that one
    planned_regret: float  # against the best that the planner could have chosen


def judge(times: ShapeTimes, device: Device, costs: AttentionCosts | None) -> Choice:
    """The library's own choice with `costs`, or with its own constants."""
    split = plan_attention(times.shape, device, costs=costs).n_split
    planned = planned_splits(times.shape, device)
    if missing := [each for each in (split, *planned) if each not in times.us]:
        raise UserError(f"the timings lack split {missing[0]} of {times.shape}")
    best_split, us = min(times.us, key=times.us.__getitem__), times.us[split]
    return Choice(split, best_split, us / times.us[best_split] - 1, us / min(times.us[each] for each in planned) - 1)
