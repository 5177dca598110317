"""The specs of the rules for attention."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from ggml_ssd.bench import replay
from ggml_ssd.console import parse_shape
from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.interop.frameworks import Array
from ggml_ssd.ops.attention.launch import CACHE_TYPES, decode_attention
from ggml_ssd.ops.attention.layer import MODELS, Design, Layer
from ggml_ssd.ops.attention.planning import HEAD_DIM, AttentionShape
from ggml_ssd.ops.attention.prefill_problems import (
    FIRST_PATH,
    FORMS,
    HEAD_DIMS,
    LATENT_FORMS,
    LATENT_HEAD_DIMS,
    STORED_TYPES,
    Prompt,
    draw_form,
    draw_prompt,
)
from ggml_ssd.ops.attention.problems import AttentionProblem, causal_mask, draw_attention, in_pages, in_rows
from ggml_ssd.ops.attention.reference import PEER_ATTENTION
from ggml_ssd.ops.attention.rope import AXES_IN_RUNS, HALVES, Rope
from ggml_ssd.ops.attention.workload import Attention, Layers
from ggml_ssd.spec import Card, Case, Column, Job, Row, Spec, Trial, require
from ggml_ssd.spec.benchmark import ANY_DEVICE, FLOOR, GPU, HOST, REPLAYED, STOCK, Prepared, Runnable, needing
from ggml_ssd.spec.jobs import HOPPER, HOST_RUNS
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Measured

_FORMS = ("plain", "masked", "rows", "pages")
_SPLITS = {
    AttentionShape(10, 2, 301, 1, 2): (1, 2, 7),
    AttentionShape(12, 1, 1100, 2, 1, True): (1, 4),  # more tiles than the ring has slots
    AttentionShape(16, 1, 515, 3, 2, True, 200): (1, 3),
    AttentionShape(5, 1, 260, 27, 1, True): (1, 2),
    AttentionShape(16, 1, 200, 33, 1, True): (1, 2),
}
_LONG = AttentionShape(32, 2, 32768)
_IN_HOST = [
    (AttentionShape(8, 2, 113, 3), "float16", "plain"),
    (AttentionShape(8, 2, 512), "float16", "masked"),
    (AttentionShape(8, 2, 512), "bfloat16", "masked"),
    (AttentionShape(10, 2, 512, 8), "float16", "masked"),
    (AttentionShape(8, 2, 256, 2, 3), "float16", "masked"),
    (AttentionShape(8, 2, 256, 1, 4), "float16", "rows"),
    (_LONG, "float16", "masked"),
]
# K's type and V's. Rows of 136 or 72 bytes start at either half of a 16-byte unit.
_QUANTIZED = [
    (AttentionShape(8, 2, 113, 3), "q8_0", "plain"),
    (AttentionShape(5, 1, 515), "q4_0", "masked"),
    (AttentionShape(16, 1, 300, 2), "q8_0 q4_0", "masked"),
    (AttentionShape(16, 1, 200, 8), "q4_0 q8_0", "masked"),
    (AttentionShape(6, 3, 256, 1, 3), "q8_0", "rows"),
    (_LONG, "q8_0", "masked"),
]
# Each tile of the other head dims, with their types of cache and what they show of `FORMS`.
_OTHER_DIMS = [
    (Prompt(8, 1, 1, 700, 1, 64), "f16", "window"),
    (Prompt(10, 2, 5, 300, 2, 64), "q8_0 q4_0", "slots"),
    (Prompt(8, 1, 7, 1300, 1, 64), "f16", "sinks"),
    (Prompt(9, 1, 16, 200, 1, 64), "q4_0 q8_0", "soft cap"),
    (Prompt(12, 2, 1, 700, 1, 256), "f16", "alibi"),
    (Prompt(6, 2, 5, 300, 2, 256), "q8_0 q4_0", "slots"),
    (Prompt(8, 1, 7, 300, 1, 256), "f16", "sinks"),
    (Prompt(4, 1, 4, 60, 1, 256), "q4_0 q8_0", "holes"),
]

# The models' designs with few heads, and the other forms of RoPE.
_DESIGNS = {
    "qwen": replace(MODELS["qwen-27b"], n_head=12, n_kv_head=2),
    "gpt-oss": replace(MODELS["gpt-oss"], n_head=24, n_kv_head=3, window=128),
    "llama": replace(MODELS["llama-8b"], n_head=8, n_kv_head=2),
    "nemotron": replace(MODELS["nano-30b"], n_head=16, n_kv_head=1),
    "halves of 256": Design(2, 1, 256, Rope(256, HALVES), has_norms=True),
    "pairs of 256": Design(2, 1, 256, Rope(256)),
    "axes in runs": Design(3, 1, 128, Rope(96, AXES_IN_RUNS, sections=(8, 12, 12, 4)), has_gate=True),
    "capped ALiBi": Design(6, 2, 128, soft_cap=2, max_bias=8),
    "gated 64": Design(3, 1, 64, Rope(24, HALVES), has_norms=True, has_gate=True),
}
_Step = tuple[int, int, int, bool, bool]  # queries, keys, sequences, kv_rows, and whether the graph makes the mask
_STEPS = (
    (1, 256, 1, False, False),  # the first four have resident keys, if the card has SMs enough
    (1, 500, 1, True, False),
    (3, 70, 1, False, False),
    (2, 200, 2, False, False),
    (4, 300, 2, True, True),
    (1, 130, 9, False, False),  # over 8 tokens, or with no split, the preparation has a launch of its own
    (2, 40, 1, False, True),
)
_FULL_STEPS = ((1, 256, 1), (4, 2048, 1), (1, 256, 8), (3, 8192, 1), (8, 4096, 1), (1, 512, 32))
_PROMPTS = ((40, 40, 2, False, False), (17, 1026, 1, True, False))  # the second has splits

_TUNED_HEADS = ((32, 2), (40, 8), (32, 8))  # the 30B's and Super's; the 9B's; Granite's and Llama's
_TUNED_KEYS = (2048, 8192, 32768)
_TUNED_LAYER_KEYS = (256, 4096, 32768)
_DRAWN_KEYS = 509  # a longer cache repeats them

_MOST_VALUES = 1 << 29  # of any array that a benchmark makes


def _draw(shape: AttentionShape, cache_type: str, form: str) -> AttentionProblem:
    plain = draw_attention(shape, cache_type)
    if form == "plain":
        return plain
    if form == "pages":
        return in_pages(replace(plain, lengths=np.array([shape.n_key - 3, 0][: shape.n_seq], np.int32)), 48)
    mask = causal_mask(shape.n_query, shape.n_key).repeat(shape.n_seq, axis=0)
    masked = replace(plain, mask=mask, sinks=np.ones(shape.n_head, np.float32))
    return in_rows(masked) if form == "rows" else masked


def _through_the_api(shape: AttentionShape, cache_type: str, form: str, n_split: int | None, place: Place) -> Measured:
    problem, framework = _draw(shape, cache_type, form), place.framework
    out = framework.upload(np.full(shape.query_axes, np.nan, np.float32))
    plan = decode_attention(**problem.arguments(framework.upload), n_split=n_split, out=out).plan
    return Attention(lambda: problem, n_split=plan.n_split).measure([framework.download(out)], None, plan.text)


def _name(shape: AttentionShape, cache_type: str, form: str) -> str:
    return f"{shape.n_head}x{shape.n_kv_head}x{shape.n_query}x{shape.n_seq}, {shape.n_key} keys, {cache_type}, {form}"


def _draw_repeating(prompt: Prompt) -> AttentionProblem:
    short = draw_prompt(replace(prompt, n_key=_DRAWN_KEYS))
    k, v = (each.take(np.arange(prompt.n_key), axis=1, mode="wrap") for each in (short.k, short.v))
    return replace(short, k=k, v=v, mask=causal_mask(1, prompt.n_key).repeat(prompt.n_seq, axis=0))


def _tuned(heads: tuple[int, int], n_seq: int, n_key: int) -> Attention:
    return Attention(partial(_draw_repeating, Prompt(*heads, 1, n_key, n_seq)))


def _tuned_layer(design: Design, n_seq: int, n_key: int) -> Layer:
    return Layer(design, 1, n_key, n_seq)


def _require_node(work: Attention | Layer) -> Attention:
    if isinstance(work, Layer):
        raise UnsupportedError("it has no neighbours")
    return work


def _replayed(given: Attention | Layer) -> Prepared:
    work = _require_node(given)
    framework, problem = work.place.framework, work.problem
    arguments = problem.arguments(framework.upload) | {"out": framework.empty(problem.q.shape, "float32")}
    first, sets = decode_attention(**arguments), replay.copies(framework, arguments, work.n_set())
    runnable, outputs = replay.replayed(
        framework, lambda **each: [decode_attention(**each, scratch=first.scratch).out], sets, work.n_call()
    )
    return runnable, Measured(work.error(outputs, None), None, first.plan.text)


def _require_heads(row: Row, n_head: int, n_kv_head: int, n_query: int) -> None:
    require(n_head % n_kv_head == 0, f"in the shape {row.shape}, {n_kv_head} KV heads do not divide {n_head} heads")
    require(n_query <= row.size, f"{n_query} queries are more than the {row.size} keys, which include theirs")


def _named(shape: str) -> tuple[Design, int, int] | None:
    """The design, queries and sequences of a shape that begins with a model's name."""
    name, _, rest = shape.partition("x")
    if name not in MODELS:
        return None
    n_query, n_seq = [*parse_shape(rest or "1", "QUERIES[xSEQUENCES]", {}), 1][:2]
    return MODELS[name], n_query, n_seq


