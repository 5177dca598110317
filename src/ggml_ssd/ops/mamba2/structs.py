"""The scan's part of ggml-ssd.h, in ctypes."""

import ctypes
from ctypes import POINTER, c_char, c_int, c_int32, c_int64, c_void_p

from ggml_ssd.interop.capi import ArgumentError, DeviceFacts, declare

# The enums of the header: a name's position is its value.
PATHS = ("auto", "fused", "gemm", "cpu", "fused-mma")
PRECISIONS = ("fast", "strict")


class Rows(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride_token", c_int64), ("stride_seq", c_int64), ("type", c_int32))


class ScanParams(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("n_head", "head_dim", "n_group", "d_state")),
        *((name, c_int32) for name in ("n_seq", "n_token", "n_slot", "n_snapshot")),
        *((name, Rows) for name in ("x", "dt", "B", "C", "y")),
        *((name, c_void_p) for name in ("A", "state_in", "ids", "cu_seqlens", "state_out")),
    )


class ScanGate(ctypes.Structure):
    _fields_ = tuple((name, Rows) for name in ("dt_bias", "D", "z"))


class ScanOptions(ctypes.Structure):
    _fields_ = (("path", c_int32), ("precision", c_int32))


class ScanPlan(ctypes.Structure):
    _fields_ = (("path", c_int32), ("scratch_bytes", c_int64), ("text", c_char * 256))


declare("ggml_ssd_scan_plan", POINTER(ScanParams), POINTER(ScanOptions), POINTER(DeviceFacts), POINTER(ScanPlan))
declare("ggml_ssd_check_scan", POINTER(ScanParams))
declare("ggml_ssd_scan_cuda", POINTER(ScanParams), POINTER(ScanOptions), c_void_p, c_int64, c_int, c_void_p)
declare(
    "ggml_ssd_gated_scan_cuda",
    POINTER(ScanParams),
    POINTER(ScanGate),
    POINTER(ScanOptions),
    c_void_p,
    c_int64,
    c_int,
    c_void_p,
)
declare("ggml_ssd_scan_cpu", POINTER(ScanParams), c_void_p, c_int64, c_int, c_int)


def options(path: str, precision: str) -> ScanOptions:
    for argument, value, names in (("path", path, PATHS), ("precision", precision, PRECISIONS)):
        if value not in names:
            raise ArgumentError(f"{argument}: expected one of {', '.join(names)}, got {value!r}")
    return ScanOptions(PATHS.index(path), PRECISIONS.index(precision))
