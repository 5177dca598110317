"""The chunked delta rule against float64."""

from dataclasses import replace

import numpy as np
import pytest
from chunked_harness import LAYER, ROWS, check, head_major, judge, run

from ggml_ssd.interop.arguments import Arguments
from ggml_ssd.interop.frameworks import numpy_dtype
from ggml_ssd.ops.delta_net import bounds
from ggml_ssd.ops.delta_net.hard_inputs import HARD_INPUTS, few_directions
from ggml_ssd.ops.delta_net.launch import Layer, delta_rule
from ggml_ssd.ops.delta_net.problems import Shape, draw, draw_mixer, unit_length
from ggml_ssd.ops.delta_net.reference import Outputs, reference
from ggml_ssd.precision.compare import nmse
from ggml_ssd.precision.roundings import worst_rounding

both_gates = pytest.mark.parametrize("kda", [False, True], ids=["head-gates", "channel-gates"])
both_engines = pytest.mark.parametrize("n_warp", [4, 2], ids=["widest", "mma.sync"])


@both_gates
@pytest.mark.parametrize("n_token", [1, 31, 32, 33, 170])
def test_lengths(target, n_token, kda):
    check(target, draw(Shape(1, 1, n_token, gates_channels=kda)))


@pytest.mark.parametrize("mapping", ["tiled", "grouped"])
@pytest.mark.parametrize("shape", [Shape(2, 6, 35), Shape(2, 8, 9), Shape(2, 4, 9, gates_channels=True)], ids=str)
def test_heads(target, shape, mapping):
    check(target, replace(draw(shape), mapping=mapping))


@both_gates
@both_engines
def test_strides_and_slots(target, kda, n_warp):
    problem = replace(draw(Shape(1, 2, 35, 4, kda), n_slot=4), ids=np.array([2, -1, 3, 2], np.int32), scale=0.3)
    check(target, problem, strides=head_major, n_warp=n_warp)


@pytest.mark.parametrize("n_token", [1, 3, 4, 5, 35, 200])
def test_snapshots(target, n_token):
    check(target, replace(draw(Shape(1, 1, n_token, 2)), n_snapshot=4))


@both_gates
@pytest.mark.parametrize(("n_token", "n_snapshot"), [(3, 3), (4, 3), (70, 1), (66, 4)])
@both_engines
def test_mixer(target, n_token, n_snapshot, kda, n_warp, measured):
    problem = draw_mixer(Shape(1, 2, n_token, 2, kda), n_slot=3)
    measured(check(target, replace(problem, ids=np.array([2, -1], np.int32), n_snapshot=n_snapshot), n_warp=n_warp))


def test_mixer_with_several_heads_and_strides(target):
    check(target, draw_mixer(Shape(2, 6, 40)), strides=head_major)


def test_narrow_blocks_of_any_width_give_the_same_bits(target):
    problem = draw_mixer(Shape(1, 1, 170))
    first, *others = (run(target, problem, n_warp=n_warp)[0] for n_warp in (1, 2, 2))
    judge(first, reference(problem))
    for other in others:
        assert all(map(np.array_equal, first, other))


@both_gates
def test_a_card_with_no_tma_and_99_kb(small_card, kda):
    problem = draw_mixer(Shape(1, 1, 130, gates_channels=kda))
    outputs, plan = run(small_card, problem, n_warp=4)
    assert "2 stages by cp.async" in plan
    judge(outputs, reference(problem))


@both_engines
def test_bf16(target, n_warp):
    problem = draw(Shape(1, 2, 70))
    problem = replace(problem, **{name: getattr(problem, name).astype(numpy_dtype("bfloat16")) for name in "qkv"})
    exact = reference(replace(problem, v=problem.v.astype(np.float32)))
    outputs, _ = run(target, problem, head_major, n_warp=n_warp)
    judge(outputs, exact, bounds.CHUNKED + worst_rounding("bfloat16"))
    assert nmse(outputs.states, exact.states) <= bounds.CHUNKED


@both_engines
@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_inputs(target, name, n_warp, measured):
    problem, bound, judged = HARD_INPUTS[name]()
    if target.emulated and problem.shape.n_token > 2048:
        pytest.skip("the emulator has one long input, in the test of segments")
    outputs, _ = run(target, problem, n_warp=n_warp)
    measured(judge(judged(outputs), judged(reference(problem)), bound))
    if not target.emulated:
        again, _ = run(target, problem, n_warp=n_warp)
        assert [each.tobytes() for each in again[:2]] == [each.tobytes() for each in outputs[:2]]