def _model_layer(row: Row) -> Layer | None:
    if not (named := _named(row.shape)):
        return None
    design, n_query, n_seq = named
    _require_heads(row, design.n_head, design.n_kv_head, n_query)
    widest = max(
        row.size * max(design.n_kv_head * design.head_dim, n_query), 2 * n_query * design.n_head * design.head_dim
    )
    require(
        n_seq * widest <= _MOST_VALUES,
        f"{row.shape} at {row.size} keys is too large: an array would have over 2^29 values",
    )
    return Layer(design, n_query, row.size, n_seq, most_queries=4)


def _layer_cases(spec: Spec, path: str, small: Sequence[_Step], large: Sequence[_Step]) -> list[Case]:
    def case(name: str, layer: Layer, is_large: bool) -> Case:
        name += f", {'whole' if is_large else 'small'} layer, "
        name += f"{layer.n_seq} x {layer.n_query} queries, {layer.n_key} keys"
        return spec.case(f"prepare+{path}", name, layer, is_large, HOST_RUNS if is_large else 1)

    return [case(name, Layer(_DESIGNS[name], *step), False) for name, step in product(_DESIGNS, small)] + [
        case(name, Layer(MODELS[name], *step, most_queries=4), True) for name, step in product(MODELS, large)
    ]


