"""`decode_attention`: from a framework's arrays to the C API, on the current stream."""

from ctypes import Structure
from dataclasses import dataclass, field, replace

from ggml_ssd.interop import capi
from ggml_ssd.interop.arguments import Arguments, Axes, check_aligned, element_strides
from ggml_ssd.interop.capi import ArgumentError
from ggml_ssd.interop.device import Device, check_count
from ggml_ssd.interop.frameworks import Array, Layout
from ggml_ssd.interop.header import STRUCTS
from ggml_ssd.interop.values import ValueCheck
from ggml_ssd.ops.attention.planning import (
    HEAD_DIM,
    AttentionPlan,
    AttentionShape,
    attention_options,
    check_number,
    plan_attention,
)

DEFAULT_SCALE: float = HEAD_DIM**-0.5
CACHE_TYPES = ("float16", "bfloat16")
_CACHE_ALIGNMENT = 16
_I32 = ("int32",)


@dataclass(frozen=True)
class AttentionResult:
    """The output and the plan that made it."""

    out: Array
    plan: AttentionPlan
    scratch: Array = field(repr=False)  # a CUDA graph captured by CuPy needs this to outlive its replays
    _check: ValueCheck = field(repr=False)

    def check(self) -> None:
        """Waits for the current stream. Raises ArgumentError if a length, a row or a page is now past the end."""
        self._check()


@dataclass(frozen=True)
class _Cache:
    """k and v have four axes here. With a table, the first two are pages and their keys."""

    k: Layout
    v: Layout
    table: Layout | None

    @property
    def key_counts(self) -> range:
        """The values of n_key that fit it: a table's last page need not be full."""
        if self.table is None:
            return range(self.k.shape[1], self.k.shape[1] + 1)
        most = self.table.shape[1] * self.k.shape[1]
        return range(max(most - self.k.shape[1] + 1, 0), most + 1)


def decode_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    lengths: Array | None = None,
    kv_rows: Array | None = None,
    page_table: Array | None = None,
    mask: Array | None = None,
    sinks: Array | None = None,
    causal: bool = False,
    window: int = 0,
    scale: float = DEFAULT_SCALE,
    soft_cap: float = 0.0,
    max_bias: float = 0.0,
    n_split: int | None = None,
    out: Array | None = None,
    scratch: Array | None = None,
    check: bool = True,
) -> AttentionResult:
    """Attention of a few queries to a long cache. With g = h // (n_head // n_kv_head), over the keys j that i sees:

        s[j] = cap(scale q[i, h] . k[j, g]) + slope[h] mask[i, j]     out[i, h] = softmax(s, sinks[h]) v[:, g]

    A query that sees no key gives zero. No input is copied. The work is queued on the current stream of q's framework.

    Args:
        q: [n_seq, n_query, n_head, 128] on a CUDA device; float32, float16 or bfloat16. Like k, v, mask and out, it
            may be strided over all axes but the last.
        k: [n_seq, n_key, n_kv_head, 128], float16 or bfloat16, with each head aligned to 16 bytes. With `kv_rows` it is
            [n_row, n_kv_head, 128], and with `page_table` [n_page, page_size, n_kv_head, 128].
        v: as k.
        lengths: [n_seq] int32, each sequence's keys, from 0 to n_key. Later keys are not read, nor are their rows
            or pages.
        kv_rows: [n_seq, n_key] int32, the row of k and v that holds each key. A negative one is no key.
        page_table: [n_seq, ceil(n_key / page_size)] int32, each sequence's pages. A negative one has no keys.
        mask: [m_seq, m_head, n_query, n_key] float16, where m_seq divides n_seq and m_head divides n_head. Sequence s
            and head h read [s % m_seq, h % m_head]. A key masked by -inf is not seen, but its values must be finite.
        sinks: [n_head] float32, one more logit for each head, whose value is zero.
        causal: the queries are each sequence's last tokens, and none sees a later key.
        window: if above 0, a causal query sees only this many keys, ending with its own.
        scale: of the products; by default 1 / sqrt(128).
        soft_cap: if above 0, cap(x) = soft_cap tanh(x / soft_cap).
        max_bias: if above 0, the mask is multiplied by ALiBi's slopes, as in ggml.
        n_split: the blocks that share a sequence's keys, up to 1024. By default the planner chooses.
        out: where to write the result; float32, float16 or bfloat16. By default, a new array like q.
        scratch: uint8, with at least the plan's scratch_bytes. By default it comes from q's framework.
        check: whether a call with lengths, kv_rows or page_table first waits for the stream, to check their values.
            While a CUDA graph is capturing, it never waits. `AttentionResult.check` asks later.

    Raises:
        ArgumentError: naming the argument that is wrong.
        UnsupportedError: if the card is older than Ampere.
        LibraryError: if CUDA is missing or fails.
    """
    arguments = Arguments(q, "q", "decode attention")
    ordinal = arguments.cuda_ordinal()
    axes: Axes = {"n_seq": None, "n_query": None, "n_head": None, "head_dim": HEAD_DIM}
    queries = arguments.read("q", q, axes, capi.TYPES, n_strided=3)
    if 0 in queries.shape:
        raise ArgumentError(f"q: is empty, with shape {list(queries.shape)}")
    n_seq, n_query, n_head, _ = queries.shape
    cache = _read_cache(arguments, k, v, n_seq, kv_rows, page_table)
    n_kv_head = cache.k.shape[2]
    if n_kv_head == 0 or n_head % n_kv_head:
        raise ArgumentError(f"k: its {n_kv_head} heads do not divide the {n_head} heads of q")
    biases = None if mask is None else _read_mask(arguments, mask, queries, cache.key_counts)
    n_key = biases.shape[3] if biases else cache.key_counts[-1]
    shape = AttentionShape(n_head, n_kv_head, n_key, n_query, n_seq, causal, window)

    params = shape.params()
    params.scale = check_number("scale", scale, signed=True)
    params.soft_cap, params.max_bias = check_number("soft_cap", soft_cap), check_number("max_bias", max_bias)
    params.q, params.k, params.v = _heads(queries), _heads(cache.k), _heads(cache.v)
    if cache.table:
        params.page_table, (params.n_page, params.page_size) = cache.table.pointer, cache.k.shape[:2]
    if biases:
        stride_seq, stride_head, stride_query, _ = element_strides(biases)
        params.mask = STRUCTS["mask"](
            biases.pointer, stride_query, stride_head, stride_seq, biases.shape[1], biases.shape[0]
        )
    elif max_bias:
        raise ArgumentError("max_bias: its slopes multiply the mask, but no mask was given")
    if lengths is not None:
        params.lengths = arguments.read("lengths", lengths, {"n_seq": n_seq}, _I32).pointer
    if sinks is not None:
        params.sinks = arguments.read("sinks", sinks, {"n_head": n_head}, ("float32",)).pointer

    chosen = plan_attention(shape, Device.cuda(ordinal), n_split=n_split)
    out_types = capi.TYPES if out is not None else (queries.dtype,)
    result = arguments.write("out", out, dict(zip(axes, queries.shape, strict=True)), out_types, n_strided=3)
    space = arguments.scratch(scratch, chosen.scratch_bytes)
    arguments.check_overlaps()
    params.out = _heads(result)

    indices = arguments.given("lengths") | ({"page_table": cache.table} if cache.table else {})
    names = {} if kv_rows is None else {"page_table": "kv_rows"}
    values = ValueCheck(arguments.framework, "ggml_ssd_check_attention", params, indices, names)
    if check and indices and not arguments.framework.capturing():
        values()

    options, stream = attention_options(n_split), arguments.framework.stream()
    capi.library().ggml_ssd_attention_cuda(params, options, space.pointer, space.shape[0], ordinal, stream)
    return AttentionResult(result.array, chosen, space.array, values)


