"""The delta rule's part of ggml-ssd.h, in ctypes."""

import ctypes
from ctypes import POINTER, c_char, c_float, c_int, c_int32, c_int64, c_void_p

from ggml_ssd.interop.capi import DeviceFacts, Heads, declare


class DeltaParams(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("n_seq", "n_token", "n_key_head", "n_head", "n_slot", "n_snapshot")),
        *((name, c_int32) for name in ("grouped", "gates_channels", "normalises_qk")),
        *((name, c_float) for name in ("qk_epsilon", "scale")),
        *((name, Heads) for name in ("q", "k", "v", "g", "beta", "out")),
        *((name, c_void_p) for name in ("state_in", "ids", "state_out")),
    )


class DeltaMixer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("conv_weights", "history", "next_history", "A", "dt_bias", "norm_weights")),
        ("z", Heads),
        ("norm_epsilon", c_float),
        ("gate_is_sigmoid", c_int32),
    )


class DeltaPlan(ctypes.Structure):
    _fields_ = (("n_warp", c_int32), ("scratch_bytes", c_int64), ("text", c_char * 256))


_PROBLEM = (POINTER(DeltaParams), POINTER(DeltaMixer), c_int)
declare("ggml_ssd_plan_delta", *_PROBLEM, POINTER(DeviceFacts), POINTER(DeltaPlan))
declare("ggml_ssd_delta_cuda", *_PROBLEM, c_void_p, c_int64, c_int, c_void_p)