class DecodeSpec(Spec):
    rule = "decode_attention"
    subject = "one decode attention; or with a model for the heads, as in qwen-35bx4, all between its products"
    columns = {
        "stock": STOCK,
        "op": Column(REPLAYED, needing("framework", _replayed), GPU),
        "host": HOST,
        "floor": FLOOR,
    }
    shape_form = "HEADSxKV_HEADSxQUERIES[xSEQUENCES]"
    shapes = ("40x8x1", "32x8x1", "32x2x1", "64x4x4")
    unit = "keys"
    sizes = {"32x2x1": (4096, 32768, 131072), "64x4x4": (4096,), **dict.fromkeys(ANY_DEVICE, (4096, 32768))}
    example = "--shapes 32x2x1 --tokens 4096 32768"

    def workload(self, row: Row) -> Attention | Layer:
        if layer := _model_layer(row):
            return layer
        n_head, n_kv_head, n_query, n_seq = [*self.parse(row.shape), 1][:4]
        _require_heads(row, n_head, n_kv_head, n_query)
        fits = n_seq * row.size * max(n_kv_head * HEAD_DIM, n_head * n_query) <= _MOST_VALUES
        require(fits, f"{row.shape} at {row.size} keys is too large: k or the scores would have over 2^29 values")
        return Attention(partial(draw_prompt, Prompt(n_head, n_kv_head, n_query, row.size, n_seq)))

    def _case(self, shape: AttentionShape, cache_type: str, form: str) -> Case:
        drawn_as, converted_to = (cache_type, "") if cache_type in CACHE_TYPES else ("float16", cache_type)
        workload = Attention(partial(_draw, shape, drawn_as, form), converted_to)
        return self.case("split-kv", _name(shape, cache_type, form), workload, shape == _LONG, HOST_RUNS)

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        small = [
            Case(f"{_name(*given)}, split {n_split}", partial(_through_the_api, *given, n_split))
            for given in product(_SPLITS, CACHE_TYPES, _FORMS)
            for n_split in _SPLITS[given[0]]
        ]
        others = [
            self.case("split-kv", f"{prompt}, {kind}, {form}", Attention(partial(draw_form, prompt, form), kind))
            for prompt, kind, form in _OTHER_DIMS
        ]
        full = [(*step, step[2] > 1, False) for step in _FULL_STEPS]
        layers = self.job(others + _layer_cases(self, "split-kv", _STEPS, full), "-layers")
        if sanitized:
            quantized = self.job([self._case(*given) for given in _QUANTIZED], "-quantized")
            return [Job("attention", small), quantized, layers]
        long = product([_LONG], CACHE_TYPES, ("plain", "pages"))
        calls = small + [Case(_name(*given), partial(_through_the_api, *given, None), large=True) for given in long]
        return [Job("attention", calls), self.job([self._case(*given) for given in _IN_HOST + _QUANTIZED]), layers]

    def trials(self, card: Card) -> list[Trial]:
        """One for each layout of heads, and for each model's layer. Their size is a sequence's keys."""
        builds = {heads: [partial(_tuned, heads, n_seq) for n_seq in (1, 4)] for heads in _TUNED_HEADS}
        layers = {
            f"{each.n_head}/{each.n_kv_head}/{each.head_dim}": [partial(_tuned_layer, each, n_seq) for n_seq in (1, 4)]
            for each in MODELS.values()
        }
        trials = [self.trial(builds[heads], _TUNED_KEYS, "{}/{}".format(*heads), common=False) for heads in builds]
        return trials + [self.trial(layers[case], _TUNED_LAYER_KEYS, case, common=False) for case in layers]


