"""A sweep's chart: prompt speed against ubatch, and generation against the count of sequences."""

import io
import warnings

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ggml_ssd.sweep import report
from ggml_ssd.sweep.results import Row, Series, Sweep
from ggml_ssd.sweep.table import printable

_GREY, _BLUE = "#6b7280", "#0b6bcb"


def draw(sweep: Sweep) -> bytes:
    """A PNG file."""
    prompts = {row.ubatch: row for row in sweep.rows if row.ubatch}
    generations = {row.n_seq or 1: row for row in sweep.all_rows if not row.ubatch}
    panels = [(prompts, "ubatch, tokens", f"tokens/s on a prompt of {sweep.plan.n_prompt}")]
    if generations:
        panels.append((generations, "sequences at once", f"tokens/s in all, generating {sweep.plan.n_gen} each"))
    widths = [len(rows) + 1 for rows, _, _ in panels]
    figure = Figure(figsize=(4 + 4 * len(panels), 4.5), dpi=120, layout="constrained")
    grid = figure.subplots(ncols=len(panels), width_ratios=widths, squeeze=False)
    for axes, (rows, x_label, y_label) in zip(grid[0], panels, strict=True):
        _panel(axes, rows)
        axes.set(xlabel=x_label, ylabel=y_label)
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
    for size, row in rows.items():
        points = list(row.series().values())
        text = str(row.gain or report.speed_cell(row.stock if row.ours.speed else row.ours))
        ours_is_higher = True
        if row.lowered and (lowered := row.lowered.speed) and (gain := row.lowered.gain_over(row.stock)):
            ours_is_higher = bool(row.ours.speed and row.ours.speed.mean > lowered.mean)
            _label(axes, size, points, f"lowered {gain}", above=not ours_is_higher)
        _label(axes, size, points, text, above=ours_is_higher)

    axes.set_xscale("log", base=2)
    axes.set_xticks(list(rows), [str(size) for size in rows])
    axes.minorticks_off()
    axes.set_xlim(min(rows) / 1.5, max(rows) * 1.5)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.15)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.containers:
        axes.legend(loc="best", frameon=False)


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
