"""A table with text around it, for a terminal, a Markdown page or a spreadsheet. Text stays text in each."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """The cells of a report, already formatted."""

    above: list[str]  # paragraphs
    header: list[str]
    align: str  # "<" or ">", a column
    rows: list[list[str]]
    below: list[str]
    command: str = ""  # that repeats the measurement; shown in Markdown

    def terminal(self) -> str:
        grid = self._padded([[printable(cell) for cell in row] for row in (self.header, *self.rows)])
        lines = ["  ".join(row).rstrip() for row in grid]
        parts = (map(printable, self.above), lines, map(printable, self.below))
        return "\n\n".join(filter(None, map("\n".join, parts))) + "\n"

    def markdown(self) -> str:
        header, *rows = self._padded([[_escape(cell) for cell in row] for row in (self.header, *self.rows)])
        dashes = ["-" * max(1, len(cell) - 1) for cell in header]
        rule = [f"{line}:" if side == ">" else f":{line}" for line, side in zip(dashes, self.align, strict=True)]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        command = [f"    {printable(self.command)}"] if self.command else []
        return "\n\n".join([*map(_paragraph, self.above), *command, lines, *map(_paragraph, self.below)]) + "\n"

    def _padded(self, grid: list[list[str]]) -> list[list[str]]:
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        specs = [f"{side}{width}" for side, width in zip(self.align, widths, strict=True)]
        return [[format(cell, spec) for cell, spec in zip(row, specs, strict=True)] for row in grid]


def to_csv(records: Sequence[Mapping[str, object]]) -> str:
    """One line a record, under the first one's keys."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([records[0].keys()] if records else [])
    writer.writerows(map(_csv_cell, record.values()) for record in records)
    return text.getvalue()


def printable(text: str) -> str:
    """`text` on one line, with no control characters."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _escape(text: str) -> str:
    # An underscore between letters is no emphasis, and names like Q4_K_M are full of them.
    escaped = re.sub(r"[\\`*\[\]<>|~&#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    escaped = re.sub(r"(?i)(?<=www)\.|:(?=//)", r"\\\g<0>", escaped)  # or it would be a link
    # A forge would find a person, an address, an issue or an emoji even after a backslash.
    return re.sub(r"@(?=\w)|#(?=\d)|:(?=[a-z0-9_+-]+:)", r"\g<0>&#8203;", escaped)


def _paragraph(text: str) -> str:
    """Its start makes no list and no code."""
    return re.sub(r"^(\d+(?=[.)])|(?=[-+]))", r"\1\\", _escape(text).lstrip())


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, str):  # a spreadsheet would take these for formulas, and may start a cell at a semicolon
        return printable(re.sub(r'(^|;)(?=[\s"]*[-=+@])', r"\1'", value))
    return value
