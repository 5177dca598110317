"""The settings that a sweep's figures recommend. No advice rests on a difference within the noise or the drift."""

from dataclasses import dataclass

from ggml_ssd.sweep.results import Row, Series, Sweep


@dataclass(frozen=True)
class Advice:
    """A recommendation, and the sentences that give it."""

    ubatch: int | None  # None if no prompt ran with the backend, or no ubatch stands out from the noise
    min_tokens: int | None  # None where the threshold should stay
    text: list[str]


def advise(sweep: Sweep) -> Advice:
    ubatch, ubatch_text = _ubatch(sweep.prompt_rows, sweep.drift)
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


def _ubatch(rows: list[Row], drift: float) -> tuple[int | None, list[str]]:
    if not (measured := [row for row in rows if row.ours.speed]):
        return None, ["No prompt ran with the backend, so there is no ubatch to recommend."]
    if best := _best(measured, drift):
        rival = max(rows, key=lambda row: _mean(row.stock))
        gain = best.ours.gain_over(rival.stock, drift)
        against = f", {gain} on stock's best, at -ub {rival.ubatch}" if gain else ""
        lines = [f"Use -ub {best.ubatch}: {_mean(best.ours):.0f} tokens/s{against}."]
    else:
        lines = ["The ubatches differ by no more than the noise, so none is recommended: more --rounds may tell."]
    if not any(row.ours.scan_paths for row in measured):
        reasons = sorted({reason for row in measured for reason in row.ours.declined})
        lines.append(f"The backend took no scan: {'; '.join(reasons) or 'it was offered none'}.")
    return best.ubatch if best else None, lines


def _threshold(rows: list[Row], present: int, drift: float) -> tuple[int | None, list[str]]:
    """The lowest threshold such that every ubatch between it and the present one gained."""
    tried = [(row.ubatch, row.lowered.gain_over(row.ours, drift)) for row in rows if row.lowered and row.lowered.paths]
    lowest, gains = None, list[str]()
    for ubatch, gain in reversed(tried):
        if not (ubatch and gain and gain.pays):
            break
        lowest = ubatch - 1
        gains.insert(0, f"{gain} at {ubatch} tokens")
    if lowest is not None:
        return lowest, [f"Set GGML_SSD_MIN_TOKENS={lowest}: against {present}, it gives {', '.join(gains)}."]
    if tried and (gain := tried[-1][1]):
        verdict = "No advice on GGML_SSD_MIN_TOKENS" if gain.is_noise else f"Leave GGML_SSD_MIN_TOKENS at {present}"
        return None, [f"{verdict}: taking {tried[-1][0]} tokens too gives {gain}."]
    return None, []
