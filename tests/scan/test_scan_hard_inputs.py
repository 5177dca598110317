"""Inputs that break chunked scans. Each stands for a kind of fault that some implementation has had."""

from dataclasses import replace

import numpy as np
import pytest
from scan_harness import Call, exact, usual

from ggml_ssd.ops import Shape
from ggml_ssd.ops.mamba2.hard_inputs import HARD_INPUTS
from ggml_ssd.ops.mamba2.problems import MODELS, ROW_INPUTS, Ranges, draw
from ggml_ssd.ops.mamba2.reference import Outputs


@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_input(runner, name):
    problem, judged = HARD_INPUTS[name]()
    with np.errstate(invalid="ignore"):
        pair = runner.run(problem), exact(problem)  # the harness puts NaN after the last token
    runner.compare(*map(judged, pair))
    if np.isfinite(problem.x).all() and judged(pair[1]).y.size < problem.x.size:
        runner.compare(*pair)


@pytest.mark.parametrize("where", ["1", "chunk-1", "chunk", "chunk+1"])
def test_split_and_carried(runner, where):
    at = {"1": 1, "chunk-1": runner.chunk - 1, "chunk": runner.chunk, "chunk+1": runner.chunk + 1}[where]
    whole = draw(usual(300), Ranges(A=(-0.01, -0.01)))

    def piece(tokens, state):
        return runner.run(replace(whole, state=state, **{name: getattr(whole, name)[:, tokens] for name in ROW_INPUTS}))

    first = piece(slice(at), whole.state)
    second = piece(slice(at, None), first.state[0])
    runner.compare(Outputs(np.concatenate([first.y, second.y], axis=1), second.state), exact(whole))


def test_first_state_of_a_lone_sequence(runner):
    problem = HARD_INPUTS["first-state-alone"]().problem
    decay = np.exp(-0.01 * np.arange(1, 513))
    y = np.broadcast_to(128 * decay[:, None, None], problem.x.shape)
    runner.compare(runner.run(problem), Outputs(y, np.full((1, *problem.state.shape), decay[-1])))


def test_heads_read_their_own_group(runner):
    y, state = runner.run(HARD_INPUTS["silent-group"]().problem)
    assert not y[:, :, :2].any()
    assert not state[:, :, :2].any()


@pytest.mark.parametrize("n_token", [1, 2])
def test_short_piece_after_a_long_one(runner, n_token):
    states = runner.run(draw(usual(300, n_seq=2))).state[0]
    runner.check(replace(draw(usual(n_token), seed=1, ids=[1]), state=states))


def test_nan_reaches_the_outputs_of_its_own_sequence(runner):
    assert np.isnan(runner.run(HARD_INPUTS["nan-in-one-sequence"]().problem).y[70:170]).all()


def allocate_or_skip(runner, n_byte):
    try:
        return runner.memory.allocate(n_byte)  # on the CPU, only the pages that are touched take memory
    except MemoryError:
        pytest.skip(f"no room for {n_byte} bytes")


@pytest.mark.parametrize(("dtype", "stride"), [("float32", 16 << 20), ("float16", 32 << 20)])
def test_token_offsets_past_32_bits(runner, dtype, stride):
    """The first case passes 2^31 in bytes, the second in elements."""
    memory, n_token, problem = runner.memory, 130, draw(usual(130))
    problem = replace(problem, **{name: getattr(problem, name).astype(dtype) for name in ROW_INPUTS})
    inputs, output = allocate_or_skip(runner, n_token * stride), allocate_or_skip(runner, n_token * stride)

    def spread(buffer, offset, values):
        for token in range(n_token):
            memory.write(buffer, offset + token * stride, values[0, token])
        return memory.view(buffer, offset, values.shape, values.dtype, (n_token * stride, stride, *values.strides[2:]))

    views = {name: spread(inputs, 4096 * index, getattr(problem, name)) for index, name in enumerate(ROW_INPUTS)}
    call = Call(runner, problem).launch(**views, out=spread(output, 0, np.full_like(problem.x, np.nan)))
    rows = [memory.read(output[token * stride :][: problem.x[0, 0].nbytes]) for token in range(n_token)]
    y = np.stack(rows).view(dtype).reshape(problem.x.shape)
    runner.compare(Outputs(y, call.results().state), exact(problem), y_stored_as=dtype)


def test_state_offsets_past_32_bits(runner):
    problem, slot, heads = draw(Shape(*MODELS["nano-9b"], n_token=70), ids=[0]), 410, slice(None, None, 127)
    slots = allocate_or_skip(runner, (slot + 1) * problem.state.nbytes)
    runner.memory.write(slots, slot * problem.state.nbytes, problem.state)
    state = runner.memory.view(slots, 0, (slot + 1, *problem.shape.state_axes), np.float32)
    y, final = Call(runner, replace(problem, ids=np.int32([slot]))).launch(state=state).results()
    runner.compare(Outputs(y[:, :, heads], final[:, :, heads]), exact(problem.heads(heads)))
