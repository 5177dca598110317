"""A sweep.json with a wrong value is refused by name, or else every report can be made from it."""

import copy
import json
import math
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.sweep import compare, measure, report, store
from ggml_ssd.sweep.table import to_csv

RELEASED = Path(__file__).with_name("sweep-0.1.0.json")
NOT_FINITE = [math.nan, math.inf, -math.inf]
OTHERS = [None, True, 0, -1, 1.5, 1e308, 1e-320, 10**400, "", "text", "\ud800", [], [1], [[]], {}, {"a": math.nan}]


@pytest.fixture(params=[1, 2], ids="version {}".format)
def document(request):
    """A real sweep, with one row of each kind, and without the keys that are not read."""
    data = json.loads(RELEASED.read_bytes() if request.param == 1 else json.dumps(store.to_json(store.load(RELEASED))))
    data["plan"]["ubatches"], data["rows"] = [32], [data["rows"][0], data["rows"][-1]]
    data["parallel_rows"] = [copy.deepcopy(data["rows"][1]) | {"n_seq": 4}]
    unread = ("complete", "summary", "parallel_summary", "advice")
    return {key: value for key, value in data.items() if key not in unread}


def _places(value, place=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*place, key)
        yield from _places(value[key], (*place, key))


def _save(document, place, value, folder):
    changed = copy.deepcopy(document)
    reduce(getitem, place[:-1], changed)[place[-1]] = value
    (folder / "sweep.json").write_text(json.dumps(changed))


def test_nan_and_infinity_are_refused_anywhere(document, tmp_path):
    for place in _places(document):
        for value in NOT_FINITE:
            _save(document, place, value, tmp_path)
            with pytest.raises(UserError, match=r"sweep\.json is"):
                store.load(tmp_path)


def test_any_other_value_is_refused_or_can_be_reported(document, tmp_path):
    sound = store.load(RELEASED)
    for place in _places(document):
        for value in OTHERS:
            _save(document, place, value, tmp_path)
            try:
                sweep = store.load(tmp_path)
                changes = compare.records(sound, sweep)
            except UserError:
                continue
            texts = [report.table(sweep).markdown(), compare.table(sound, sweep).terminal(), to_csv(changes)]
            texts.append(json.dumps([changes, store.to_json(measure.resume(sweep, sound))], allow_nan=False))
            assert all(text.encode() for text in texts), (place, value)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (("environment", "threads"), math.nan, "environment.threads holds NaN"),
        (("plan", "rounds"), math.inf, "plan.rounds holds Infinity"),
        (("parallel_rows", 0, "n_seq"), 0, "parallel_rows[0].n_seq holds 0"),
        (("rows", 1, "ours", "paths"), "fused", 'rows[1].ours.paths holds "fused", not a list of strings'),
    ],
)
def test_the_error_names_the_place(place, value, cause, document, cli):
    _save(document, place, value, cli.folder)
    assert cause in cli.error("sweep", "--show", ".", "--json")


def test_json_that_is_nested_too_deeply(cli):
    (cli.folder / "sweep.json").write_text("[" * 100_000)
    assert "not valid JSON" in cli.error("sweep", "--show", ".")
