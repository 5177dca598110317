"""`index_pages`: from a framework's CUDA arrays to the C API, on the current stream."""

from ctypes import Structure
from dataclasses import dataclass, field, replace

from ggml_ssd.interop import capi
from ggml_ssd.interop.arguments import Arguments, Axes, check_aligned
from ggml_ssd.interop.capi import ArgumentError
from ggml_ssd.interop.device import Device
from ggml_ssd.interop.frameworks import Array, Framework, Layout
from ggml_ssd.ops.indexer.planning import (
    HEAD_COUNTS,
    HEAD_DIM,
    PAGE_KEYS,
    SELECTED_PAGES,
    IndexPlan,
    IndexShape,
    check_plan,
    plan_index,
)

_I32 = ("int32",)
_E4M3 = ("float8_e4m3fn", "uint8")  # caches often hold FP8 as bytes, and not every framework has the type

# By ggml_ssd_index_fault.
_FAULTS = {
    1: "cu_queries: must ascend from 0 to the {n_token} tokens of q",
    2: "lengths: each must be at least its sequence's queries, and at most max_keys, {max_keys}",
    3: "page_table: a page that holds some of a sequence's keys is not among the {n_page} pages of keys",
}


@dataclass(frozen=True)
class IndexResult:
    """The outputs and the plan that made them. A CUDA graph captured by CuPy needs this to outlive its replays."""

    selected: Array | None  # [n_token, n_head, 16]; None from a scores-only call
    scores: Array | None  # [n_head, n_token, pitch]; None if they stayed in scratch
    plan: IndexPlan
    fault: Array = field(repr=False)  # [1] int32 on the device: a ggml_ssd_index_fault
    scratch: Array = field(repr=False)
    _framework: Framework = field(repr=False)
    _params: Structure = field(repr=False)

    def check(self) -> None:
        """Waits for the current stream. Raises ArgumentError if the call, or its latest replay, met a bad index."""
        if fault := int(self._framework.download(self.fault)[0]):
            sizes = {name: getattr(self._params, name) for name in ("n_token", "max_keys", "n_page")}
            raise ArgumentError(_FAULTS.get(fault, "check: the call has not run yet").format(**sizes))


def index_pages(
    q: Array,
    keys: Array,
    *,
    cu_queries: Array,
    lengths: Array,
    page_table: Array,
    max_keys: int | None = None,
    plan: IndexPlan | None = None,
    scores: Array | None = None,
    select: bool = True,
    out: Array | None = None,
    scratch: Array | None = None,
    check: bool = True,
) -> IndexResult:
    """Chooses pages of keys for block-sparse attention. Query i of a sequence is at position length - queries + i,
    on the local page position // 128. For each page p before that one:

        scores[h, i, p] = the largest q[i, h] . key, over the page's keys

    The selection is the 15 best of those pages, best first and a tie to the lower, and then the local page. Up to
    local page 15 it is every page in order, and then -1. Pages are numbered within their sequence.

    No input is copied. The kernels are queued on the framework's current stream.

    Args:
        q: [n_token, n_head, 128] float8_e4m3fn or float16, with 1, 2 or 4 heads. uint8 is read as float8_e4m3fn.
        keys: [n_page, 128, 128], of q's type.
        cu_queries: [n_seq + 1] int32: sequence s has the tokens cu_queries[s] to cu_queries[s + 1].
        lengths: [n_seq] int32, the keys of each sequence, with those of its queries.
        page_table: [n_seq, ceil(max_keys / 128)] int32. Entries past a sequence's keys may hold anything.
        max_keys: the most that a sequence has; by default, what the page table has room for.
        plan: from `plan_index`, for this shape or a larger one. By default one is made.
        scores: where to write the scores, [n_head, n_token, pitch] float32, with a pitch of at least the page table's
            columns. Entries from a query's local page on are left as they are.
        select: False gives the scores alone, in a new array unless `scores` is passed.
        out: where to write the selection, [n_token, n_head, 16] int32.
        scratch: uint8, with at least the plan's scratch_bytes. By default it comes from q's framework.
        check: whether to wait for the device's verdict on cu_queries, lengths and page_table. While a CUDA graph is
            capturing, the call never waits. `IndexResult.check` asks later. After a fault no score is written, and
            every selection is -1.

    Raises:
        ArgumentError: naming the argument that is wrong.
        UnsupportedError: if the device has no MMA instruction for the type.
        LibraryError: if CUDA is missing or fails.
    """
    arguments = Arguments(q, "q", "the indexer")
    ordinal, framework = arguments.cuda_ordinal(), arguments.framework
    if out is not None and not select:
        raise ArgumentError("out: is for the selection, but select is False")
    shape, params = _read_inputs(arguments, q, keys, cu_queries, lengths, page_table, max_keys)
    shape = replace(shape, own_scores=scores is not None or not select)
    if plan is None:
        plan = plan_index(shape, Device.cuda(ordinal))
    else:
        check_plan(plan, shape, Device.cuda(ordinal))

    if shape.own_scores:
        score_rows = _write_scores(arguments, shape, scores)
        scores, params.scores, params.score_pitch = score_rows.array, score_rows.pointer, score_rows.shape[-1]
    if select:
        axes: Axes = {"n_token": shape.n_token, "n_head": shape.n_head, "n_selected": SELECTED_PAGES}
        selection = arguments.write("out", out, axes, _I32)
        out, params.selected = selection.array, selection.pointer
    space = arguments.scratch(scratch, plan.scratch_bytes)
    fault = arguments.write("fault", None, {"word": 1}, _I32)
    params.fault = fault.pointer
    arguments.check_overlaps()

    stream = framework.stream()
    capi.library().ggml_ssd_index_cuda(params, plan.struct(), space.pointer, space.shape[0], ordinal, stream)
    result = IndexResult(out, scores, plan, fault.array, space.array, framework, params)
    if check and not framework.capturing():
        result.check()
    return result


