"""ggml-ssd.h in ctypes: its structs, its enums, and its statuses as exceptions."""

import ctypes
import functools
from ctypes import POINTER, c_char, c_char_p, c_double, c_float, c_int, c_int32, c_int64, c_void_p
from typing import Any

from ggml_ssd.errors import UserError
from ggml_ssd.library import library_path

INDEX_TYPES = {"float8_e4m3fn": 3, "float16": 1}
# The enums of the header: a name's position is its value.
TYPES = ("float32", "float16", "bfloat16")
PATHS = ("auto", "fused", "gemm", "cpu", "fused-mma")
PRECISIONS = ("fast", "strict")


class ArgumentError(UserError, ValueError):
    """An argument has the wrong shape, type, layout, device or value. The message starts with its name."""


class UnsupportedError(UserError):
    """The path that was asked for cannot run this problem on this device."""


class LibraryError(UserError):
    """CUDA or cuBLAS is missing, or reported an error."""


class Rows(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride_token", c_int64), ("stride_seq", c_int64), ("type", c_int32))


class ScanParams(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("n_head", "head_dim", "n_group", "d_state")),
        *((name, c_int32) for name in ("n_seq", "n_token", "n_slot", "n_snapshot")),
        *((name, Rows) for name in ("x", "dt", "B", "C", "y")),
        *((name, c_void_p) for name in ("A", "state_in", "ids", "cu_seqlens", "state_out")),
    )


class ScanOptions(ctypes.Structure):
    _fields_ = (("path", c_int32), ("precision", c_int32))


class DeviceFacts(ctypes.Structure):
    _fields_ = (("compute_capability", c_int32), ("n_processor", c_int32), ("shared_bytes", c_int64))


class ScanPlan(ctypes.Structure):
    _fields_ = (("path", c_int32), ("scratch_bytes", c_int64), ("text", c_char * 256))


class Heads(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("stride_head", "stride_token", "stride_seq")),
        ("type", c_int32),
    )


class Mask(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("stride_query", "stride_head", "stride_seq")),
        *((name, c_int32) for name in ("n_head", "n_seq")),
    )


class AttentionParams(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("n_seq", "n_query", "n_head", "n_kv_head", "n_key")),
        *((name, c_int32) for name in ("n_page", "page_size", "causal", "window")),
        *((name, c_float) for name in ("scale", "soft_cap", "max_bias")),
        *((name, Heads) for name in ("q", "k", "v", "out")),
        ("mask", Mask),
        *((name, c_void_p) for name in ("lengths", "page_table", "sinks")),
    )


class AttentionCosts(ctypes.Structure):
    _fields_ = (
        *((name, c_double) for name in ("block", "combine_wave", "combine_floor")),
        *((name, c_int32) for name in ("least_tiles", "any_split")),
    )


class AttentionOptions(ctypes.Structure):
    _fields_ = (("n_split", c_int32), ("costs", POINTER(AttentionCosts)))


class AttentionPlan(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("tile_rows", "n_unit", "n_split", "longest_first")),
        ("cost", c_double),
        ("scratch_bytes", c_int64),
        ("text", c_char * 256),
    )


class IndexParams(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("n_seq", "n_token", "n_head", "max_keys", "n_page", "type")),
        *((name, c_void_p) for name in ("q", "keys", "cu_queries", "lengths", "page_table", "scores")),
        ("score_pitch", c_int64),
        *((name, c_void_p) for name in ("selected", "fault")),
    )


class IndexPlan(ctypes.Structure):
    _fields_ = (("run_pages", c_int32), ("n_block", c_int32), ("scratch_bytes", c_int64), ("text", c_char * 256))


_ATTENTION = [POINTER(AttentionParams), POINTER(AttentionOptions)]
_FUNCTIONS_WITH_STATUS: dict[str, list[Any]] = {
    "ggml_ssd_cuda_device": [c_int, POINTER(DeviceFacts)],
    "ggml_ssd_scan_plan": [POINTER(ScanParams), POINTER(ScanOptions), POINTER(DeviceFacts), POINTER(ScanPlan)],
    "ggml_ssd_scan_cuda": [POINTER(ScanParams), POINTER(ScanOptions), c_void_p, c_int64, c_int, c_void_p],
    "ggml_ssd_scan_cpu": [POINTER(ScanParams), c_void_p, c_int64, c_int, c_int],
    "ggml_ssd_plan_attention": [*_ATTENTION, POINTER(DeviceFacts), POINTER(AttentionPlan)],
    "ggml_ssd_attention_cuda": [*_ATTENTION, c_void_p, c_int64, c_int, c_void_p],
    "ggml_ssd_plan_index": [POINTER(IndexParams), c_int, POINTER(DeviceFacts), POINTER(IndexPlan)],
    "ggml_ssd_index_cuda": [POINTER(IndexParams), POINTER(IndexPlan), c_void_p, c_int64, c_int, c_void_p],
}


def _raise_on_failure(status: Any, _function: object, _arguments: object) -> Any:
    """Runs on the thread that made the call, which is the one that holds its cause."""
    if status != 0:
        cause = library().ggml_ssd_last_error().decode(errors="replace")
        raise {1: ArgumentError, 2: UnsupportedError}.get(status, LibraryError)(cause)
    return status


@functools.cache
def library() -> ctypes.CDLL:
    """The loaded library. A function that returns a status raises when it fails."""
    loaded = ctypes.CDLL(str(library_path()))
    for name, argtypes in _FUNCTIONS_WITH_STATUS.items():
        function = getattr(loaded, name)
        function.argtypes = argtypes
        function.errcheck = _raise_on_failure
    loaded.ggml_ssd_last_error.restype = c_char_p
    return loaded


def options(path: str, precision: str) -> ScanOptions:
    for argument, value, names in (("path", path, PATHS), ("precision", precision, PRECISIONS)):
        if value not in names:
            raise ArgumentError(f"{argument}: expected one of {', '.join(names)}, got {value!r}")
    return ScanOptions(PATHS.index(path), PRECISIONS.index(precision))
