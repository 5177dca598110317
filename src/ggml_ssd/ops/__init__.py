"""The kernels as ops on NumPy, PyTorch and CuPy arrays, through the library's C API."""

from ggml_ssd.ops.attention import AttentionResult, decode_attention
from ggml_ssd.ops.attention_planning import AttentionCosts, AttentionPlan, AttentionShape, plan_attention
from ggml_ssd.ops.capi import ArgumentError, LibraryError, UnsupportedError
from ggml_ssd.ops.indexer import IndexResult, index_pages
from ggml_ssd.ops.indexer_planning import IndexPlan, IndexShape, plan_index
from ggml_ssd.ops.launch import ScanResult, scan
from ggml_ssd.ops.planning import Device, Plan, Shape, plan

__all__ = [
    "ArgumentError",
    "AttentionCosts",
    "AttentionPlan",
    "AttentionResult",
    "AttentionShape",
    "Device",
    "IndexPlan",
    "IndexResult",
    "IndexShape",
    "LibraryError",
    "Plan",
    "ScanResult",
    "Shape",
    "UnsupportedError",
    "decode_attention",
    "index_pages",
    "plan",
    "plan_attention",
    "plan_index",
    "scan",
]
