"""A sweep's chart: its panels, each with a line for stock and one for the backend."""

import io
import math
import warnings
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ggml_ssd.sweep import report
from ggml_ssd.sweep.panels import panels
from ggml_ssd.sweep.results import Row, Series, Sweep
from ggml_ssd.sweep.table import printable

_GREY, _BLUE = "#6b7280", "#0b6bcb"
_MOST_LABELS = 12  # that fit side by side


def draw(sweep: Sweep) -> bytes:
    """A PNG file."""
    lines = panels(sweep)
    size = (4 + 4 * max(map(len, lines)), 1 + 3.5 * len(lines))
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    for part, line in zip(figure.subfigures(nrows=len(lines), squeeze=False).flat, lines, strict=True):
        grid = part.subplots(ncols=len(line), width_ratios=[len(panel.rows) + 1 for panel in line], squeeze=False)
        for axes, panel in zip(grid[0], line, strict=True):
            _panel(axes, panel.rows)
            axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
            axes.set_title(panel.held, fontsize=10)
    title = printable(f"{sweep.environment['model']} on {report.machine(sweep)}")
    figure.suptitle(title, parse_math=False, usetex=False, fontsize=11)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a model's name may be in any script
        figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _panel(axes: Axes, rows: dict[int, Row]) -> None:
    _line(axes, {size: row.stock for size, row in rows.items()}, "stock", _GREY, "s-")
    _line(axes, {size: row.ours for size, row in rows.items()}, "ggml-ssd", _BLUE, "o-")
    _line(axes, {size: row.lowered for size, row in rows.items() if row.lowered}, "threshold lowered", _BLUE, "^:")
    labelled = list(rows)[:: math.ceil(len(rows) / _MOST_LABELS)]
    for size in labelled:
        row = rows[size]
        points = list(row.series().values())
        text = str(row.gain or report.speed_cell(row.stock if row.ours.speed else row.ours))
        ours_is_higher = True
        if row.lowered and (lowered := row.lowered.speed) and (gain := row.lowered.gain_over(row.stock)):
            ours_is_higher = bool(row.ours.speed and row.ours.speed.mean > lowered.mean)
            _label(axes, size, points, f"lowered {gain}", above=not ours_is_higher)
        _label(axes, size, points, text, above=ours_is_higher)

    _scale(axes, list(rows))
    axes.set_xticks(labelled, [str(size) for size in labelled])
    axes.minorticks_off()
    axes.set_ylim(0, axes.get_ylim()[1] * 1.15)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.containers:
        axes.legend(loc="best", frameon=False)


def _scale(axes: Axes, sizes: list[int]) -> None:
    """Linear for sizes in even steps. Otherwise logarithmic, with any 0 a doubling's width before the next size."""
    steps = {after - before for before, after in pairwise(sizes)}
    if len(steps) == 1 and (len(sizes) > 2 or not sizes[0]):
        axes.set_xlim(sizes[0] - min(steps) / 2, sizes[-1] + min(steps) / 2)
    elif sizes[0]:
        axes.set_xscale("log", base=2)
        axes.set_xlim(sizes[0] / 1.5, sizes[-1] * 1.5)
    else:
        axes.set_xscale("symlog", base=2, linthresh=sizes[1], linscale=0.5)
        axes.set_xlim(-sizes[1] / 2, sizes[-1] * 1.5)


def _label(axes: Axes, size: int, beside: list[Series], text: str, *, above: bool = True) -> None:
    speeds = [speed for series in beside if (speed := series.speed)]
    edges = [speed.mean + sign * (speed.spread or 0) for speed in speeds for sign in (-1, 1)] or [0]
    axes.annotate(
        text.replace(" ", "\n"),
        (size, max(edges) if above else min(edges)),
        xytext=(0, 7 if above else -7),
        textcoords="offset points",
        ha="center",
        va="bottom" if above else "top",
        fontsize=9,
        bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1},
    )


def _line(axes: Axes, points: dict[int, Series], label: str, color: str, style: str) -> None:
    if speeds := {size: speed for size, series in points.items() if (speed := series.speed)}:
        means, spreads = [speed.mean for speed in speeds.values()], [speed.spread or 0 for speed in speeds.values()]
        axes.errorbar(list(speeds), means, spreads, fmt=style, color=color, label=label, capsize=3, markersize=5)
