"""Loads a host's libggml into this process, and declares the functions that the driver calls."""

import ctypes
import re
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path
from typing import Any

from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_length", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


_P = c_void_p

# The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_backend_load_all": (None,),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_by_name": (_P, c_char_p),
    "ggml_backend_dev_description": (c_char_p, _P),
    "ggml_backend_dev_init": (_P, _P, c_char_p),
    "ggml_backend_dev_backend_reg": (_P, _P),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_free": (None, _P),
    "ggml_backend_supports_op": (c_bool, _P, _P),
    "ggml_backend_graph_compute_async": (c_int, _P, _P),
    "ggml_backend_synchronize": (None, _P),
    "ggml_backend_alloc_ctx_tensors": (_P, _P, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_tensor_memset": (None, _P, c_uint8, c_size_t, c_size_t),
    "ggml_backend_tensor_copy": (None, _P, _P),
    "ggml_backend_get_default_buffer_type": (_P, _P),
    "ggml_gallocr_new": (_P, _P),
    "ggml_gallocr_alloc_graph": (c_bool, _P, _P),
    "ggml_gallocr_free": (None, _P),
    "ggml_init": (_P, InitParams),
    "ggml_free": (None, _P),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_graph_custom": (_P, _P, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, _P, _P),
    "ggml_graph_n_nodes": (c_int, _P),
    "ggml_graph_node": (_P, _P, c_int),
    "ggml_set_output": (None, _P),
    "ggml_new_tensor": (_P, _P, c_int, c_int, ctypes.POINTER(c_int64)),
    "ggml_nelements": (c_int64, _P),
    "ggml_nbytes": (c_size_t, _P),
    "ggml_element_size": (c_size_t, _P),
    "ggml_blck_size": (c_int64, c_int),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "ggml_get_type_traits": (ctypes.POINTER(TypeTraits), c_int),
    "ggml_log_set": (None, _P, _P),
    "ggml_op_desc": (c_char_p, _P),
    "ggml_view_4d": (_P, _P, _P, *[c_int64] * 4, *[c_size_t] * 4),
    "ggml_reshape_4d": (_P, _P, _P, *[c_int64] * 4),
    **{f"ggml_{name}": (_P, _P, _P) for name in ("cont", "transpose", "silu", "gelu", "relu", "sqr")},
    **{f"ggml_{name}": (_P, _P, _P) for name in ("swiglu", "swiglu_swapped", "sigmoid", "soft_max", "sum_rows")},
    **{f"ggml_{name}": (_P, _P, _P, c_float, c_float) for name in ("clamp", "scale_bias")},
    **{f"ggml_{name}": (_P, _P, _P, c_float) for name in ("scale", "rms_norm")},
    **{f"ggml_{name}": (_P, _P, _P, _P) for name in ("add", "mul", "div", "mul_mat", "cpy", "get_rows", "ssm_conv")},
    **{f"ggml_{name}_split": (_P, _P, _P, _P) for name in ("swiglu", "geglu", "geglu_quick")},
    "ggml_swiglu_oai": (_P, _P, _P, _P, c_float, c_float),
    **{f"ggml_{name}": (_P, _P, _P, _P, _P) for name in ("mul_mat_id", "add_id")},
    "ggml_repeat_4d": (_P, _P, _P, *[c_int64] * 4),
    **{f"ggml_{name}": (_P, _P, _P) for name in ("argmax", "step", "log", "sum")},
    "ggml_sub": (_P, _P, _P, _P),
    "ggml_argsort": (_P, _P, _P, c_int),
    "ggml_cast": (_P, _P, _P, c_int),
    "ggml_concat": (_P, _P, _P, _P, c_int),
    "ggml_set_rows": (_P, _P, _P, _P, _P),
    "ggml_ssm_scan": (_P, *[_P] * 8, c_int64),  # a host with no snapshots ignores the last
    "ggml_add_inplace": (_P, _P, _P, _P),
    "ggml_permute": (_P, _P, _P, *[c_int] * 4),
    "ggml_pool_2d": (_P, _P, _P, *[c_int] * 5, c_float, c_float),
    "ggml_rope_ext": (_P, *[_P] * 4, *[c_int] * 3, *[c_float] * 6),
    "ggml_rope_multi": (_P, *[_P] * 4, c_int, _P, c_int, c_int, *[c_float] * 6),
    "ggml_flash_attn_ext": (_P, *[_P] * 5, *[c_float] * 3),
}

# Older hosts lack these.
_OPTIONAL: dict[str, tuple[Any, ...]] = {
    "ggml_flash_attn_ext_rows": (_P, *[_P] * 6, *[c_float] * 3),
    "ggml_flash_attn_ext_add_sinks": (None, _P, _P),
    "ggml_flash_attn_ext_set_n_kv_max": (None, _P, c_int),
    "ggml_prec_set_acc": (c_bool, _P, c_int),
    "ggml_softplus": (_P, _P, _P),
    "ggml_gated_delta_net": (_P, *[_P] * 7, c_int64),
    "ggml_top_k": (_P, _P, _P, c_int),
    "ggml_fill": (_P, _P, _P, c_float),
    "ggml_cumsum": (_P, _P, _P),
}


def _open(path: Path) -> ctypes.CDLL:
    """Libraries that pip installed have no run path, so those that one needs are opened for it, from its folder."""
    opened = {path}
    while True:
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            missing = re.match(r"([^/:]+): cannot open shared object", str(error))
            needed = path.with_name(missing[1]) if missing else path
            if needed in opened or not needed.is_file():
                raise UserError(f"{path} does not load: {error}") from None
            opened.add(needed)
            _open(needed)


def load(host: Host) -> ctypes.CDLL:
    if not (path := host.library("libggml.so")):
        raise UserError(f"the llama.cpp in {host.bin_dir} has no libggml.so, so it is a static build")
    ggml = _open(path)
    for name, (restype, *argtypes) in (_SIGNATURES | _OPTIONAL).items():
        if function := getattr(ggml, name, None):
            function.restype, function.argtypes = restype, argtypes
        elif name in _SIGNATURES:
            raise UserError(f"{path} has no {name}, so this llama.cpp is too old or too new")
    return ggml
