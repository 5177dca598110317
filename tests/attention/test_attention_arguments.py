"""Each wrong argument is refused by name, before anything runs."""

import math

import numpy as np
import pytest
from attention_harness import draw, refuse, with_mask, with_sinks

from ggml_ssd import decode_attention
from ggml_ssd.interop import capi
from ggml_ssd.interop.header import STRUCTS
from ggml_ssd.ops import ArgumentError, LibraryError
from ggml_ssd.ops.attention.planning import AttentionShape
from ggml_ssd.ops.attention.reference import attention_reference

PROBLEM = with_sinks(with_mask(draw(6, 2, 40, 3, 2, lengths=[40, 7])))


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


ROWS = {"k": zeros(9, 2, 128), "v": zeros(9, 2, 128), "kv_rows": zeros(2, 40, dtype=np.int32)}
PAGES = {"k": zeros(9, 16, 2, 128), "v": zeros(9, 16, 2, 128), "page_table": zeros(2, 3, dtype=np.int32)}

# The start of the message, and the arguments that replace the problem's.
WRONG = [
    ("q: expected a NumPy", {"q": [1.0]}),
    ("q: expected shape .*head_dim=128", {"q": zeros(2, 3, 6, 64)}),
    ("q: expected shape", {"q": zeros(2, 6, 128)}),
    ("q: expected float32 or", {"q": zeros(2, 3, 6, 128, dtype=np.float64)}),
    ("q: is empty", {"q": zeros(2, 0, 6, 128)}),
    ("k: expected float16 or bfloat16", {"k": zeros(2, 40, 2, 128, dtype=np.float32)}),
    ("k: expected shape .*n_seq=2", {"k": zeros(3, 40, 2, 128)}),
    ("k: its 4 heads do not divide", dict.fromkeys("kv", zeros(2, 40, 4, 128))),
    ("v: expected shape .*n_key=40", {"v": zeros(2, 41, 2, 128)}),
    ("v: expected float16, got bfloat16", {"v": draw(6, 2, 40, 3, 2, cache_type="bfloat16").v}),
    ("lengths: expected int32", {"lengths": zeros(2, dtype=np.int64)}),
    ("lengths: expected shape", {"lengths": zeros(3, dtype=np.int32)}),
    ("kv_rows: .*cannot go with page_table", ROWS | {"page_table": PAGES["page_table"]}),
    ("kv_rows: expected shape", ROWS | {"kv_rows": zeros(1, 40, dtype=np.int32)}),
    (r"k: expected shape \[n_row,", {"kv_rows": ROWS["kv_rows"]}),
    ("page_table: expected int32", PAGES | {"page_table": zeros(2, 3, dtype=np.int64)}),
    ("k: its page size", PAGES | dict.fromkeys("kv", zeros(9, 0, 2, 128))),
    ("mask: has 40 keys, but page_table is for 49 to 64", PAGES | {"page_table": zeros(2, 4, dtype=np.int32)}),
    ("mask: expected shape .*n_key=41", ROWS | {"kv_rows": zeros(2, 41, dtype=np.int32)}),
    ("mask: expected float16", {"mask": zeros(1, 1, 3, 40, dtype=np.float32)}),
    ("mask: expected shape .*n_query=3", {"mask": zeros(1, 1, 1, 40)}),
    ("mask: its 4 heads do not divide", {"mask": zeros(1, 4, 3, 40)}),
    ("mask: its 3 sequences do not divide", {"mask": zeros(3, 1, 3, 40)}),
    ("sinks: expected shape", {"sinks": zeros(2, dtype=np.float32)}),
    ("window: .*needs causal", {"window": 8}),
    ("window: expected an integer", {"window": -1, "causal": True}),
    ("scale: expected a finite", {"scale": math.nan}),
    ("scale: expected a finite", {"scale": 1e39}),
    ("scale: expected a finite", {"scale": "1"}),
    ("soft_cap: .*at least 0", {"soft_cap": -1}),
    ("max_bias: .*no mask", {"max_bias": 8, "mask": None}),
    ("n_split: .*from 1 to 1024", {"n_split": 1025}),
    ("out: expected shape", {"out": zeros(2, 6, 3, 128)}),
    ("scratch: the plan needs", {"n_split": 2, "scratch": zeros(100, dtype=np.uint8)}),
]


