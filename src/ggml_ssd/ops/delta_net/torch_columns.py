"""The columns that call a `chunk_gated_delta_rule`: ours, and flash-linear-attention's.

They run the rule alone on a row's shape, and get the same values: q, k and v in BF16, and g, beta and a first state in
F32. Each has the states in its own layout, and returns the last one.
"""

import argparse
import functools
import importlib
import importlib.util
from functools import partial
from typing import Any

import numpy as np

from ggml_ssd.bench import peer_kernels, replay
from ggml_ssd.errors import UserError
from ggml_ssd.interop.frameworks import Array, Torch
from ggml_ssd.ops.delta_net import bounds
from ggml_ssd.ops.delta_net.in_host import Mixing, hold_outputs
from ggml_ssd.ops.delta_net.problems import Problem, Shape, draw, parse_heads
from ggml_ssd.ops.delta_net.reference import reference
from ggml_ssd.precision.roundings import worst_rounding
from ggml_ssd.spec.benchmark import GPU, Column, Prepare, Prepared, needing
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Measured, hold_finite

_COMPILED_TOKENS = 128  # no kernel is specialised to a length


def _upload(problem: Problem, framework: Torch, v_first: bool) -> dict[str, Array]:
    state = problem.first_states()
    wide = {"g": problem.g[..., 0], "beta": problem.beta, "initial_state": state if v_first else state.swapaxes(2, 3)}
    tensors = {name: framework.upload(np.ascontiguousarray(array)) for name, array in wide.items()}
    return tensors | {name: framework.upload(getattr(problem, name)).bfloat16() for name in "qkv"}


def _prepare(function: Any, v_first: bool, bound: float, work: Mixing) -> Prepared:
    """The slow reference covers the last key head, whose value heads are the last ones, after the inputs' rounding."""
    framework, shape = work.place.torch, work.shape
    problem = draw(shape)
    tensors = _upload(problem, framework, v_first)
    n_byte = 2 * sum(each.size for each in (problem.q, problem.k, problem.v, problem.v))  # with the output
    sets = replay.copies(framework, tensors, work.place.count_sets(n_byte))
    call = partial(function, output_final_state=True, state_v_first=v_first)
    runnable, (out, state) = replay.replayed(framework, call, sets)
    hold_finite(out, state)

    heads = slice(-shape.n_head // shape.n_key_head, None)
    q, k, v = (framework.download(tensors[name]) for name in "qkv")
    v, g, beta = (each[:, :, heads] for each in (v, problem.g, problem.beta))
    exact = reference(Problem(q[:, :, -1:], k[:, :, -1:], v, g, beta, problem.first_states()[:, heads]))
    states = (state if v_first else state.swapaxes(2, 3))[None, :, heads]
    return runnable, Measured(hold_outputs(out[:, :, heads], states, exact, bound), bound, "the rule alone, in BF16")


def _ours(work: Mixing) -> Prepared:
    from ggml_ssd.ops.delta_net.fla import chunk_gated_delta_rule

    return _prepare(chunk_gated_delta_rule, True, bounds.CHUNKED + worst_rounding("bfloat16"), work)


@functools.cache
def _kernel() -> Any:
    if not importlib.util.find_spec("fla"):
        raise UserError("flash-linear-attention is not installed; it is the extra ggml-ssd[fla]")
    try:
        return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    except (ImportError, RuntimeError) as error:
        raise UserError(f"flash-linear-attention's Triton kernels do not load: {error}") from None


@functools.cache
def _tuners() -> list[Any]:
    """The kernels of the forward pass."""
    _kernel()
    return peer_kernels.find_tuners(r"fla\.ops\.(common|gated_delta_rule)\.\w+\.\w*_fwd_\w*kernel\w*")


def _run_once(shape: Shape) -> None:
    _kernel()(**_upload(draw(shape), Torch(0), v_first=False), output_final_state=True)


def _fla(work: Mixing) -> Prepared:
    """Triton would keep the first length's tuning for all lengths. Here each gets its own."""
    for tuner in _tuners():
        tuner.cache.clear()
    with peer_kernels.reporting_errors():
        return _prepare(_kernel(), False, bounds.PEER, work)


def _start_fla(place: Place, args: argparse.Namespace) -> Prepare:
    prepare = needing("torch", _fla)(place, args)
    calls = [partial(_run_once, Shape(*parse_heads(shape), _COMPILED_TOKENS)) for shape in args.shapes]
    peer_kernels.compile_ahead(_tuners, calls)
    return prepare


TORCH_COLUMNS = {
    "op": Column("chunk_gated_delta_rule: the rule alone, in BF16", needing("torch", _ours), GPU, usual_on=()),
    "fla": Column("the same by flash-linear-attention (the extra ggml-ssd[fla])", _start_fla, GPU, usual_on=()),
}