# A tile has 128 pairs of a query and a head, and 128 or 64 keys. A ring has up to three tiles.
_FEW_ROWS = Prompt(5, 1, 27, 1154)  # so that the keys are split
_MANY_ROWS = Prompt(4, 2, 70, 514, 2)
# Latent heads have tiles of 64 rows. The CUDA host takes them only in groups, with a mask, and with 256 keys at a time.
_LATENT = Prompt(4, 1, 21, 512, head_dim=576)
_SMALL = [
    *((prompt, "f16", form) for prompt in (_FEW_ROWS, _MANY_ROWS) for form in FORMS),
    *((replace(_FEW_ROWS, n_key=770, head_dim=dim), kind, "slots") for dim in HEAD_DIMS for kind in STORED_TYPES),
    *((replace(_MANY_ROWS, n_key=300, head_dim=dim), "f16", "sinks") for dim in (64, 256)),
    *((Prompt(3, 3, 17, 200, head_dim=64), kinds, "holes") for kinds in ("q8_0 q4_0", "q4_0 f16", "f16 bf16")),
    # With eight tiles of rows, a cache that is not F16 is expanded first.
    (Prompt(16, 2, 114, 258, 2, 64), "bf16", "slots"),
    *((Prompt(16, 2, 114, 258, 2, 64), kinds, form) for kinds, form in (("q8_0", "slots"), ("f16 q4_0", "sinks"))),
    (Prompt(1, 1, 300, 300), "f16", "causal"),
    (Prompt(2, 1, 33, 77), "f16", "no mask"),
    (Prompt(2, 1, 17, 33 * 128, 1, 64), "bf16", "window"),
    *((_LATENT, "f16", form) for form in LATENT_FORMS),
    *(
        (Prompt(8, 2, 17, 256, 2, dim), kind, "slots")
        for dim, kind in zip(2 * LATENT_HEAD_DIMS, STORED_TYPES, strict=True)
    ),
    (Prompt(32, 1, 17, 256, head_dim=576), "q8_0", "causal"),  # expanded
    (Prompt(2, 1, 256, 256, head_dim=512), "f16", "causal"),  # with 1, 2, 3 and 4 tiles of keys
]
# These fill an H100 with no split, and go round the rings many times.
_LARGE = [
    *((Prompt(16, 2, 1024, 4608, head_dim=dim), "f16", "causal") for dim in HEAD_DIMS),
    *((Prompt(40, 8, 200, 4608, 2), kind, "slots") for kind in STORED_TYPES),
    *((Prompt(32, 2, 512, 4608), "f16", form) for form in ("window", "alibi", "soft cap", "shuffled rows")),
    (Prompt(16, 4, 256, 70016), "q8_0", "alibi"),  # in two slabs
    (Prompt(32, 2, 32, 32768), "f16", "causal"),
    *((Prompt(20, 1, 512, 4608, head_dim=dim), "f16", "causal") for dim in LATENT_HEAD_DIMS),
    *((Prompt(32, 1, 200, 2304, 2, 576), kind, "slots") for kind in ("f16", "q8_0")),
]

_TUNED_QUERIES = (32, 128, 512, 2048)
_DEPTHS = (0, 8192)  # the keys before the prompt's own
_PADDING = 256  # of the keys, as in llama.cpp


