"""A problem as a FLASH_ATTN_EXT node, with the views that llama.cpp gives it."""

import contextlib
import math
from dataclasses import replace

import numpy as np

from ggml_ssd.ggml.graph import PRECISION_F32, Graph, Tensor
from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.ops.attention.problems import AttentionProblem


def _values_in(graph: Graph, k: Tensor, problem: AttentionProblem) -> Tensor:
    """The view of dense latent keys that is their values. Its strides count blocks, if they are quantized."""
    head = graph.api.ggml_nbytes(k) // graph.api.ggml_element_size(k) // math.prod(problem.k.shape[:-1])
    strides = tuple(head * math.prod(problem.k.shape[axis:-1]) for axis in range(1, problem.k.ndim))
    return graph.view(k, problem.v.shape, strides)


def add_attention(graph: Graph, problem: AttentionProblem, **tensors: Tensor) -> Tensor:
    """The node, which is not yet expanded. `tensors` stand in for the problem's arrays, and have their shapes."""
    if problem.lengths is not None or problem.page_table is not None or problem.causal:
        raise ValueError("FLASH_ATTN_EXT has no lengths, page table or causal flag: use a mask, and kv_rows")
    if problem.mask is None and (problem.kv_rows is not None or problem.max_bias):
        raise ValueError("FLASH_ATTN_EXT needs a mask with kv_rows, and with ALiBi")

    def source(name: str) -> Tensor | None:
        values = getattr(problem, name)
        return tensors.get(name) or (None if values is None else graph.input(values))

    if problem.is_latent and "v" not in tensors:
        k = tensors.get("k") or graph.input(problem.k)
        tensors |= {"k": k, "v": _values_in(graph, k, problem)}
    sources = [*(graph.op("permute", source(name), 0, 2, 1, 3) for name in "qkv"), source("mask")]
    numbers = (problem.scale, problem.max_bias, problem.soft_cap)
    if rows := source("kv_rows"):
        node = graph.op("flash_attn_ext_rows", *sources, rows, *numbers)
    else:
        node = graph.op("flash_attn_ext", *sources, *numbers)
    if sinks := source("sinks"):
        graph.amend("flash_attn_ext_add_sinks", node, sinks)
    with contextlib.suppress(UnsupportedError):  # an older host then uses its default precision
        graph.amend("prec_set_acc", node, PRECISION_F32)
    return node


def with_quantized_cache(
    graph: Graph, problem: AttentionProblem, k_type: str, v_type: str = ""
) -> tuple[AttentionProblem, dict[str, Tensor]]:
    """K and V as inputs of these types, and the problem with their values in F16, as the kernel decodes them."""
    from gguf import GGMLQuantizationType, dequantize, quantize

    tensors, values = {}, []
    for name, type_name in (("k", k_type), ("v", v_type or k_type)):
        if type_name == "f16":
            values.append(getattr(problem, name))
            continue
        kind, given = GGMLQuantizationType[type_name.upper()], getattr(problem, name)
        with np.errstate(invalid="ignore"):  # rows that no key uses hold NaN
            blocks = quantize(given.astype(np.float32), kind)
        tensors[name] = graph.encoded_input(blocks, kind, given.shape)
        values.append(dequantize(blocks, kind).astype(np.float16))
    if problem.is_latent:
        tensors.pop("v", None)
    return replace(problem, k=values[0], v=values[1]), tensors