def call(target, **replacements):
    arguments = vars(PROBLEM) | replacements
    return decode_attention(
        **{name: target.upload(each) if type(each) is np.ndarray else each for name, each in arguments.items()}
    )


@pytest.mark.parametrize(("message", "replacements"), WRONG, ids=[message for message, _ in WRONG])
def test_a_wrong_argument_is_named(emulated_target, message, replacements):
    with pytest.raises(ArgumentError, match=f"^{message}"):
        call(emulated_target, **replacements)


@pytest.mark.parametrize(
    ("message", "name", "strides", "offset"),
    [
        ("k: .*multiples of 16 bytes", "k", None, 4),
        ("v: .*multiples of 16 bytes", "v", (20000, 264, 132, 1), 0),
        (r"q: must be contiguous over \[head_dim\]", "q", (9000, 3000, 256, 2), 0),
        (r"mask: must be contiguous over \[n_key\]", "mask", (0, 0, 1, 3), 0),
        ("lengths: must be contiguous", "lengths", (2,), 0),
    ],
)
def test_a_wrong_layout_is_named(target, message, name, strides, offset):
    with pytest.raises(ArgumentError, match=f"^{message}"):
        call(target, **{name: target.place(getattr(PROBLEM, name), strides, offset).array})


def test_it_does_not_work_in_place(target):
    q = target.upload(PROBLEM.q)
    with pytest.raises(ArgumentError, match=r"^out: overlaps q in memory; decode attention does not"):
        call(target, q=q, out=q)


def test_arrays_on_the_cpu_are_refused(target):
    with pytest.raises(ArgumentError, match=r"^q: is on cpu, but decode attention runs only on CUDA"):
        decode_attention(PROBLEM.q, PROBLEM.k, PROBLEM.v)
    with pytest.raises(ArgumentError, match=r"^lengths: is on cpu, but q is on cuda:0"):
        decode_attention(**PROBLEM.arguments(target.upload) | {"lengths": PROBLEM.lengths})


@pytest.mark.parametrize("query_type", ["float32", "float16", "bfloat16"])
def test_the_defaults(target, query_type):
    problem = draw(6, 2, 600, query_type=query_type)
    result = decode_attention(*map(target.upload, (problem.q, problem.k, problem.v)))
    assert target.framework.layout(result.out).dtype == query_type
    assert result.scratch.shape == (result.plan.scratch_bytes,)
    refuse(attention_reference(problem).mismatch(target.download(result.out), query_type))


def c_call(target, scratch_bytes=1 << 16, ordinal=0, **fields):
    """The C API, which has its own checks. `fields` are such as k__type, for params.k.type."""
    memory = [target.upload(zeros(1 << 16)) for _ in range(3)]
    inputs, out, scratch = (target.framework.layout(each).pointer for each in memory)
    params = AttentionShape(4, 1, 8).params()
    params.q = params.k = params.v = STRUCTS["heads"](inputs, 128, 128, 0, capi.TYPES.index("float16"))
    params.out = STRUCTS["heads"](out, 128, 0, 0, capi.TYPES.index("float32"))
    for path, value in fields.items():
        owner, _, name = path.rpartition("__")
        setattr(getattr(params, owner) if owner else params, name, value)
    capi.library().ggml_ssd_attention_cuda(
        params, STRUCTS["attention_options"](n_split=2), scratch, scratch_bytes, ordinal, 0
    )
    target.synchronize()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("q", {"q__data": None}),
        ("out", {"out__type": 3}),
        ("k", {"k__type": 0}),
        ("k", {"k__stride_token": 132}),
        ("v", {"v__type": 2}),
        ("n_kv_head", {"n_kv_head": 3}),
        ("n_key", {"n_key": -1}),
        ("page_size", {"page_table": 16, "page_size": -1}),
        ("window", {"window": 3}),
        ("scale", {"scale": math.inf}),
        ("scratch", {"scratch_bytes": 16}),
    ],
)
def test_the_c_api_names_a_wrong_field(emulated_target, name, fields):
    c_call(emulated_target)
    with pytest.raises(ArgumentError, match=f"^{name}"):
        c_call(emulated_target, **fields)


def test_the_c_api_refuses_a_device_that_is_not_there(target):
    with pytest.raises(LibraryError, match="99"):
        c_call(target, ordinal=99)
