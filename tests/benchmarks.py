"""Runs `ggml-ssd bench`'s driver in the test's own process, where a test can change what it calls."""

from ggml_ssd.bench.report import Line, Results
from ggml_ssd.bench.runner import Runner
from ggml_ssd.ops.registry import specs


def cells_of(name, row, columns, place):
    spec = specs()[name]
    runner = Runner(place, spec, {column: spec.columns[column] for column in columns})
    assert runner.start(None) == {}
    runner.prepare(spec.workload(row))
    return runner.time(1)


def table_of(name, cells_by_row, flops=0, dropped=None):
    spec = specs()[name]
    lines = [Line(row, spec.unit, 1, flops, cells) for row, cells in cells_by_row]
    return Results(spec.rule, spec.subject, "a card", None, None, dropped or {}, lines).table()
