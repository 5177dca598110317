"""`scan`: from a framework's arrays to the C API, on the current stream or on CPU threads."""

import threading
from collections.abc import Iterator
from ctypes import Structure
from dataclasses import dataclass, field
from typing import NamedTuple

from ggml_ssd.interop import capi
from ggml_ssd.interop.arguments import Arguments, Axes, element_strides
from ggml_ssd.interop.capi import ArgumentError, UnsupportedError
from ggml_ssd.interop.device import Device
from ggml_ssd.interop.frameworks import Array, Layout
from ggml_ssd.interop.header import STRUCTS, struct
from ggml_ssd.interop.values import ValueCheck
from ggml_ssd.ops.mamba2.planning import Plan, Shape, plan_params, scan_options

_F32, _I32 = ("float32",), ("int32",)


@dataclass(frozen=True)
class ScanResult:
    """The outputs and the plan that made them. Unpacks as `y, state`."""

    y: Array
    state: Array
    plan: Plan
    scratch: Array = field(repr=False)  # a CUDA graph captured by CuPy needs this to outlive its replays
    _check: ValueCheck = field(repr=False)

    def check(self) -> None:
        """Waits for the current stream. Raises ArgumentError if A, ids or cu_seqlens now holds a wrong value."""
        self._check()

    def __iter__(self) -> Iterator[Array]:
        return iter((self.y, self.state))


class Gate(NamedTuple):
    """What a layer adds to a scan: d = softplus(dt + dt_bias), and y becomes (y + D x) silu(z)."""

    dt_bias: Array | None = None  # [n_head], as is D
    D: Array | None = None
    z: Array | None = None  # as x


def scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    *,
    state: Array | None = None,
    ids: Array | None = None,
    cu_seqlens: Array | None = None,
    n_snapshot: int | None = None,
    path: str = "auto",
    precision: str = "fast",
    out: Array | None = None,
    state_out: Array | None = None,
    scratch: Array | None = None,
    n_thread: int | None = None,
    gate: Gate | None = None,
    check: bool = True,
) -> ScanResult:
    """Runs the Mamba-2 scan. For each sequence and head h, with g = h // (n_head // n_group), for each token t:

        d = softplus(dt[t, h])     S = exp(d A[h]) S + d outer(x[t, h], B[t, g])     y[t, h] = S C[t, g]

    No input is copied. On a GPU the scan is queued on the framework's current stream.

    Args:
        x: [n_seq, n_token, n_head, head_dim]. Like dt, B, C and out it is float32, float16 or bfloat16, and may be
            strided over sequences and tokens.
        dt: [n_seq, n_token, n_head], before softplus.
        A: [n_head] float32, at most zero.
        B: [n_seq, n_token, n_group, d_state].
        C: as B.
        state: [n_slot, n_head, head_dim, d_state] float32, the first states. By default they are zero.
        ids: [n_seq] int32, each sequence's row of `state`; by default 0, 1, 2... A negative one starts from zero.
        cu_seqlens: [n_seq + 1] int32, ascending, for a ragged batch: sequence i is the tokens cu_seqlens[i] to
            cu_seqlens[i + 1], and x, dt, B, C and y have no n_seq axis. An empty sequence keeps its first state, and a
            token in no sequence gets a y of zero.
        n_snapshot: K gives the final state a leading axis of K, whose entry k is the state before the last k tokens.
            If K is above 1, every sequence must have at least K tokens.
        path: "auto", "fused", "gemm" or "cpu"; or "fused-mma", which is "fused" as cards other than Hopper run it.
        precision: "fast" or "strict". The CPU computes in float32 either way.
        out: where to write y. By default, a new array like x.
        state_out: where to write the final state, [n_seq, n_head, head_dim, d_state] float32.
        scratch: uint8, with at least the plan's scratch_bytes. By default it comes from x's framework.
        n_thread: CPU threads; by default, one a core.
        gate: only for the fused path in fast precision, at d_state 128. x, B, C, out and z must be bfloat16, with rows
            that are aligned to 16 bytes.
        check: whether a GPU call with ids or cu_seqlens first waits for the stream, to check their values and A's.
            While a CUDA graph is capturing, it never waits. `ScanResult.check` asks later. The CPU always checks.

    Raises:
        ArgumentError: naming the argument that is wrong.
        UnsupportedError: if `path` or `gate` cannot run this shape on this device.
        LibraryError: if CUDA or cuBLAS is missing or fails.
    """
    arguments = Arguments(x)
    ordinal = arguments.framework.ordinal
    shape, params = _read_inputs(arguments, x, dt, A, B, C, cu_seqlens, 1 if n_snapshot is None else n_snapshot)
    _read_first_state(arguments, shape, params, state, ids)

    y_axes = _token_axes(shape) | {"n_head": shape.n_head, "head_dim": shape.head_dim}
    y_dtypes = capi.TYPES if out is not None else (capi.TYPES[params.x.type],)
    y = arguments.write("out", out, y_axes, y_dtypes, len(shape.token_axes))
    snapshots: Axes = {} if n_snapshot is None else {"n_snapshot": n_snapshot}
    final = arguments.write("state_out", state_out, snapshots | {"n_seq": shape.n_seq} | _state_axes(shape), _F32)
    params.y, params.state_out = rows(y, shape.ragged), final.pointer

    device = Device.cpu(n_thread) if ordinal is None else Device.cuda(ordinal)
    options = scan_options(path, precision)
    chosen = plan_params(params, options, device)
    space = arguments.scratch(scratch, chosen.scratch_bytes)
    terms = _read_gate(arguments, shape, gate, y_axes) if gate else None
    arguments.check_overlaps()
    values = ValueCheck(arguments.framework, "ggml_ssd_check_scan", params, arguments.given("A", "ids", "cu_seqlens"))
    if check and ordinal is not None and (params.ids or params.cu_seqlens) and not arguments.framework.capturing():
        values()

    if terms:
        if ordinal is None:
            raise UnsupportedError("a gate needs a CUDA device")
        stream = arguments.framework.stream()
        capi.library().ggml_ssd_gated_scan_cuda(params, terms, options, space.pointer, space.shape[0], ordinal, stream)
    elif ordinal is None:
        _run_on_threads(params, space, device.n_processor)
    else:
        stream = arguments.framework.stream()
        capi.library().ggml_ssd_scan_cuda(params, options, space.pointer, space.shape[0], ordinal, stream)
    return ScanResult(y.array, final.array, chosen, space.array, values)