def _heads(layout: Layout) -> Structure:
    stride_seq, stride_token, stride_head, _ = element_strides(layout)
    return STRUCTS["heads"](layout.pointer, stride_head, stride_token, stride_seq, capi.TYPES.index(layout.dtype))


def _read_cache(
    arguments: Arguments, k: Array, v: Array, n_seq: int, kv_rows: Array | None, page_table: Array | None
) -> _Cache:
    table = None
    outer: Axes = {"n_seq": n_seq, "n_key": None}
    if kv_rows is not None and page_table is not None:
        raise ArgumentError("kv_rows: is a page table with one key on a page, so it cannot go with page_table")
    if kv_rows is not None:
        table, outer = arguments.read("kv_rows", kv_rows, outer, _I32), {"n_row": None}
    elif page_table is not None:
        table = arguments.read("page_table", page_table, {"n_seq": n_seq, "n_entry": None}, _I32)
        outer = {"n_page": None, "page_size": None}

    axes = outer | {"n_kv_head": None, "head_dim": HEAD_DIM}
    keys = arguments.read("k", k, axes, CACHE_TYPES, n_strided=len(axes) - 1)
    values = arguments.read("v", v, dict(zip(axes, keys.shape, strict=True)), (keys.dtype,), n_strided=len(axes) - 1)
    check_aligned("k", keys, _CACHE_ALIGNMENT)
    check_aligned("v", values, _CACHE_ALIGNMENT)
    if kv_rows is not None:
        keys, values = _as_pages(keys), _as_pages(values)
    if table:
        check_count("k: its pages", keys.shape[0])
        check_count("k: its page size", keys.shape[1])
    return _Cache(keys, values, table)


def _as_pages(rows: Layout) -> Layout:
    """Each row as a page of one key."""
    return replace(rows, shape=(rows.shape[0], 1, *rows.shape[1:]), strides=(rows.strides[0], 0, *rows.strides[1:]))


def _read_mask(arguments: Arguments, mask: Array, queries: Layout, key_counts: range) -> Layout:
    n_seq, n_query, n_head, _ = queries.shape
    n_key = key_counts[0] if len(key_counts) == 1 else None
    axes: Axes = {"m_seq": None, "m_head": None, "n_query": n_query, "n_key": n_key}
    biases = arguments.read("mask", mask, axes, ("float16",), n_strided=3)
    for what, size, whole in (("sequences", biases.shape[0], n_seq), ("heads", biases.shape[1], n_head)):
        if size == 0 or whole % size:
            raise ArgumentError(f"mask: its {size} {what} do not divide the {whole} {what} of q")
    if biases.shape[3] not in key_counts:
        raise ArgumentError(
            f"mask: has {biases.shape[3]} keys, but page_table is for {key_counts[0]} to {key_counts[-1]}"
        )
    return biases
