"""The ctypes structs and enums against ggml-ssd.h, as a C compiler reads it."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from ggml_ssd.interop import capi
from ggml_ssd.interop.header import ARGUMENT_TYPES, STRUCTS
from ggml_ssd.ops.indexer import planning as indexer
from ggml_ssd.ops.mamba2 import planning as scan

HEADER = Path(__file__).parents[2] / "ggml" / "include" / "ggml-ssd.h"
NUMBERS = {ctypes.c_int32: "int32_t", ctypes.c_int64: "int64_t", ctypes.c_float: "float", ctypes.c_double: "double"}


def assert_in_c(claims, declarations=""):
    source = declarations + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["cc", "-fsyntax-only", "-Wextra", "-Werror", "-include", HEADER, "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_struct_is_listed():
    assert set(re.findall(r"typedef struct ggml_ssd_(\w+)", HEADER.read_text())) == set(STRUCTS)


@pytest.mark.parametrize("name", STRUCTS)
def test_sizes_offsets_and_types(name):
    struct, c_name = STRUCTS[name], f"ggml_ssd_{name}"
    claims = [f"sizeof({c_name}) == {ctypes.sizeof(struct)}"]
    for field, kind in struct._fields_:
        member, place = f"(({c_name} *)0)->{field}", getattr(struct, field)
        claims += [f"offsetof({c_name}, {field}) == {place.offset}", f"sizeof({member}) == {place.size}"]
        claims += [f"_Generic({member}, {NUMBERS[kind]}: 1, default: 0)"] if kind in NUMBERS else []
    # A field that only C has, even one in what would be padding, is then a missing initializer.
    zeros = ("{0}" if issubclass(kind, ctypes.Structure | ctypes.Array) else "0" for _, kind in struct._fields_)
    assert_in_c(claims, f"{c_name} all = {{{', '.join(zeros)}}};\n")


def test_every_function_with_a_status_has_its_arguments():
    assert set(re.findall(r"ggml_ssd_status\s+(\w+)\(", HEADER.read_text())) == set(ARGUMENT_TYPES)
    params, options = (ctypes.POINTER(STRUCTS[name]) for name in ("scan_params", "scan_options"))
    others = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_void_p]
    assert ARGUMENT_TYPES["ggml_ssd_scan_cuda"] == [params, options, *others]


def test_the_enums():
    types = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "E4M3"}
    values = [(types[name], value) for value, name in enumerate(capi.TYPES)]
    values += [(types[name], value) for name, value in indexer.INDEX_TYPES.items()]
    values += [(f"PATH_{name.replace('-', '_')}", value) for value, name in enumerate(scan.PATHS)]
    values += [(f"PRECISION_{name}", value) for value, name in enumerate(scan.PRECISIONS)]
    assert_in_c(f"GGML_SSD_{name.upper()} == {value}" for name, value in values)
