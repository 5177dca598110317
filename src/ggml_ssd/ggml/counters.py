"""What the backend did during a piece of work, from its counters."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ggml_ssd import library


@dataclass(frozen=True)
class Scans:
    paths: Counter[str]  # those taken, by path
    declined: Counter[str]  # by reason


def _totals() -> Scans:
    stats = library.stats()
    return Scans(Counter(stats["paths"].get("scan", {})), Counter(stats["declined"].get("scan", {})))


def count_scans(work: Callable[[], object]) -> Scans:
    before = _totals()
    work()
    after = _totals()
    return Scans(after.paths - before.paths, after.declined - before.declined)
