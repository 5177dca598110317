"""The chunked delta rule: from a framework's CUDA arrays to the C API, on the current stream."""

from ctypes import Structure
from dataclasses import dataclass, field
from typing import NamedTuple

from ggml_ssd.interop import capi
from ggml_ssd.interop.arguments import Arguments, Axes, check_aligned, element_strides
from ggml_ssd.interop.capi import ArgumentError
from ggml_ssd.interop.device import Device, check_count
from ggml_ssd.interop.frameworks import Array, Layout
from ggml_ssd.interop.header import STRUCTS
from ggml_ssd.ops.delta_net.problems import CONV_WIDTH, HEAD_DIM, Mapping

_F32 = ("float32",)
_N_STRIDED = 3  # sequences, tokens and heads


class Layer(NamedTuple):
    """The arrays of a `problems.Mixer`, on the device."""

    conv_weights: Array
    history: Array
    A: Array
    dt_bias: Array
    norm_weights: Array
    z: Array
    epsilon: float = 1e-6  # of the output's norm
    gate_is_sigmoid: bool = False
    next_history: Array | None = None  # where to write it


@dataclass(frozen=True)
class DeltaResult:
    out: Array
    states: Array  # [n_snapshot, n_seq, n_head, 128, 128], newest first
    history: Array | None  # of a layer: [n_seq, n_channel, 3]
    plan: str
    scratch: Array = field(repr=False)


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    state: Array | None = None,
    ids: Array | None = None,
    n_snapshot: int = 1,
    mapping: Mapping = "tiled",
    scale: float = HEAD_DIM**-0.5,
    qk_epsilon: float | None = None,
    layer: Layer | None = None,
    out: Array | None = None,
    states: Array | None = None,
    scratch: Array | None = None,
    n_warp: int = 0,
) -> DeltaResult:
    """The arrays are those of a `problems.Problem`. With `qk_epsilon`, q and k are normalised. No input is copied."""
    arguments = Arguments(q, "q", "the delta rule")
    ordinal = arguments.cuda_ordinal()
    check_count("n_snapshot", n_snapshot)
    check_count("n_warp", n_warp, least=0)
    if mapping not in ("tiled", "grouped"):
        raise ArgumentError(f"mapping: expected tiled or grouped, got {mapping!r}")
    params = STRUCTS["delta_params"](n_snapshot=n_snapshot, grouped=mapping == "grouped", scale=scale)
    params.normalises_qk, params.qk_epsilon = qk_epsilon is not None, qk_epsilon or 0
    value_axes, dtypes = _read_rows(arguments, params, q, k, v, g, beta)
    written = arguments.write("out", out, value_axes, dtypes, _N_STRIDED)
    params.out = _heads("out", written)

    state_axes: Axes = {"n_head": params.n_head, "value_dim": HEAD_DIM, "key_dim": HEAD_DIM}
    if state is not None:
        first = arguments.read("state", state, {"n_slot": None} | state_axes, _F32)
        params.state_in, params.n_slot = first.pointer, first.shape[0]
    if ids is not None:
        params.ids = arguments.read("ids", ids, {"n_seq": params.n_seq}, ("int32",)).pointer
    last = arguments.write("states", states, {"n_snapshot": n_snapshot, "n_seq": params.n_seq, **state_axes}, _F32)
    params.state_out = last.pointer
    mixer, history = (None, None) if layer is None else _read_layer(arguments, params, layer, value_axes)

    plan = STRUCTS["delta_plan"]()
    capi.library().ggml_ssd_plan_delta(params, mixer, n_warp, Device.cuda(ordinal).facts(), plan)
    space = arguments.scratch(scratch, plan.scratch_bytes)
    arguments.check_overlaps()
    stream = arguments.framework.stream()
    capi.library().ggml_ssd_delta_cuda(params, mixer, n_warp, space.pointer, space.shape[0], ordinal, stream)
    return DeltaResult(written.array, last.array, history, plan.text.decode(), space.array)


def _heads(name: str, layout: Layout) -> Structure:
    if layout.shape[_N_STRIDED:] == (HEAD_DIM,):
        check_aligned(name, layout, 16)
    of_seq, of_token, of_head = element_strides(layout)[:_N_STRIDED]
    return STRUCTS["heads"](layout.pointer, of_head, of_token, of_seq, capi.TYPES.index(layout.dtype))


def _read_rows(
    arguments: Arguments, params: Structure, q: Array, k: Array, v: Array, g: Array, beta: Array
) -> tuple[Axes, tuple[str, ...]]:
    """Returns the axes and the type of v."""

    def read(name: str, array: Array, axes: Axes, dtypes: tuple[str, ...]) -> Layout:
        layout = arguments.read(name, array, axes, dtypes, _N_STRIDED)
        for axis, size in zip(axes, layout.shape, strict=True):
            check_count(f"{name}: {axis}", size)
        setattr(params, name, _heads(name, layout))
        return layout

    key_axes: Axes = {"n_seq": None, "n_token": None, "n_key_head": None, "dim": HEAD_DIM}
    queries = read("q", q, key_axes, ("float32", "bfloat16"))
    params.n_seq, params.n_token, params.n_key_head, _ = queries.shape
    tokens: Axes = {"n_seq": params.n_seq, "n_token": params.n_token}
    dtypes = (queries.dtype,)
    read("k", k, dict(zip(key_axes, queries.shape, strict=True)), dtypes)
    params.n_head = read("v", v, tokens | {"n_head": None, "dim": HEAD_DIM}, dtypes).shape[2]
    heads = tokens | {"n_head": params.n_head}
    if (n_gate := read("g", g, heads | {"n_gate": None}, _F32).shape[3]) not in (1, HEAD_DIM):
        raise ArgumentError(f"g: expected 1 or {HEAD_DIM} gates for each head, got {n_gate}")
    params.gates_channels = n_gate > 1
    read("beta", beta, heads, _F32)
    return heads | {"dim": HEAD_DIM}, dtypes


def _read_layer(arguments: Arguments, params: Structure, layer: Layer, value_axes: Axes) -> tuple[Structure, Array]:
    channels: Axes = {"n_channel": (2 * params.n_key_head + params.n_head) * HEAD_DIM}
    history_axes = channels | {"n_past": CONV_WIDTH - 1}
    slots: Axes = {"n_slot": params.n_slot if params.state_in else None}
    all_axes: dict[str, Axes] = {
        "conv_weights": channels | {"width": CONV_WIDTH},
        "history": slots | history_axes,
        "A": {"n_head": params.n_head},
        "dt_bias": {"n_head": params.n_head, **({"dim": HEAD_DIM} if params.gates_channels else {})},
        "norm_weights": {"dim": HEAD_DIM},
    }
    layouts = {name: arguments.read(name, getattr(layer, name), axes, _F32) for name, axes in all_axes.items()}
    params.n_slot = layouts["history"].shape[0]
    written = arguments.write("next_history", layer.next_history, {"n_seq": params.n_seq, **history_axes}, _F32)
    mixer = STRUCTS["delta_mixer"](
        **{name: layout.pointer for name, layout in layouts.items()},
        next_history=written.pointer,
        z=_heads("z", arguments.read("z", layer.z, value_axes, _F32, _N_STRIDED)),
        norm_epsilon=layer.epsilon,
        gate_is_sigmoid=layer.gate_is_sigmoid,
    )
    return mixer, written.array
