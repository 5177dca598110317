"""A sweep that version 0.1.0 saved opens whole, and what is added to it reaches the chart and comparisons."""

import dataclasses
import json
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from ggml_ssd.sweep import chart, compare, measure, report, store
from ggml_ssd.sweep.results import Row, Series

RELEASED = Path(__file__).with_name("sweep-0.1.0.json")


def _holds(new, old):
    if isinstance(old, dict):
        return all(_holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(_holds, new, old))
    return new == old


def _with_sequences(speed):
    fresh = store.load(RELEASED)
    fresh.plan = dataclasses.replace(fresh.plan, sequences=(4,))
    sweep = measure.resume(store.load(RELEASED), fresh)
    sweep.parallel_rows[0].stock, sweep.parallel_rows[0].ours = Series([499, 501]), Series([speed - 1, speed + 1])
    return sweep


@pytest.fixture
def axes_of(monkeypatch):
    def draw(sweep):
        drawn = []
        monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
        chart.draw(sweep)
        return drawn[0].axes

    return draw


def test_saving_it_again_keeps_every_value(tmp_path):
    store.save(store.load(RELEASED), tmp_path)
    assert _holds(
        json.loads((tmp_path / "sweep.json").read_bytes()), json.loads(RELEASED.read_bytes()) | {"version": 2}
    )


def test_parallel_rows_leave_its_own_as_they_were(tmp_path):
    store.save(sweep := _with_sequences(505), tmp_path)
    assert store.load(tmp_path) == sweep
    new, old = json.loads((tmp_path / "sweep.json").read_bytes()), json.loads(RELEASED.read_bytes())
    assert _holds(new, old | {"version": 2})


def test_parallel_rows_are_compared():
    last = compare.records(_with_sequences(500), _with_sequences(750))[-1]
    assert (last["test"], last["sequences"], last["change_percent"]) == ("tg128 x4", 4, 50)


def test_the_chart_has_generation_beside_the_prompts(axes_of):
    _, generation = axes_of(_with_sequences(750))
    lines = {each.get_label(): each[0].get_xydata().round().tolist() for each in generation.containers}
    assert lines == {"stock": [[1, 231], [4, 500]], "ggml-ssd": [[1, 230], [4, 750]]}


@pytest.mark.parametrize(
    ("lowered", "labels"),
    [(150, {"top": "lowered +50.0%", "bottom": "+100.0%"}), (250, {"top": "+100.0%", "bottom": "lowered +150.0%"})],
)
def test_the_faster_points_label_is_the_upper_one(lowered, labels, axes_of):
    sweep = store.load(RELEASED)
    sweep.rows = [Row(32, *(Series([speed - 1, speed + 1]) for speed in (100, 200, lowered)))]
    assert {text.get_va(): text.get_text().replace("\n", " ") for text in axes_of(sweep)[0].texts} == labels


@pytest.mark.parametrize(("taken", "path"), [({"short_mixer": 27}, "recurrent"), ({"skinny": 9}, "stock")])
def test_the_short_mixer_counts_as_running_the_scans(taken, path):
    sweep = store.load(RELEASED)
    sweep.rows = [Row(32, Series([99, 101]), Series([199, 201], declined=["they are short"], taken=taken))]
    assert report.records(sweep)[0]["path"] == path
    text = report.table(sweep).markdown()
    assert ("declined the scans" in text, "took no scan" in text) == (path == "stock",) * 2