def _token_axes(shape: Shape) -> Axes:
    return {"n_token": shape.n_token} if shape.ragged else {"n_seq": shape.n_seq, "n_token": shape.n_token}


def _state_axes(shape: Shape) -> Axes:
    return {"n_head": shape.n_head, "head_dim": shape.head_dim, "d_state": shape.d_state}


def _read_inputs(
    arguments: Arguments, x: Array, dt: Array, A: Array, B: Array, C: Array, cu_seqlens: Array | None, n_snapshot: int
) -> tuple[Shape, Structure]:
    """x and B give the sizes, and the other inputs must agree with them."""
    ragged = cu_seqlens is not None
    tokens: Axes = {"n_token": None} if ragged else {"n_seq": None, "n_token": None}

    def read_rows(name: str, array: Array, **row: int | None) -> Layout:
        return arguments.read(name, array, tokens | row, capi.TYPES, n_strided=len(tokens))

    x_rows = read_rows("x", x, n_head=None, head_dim=None)
    *token_sizes, n_head, head_dim = x_rows.shape
    tokens.update(zip(list(tokens), token_sizes, strict=True))
    dt_rows = read_rows("dt", dt, n_head=n_head)
    B_rows = read_rows("B", B, n_group=None, d_state=None)
    n_group, d_state = B_rows.shape[-2:]
    C_rows = read_rows("C", C, n_group=n_group, d_state=d_state)
    if n_group == 0 or n_head % n_group:
        raise ArgumentError(f"B: its {n_group} groups do not divide the {n_head} heads of x")
    rates = arguments.read("A", A, {"n_head": n_head}, _F32)
    bounds = arguments.read("cu_seqlens", cu_seqlens, {"n_seq + 1": None}, _I32) if ragged else None
    if bounds and bounds.shape[0] < 2:
        raise ArgumentError(f"cu_seqlens: expected at least 2 entries, got {bounds.shape[0]}")

    n_seq = bounds.shape[0] - 1 if bounds else token_sizes[0]
    shape = Shape(n_head, head_dim, n_group, d_state, token_sizes[-1], n_seq, n_snapshot, ragged)
    params = shape.params()
    params.x, params.dt, params.B, params.C = (rows(each, ragged) for each in (x_rows, dt_rows, B_rows, C_rows))
    params.A = rates.pointer
    params.cu_seqlens = bounds.pointer if bounds else None
    return shape, params


def _read_first_state(
    arguments: Arguments, shape: Shape, params: Structure, state: Array | None, ids: Array | None
) -> None:
    if state is None:
        if ids is not None:
            raise ArgumentError("ids: chooses rows of state, but no state was given")
        return
    slots = arguments.read("state", state, {"n_slot": None} | _state_axes(shape), _F32)
    if not slots.shape[0]:
        raise ArgumentError("state: expected at least 1 row, got 0")
    params.state_in, params.n_slot = slots.pointer, slots.shape[0]
    if ids is not None:
        params.ids = arguments.read("ids", ids, {"n_seq": shape.n_seq}, _I32).pointer


def _read_gate(arguments: Arguments, shape: Shape, gate: Gate, y_axes: Axes) -> Structure:
    terms = struct("scan_gate")
    for name, vector in (("dt_bias", gate.dt_bias), ("D", gate.D)):
        if vector is not None:
            layout = arguments.read(name, vector, {"n_head": shape.n_head}, capi.TYPES)
            setattr(terms, name, STRUCTS["rows"](layout.pointer, 0, 0, capi.TYPES.index(layout.dtype)))
    if gate.z is not None:
        terms.z = rows(arguments.read("z", gate.z, y_axes, capi.TYPES, len(shape.token_axes)), shape.ragged)
    return terms


def _run_on_threads(params: Structure, scratch: Layout, n_thread: int) -> None:
    """ctypes releases the GIL. The threads last one call, so a forked child never waits for any that it lacks."""
    failures: list[Exception] = []

    def share(thread: int) -> None:
        try:
            capi.library().ggml_ssd_scan_cpu(params, scratch.pointer, scratch.shape[0], thread, n_thread)
        except Exception as error:
            failures.append(error)

    others = [threading.Thread(target=share, args=(thread,)) for thread in range(1, n_thread)]
    try:
        for other in others:
            try:
                other.start()
            except RuntimeError:  # Python is shutting down, or the process may have no more threads
                other.run()
        share(0)
    finally:
        for other in filter(threading.Thread.is_alive, others):
            other.join()
    if failures:
        raise failures[0]


def rows(layout: Layout, ragged: bool) -> Structure:
    """A checked array with one row a token, as the C struct."""
    steps = element_strides(layout)
    stride_seq, stride_token = (0, steps[0]) if ragged else steps[:2]
    return STRUCTS["rows"](layout.pointer, stride_token, stride_seq, capi.TYPES.index(layout.dtype))
