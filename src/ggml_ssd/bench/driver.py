"""Runs one rule's benchmark: chooses its rows and columns, and has each cell measured."""

import argparse
import contextlib
import itertools
import os
from collections.abc import Sequence
from functools import partial

from tqdm import tqdm

from ggml_ssd.bench.floor import copy_rate, floor_cell
from ggml_ssd.bench.options import choose_device
from ggml_ssd.bench.remote import Remote
from ggml_ssd.bench.report import Line, Results
from ggml_ssd.bench.runner import Runner
from ggml_ssd.errors import UserError, require, say
from ggml_ssd.hosts import find_host
from ggml_ssd.spec import Spec
from ggml_ssd.spec.benchmark import Column, Row
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Workload

_SAMPLES = {"cuda": 11, "cpu": 5}


def choose_rows(spec: Spec, args: argparse.Namespace, device: str) -> list[Row]:
    """It gives `args` the spec's defaults."""
    defaults = {"shapes": spec.shapes} | {option.name: option.default for option in spec.options}
    vars(args).update({name: default for name, default in defaults.items() if not getattr(args, name)})
    axes = {option.heading: getattr(args, option.name) for option in spec.options if option.heading}
    return [
        Row(shape, dict(zip(axes, values, strict=True)), size)
        for shape, *values in itertools.product(args.shapes, *axes.values())
        for size in args.tokens or spec.default_sizes(shape, device)
    ]


def choose_columns(spec: Spec, wanted: Sequence[str], device: str, workloads: Sequence[Workload]) -> dict[str, Column]:
    """By default, the usual ones, but for a path that no workload has."""
    known = {name: column for name, column in spec.columns.items() if device in column.devices}
    for name in wanted:
        require(name in known, f"there is no column {name!r} for {spec.name} on {device}: it has {', '.join(known)}")
    usual = [
        name
        for name, column in known.items()
        if device in column.usual_on and (not column.path or any(each.has_path(column.path) for each in workloads))
    ]
    if not wanted and usual == ["stock"]:
        say("this rule needs a GPU, so stock alone is timed")
    return {name: known[name] for name in wanted or usual}


def run(spec: Spec, args: argparse.Namespace) -> Results:
    """A column that has settings of its own gets a process. All prepare together, and are timed in turn."""
    for setting, value in spec.forced.items():  # the library reads its settings once, and `choose_device` loads it
        os.environ.setdefault(setting, value)
    device, processor = choose_device(args.device)
    rows = choose_rows(spec, args, device)
    workloads = list(map(spec.workload, rows))
    columns = choose_columns(spec, args.columns or (), device, workloads)
    n_thread, n_sample = args.threads or len(os.sched_getaffinity(0)), args.samples or _SAMPLES[device]
    place = Place(device, find_host(args.host) if args.host else None, n_thread, quiet=True)
    processor += f", {n_thread} thread{'s' * (n_thread > 1)}" * (device == "cpu")
    apart = {name: column for name, column in columns.items() if column.setting}
    own = Runner(place, spec, {name: columns[name] for name in columns if name not in (*apart, "floor")})

    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(tqdm(rows, unit="row", leave=False, disable=None))
        remotes = [
            stack.enter_context(Remote(name, partial(Runner, place, spec, {name: each}), spec.alone(each.setting)))
            for name, each in apart.items()
        ]
        starting = [remote.call(Runner.start, argparse.Namespace()) for remote in remotes]
        dropped, rate, lines = own.start(args), None, []
        for wait in starting:
            dropped |= wait()
        if "floor" in columns:
            try:
                rate = copy_rate(place.framework, n_thread)
            except (UserError, MemoryError) as error:
                dropped["floor"] = str(error)
        require(len(dropped) < len(columns), f"nothing to time: {'; '.join(dict.fromkeys(dropped.values()))}")

        for row, workload in zip(progress, workloads, strict=True):
            preparing = [remote.call(Runner.prepare, workload) for remote in remotes]
            n_byte, flops = own.prepare(workload)
            for wait_prepared in preparing:
                wait_prepared()
            cells = own.time(n_sample)
            for remote in remotes:
                cells |= remote.call(Runner.time, n_sample)()
            if rate:
                cells["floor"] = floor_cell(n_byte, rate, flops, args.tflops)
            in_order = {name: cells[name] for name in columns if name in cells}
            lines.append(Line(row, spec.unit, n_byte, flops, in_order))
    host = str(place.host.bin_dir) if place.host else None
    return Results(spec.rule, spec.subject, processor, host, rate, dropped, lines)
