"""tools/time-presets. The verdicts are tested on scripted times: no test judges a real one."""

import contextlib
import itertools
import json
import runpy
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from emulated import emulated_library_path
from host_process import EMULATED
from small_models import MINIMAX, OTHER_SPECS, SPECS, write_small_model

from ggml_ssd import library
from ggml_ssd.hosts.host import ToolError
from ggml_ssd.hosts.programs import compile_program
from ssd_gguf.synth.presets import PRESETS

TOOLS = Path(__file__).parents[2] / "tools"
STOCK, OURS, OTHER = range(3)


@pytest.fixture
def tool():
    return runpy.run_path(str(TOOLS / "time-presets"))["main"].__globals__


@pytest.fixture
def other(tmp_path):
    return shutil.copy(library.library_path(), tmp_path / "other.so")


@pytest.fixture
def run(tool, host, other, tmp_path, capsys):
    """Gives the exit status, the table and the saved cells."""

    def run(*arguments):
        (models := tmp_path / "models").mkdir(exist_ok=True)
        flags = ("-o", tmp_path / "times.json", "--folder", models, "--against", other, "--host", host.bin_dir)
        status = tool["main"](list(map(str, (*arguments, *flags))))
        assert not any(models.iterdir())
        return status, capsys.readouterr().out, json.loads((tmp_path / "times.json").read_text())["presets"]

    return run


def test_two_builds_with_waypoints_do_not_hook_each_other(run, other, monkeypatch):
    """Each hooks the host's buffer type again in each context, which would make a cycle."""
    monkeypatch.setenv("GGML_SSD_LIBRARY", str(emulated_library_path()))
    shutil.copy(library.library_path(), other)
    rules = {"GGML_SSD_SHORT_MIXER": "on", "GGML_SSD_SKINNY": "off", "GGML_SSD_DECODE_ATTENTION": "off"}
    for name, value in (EMULATED.settings | rules).items():
        monkeypatch.setenv(name, value)
    cells = run("tiny", "--cells", "tg", "pp2")[2]["tiny"]
    assert [cells[name]["took"] for name in ("tg", "pp2")] == [["short_mixer"]] * 2


@pytest.fixture
def script(tool):
    """Takes a step's milliseconds as a function of the side, its tokens, and how many contexts that side has had.

    It returns the list that the commands are added to.
    """

    def script(milliseconds):
        commands, n_opened = [], Counter()

        def ask(word, side=None, *numbers):
            commands.append((word, side, *numbers))
            n_opened[side] += word == "open"
            if word == "run":
                return [milliseconds(side, size, n_opened[side]) / 1000 for size in numbers[2:]]
            return {"device": "a card", "stats": {"taken": {"scan": len(commands)}}}.get(word)

        tool["driving"] = lambda *_: contextlib.nullcontext(ask)
        tool["compile_program"] = lambda *_: None
        return commands

    return script


@pytest.mark.parametrize(
    ("times", "status", "n_attempt", "shown"),
    [
        ((4, 2, 2), 0, 1, ["2.00", "1.00"]),
        ((4, 4.02, 4.02), 0, 1, ["1.00", "1.00"]),
        ((4, 4.12, 4.12), 1, 3, ["0.97!", "1.00"]),
        ((4, 2.03, 2), 0, 1, ["1.97", "0.99"]),
        ((4, 2.06, 2), 1, 3, ["1.94", "0.97!"]),
    ],
)
def test_a_loss_to_stock_or_of_2_percent_to_the_other_build_fails(times, status, n_attempt, shown, run, script):
    script(lambda side, *_: times[side])
    actual, table, saved = run("tiny", "--cells", "x4")
    assert (actual, saved["tiny"]["x4"]["n_attempt"]) == (status, n_attempt)
    assert [line.split()[-1] for line in table.splitlines() if "/" in line] == ["1000", *shown]
    assert ("Lost: tiny (x4)" in table) == bool(status)


def test_only_a_cell_that_seems_to_lose_is_timed_again(run, script):
    script(lambda side, size, n_opened: 4 if side != OURS else 4.4 if (size, n_opened) == (2, 1) else 3.5)
    status, _, saved = run("tiny", "--cells", "pp2", "pp3")
    assert (status, {name: cell["n_attempt"] for name, cell in saved["tiny"].items()}) == (0, {"pp2": 2, "pp3": 1})


