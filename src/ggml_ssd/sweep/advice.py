"""The settings that a sweep's figures recommend."""

from dataclasses import dataclass

from ggml_ssd.sweep.results import Row, Sweep
from ggml_ssd.sweep.speed import NOISE_FLOOR


@dataclass(frozen=True)
class Advice:
    """A recommendation, and the sentences that give it."""

    ubatch: int | None  # None if no prompt ran with the backend
    min_tokens: int | None  # None where the threshold should stay
    text: list[str]


def advise(sweep: Sweep) -> Advice:
    ubatch, ubatch_text = _ubatch(sweep.prompt_rows)
    min_tokens, threshold_text = _threshold(sweep.prompt_rows, sweep.environment["min_tokens"])
    return Advice(ubatch, min_tokens, [*ubatch_text, *threshold_text])


def _ubatch(rows: list[Row]) -> tuple[int | None, list[str]]:
    """The smallest ubatch that is as fast as any, because a larger one costs memory."""
    measured = [(row, speed.mean) for row in rows if (speed := row.ours.speed)]
    if not measured:
        return None, ["No prompt ran with the backend, so there is no ubatch to recommend."]
    fastest = max(mean for _, mean in measured)
    best, mean = next((row, mean) for row, mean in measured if mean >= fastest * (1 - NOISE_FLOOR))
    text = f"Use -ub {best.ubatch}: {mean:.0f} tokens/s"
    if stock := [(speed.mean, row) for row in rows if (speed := row.stock.speed)]:
        _, rival = max(stock, key=lambda pair: pair[0])
        text += f", {best.ours.gain_over(rival.stock)} on stock's best, at -ub {rival.ubatch}"
    lines = [f"{text}."]
    if not any(row.ours.paths for row, _ in measured):
        reasons = sorted({reason for row, _ in measured for reason in row.ours.declined})
        lines.append(f"The backend took no scan: {'; '.join(reasons) or 'it was offered none'}.")
    return best.ubatch, lines


def _threshold(rows: list[Row], present: int) -> tuple[int | None, list[str]]:
    """The lowest threshold such that every ubatch between it and the present one gained."""
    tried = [(row.ubatch, row.lowered.gain_over(row.ours)) for row in rows if row.lowered and row.lowered.paths]
    lowest, gains = None, list[str]()
    for ubatch, gain in reversed(tried):
        if not (ubatch and gain and gain.pays):
            break
        lowest = ubatch - 1
        gains.insert(0, f"{gain} at {ubatch} tokens")
    if lowest is not None:
        return lowest, [f"Set GGML_SSD_MIN_TOKENS={lowest}: against {present}, it gives {', '.join(gains)}."]
    if tried and (gain := tried[-1][1]):
        return None, [f"Leave GGML_SSD_MIN_TOKENS at {present}: taking {tried[-1][0]} tokens too gives {gain}."]
    return None, []
