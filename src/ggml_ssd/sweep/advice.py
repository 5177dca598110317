"""The settings that a sweep's figures recommend. No advice rests on a difference within the noise or the drift."""

from dataclasses import dataclass

from ggml_ssd.sweep.results import Row, Series, Sweep
from ggml_ssd.sweep.speed import Gain


@dataclass(frozen=True)
class Advice:
    """A recommendation, and the sentences that give it."""

    ubatch: int | None  # for the main group of prompts; None if none ran, or no ubatch stands out from the noise
    min_tokens: int | None  # None where the threshold should stay
    text: list[str]


def advise(sweep: Sweep) -> Advice:
    ubatch, ubatch_text = _ubatches(sweep)
    min_tokens, threshold_text = _threshold(sweep.prompt_rows, sweep.environment["min_tokens"], sweep.drift)
    return Advice(ubatch, min_tokens, [*ubatch_text, *threshold_text])


def _mean(series: Series) -> float:
    return series.speed.mean if series.speed else 0


def _best(measured: list[Row], drift: float) -> Row | None:
    """The smallest ubatch that beats all that the fastest beats, because a larger one costs memory."""

    def beaten_by(winner: Row) -> set[int | None]:
        return {row.ubatch for row in measured if (gain := winner.ours.gain_over(row.ours, drift)) and gain.pays}

    losers = beaten_by(max(measured, key=lambda row: _mean(row.ours)))
    return next(row for row in measured if beaten_by(row) >= losers) if losers or len(measured) == 1 else None


def _ubatches(sweep: Sweep) -> tuple[int | None, list[str]]:
    """The main group's ubatch, and a sentence for it and for each other group that has a choice."""
    if not (measured := [row for row in sweep.prompt_rows if row.ours.speed]):
        return None, ["No prompt ran with the backend, so there is no ubatch to recommend."]
    main, *others = sweep.prompt_groups()
    groups = [main, *(rows for rows in others if sum(bool(row.ours.speed) for row in rows) > 1)]
    drift, varied = sweep.drift, sweep.plan.varied
    verdicts = [_ubatch(rows, drift, rows[0].setting(varied)) for rows in groups]
    lines = [line for _, line in verdicts]
    if not any(row.ours.scan_paths for row in measured):
        reasons = sorted({reason for row in measured for reason in row.ours.declined})
        lines.append(f"The backend took no scan: {'; '.join(reasons) or 'it was offered none'}.")
    return verdicts[0][0], lines


def _ubatch(rows: list[Row], drift: float, setting: str) -> tuple[int | None, str]:
    where = f" with {setting}" if setting else ""
    if not (best := _best([row for row in rows if row.ours.speed], drift)):
        return None, (
            f"The ubatches differ by no more than the noise{where}, so none is recommended: more --rounds may tell."
        )
    rival = max(rows, key=lambda row: _mean(row.stock))
    gain = best.ours.gain_over(rival.stock, drift)
    against = f", {gain} on stock's best, at -ub {rival.ubatch}" if gain else ""
    return best.ubatch, f"Use -ub {best.ubatch}{where}: {_mean(best.ours):.0f} tokens/s{against}."


def _worst(gains: list[Gain | None]) -> Gain | None:
    return min(filter(None, gains), key=lambda gain: (gain.pays, gain.value), default=None)


def _threshold(rows: list[Row], present: int, drift: float) -> tuple[int | None, list[str]]:
    """The lowest threshold such that every ubatch between it and the present one gained, in every row that has it."""
    by_ubatch: dict[int, list[Gain | None]] = {}
    for row in rows:
        if row.ubatch and row.lowered and row.lowered.paths:
            by_ubatch.setdefault(row.ubatch, []).append(row.lowered.gain_over(row.ours, drift))
    tried = [(ubatch, _worst(by_ubatch[ubatch])) for ubatch in sorted(by_ubatch)]
    lowest, gains = None, list[str]()
    for ubatch, gain in reversed(tried):
        if not (gain and gain.pays):
            break
        lowest = ubatch - 1
        gains.insert(0, f"{gain} at {ubatch} tokens")
    if lowest is not None:
        return lowest, [f"Set GGML_SSD_MIN_TOKENS={lowest}: against {present}, it gives {', '.join(gains)}."]
    if tried and (gain := tried[-1][1]):
        verdict = "No advice on GGML_SSD_MIN_TOKENS" if gain.is_noise else f"Leave GGML_SSD_MIN_TOKENS at {present}"
        return None, [f"{verdict}: taking {tried[-1][0]} tokens too gives {gain}."]
    return None, []