def test_a_loss_within_the_noise_passes(run, script):
    ours = itertools.cycle([30, 56])
    script(lambda side, *_: next(ours) if side == OURS else 36)
    status, table, _ = run("tiny", "--cells", "pp2")
    assert (status, table.count("?\n"), "Lost" in table) == (0, 2, False)


def test_one_stall_of_stock_hides_no_loss(run, script):
    stock = itertools.chain([40] * 5, [400], itertools.repeat(40))
    script(lambda side, *_: next(stock) if side == STOCK else 42)
    assert run("tiny", "--cells", "pp2")[0] == 1


def test_the_depth_is_filled_once_by_ours_and_only_with_attention(run, script, monkeypatch):
    monkeypatch.setitem(PRESETS, "mamba-370m", replace(PRESETS["tiny"], spec=OTHER_SPECS["mamba"], title="mamba"))
    commands = script(lambda side, *_: 5 if side == OURS else 4)
    _, _, saved = run("tiny", "mamba-370m", "--cells", "tg", "tg-deep", "--depth", 5000)
    assert {preset: list(cells) for preset, cells in saved.items()} == {"tiny": ["tg", "tg-deep"], "mamba-370m": ["tg"]}
    assert [command for command in commands if 2048 in command[2:] and command[0] == "run"] == [
        ("run", OURS, 0, 3, 2048, 2048, 904)
    ]
    assert Counter(side for word, side, *_ in commands if word == "restore") == {STOCK: 3, OURS: 3, OTHER: 3}


def test_a_run_that_breaks_off_fails_and_is_resumed(run, script):
    def breaking(side, size, _):
        if size == 3:
            raise ToolError("time_steps", 1, "failed to decode")
        return 4

    script(breaking)
    status, table, first = run("tiny", "--cells", "pp2", "pp3")
    assert (status, "Not timed: tiny (pp3)" in table) == (1, True)
    commands = script(lambda *_: 5)
    status, _, second = run("tiny", "--cells", "pp2", "pp3")
    assert (status, second["tiny"]["pp2"]) == (0, first["tiny"]["pp2"])
    assert {command[-1] for command in commands if command[0] == "run"} == {3}


@pytest.mark.parametrize("change", ["library", "depth", "file"])
def test_a_file_from_anything_else_is_left_alone(change, run, tool, script, other, tmp_path, capsys):
    script(lambda *_: 4)
    run("tiny", "--cells", "tg")
    if change != "depth":
        (other if change == "library" else tmp_path / "times.json").write_text("[1]")
    before = (tmp_path / "times.json").read_text()
    flags = ("-o", tmp_path / "times.json", "--against", other, *(("--depth", 9) if change == "depth" else ()))
    assert tool["main"](["tiny", "--cells", "pp2", *map(str, flags)]) == 1
    assert "name another file" in capsys.readouterr().err
    assert (tmp_path / "times.json").read_text() == before


@pytest.mark.parametrize("name", ["qwen35moe", "kimi-linear", "gpt-oss", "minimax"])
def test_the_host_runs_each_kind_of_cell(name, run, tool, monkeypatch):
    monkeypatch.setitem(PRESETS, "tiny", replace(PRESETS["tiny"], spec=OTHER_SPECS.get(name, MINIMAX)))
    tool.update(MOST_ATTEMPTS=1, MOST_ROUNDS=2, MOST_STEPS=1)
    cells = ["tg", "pp3", "x4", "pp4-new", "3/4-deep"]
    _, table, saved = run("tiny", "--cells", *cells, "--depth", 70)
    assert list(saved["tiny"]) == cells, table
    for cell in saved["tiny"].values():
        assert [len(samples) for samples in cell["samples"].values() if min(samples) > 0] == [2, 2, 2]


def test_each_side_runs_on_its_own_library_alone(tool, host, other, tmp_path):
    model = write_small_model(SPECS["mamba2"], tmp_path / "model.gguf")
    program = compile_program(host, TOOLS / "time_steps.c", tmp_path)
    with tool["driving"](host, program, model.path, [library.library_path(), other]) as ask:
        for side in OTHER, STOCK, OURS:
            ask("open", side, 256, 1, 256, 0, 0)
        scans = []
        for side in STOCK, OURS, OTHER:
            ask("run", side, 1, 1, 256)
            scans.append([ask("stats", each)["taken"].get("scan", 0) for each in (OURS, OTHER)])
        assert scans == [[0, 0], [model.n_mixer, 0], [model.n_mixer] * 2]
        with pytest.raises(ToolError, match="failed to decode"):
            ask("run", OURS, 0, 1, 0)
