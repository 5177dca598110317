"""What the backend did during a piece of work, from its counters."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ggml_ssd import library


@dataclass(frozen=True)
class Counts:
    paths: Counter[str] = field(default_factory=Counter)  # those taken, by path
    declined: Counter[str] = field(default_factory=Counter)  # by reason


def count_by_rule(work: Callable[[], object]) -> dict[str, Counts]:
    """Any rule can be looked up. The scan of a mixer that is taken counts as a scan too."""
    before = library.stats()
    work()
    after = library.stats()

    def gained(kind: str, rule: str) -> Counter[str]:
        return Counter(after[kind].get(rule, {})) - Counter(before[kind].get(rule, {}))

    rules = (*after["paths"], *after["declined"])
    return defaultdict(Counts, {rule: Counts(gained("paths", rule), gained("declined", rule)) for rule in rules})
