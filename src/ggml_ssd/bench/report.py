"""The results of a benchmark, as a table and as JSON."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ggml_ssd.bench.runner import Cell
from ggml_ssd.spec import Row
from ggml_ssd.sweep.table import Table


@dataclass(frozen=True)
class Line:
    row: Row
    unit: str
    moved_bytes: int
    flops: int
    cells: Mapping[str, Cell]

    @property
    def label(self) -> str:
        shape, choices, size = self.row
        return ", ".join([shape, *(f"{heading} {value}" for heading, value in choices.items()), f"{size} {self.unit}"])

    def speed_up(self, column: str) -> float | None:
        stock, own = self.cells.get("stock", Cell()).us, self.cells[column].us
        return stock / own if stock and own and column not in ("stock", "floor") else None

    def tflops(self, column: str) -> float | None:
        return self.flops / us / 1e6 if self.flops and (us := self.cells[column].us) else None

    def text(self, column: str) -> str:
        if (us := self.cells[column].us) is None:
            return "FAILED" if self.cells[column].failed else "-"
        time = f"{us:.1f}" if us < 100 else f"{us:.0f}"
        return f"{time} ({ratio:.1f}x)" if (ratio := self.speed_up(column)) else time

    def texts(self, with_rates: bool) -> list[str]:
        shape, choices, size = self.row
        rates = (f"{rate:.4g}" if rate else "-" for rate in map(self.tflops, self.cells))
        texts = [shape, *map(str, (*choices.values(), size)), *map(self.text, self.cells)]
        return [*texts, ", ".join(rates)] if with_rates else texts

    def record(self) -> dict[str, Any]:
        cells = {column: asdict(cell) | {"tflops": self.tflops(column)} for column, cell in self.cells.items()}
        row = {"label": self.label, "shape": self.row.shape, **self.row.choices, "n_token": self.row.size}
        return {**row, "moved_bytes": self.moved_bytes, "flops": self.flops, "cells": cells}


@dataclass(frozen=True)
class Results:
    rule: str
    subject: str
    device: str
    host: str | None
    copy_rate: float | None
    dropped: Mapping[str, str]  # the reason for each column that could not be had
    lines: Sequence[Line]

    @property
    def failed(self) -> bool:
        return any(cell.failed for line in self.lines for cell in line.cells.values())

    def speed_ups(self) -> dict[str, float]:
        """The geometric mean over stock, for each column that was timed beside it in every row."""
        ratios = {column: [line.speed_up(column) or 0 for line in self.lines] for column in self.lines[0].cells}
        return {column: statistics.geometric_mean(each) for column, each in ratios.items() if all(each)}

    def document(self) -> dict[str, Any]:
        facts = {"subject": self.rule, "device": self.device, "host": self.host, "copy_bytes_per_s": self.copy_rate}
        rows = [line.record() for line in self.lines]
        return {**facts, "dropped": self.dropped, "speed_ups": self.speed_ups(), "rows": rows}

    def _notes(self) -> list[str]:
        errors: dict[str, list[float]] = defaultdict(list)
        untimed: dict[tuple[str, str], list[str]] = defaultdict(list)
        floors = []
        for line in self.lines:
            for column, cell in line.cells.items():
                if cell.us is None:
                    untimed[column, cell.detail].append(line.label)
                elif cell.nmse is not None:
                    errors[column].append(cell.nmse)
                elif column == "floor":
                    floors.append(cell.detail)
        means = self.speed_ups() if len(self.lines) > 1 else {}
        summaries = {
            "Geometric mean speed-up: ": ", ".join(f"{column} {mean:.2f}x" for column, mean in means.items()),
            "Worst NMSE against float64: ": ", ".join(f"{column} {max(each):.1e}" for column, each in errors.items()),
            "The floor is ": ", or ".join(dict.fromkeys(floors)),
        }
        notes = [f"{opening}{text}." for opening, text in summaries.items() if text]
        notes += [f"{column}, for {'; '.join(labels)}: {reason}" for (column, reason), labels in untimed.items()]
        for reason in dict.fromkeys(self.dropped.values()):
            notes.append(f"Left out {', '.join(name for name, why in self.dropped.items() if why == reason)}: {reason}")
        return notes

    def table(self) -> Table:
        first, columns = self.lines[0], list(self.lines[0].cells)
        names, with_rates = ["shape", *first.row.choices], any(line.flops for line in self.lines)
        header = [*names, first.unit, *columns] + [f"TFLOP/s ({', '.join(columns)})"] * with_rates
        rows = [line.texts(with_rates) for line in self.lines]
        title = f"{self.subject[0].upper()}{self.subject[1:]} on {self.device}: median µs"
        title += ", and the speed-up over stock" * ("stock" in columns)
        return Table([title], header, ("<" * len(names)).ljust(len(header), ">"), rows, self._notes())
