"""Runs a problem on one path, with every array set in NaN, and compares the outputs with float64.

Memory is laid out on the CPU and copied as bytes, so CuPy compiles no kernel and only the library's kernels run.
"""

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

from ggml_ssd.ops import Device, Shape, plan, scan
from ggml_ssd.ops.mamba2.bounds import bound
from ggml_ssd.ops.mamba2.problems import ROW_INPUTS
from ggml_ssd.ops.mamba2.reference import STATE_AXES, Y_AXES, Outputs, reference
from ggml_ssd.precision.compare import mismatch

CHUNKS = {"cpu": 32, "fused": 64, "gemm": 128}
FUSED_D_STATES = (64, 96, 128, 256)
POISON = 0xFF  # NaN in every float type
GUARD_BYTES = 4096


def usual(n_token=512, **sizes):
    return replace(Shape(n_head=8, head_dim=80, n_group=2, d_state=128, n_token=n_token), **sizes)


def small(n_token, **sizes):
    return replace(Shape(n_head=4, head_dim=48, n_group=2, d_state=64, n_token=n_token), **sizes)


def full(n_token, **sizes):
    return usual(n_token, **{"n_head": 128, "n_group": 4} | sizes)


def dtype_named(name):
    return pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.dtype(name)


def fail(message):
    pytest.fail(message, pytrace=False)


class CpuMemory:
    def allocate(self, n_byte):
        return np.empty(n_byte, np.uint8)

    def write(self, buffer, offset, values):
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        self._copy(buffer[offset : offset + data.size], data)

    def _copy(self, target, data):
        target[:] = data

    def read(self, buffer):
        return buffer.copy()

    def view(self, buffer, offset, shape, dtype, strides=None):
        return np.ndarray(shape, dtype, buffer, offset, strides)


class CudaMemory(CpuMemory):
    def __init__(self):
        import cupy

        self.cupy = cupy

    def allocate(self, n_byte):
        return self.cupy.empty(n_byte, np.uint8)

    def _copy(self, target, data):
        target.set(data)

    def read(self, buffer):
        return buffer.get()

    def view(self, buffer, offset, shape, dtype, strides=None):
        return self.cupy.ndarray(shape, dtype, memptr=buffer.data + offset, strides=strides)


@dataclass(frozen=True)
class Placement:
    """How an array lies in its buffer, in elements."""

    offset: int = 0
    token_gap: int = 0
    seq_gap: int = 0
    token_major: bool = False  # the sequences are interleaved

    def strides(self, shape, n_token_axes):
        dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if n_token_axes == 0:
            return dense
        row = dense[n_token_axes - 1] + self.token_gap
        if n_token_axes == 1:
            return [row, *dense[1:]]
        if self.token_major:
            return [row, row * shape[0], *dense[2:]]
        return [row * shape[1] + self.seq_gap, row, *dense[2:]]


class Guarded:
    """An array inside a poisoned buffer. After a row tensor comes room for a whole chunk of stray rows."""

    def __init__(self, memory, shape, dtype, placement, n_token_axes=0, values=None, fill=POISON):
        itemsize = np.dtype(dtype).itemsize
        strides = tuple(stride * itemsize for stride in placement.strides(shape, n_token_axes))
        offset = GUARD_BYTES + placement.offset * itemsize
        span = itemsize + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        after = GUARD_BYTES + (max(CHUNKS.values()) * strides[n_token_axes - 1] if n_token_axes else 0)
        self._memory, self._view = memory, (offset, shape, dtype, strides)
        self._image = np.full(offset + span + after, fill, np.uint8)
        self.buffer = memory.allocate(self._image.size)
        self.array = memory.view(self.buffer, *self._view)
        self.store(values)

    def _within(self, image):
        return CpuMemory().view(image, *self._view)

    def store(self, values=None):
        if values is not None:
            self._within(self._image)[...] = values
        self._memory.write(self.buffer, 0, self._image)

    def fetch(self, name, written):
        """The array's values, once it is shown that no byte changed but those of the elements in `written`."""
        image = self._memory.read(self.buffer)
        values = self._within(image).copy()
        bits = f"u{values.itemsize}"
        np.copyto(self._within(image).view(bits), self._within(self._image).view(bits), where=written)
        if not np.array_equal(image, self._image):
            stray = np.flatnonzero(image != self._image) - self._view[0]
            fail(
                f"{name}: {stray.size} stray bytes written at {stray[0]}..{stray[-1]}; "
                f"shape {self._view[1]}, strides {self._view[3]}"
            )
        return values


