"""The scan as an op on NumPy, PyTorch and CuPy arrays, through the library's C API."""

from ggml_ssd.ops.capi import ArgumentError, LibraryError, UnsupportedError
from ggml_ssd.ops.launch import ScanResult, scan
from ggml_ssd.ops.planning import Device, Plan, Shape, plan

__all__ = [
    "ArgumentError",
    "Device",
    "LibraryError",
    "Plan",
    "ScanResult",
    "Shape",
    "UnsupportedError",
    "plan",
    "scan",
]
