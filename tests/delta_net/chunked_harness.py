"""Runs the chunked delta rule amid NaN, and judges it against float64."""

import numpy as np

from ggml_ssd.ops.delta_net import bounds
from ggml_ssd.ops.delta_net.launch import Layer, delta_rule
from ggml_ssd.ops.delta_net.problems import HEAD_DIM
from ggml_ssd.ops.delta_net.reference import Outputs, reference
from ggml_ssd.precision.compare import mismatch, nmse

ROWS = ("q", "k", "v", "g", "beta")
LAYER = ("conv_weights", "history", "A", "dt_bias", "norm_weights", "z")


def head_major(shape):
    """Strides with the heads outside the tokens, and a gap after each head, token and sequence."""
    of_token = (shape[3] if len(shape) == 4 else 1) + 8
    of_head = shape[1] * of_token + 16
    return [shape[2] * of_head + 24, of_token, of_head, 1][: len(shape)]


def run(target, problem, strides=lambda shape: None, **options):
    """Returns the outputs and the plan. No input may change, and no byte around an output."""
    shape, mixer = problem.shape, problem.mixer
    inputs = {name: target.place(rows := getattr(problem, name), strides(rows.shape)) for name in ROWS}
    inputs |= {name: target.place(each) for name in ("state", "ids") if (each := getattr(problem, name)) is not None}
    out = target.poisoned(problem.v.shape, problem.v.dtype.name, strides(problem.v.shape))
    states = target.poisoned((problem.n_snapshot, shape.n_seq, shape.n_head, HEAD_DIM, HEAD_DIM), "float32")
    options |= {name: each.array for name, each in inputs.items()}
    if mixer:
        history = target.poisoned((shape.n_seq, shape.n_channel, 3), "float32")
        inputs |= {name: target.place(getattr(mixer, name)) for name in LAYER}
        layer = Layer(*(inputs[name].array for name in LAYER), mixer.epsilon, mixer.gate_is_sigmoid, history.array)
        options |= {"layer": layer, "qk_epsilon": mixer.epsilon}
    options |= {name: getattr(problem, name) for name in ("n_snapshot", "mapping", "scale")}
    result = delta_rule(out=out.array, states=states.array, **options)
    target.synchronize()
    for each in inputs.values():
        each.assert_unchanged()
    snapshots = states.read()
    assert np.isnan(snapshots[shape.n_token :]).all(), "a snapshot from before the first token was written"
    outputs = Outputs(out.read().astype(np.float32), snapshots[: shape.n_token], history.read() if mixer else None)
    return outputs, result.plan


def judge(actual, exact, bound=bounds.CHUNKED):
    """Returns the errors in words."""
    faults = [mismatch("out", actual.out, exact.out, bound, ("seq", "token", "head", "channel"))]
    for i, (state, wanted) in enumerate(zip(actual.states, exact.states, strict=True)):
        faults.append(mismatch(f"snapshot {i}", state, wanted, bound, ("seq", "head", "value", "key")))
    assert not any(faults), "\n".join(filter(None, faults))
    assert exact.history is None or np.array_equal(actual.history, exact.history)
    return f"out {nmse(actual.out, exact.out):.1e}, state {nmse(actual.states, exact.states):.1e}"


def check(target, problem, **options):
    return judge(run(target, problem, **options)[0], reference(problem))