def written_parts(problem):
    """Masks, to be broadcast, of what a scan writes. That is all of y, as a token in no sequence gets zero."""
    shape = problem.shape
    y = np.ones((*shape.token_axes, 1, 1), bool)
    snapshots = np.zeros((shape.n_snapshot, shape.n_seq, 1, 1, 1), bool)
    for seq, tokens in enumerate(problem.sequences()):
        snapshots[: max(1, len(y[tokens])), seq] = True
    return Outputs(y, snapshots)


_last_reference = {}


def exact(problem):
    """The reference, kept until another problem comes."""
    digest = hashlib.sha1(repr(problem.shape).encode())
    for value in vars(problem).values():
        digest.update(np.ascontiguousarray(value) if isinstance(value, np.ndarray) else repr(value).encode())
    if (key := digest.digest()) not in _last_reference:
        _last_reference.clear()
        _last_reference[key] = reference(problem)
    return _last_reference[key]


class Call:
    """The arguments of one scan. `placements` and `dtypes` go by the names of `scan`'s arguments."""

    def __init__(self, runner, problem, placements=None, dtypes=None, scratch_fill=POISON, n_thread=2):
        self.runner, self.problem, self.n_thread = runner, problem, n_thread
        shape = problem.shape
        device = Device.cpu(n_thread) if runner.path == "cpu" else Device.cuda()
        self.plan = plan(shape, device, path=runner.option, precision=runner.precision)

        def guarded(name, axes, dtype, **contents):
            dtype = dtype_named(dtypes[name]) if name in (dtypes or {}) else dtype
            n_token_axes = len(shape.token_axes) if name in (*ROW_INPUTS, "out") else 0
            placement = (placements or {}).get(name, Placement())
            return Guarded(runner.memory, axes, dtype, placement, n_token_axes, **contents)

        self.inputs = {
            name: guarded(name, values.shape, values.dtype, values=values)
            for name, values in vars(problem).items()
            if isinstance(values, np.ndarray)
        }
        self.outputs = {
            "out": guarded("out", problem.x.shape, np.float32),
            "state_out": guarded("state_out", (shape.n_snapshot, shape.n_seq, *shape.state_axes), np.float32),
            "scratch": guarded("scratch", (self.plan.scratch_bytes,), np.uint8, fill=scratch_fill),
        }

    def launch(self, **replacements):
        arrays = {name: each.array for name, each in (self.inputs | self.outputs).items()} | replacements
        settings = {"path": self.runner.option, "precision": self.runner.precision, "n_thread": self.n_thread}
        result = scan(**arrays, **settings, n_snapshot=self.problem.n_snapshot, check=False)
        assert result.plan.path == self.runner.path
        self.plan = result.plan  # which has seen the strides
        return self

    def results(self):
        """y and the snapshots in float32, with zero where nothing is to be written."""
        written = written_parts(self.problem)
        for name, each in self.inputs.items():
            each.fetch(name, False)
        self.outputs["scratch"].fetch("scratch", True)
        y = self.outputs["out"].fetch("y", written.y).astype(np.float32)
        state = self.outputs["state_out"].fetch("state", written.state)
        return Outputs(np.where(written.y, y, 0), np.where(written.state, state, 0))


class Runner:
    def __init__(self, option, precision):
        self.option, self.precision = option, precision
        self.path = option.removesuffix("-mma")  # what a plan calls it
        self.chunk = CHUNKS[self.path]
        self.memory = CpuMemory() if self.path == "cpu" else CudaMemory()
        self.tiled_d_states = FUSED_D_STATES[:-1] if (self.path, precision) == ("fused", "strict") else FUSED_D_STATES

    def covers(self, shape):
        return self.path != "fused" or (shape.d_state in self.tiled_d_states and shape.head_dim % 16 == 0)

    def run(self, problem, **settings):
        return Call(self, problem, **settings).launch().results()

    def compare(self, actual, wanted, y_stored_as="float32", note=""):
        faults = [
            mismatch("y", actual.y, wanted.y, bound(self.path, self.precision, y_stored_as), Y_AXES),
            mismatch("state", actual.state, wanted.state, bound(self.path, self.precision), STATE_AXES),
        ]
        if any(faults):
            fail(" | ".join([faults[0] or "y ok", faults[1] or "state ok"]) + note)

    def check(self, problem, **settings):
        """Runs the problem, holds both outputs to the path's bound, and returns them."""
        actual = self.run(problem, **settings)
        self.compare(actual, exact(problem), settings.get("dtypes", {}).get("out", "float32"))
        return actual


def assert_same_bits(actual, wanted):
    for name, first, second, axes in zip(("y", "state"), actual, wanted, (Y_AXES, STATE_AXES), strict=True):
        if fault := mismatch(name, first, second.astype(np.float64), 0, axes):
            fail(f"the runs differ: {fault}")
