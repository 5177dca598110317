"""The process of one job. It reads the cases from its first argument, and writes a line for each to its second.

A line is written as soon as its case ends, so a crash or a timeout loses no result.
"""

import json
import math
import pickle
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ggml_ssd.errors import UserError
from ggml_ssd.spec.jobs import Case, HostLacksError
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import WrongResultError

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


@dataclass(frozen=True)
class CaseResult:
    name: str
    status: str
    detail: str  # what ran, or what went wrong
    nmse: float | None = None
    bound: float | None = None
    digest: str = ""  # of the outputs' bytes, to compare two libraries bit for bit
    seconds: float = 0


def run_case(case: Case, place: Place) -> CaseResult:
    start = time.monotonic()
    try:
        measured = case.run(place)
        if not (math.isfinite(measured.nmse) and (measured.bound is None or measured.nmse <= measured.bound)):
            raise WrongResultError(f"its NMSE is {measured.nmse:.2g}")
        result = CaseResult(case.name, PASSED, **asdict(measured))
    except (HostLacksError, UserError) as error:
        result = CaseResult(case.name, FAILED if isinstance(error, UserError) else SKIPPED, str(error))
    except Exception as error:  # the later cases may still tell something
        traceback.print_exc()
        result = CaseResult(case.name, FAILED, f"{type(error).__name__}: {error}")
    return replace(result, seconds=round(time.monotonic() - start, 3))


def main(order: Path, results: Path) -> None:
    place: Place
    cases: Sequence[Case]
    place, cases = pickle.loads(order.read_bytes())
    with results.open("w") as file:
        for case in cases:
            print(json.dumps(asdict(run_case(case, place))), file=file, flush=True)
    place.close()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
