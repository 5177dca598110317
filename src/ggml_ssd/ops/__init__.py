"""The kernels as ops on NumPy, PyTorch and CuPy arrays, through the library's C API.

Each op has a folder here. Each of its rules has a spec there, and a line in `registry`.
"""

from ggml_ssd.interop.capi import ArgumentError, LibraryError, UnsupportedError
from ggml_ssd.interop.device import Device
from ggml_ssd.ops.attention.launch import AttentionResult, decode_attention
from ggml_ssd.ops.attention.planning import AttentionCosts, AttentionPlan, AttentionShape, plan_attention
from ggml_ssd.ops.indexer.launch import IndexResult, index_pages
from ggml_ssd.ops.indexer.planning import IndexPlan, IndexShape, plan_index
from ggml_ssd.ops.mamba2.launch import ScanResult, scan
from ggml_ssd.ops.mamba2.planning import Plan, Shape, plan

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