def _read_inputs(
    arguments: Arguments,
    q: Array,
    keys: Array,
    cu_queries: Array,
    lengths: Array,
    page_table: Array,
    max_keys: int | None,
) -> tuple[IndexShape, Structure]:
    queries = arguments.read("q", q, {"n_token": None, "n_head": None, "dim": HEAD_DIM}, (*_E4M3, "float16"))
    n_token, n_head, _ = queries.shape
    if n_head not in HEAD_COUNTS:
        raise ArgumentError(f"q: expected 1, 2 or 4 heads, got {n_head}")
    dtypes = _E4M3 if queries.dtype in _E4M3 else (queries.dtype,)
    pages = arguments.read("keys", keys, {"n_page": None, "page_keys": PAGE_KEYS, "dim": HEAD_DIM}, dtypes)
    check_aligned("q", queries, 16)
    check_aligned("keys", pages, 16)
    if not pages.shape[0]:
        raise ArgumentError("keys: expected at least 1 page, got 0")

    bounds = arguments.read("cu_queries", cu_queries, {"n_seq + 1": None}, _I32)
    if (n_seq := bounds.shape[0] - 1) < 1:
        raise ArgumentError(f"cu_queries: expected at least 2 entries, got {bounds.shape[0]}")
    key_counts = arguments.read("lengths", lengths, {"n_seq": n_seq}, _I32)
    table = arguments.read("page_table", page_table, {"n_seq": n_seq, "max_pages": None}, _I32)
    if not (n_column := table.shape[1]):
        raise ArgumentError("page_table: expected at least 1 column, got 0")
    shape = IndexShape(n_token, n_head, n_column * PAGE_KEYS if max_keys is None else max_keys, n_seq, dtypes[0])
    if shape.max_pages != n_column:
        raise ArgumentError(f"max_keys: {max_keys} keys are {shape.max_pages} pages, but page_table has {n_column}")

    params = shape.params()
    params.q, params.keys, params.n_page = queries.pointer, pages.pointer, pages.shape[0]
    params.cu_queries, params.lengths, params.page_table = bounds.pointer, key_counts.pointer, table.pointer
    return shape, params


def _write_scores(arguments: Arguments, shape: IndexShape, scores: Array | None) -> Layout:
    pitch = shape.max_pages if scores is None else None
    axes: Axes = {"n_head": shape.n_head, "n_token": shape.n_token, "pitch": pitch}
    layout = arguments.write("scores", scores, axes, ("float32",))
    if layout.shape[-1] < shape.max_pages:
        raise ArgumentError(f"scores: expected a pitch of at least {shape.max_pages}, got {layout.shape[-1]}")
    return layout
