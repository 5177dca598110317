"""Two sweeps side by side. Stock's change is shown too: where it moved, the machine or the host did."""

from typing import Any

from ggml_ssd.errors import UserError
from ggml_ssd.sweep import report
from ggml_ssd.sweep.results import Row, Sweep
from ggml_ssd.sweep.table import Table


def table(before: Sweep, after: Sweep) -> Table:
    above = [f"{name}: {report.describe(sweep)[0]}" for name, sweep in (("Before", before), ("After", after))]
    header = ["test", "ubatch", "before t/s", "after t/s", "change", "stock's change", "path"]
    pairs = _pairs(before, after)
    rows = [
        [
            test,
            str(new.ubatch or ""),
            report.speed_cell(old.ours),
            report.speed_cell(new.ours),
            str(new.ours.gain_over(old.ours) or ""),
            str(new.stock.gain_over(old.stock) or ""),
            ", then ".join(dict.fromkeys(filter(None, (old.ours.path, new.ours.path)))),
        ]
        for test, old, new in pairs
    ]
    differences = before.differences(after)
    below = [f"Changed: {difference}" for difference in differences] or ["Both ran under the same conditions."]
    if n_alone := len(before.all_rows) + len(after.all_rows) - 2 * len(pairs):
        below.append(f"Rows that only one of them has are left out: {n_alone}.")
    return Table(above, header, "<>>><<<", rows, below)


def records(before: Sweep, after: Sweep) -> list[dict[str, Any]]:
    return [
        {"test": test, "ubatch": new.ubatch}
        | report.speed_fields("before", old.ours)
        | report.speed_fields("after", new.ours)
        | report.gain_fields("change", new.ours.gain_over(old.ours))
        | report.gain_fields("stock_change", new.stock.gain_over(old.stock))
        | {"path_before": old.ours.path, "path_after": new.ours.path}
        | report.case_fields(new)
        for test, old, new in _pairs(before, after)
    ]


def _pairs(before: Sweep, after: Sweep) -> list[tuple[str, Row, Row]]:
    """Where each sweep has one depth, or one -ncmoe, that may be the very change to be compared."""
    varied = before.plan.varied | after.plan.varied
    old, new = (
        {(sweep.test_name(row, varied), row.ubatch): row for row in sweep.all_rows} for sweep in (before, after)
    )
    if not (shared := [key for key in new if key in old]):
        raise UserError(
            "the two sweeps have no test in common: they need to share a -p and a ubatch, or -n, "
            "and a value of any list for -d or -ncmoe"
        )
    return [(key[0], old[key], new[key]) for key in shared]
