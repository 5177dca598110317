"""tools/fit-attention, on timings made from a known model."""

import json
import math
import subprocess
import sys
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.ops import AttentionCosts, AttentionShape, Device, plan_attention
from ggml_ssd.ops.attention.fit import fit_costs, judge
from ggml_ssd.ops.attention.splits import (
    ShapeTimes,
    SplitTimer,
    Timings,
    choose_shapes,
    planned_splits,
    tried_splits,
)

TOOL = Path(__file__).parents[2] / "tools/fit-attention"
H100 = Device(90, 132, 227 * 1024)
TRUTH = AttentionCosts(block=3, combine_wave=0.02, combine_floor=0.05, any_split=True)


def modelled(noise=0.0, count=45):
    """Each shape has a unit of time of its own."""
    rng, shapes = np.random.default_rng(0), []
    for shape, held_out in choose_shapes(count):
        unit = rng.uniform(0.5, 3)
        us = {
            split: unit * plan_attention(shape, H100, n_split=split, costs=TRUTH).cost * math.exp(rng.normal(0, noise))
            for split in tried_splits(shape, H100)
        }
        shapes.append(ShapeTimes(shape, held_out, us))
    return shapes


def run_tool(*arguments):
    return subprocess.run([sys.executable, TOOL, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def test_the_tool_recovers_a_models_constants(tmp_path):
    Timings("a card", H100, modelled()).save(tmp_path / "timings.json")
    done = run_tool("--refit", tmp_path / "timings.json", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert tuple(result["costs"].values()) == pytest.approx(astuple(TRUTH), rel=0.02)
    assert [each["fitted"]["planned_regret"] for each in result["held_out"]] == [0] * 15


def test_noisy_timings_give_nearly_the_models_choices():
    costs = fit_costs(modelled(noise=0.02), H100)
    assert max(judge(times, H100, costs).planned_regret for times in modelled() if times.held_out) < 0.05


def test_held_out_shapes_do_not_sway_the_fit():
    shapes = modelled(count=9)
    swayed = [
        replace(times, us={split: float(split) for split in times.us}) if times.held_out else times for times in shapes
    ]
    assert fit_costs(swayed, H100) == fit_costs(shapes, H100)


def test_regret_is_against_the_best_tried_and_the_best_planned():
    times = ShapeTimes(AttentionShape(4, 1, 192), True, {1: 12.0, 2: 10.0, 3: 11.0, 4: 8.0, 6: 13.0})
    assert astuple(judge(times, H100, AttentionCosts(0, 9, 9))) == (1, 4, 0.5, pytest.approx(0.2))
    with pytest.raises(UserError, match="lack split 3"):
        judge(replace(times, us={1: 1.0, 2: 1.0}), H100, TRUTH)


def test_every_way_to_share_the_keys_is_tried_up_to_two_waves():
    assert tried_splits(AttentionShape(32, 8, 1 << 17), H100) == list(range(1, 34))
    assert tried_splits(AttentionShape(32, 8, 1 << 17, n_seq=16), H100) == list(range(1, 13))
    assert tried_splits(AttentionShape(4, 1, 256), H100) == [1, 2, 3, 4, 6, 8]  # 5 and 7 would leave a block idle


@pytest.mark.parametrize("n_sm", [8, 128, 132])
def test_the_planned_splits_are_the_planners(n_sm):
    device = replace(H100, n_processor=n_sm)
    for shape, _ in choose_shapes(100):
        assert plan_attention(shape, device, costs=TRUTH).n_split in planned_splits(shape, device)


@pytest.mark.parametrize("n_key", [64, 192, 1024, 4096])
def test_the_largest_planned_split_is_the_planners_limit(n_key):
    shape, free = AttentionShape(4, 1, n_key), AttentionCosts(0, 0, 0, any_split=True)
    assert plan_attention(shape, H100, costs=free).n_split == planned_splits(shape, H100)[-1]


def test_the_table(tmp_path):
    Timings("a card", H100, modelled(count=6)).save(tmp_path / "timings.json")
    done = run_tool("--refit", tmp_path / "timings.json")
    assert "Fitted on 4 shapes on a card: block " in done.stdout, done.stderr
    assert done.stdout.count(" heads, ") == 2
    assert "With the library's, on all 6 shapes: mean " in done.stdout


def test_other_lengths_of_cache(tmp_path):
    assert {shape.n_key for shape, _ in choose_shapes(20, [100, 777])} == {100, 777}
    done = run_tool(tmp_path / "timings.json", "--keys", 1 << 20)
    assert (done.returncode, "--keys: too few" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ("[", "no timings"), ('{"format": 1}', "format")])
def test_a_bad_file(tmp_path, text, cause):
    if text:
        (tmp_path / "file").write_text(text)
    done = run_tool("--refit", tmp_path / "file")
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_timing_replaces_no_file_of_another_kind(tmp_path):
    (path := tmp_path / "config.json").write_text('{"format": 1}')
    done = run_tool(path)
    assert (done.returncode, "name another file" in done.stderr, path.read_text()) == (1, True, '{"format": 1}')


def test_each_split_is_run_and_timed(emulated_target):
    shape = AttentionShape(4, 1, 128)
    times = SplitTimer(emulated_target.framework, [shape], calls=(2, 2)).time(shape, 1)
    assert list(times) == [1, 2, 3, 4]
    assert min(times.values()) > 0


@pytest.mark.gpu
def test_the_tool_times_a_gpu(tmp_path):
    done = run_tool(tmp_path / "timings.json", "--shapes", 3, "--keys", 1500, "--samples", 1)
    assert done.returncode == 0, done.stderr
    timings = Timings.load(tmp_path / "timings.json")
    assert [list(times.us) for times in timings.shapes] == [
        tried_splits(shape, timings.device) for shape, _ in choose_shapes(3, [1500])
    ]