def _tuned_prompt(head_dim: int, kind: str, depth: int, n_query: int) -> Attention:
    prompt = Prompt(
        32, 1 if head_dim in LATENT_HEAD_DIMS else 4, n_query, depth + max(n_query, _PADDING), head_dim=head_dim
    )
    return Attention(partial(draw_prompt, prompt), kind)


def _draw_timed(prompt: Prompt) -> AttentionProblem:
    """PyTorch's causal mask starts at the first key, so at any depth every query sees every key."""
    problem = draw_prompt(prompt)
    return problem if prompt.n_query == prompt.n_key else replace(problem, mask=np.zeros_like(problem.mask))


def in_pytorch(given: Attention | Layer, backend: str = "CUDNN_ATTENTION") -> Prepared:
    """The mask must be causal if there are as many queries as keys, and otherwise zero."""
    work = _require_node(given)
    framework, problem, kernels = work.place.torch, work.problem, importlib.import_module("torch.nn.attention")
    q, k, v = (framework.upload(each.astype(np.float16)).transpose(1, 2) for each in (problem.q, problem.k, problem.v))

    def attend() -> Array:
        with kernels.sdpa_kernel(getattr(kernels.SDPBackend, backend)):
            return framework.module.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=q.shape[2] == k.shape[2], scale=problem.scale, enable_gqa=True
            )

    error = work.error([framework.download(attend().transpose(1, 2)).astype(np.float32)], PEER_ATTENTION)
    synchronize, n_call = framework.module.get_device_module(q.device).synchronize, work.n_call()
    runnable = Runnable(lambda: [attend() for _ in range(n_call)], synchronize, n_call)
    return runnable, Measured(error, PEER_ATTENTION, backend)


class PrefillSpec(Spec):
    rule = "prefill_attention"
    subject = "one prompt's attention, unmasked if there are earlier keys"
    columns = {
        "stock": STOCK,
        "host": HOST,
        "cudnn": Column("through PyTorch, with F16 queries and output and no mask", needing("torch", in_pytorch), GPU),
    }
    shape_form = "HEADSxKV_HEADSxQUERIES[xHEAD_DIM]"
    shapes = tuple(f"{heads}x{n_query}" for heads in ("40x8", "32x2") for n_query in (8192, 2048, 512))  # 9B and 30B
    unit = "keys"
    sizes = {shape: (65536,) for shape in shapes if not shape.endswith("8192")}
    example = "--shapes 40x8x512 --tokens 16384"

    def runs_on(self, card: Card) -> bool:
        return card.compute_capability == HOPPER

    def default_sizes(self, shape: str, device: str) -> Sequence[int]:
        named = _named(shape)
        return self.sizes.get(shape) or [named[1] if named else self.parse(shape)[2]]

    def workload(self, row: Row) -> Attention | Layer:
        if layer := _model_layer(row):
            return layer
        n_head, n_kv_head, n_query, head_dim = [*self.parse(row.shape), HEAD_DIM][:4]
        _require_heads(row, n_head, n_kv_head, n_query)
        fits = max(n_query * n_head * head_dim, row.size * max(n_kv_head * head_dim, n_query)) <= _MOST_VALUES
        require(fits, f"{row.shape} at {row.size} keys is too large: q, k or the mask would have over 2^29 values")
        return Layers(partial(_draw_timed, Prompt(n_head, n_kv_head, n_query, row.size, 1, head_dim)), most_queries=4)

    def _case(self, prompt: Prompt, kind: str, form: str, large: bool = False) -> Case:
        workload = Attention(partial(draw_form, prompt, form), kind, most_queries=8 if large else 300)
        name = f"{prompt}, {prompt.n_key} keys, {kind}, {form}"
        return self.case(FIRST_PATH, name, workload, large, HOST_RUNS if large else 1)

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        nodes = [self._case(*given) for given in _SMALL] + [self._case(*given, True) for given in _LARGE]
        layers = _layer_cases(self, FIRST_PATH, _PROMPTS, [(1024, 1280, 1, False, False)])
        return [self.job(nodes), self.job(layers, "-layers")]

    def trials(self, card: Card) -> list[Trial]:
        """By head dim and type of cache. Their size is the queries."""
        builds = {
            f"{dim}/{kind}": [partial(_tuned_prompt, dim, kind, depth) for depth in _DEPTHS]
            for dim, kind in product(HEAD_DIMS + LATENT_HEAD_DIMS, STORED_TYPES)
        }
        return [self.trial(builds[case], _TUNED_QUERIES, case, common=False) for case in builds]
