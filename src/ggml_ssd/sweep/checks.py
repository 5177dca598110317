"""Checks the types and ranges in a saved sweep, which may have been edited. Each failure names the value's place."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class _Kind(NamedTuple):
    name: str
    holds: Callable[[Any], bool]


def _whole(least: int) -> _Kind:
    return _Kind(f"a whole number from {least} up", lambda value: type(value) is int and least <= value < 2**63)


def _list_of(name: str, holds: Callable[[Any], bool]) -> _Kind:
    return _Kind(name, lambda value: isinstance(value, list) and all(map(holds, value)))


def _or_null(kind: _Kind) -> _Kind:
    return _Kind(f"{kind.name} or null", lambda value: value is None or kind.holds(value))


def _is_speed(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30  # so that no variance or ratio overflows


def _is_plain(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else not isinstance(value, list | dict)


def _rising(kind: _Kind) -> _Kind:
    values = _list_of("", kind.holds)
    return _Kind(
        f"a rising list, each {kind.name}", lambda value: values.holds(value) and [] != value == sorted(set(value))
    )


_COUNT, _SIZE = _whole(0), _whole(1)
_TEXT = _Kind("a string", lambda value: isinstance(value, str))
_TEXTS = _list_of("a list of strings", _TEXT.holds)
_OBJECT = _Kind("an object", lambda value: isinstance(value, dict))
_PLAIN = _Kind("a string, a finite number, a boolean or null", _is_plain)
_OBJECTS = _list_of("objects", _OBJECT.holds)
_NULL = _Kind("null", lambda value: value is None)

_SWEEP = {
    "plan": _OBJECT,
    "environment": _OBJECT,
    "started": _TEXT,
    "rows": _OBJECTS,
    "parallel_rows": _OBJECTS,
    "reports": _or_null(_OBJECT),
}
_PLAN = {
    "n_prompt": _SIZE,
    "prompts": _rising(_SIZE),
    "depths": _rising(_COUNT),
    "cpu_moe_layers": _rising(_COUNT),
    "n_gen": _COUNT,
    "n_batch": _SIZE,
    "ubatches": _rising(_SIZE),
    "repetitions": _SIZE,
    "rounds": _SIZE,
    "flash_attn": _TEXT,
    "other_flags": _TEXTS,
}
_ENVIRONMENT = {"model": _TEXT, "model_bytes": _COUNT, "min_tokens": _COUNT}
_ROW = {"ubatch": _or_null(_SIZE), "stock": _OBJECT, "ours": _OBJECT, "lowered": _or_null(_OBJECT), "n_seq": _NULL}
_ROW |= dict.fromkeys(("n_prompt", "depth", "n_cpu_moe"), _COUNT)
_PARALLEL_ROW = _ROW | {"ubatch": _NULL, "lowered": _NULL, "n_seq": _SIZE}
_SERIES = {
    "samples": _list_of("speeds", _is_speed),
    "paths": _TEXTS,
    "declined": _TEXTS,
    "taken": _Kind("counts by rule", lambda value: isinstance(value, dict) and all(map(_COUNT.holds, value.values()))),
    "scratch_bytes": _COUNT,
    "failure": _or_null(_TEXT),
}


def check_document(data: Mapping[str, Any]) -> None:
    """Raises ValueError for a wrong value. A missing one is left for its reader to find."""
    _check(data, _SWEEP, "")
    _check(data["plan"], _PLAN, "plan.")
    reports = data.get("reports") or {}
    _check(reports, dict.fromkeys(reports, _TEXT), "reports.")
    _check(data["environment"], dict.fromkeys(data["environment"], _PLAIN) | _ENVIRONMENT, "environment.")
    for key, kinds in (("rows", _ROW), ("parallel_rows", _PARALLEL_ROW)):
        for index, row in enumerate(data.get(key, [])):
            _check(row, kinds, f"{key}[{index}].")
            for name in ("stock", "ours", "lowered"):
                _check(row[name] or {}, _SERIES, f"{key}[{index}].{name}.")


def _check(values: Mapping[str, Any], kinds: Mapping[str, _Kind], where: str) -> None:
    for key, kind in kinds.items():
        if key in values and not kind.holds(values[key]):
            raise ValueError(f"{where}{key} holds {json.dumps(values[key]):.60}, not {kind.name}")
