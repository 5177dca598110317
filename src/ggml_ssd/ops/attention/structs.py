"""Decode attention's part of ggml-ssd.h, in ctypes."""

import ctypes
from ctypes import POINTER, c_char, c_double, c_float, c_int, c_int32, c_int64, c_void_p

from ggml_ssd.interop.capi import DeviceFacts, Heads, declare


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


_CALL = (POINTER(AttentionParams), POINTER(AttentionOptions))
declare("ggml_ssd_plan_attention", *_CALL, POINTER(DeviceFacts), POINTER(AttentionPlan))
declare("ggml_ssd_check_attention", POINTER(AttentionParams))
declare("ggml_ssd_attention_cuda", *_CALL, c_void_p, c_int64, c_int, c_void_p)
