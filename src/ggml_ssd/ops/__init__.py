"""The kernels as ops on NumPy, PyTorch and CuPy arrays, through the library's C API.

Each op has a folder here, and a line in `registry`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ggml_ssd.interop.capi import ArgumentError, LibraryError, UnsupportedError
    from ggml_ssd.interop.device import Device
    from ggml_ssd.ops.attention.launch import AttentionResult, decode_attention
    from ggml_ssd.ops.attention.planning import AttentionCosts, AttentionPlan, AttentionShape, plan_attention
    from ggml_ssd.ops.indexer.launch import IndexResult, index_pages
    from ggml_ssd.ops.indexer.planning import IndexPlan, IndexShape, plan_index
    from ggml_ssd.ops.ssm_scan.launch import ScanResult, scan
    from ggml_ssd.ops.ssm_scan.planning import Plan, Shape, plan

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

# The bindings bring in NumPy, and the command line imports this package at start-up.
_HOMES = {
    "interop.capi": ("ArgumentError", "LibraryError", "UnsupportedError"),
    "interop.device": ("Device",),
    "ops.attention.launch": ("AttentionResult", "decode_attention"),
    "ops.attention.planning": ("AttentionCosts", "AttentionPlan", "AttentionShape", "plan_attention"),
    "ops.indexer.launch": ("IndexResult", "index_pages"),
    "ops.indexer.planning": ("IndexPlan", "IndexShape", "plan_index"),
    "ops.ssm_scan.launch": ("ScanResult", "scan"),
    "ops.ssm_scan.planning": ("Plan", "Shape", "plan"),
}

if not TYPE_CHECKING:  # so that type checkers still find a misspelt name

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"ggml_ssd.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