@pytest.mark.parametrize("split", [1, 31, 32, 33])
def test_a_state_is_carried_from_call_to_call(target, split):
    whole = draw(Shape(1, 1, 100), g=(-0.01, 0))
    head, tail = ({name: getattr(whole, name)[:, part] for name in ROWS} for part in (slice(split), slice(split, None)))
    first, _ = run(target, replace(whole, **head))
    second, _ = run(target, replace(whole, **tail, state=first.states[0]))
    judge(second._replace(out=np.concatenate((first.out, second.out), axis=1)), reference(whole))


def test_offsets_past_32_bits(target, monkeypatch):
    """Tokens lie 32 MiB apart, and the first state 4 GiB into its cache."""
    monkeypatch.setattr(Arguments, "check_overlaps", lambda self: None)  # the arrays share one span, but no byte
    problem, stride, slot = draw(Shape(1, 1, 130)), 1 << 25, 1 << 16
    memory = target.unwritten(130 * stride + (1 << 20))
    arrays = {name: target.upload(getattr(problem, name)) for name in ("g", "beta")}
    for index, name in enumerate(("q", "k", "v", "out")):
        arrays[name] = target.view(
            memory, problem.v.shape, np.dtype("f4"), (1 << 16) + 512 * index, (512, stride, 512, 4)
        )
        arrays[name][...] = target.upload(getattr(problem, name)) if name != "out" else np.nan
    state = target.view(memory, (slot + 1, *problem.state.shape[1:]), np.dtype("f4"), 0, problem.state.strides)
    state[slot] = target.upload(problem.state[0])
    out = arrays.pop("out")
    result = delta_rule(**arrays, out=out, state=state, ids=target.upload(np.int32([slot])))
    judge(Outputs(target.download(out), target.download(result.states)), reference(problem))


def test_no_error_builds_up_over_segments(target, measured):
    problem = replace(few_directions(Shape(1, 1, 70000)).problem, state=None, n_snapshot=2)
    outputs, plan = run(target, problem)
    assert "in 2 segments" in plan
    measured(judge(outputs, reference(problem)))


def test_caches_in_place_with_crossed_sequences(target, monkeypatch):
    """The C API allows it. Each sequence starts from the slot that the other writes."""
    monkeypatch.setattr(Arguments, "check_overlaps", lambda self: None)
    problem = replace(draw_mixer(Shape(1, 2, 40, 2)), ids=np.array([1, 0], np.int32))
    arrays = {name: target.upload(getattr(problem, name)) for name in (*ROWS, "state", "ids")}
    layer = Layer(*(target.upload(getattr(problem.mixer, name)) for name in LAYER))
    layer = layer._replace(next_history=layer.history)
    result = delta_rule(**arrays, states=arrays["state"][None], layer=layer, qk_epsilon=1e-6)
    judge(Outputs(*map(target.download, (result.out, result.states, result.history))), reference(problem))


@both_gates
@pytest.mark.parametrize("g", [-20, -0.05, "one-key"])
def test_the_inputs_of_test_backend_ops(target, g, kda, measured):
    """It judges the output and the state as one array, against 1e-7."""
    problem, rng = draw(Shape(2, 2, 129, gates_channels=kda)), np.random.default_rng(3)

    def uniform(name, low, high):
        return rng.uniform(low, high, getattr(problem, name).shape).astype(np.float32)

    values = {name: unit_length(uniform(name, -1, 1)) for name in "qk"}
    values |= {"v": uniform("v", -0.3, 5), "state": uniform("state", -1, 1)}
    if g == "one-key":
        values |= {"g": uniform("g", -1e-4, -1e-4), "beta": uniform("beta", 0.9, 0.9)}
        values["k"][:] = np.arange(128) == 0
    else:
        values["g"] = uniform("g", g, -1e-4)
    problem = replace(problem, **values)
    error = nmse(
        *(np.r_[each.out.ravel(), each.states.ravel()] for each in (run(target, problem)[0], reference(problem)))
    )
    measured(f"{error:.1e}")
    assert error <= 1e-7


@pytest.mark.parametrize("shape", [Shape(16, 32, 2048), Shape(16, 48, 1100, 2), Shape(32, 32, 2200, 1, True)], ids=str)
def test_full_size_mixers_repeat(gpu_target, shape, measured):
    problem = replace(draw_mixer(shape), n_snapshot=2)
    first, second = (run(gpu_target, problem)[0] for _ in range(2))
    measured(judge(first, reference(problem)))
    assert all(map(np.array_equal, first, second))
