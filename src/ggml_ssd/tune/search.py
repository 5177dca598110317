"""Gives every size of each trial a short timing, and spends the time left on long ones where a choice is in doubt."""

import time
from collections.abc import Callable, Iterator, Sequence

from ggml_ssd.spec.trials import Trial
from ggml_ssd.tune.findings import Finding, runs_of
from ggml_ssd.tune.race import Race
from ggml_ssd.tune.worker import LONG_SECONDS, Outcome, Point

Measure = Callable[[Point], Outcome]


def _count_points(trials: Sequence[Trial]) -> int:
    return sum(len(trial.sizes) * len(trial.builds) for trial in trials)


def _failure(point: Point, outcome: Outcome) -> Finding:
    note = f"at {point.size}, {outcome.note}"
    return Finding(point.trial.rule, point.trial.case, note=note, is_wrong=outcome.is_wrong)


def _time_briefly(races: Sequence[Race], measure: Measure, deadline: float) -> Finding | None:
    """Gives the failure, if there is one. The largest size comes first, as it is the likeliest to fail."""
    for race in reversed(races):
        for build in range(len(race.trial.builds)):
            if engines := race.hopefuls(build):
                point = Point(race.trial, build, race.size, engines)
                outcome = measure(point) if time.monotonic() < deadline else Outcome(note="the time ran out")
                if not outcome.ours:
                    return _failure(point, outcome)
                race.add(point, outcome)
    return None


def _settle_doubts(races: Sequence[Race], measure: Measure, deadline: float) -> Finding | None:
    """Gives any wrong result. A doubt whether to take a size at all comes before one between two engines."""
    for race in sorted(races, key=lambda race: (race.surely_gains, -race.size)):
        while point := race.next_long_timing():
            if time.monotonic() + LONG_SECONDS * (1 + len(point.engines)) > deadline:
                break
            outcome = measure(point)
            if outcome.is_wrong:
                return _failure(point, outcome)
            race.add(point, outcome)
            if len(outcome.ours) < len(point.engines):
                break
    return None


def search_all(trials: Sequence[Trial], measure: Measure, margin: float, deadline: float) -> Iterator[Finding]:
    """Until `deadline`, by time.monotonic. A rule that is found wrong gets no more trials.

    The trials still to come keep the time that their short timings need, at the pace so far, and an equal share of the
    rest. A common trial keeps none for the others.
    """
    wrong: set[str] = set()
    short_seconds, n_point = 0.0, 0
    for index, trial in enumerate(trials):
        if trial.rule in wrong or (start := time.monotonic()) >= deadline:
            continue
        races = [Race(trial, size, margin) for size in trial.sizes]
        failure = _time_briefly(races, measure, deadline)
        now = time.monotonic()
        short_seconds, n_point = short_seconds + now - start, n_point + _count_points([trial])
        later = [each for each in trials[index + 1 :] if each.rank.is_common or not trial.rank.is_common]
        spare = deadline - now - short_seconds / n_point * _count_points(later)
        failure = failure or _settle_doubts(races, measure, now + spare / (1 + len(later)))
        if failure and failure.is_wrong:
            wrong.add(trial.rule)
        yield failure or Finding(trial.rule, trial.case, runs_of(races), {race.size: race.speedup for race in races})
