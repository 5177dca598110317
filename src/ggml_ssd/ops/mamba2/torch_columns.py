"""The columns that call a `mamba_chunk_scan_combined`: ours, and mamba_ssm's at the quickest of some chunk sizes.

Each has a first and a final state. A gated one adds dt_bias, D and z to the scan, as a BF16 layer does.
"""

import argparse
import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ggml_ssd.bench import peer_kernels, replay, timing
from ggml_ssd.errors import UserError
from ggml_ssd.interop.frameworks import Array, Torch
from ggml_ssd.ops.mamba2.bounds import PEER_SCAN, gated_bound
from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.ops.mamba2.problems import ROW_INPUTS, Problem, draw, parse_sizes
from ggml_ssd.ops.mamba2.reference import Outputs, reference
from ggml_ssd.ops.mamba2.workload import Scan
from ggml_ssd.spec.benchmark import GPU, Column, Option, Prepare, Prepared, needing
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Arrays, Measured

_GATED = "gated"  # in place of the type of x, B and C
_ALWAYS: dict[str, Any] = {"dt_softplus": True, "return_final_states": True}

# Triton tunes a kernel on its first call and keeps the result for every length, so that call has a usual length.
_TUNING_TOKENS = 2048


def _upload(problem: Problem, form: str, framework: Torch) -> dict[str, Array]:
    """The tensors under mamba_ssm's names. A problem always gets the same ones."""
    narrow = {name: getattr(problem, name) for name in ROW_INPUTS}
    wide = {"A": problem.A, "initial_states": problem.first_state(0)[None]}
    if form == _GATED:
        rng = np.random.default_rng(1)
        narrow["D"], narrow["dt_bias"] = rng.uniform(0.5, 1.5, (2, problem.shape.n_head)).astype(np.float32)
        narrow["z"] = rng.standard_normal(problem.x.shape, np.float32)
    else:
        wide["dt"] = narrow.pop("dt")
    tensors = {name: framework.upload(array) for name, array in (narrow | wide).items()}
    dtype = getattr(framework.module, "bfloat16" if form == _GATED else form)
    return tensors | {name: tensors[name].to(dtype) for name in narrow}


def _error(work: Scan, form: str, outputs: Arrays, bound: float) -> float:
    """A gated scan is held to the values as they are after rounding."""
    actual, cpu, heads = Outputs(outputs[0], outputs[1][None]), Torch(), slice(None, None, work.head_step)
    if form != _GATED:
        return work.error(actual, bound)
    given = {name: cpu.download(tensor) for name, tensor in _upload(work.problem, form, cpu).items()}
    dt = given["dt"].astype(np.float64) + given["dt_bias"]
    rounded = replace(work.problem, x=given["x"], dt=dt, B=given["B"], C=given["C"]).heads(heads)
    y, state = reference(rounded)
    D, z = given["D"][heads, None].astype(np.float64), given["z"][:, :, heads].astype(np.float64)
    return work.error_from(Outputs((y + D * rounded.x) * z / (1 + np.exp(-z)), state), actual, bound)


def _sets(work: Scan, form: str) -> list[replay.Arguments]:
    return replay.copies(work.place.torch, _upload(work.problem, form, work.place.torch), work.n_call())


def _adapter(is_compiled: bool, work: Scan) -> Prepared:
    from ggml_ssd.ops.mamba2 import combined

    framework, function = work.place.torch, combined.mamba_chunk_scan_combined
    if is_compiled:
        framework.module.compiler.reset()  # one function may be compiled for only a few shapes
        function = framework.module.compile(function, fullgraph=True, dynamic=False)
    runnable, outputs = replay.replayed(framework, partial(function, chunk_size=128, **_ALWAYS), _sets(work, _GATED))
    bound = gated_bound("cpu" if work.place.device == "cpu" else "fused", "bfloat16")
    return runnable, Measured(_error(work, _GATED, outputs, bound), bound, "torch.compile" if is_compiled else "eager")


@functools.cache
def _kernel() -> Any:
    """The package's __init__ needs its CUDA extension, which the Triton kernels do not, so it is left unrun."""
    if "mamba_ssm" not in sys.modules:
        if not (spec := importlib.util.find_spec("mamba_ssm")):
            raise UserError("mamba_ssm is not installed; it is the extra ggml-ssd[triton]")
        sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    except (ImportError, RuntimeError) as error:
        raise UserError(f"mamba_ssm's Triton kernels do not load: {error}") from None


@functools.cache
def _tuners() -> list[Any]:
    """The kernels of the forward pass."""
    _kernel()
    return peer_kernels.find_tuners(r"mamba_ssm\.ops\.triton\.ssd_.*_fwd_kernel")


@functools.cache
def _tune(shape: Shape, form: str, chunk: int) -> None:
    _kernel()(**_upload(draw(shape), form, Torch(0)), chunk_size=chunk, **_ALWAYS)


def _triton(form: str, chunks: Sequence[int], work: Scan) -> Prepared:
    sets, captured = _sets(work, form), {}
    with peer_kernels.reporting_errors():
        for chunk in chunks:
            _tune(replace(work.problem.shape, n_token=_TUNING_TOKENS), form, chunk)
            call = partial(_kernel(), chunk_size=chunk, **_ALWAYS)
            captured[f"chunk {chunk}"] = replay.replayed(work.place.torch, call, sets)
    samples = timing.sample({name: runnable for name, (runnable, _) in captured.items()}, 3)
    best = min(samples, key=lambda name: min(samples[name]))
    runnable, outputs = captured[best]
    return runnable, Measured(_error(work, form, outputs, PEER_SCAN), PEER_SCAN, best)


def _start_triton(form: str, place: Place, args: argparse.Namespace) -> Prepare:
    _tuners()
    prepare = needing("torch", partial(_triton, form, args.triton_chunks))(place, args)
    shapes = [Shape(*parse_sizes(shape), _TUNING_TOKENS) for shape in args.shapes]
    calls = [partial(_tune, shape, form, chunk) for shape in shapes for chunk in args.triton_chunks]
    peer_kernels.compile_ahead(_tuners, calls)
    return prepare


_TRITON_HELP = "mamba_ssm's kernels (the extra ggml-ssd[triton]), compiled and tuned first"
TORCH_COLUMNS = {
    "adapter": Column("mamba_chunk_scan_combined, in BF16", needing("torch", partial(_adapter, False)), usual_on=()),
    "adapter-compiled": Column("the same under torch.compile", needing("torch", partial(_adapter, True)), usual_on=()),
    "triton-f32": Column(_TRITON_HELP, partial(_start_triton, "float32"), GPU),
    "triton-bf16": Column(_TRITON_HELP, partial(_start_triton, "bfloat16"), GPU),
    "triton-gated": Column("the same with D and z in BF16", partial(_start_triton, _GATED), GPU, usual_on=()),
}
TRITON_CHUNKS = Option(
    "--triton-chunks",
    "Triton's chunk sizes, of which the quickest is reported",
    (128, 256),
    {"nargs": "+", "type": int, "choices": [64, 128, 256, 512], "metavar": "N"},
)
