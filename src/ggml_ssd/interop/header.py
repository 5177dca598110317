"""The structs and functions of ggml-ssd.h, read into ctypes. A test holds the result to a C compiler's."""

import ctypes
import re
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED, _IN_CHECKOUT = (folder / "include" / "ggml-ssd.h" for folder in (_PACKAGE, _PACKAGE.parent.parent / "ggml"))
_CODE = re.sub(r"//.*|\bconst\b", "", (_INSTALLED if _INSTALLED.exists() else _IN_CHECKOUT).read_text("utf-8"))

STRUCTS: dict[str, type[ctypes.Structure]] = {}  # by name, without "ggml_ssd_"


def _variables(declaration: str) -> list[tuple[str, Any]]:
    """The names and types in the likes of `float * A`, `char text[256]` and `ggml_ssd_rows dt_bias, D`."""
    base, declarators = declaration.split(maxsplit=1)
    known = STRUCTS.get(base.removeprefix("ggml_ssd_"))

    def type_of(is_pointer: str, length: str) -> Any:
        if is_pointer:
            return ctypes.POINTER(known) if known else ctypes.c_void_p
        element: Any = known or getattr(ctypes, f"c_{base.removesuffix('_t')}")
        return element * int(length) if length else element

    found = re.findall(r"(\*?)\s*(\w+)(?:\[(\d+)\])?", declarators)
    return [(name, type_of(star, length)) for star, name, length in found]


for _name, _body in re.findall(r"typedef struct ggml_ssd_(\w+) \{(.*?);\s*\}", _CODE, re.DOTALL):
    _fields = [field for declaration in _body.split(";") for field in _variables(declaration)]
    STRUCTS[_name] = type(_name, (ctypes.Structure,), {"_fields_": _fields})

# For each function that returns a status.
ARGUMENT_TYPES = {
    name: [kind for declaration in parameters.split(",") for _, kind in _variables(declaration)]
    for name, parameters in re.findall(r"GGML_SSD_API ggml_ssd_status (\w+)\((.*?)\)", _CODE, re.DOTALL)
}


def struct(name: str, source: object = None, /, **fields: object) -> ctypes.Structure:
    """A new ggml_ssd_`name`. A field that is not given has the value of that attribute of `source`, or else zero."""
    kind = STRUCTS[name]
    return kind(**{field: getattr(source, field) for field, *_ in kind._fields_ if hasattr(source, field)} | fields)
