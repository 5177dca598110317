"""A checkpoint's JSON files, read with errors that name the file and the key."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ..errors import ModelError

T = TypeVar("T")
_Test = Callable[[Any], bool]

_LFS_POINTER = b"version https://git-lfs"


def check_not_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_text(path: Path) -> str:
    """The same text, whatever byte order mark and line ends an editor gave it."""
    check_not_lfs_pointer(path)
    try:
        return path.read_text(encoding=json.detect_encoding(path.read_bytes()))
    except UnicodeError as error:
        raise ModelError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path), object_hook=_decode_float)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return content


def _decode_float(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(entry["__float__"])) if entry.keys() == {"__float__"} else entry


class Config:
    """A JSON object. Each getter takes all the spellings of one setting, which must agree. null counts as absent.

    It notes the keys that are asked for, in one record with the sections and views that are made from it.
    """

    def __init__(self, values: Mapping[str, Any], where: str, used: dict[str, Any] | None = None) -> None:
        self._values = values
        self._where = where
        self._used = {} if used is None else used

    @classmethod
    def read(cls, path: Path) -> "Config":
        return cls(read_json(path), str(path))

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    def raw(self, key: str) -> Any:
        self._used.setdefault(key, None)
        return self._values.get(key)

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self._where}: {problem}")

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        def is_size(value: Any) -> bool:
            return _is_whole(value) and least <= value

        return int(self._get(keys, default, is_size, f"a whole number from {least} up"))

    def number(self, *keys: str, default: float | None = None) -> float:
        return float(self._get(keys, default, _is_positive, "a positive number"))

    def numbers(self, key: str, default: list[float]) -> list[float]:
        fits = _list_of(_is_positive, len(default))
        return self._get((key,), default, fits, f"a list of {len(default)} positive numbers")

    def ids(self, key: str, default: list[int] | None = None) -> list[int]:
        """One token's id, or a list of them."""
        value = self._get((key,), default or [], _are_ids, "a token's id, or a list of ids")
        return [int(each) for each in _as_list(value)]

    def id_lists(self, key: str) -> list[list[int]]:
        entries: list[Any] = self._get((key,), [], _list_of(_are_ids), "a list of lists of ids")
        return [list(map(int, _as_list(entry))) for entry in entries]

    def flag(self, *keys: str, default: bool) -> bool:
        return self._get(keys, default, _is_a(bool), "true or false")

    def text(self, *keys: str, default: str | None = None) -> str:
        return self._get(keys, default, _is_a(str), "a string")

    def texts(self, *keys: str, default: list[str] | None = None) -> list[str]:
        return self._get(keys, default, _list_of(_is_a(str)), "a list of strings")

    def section(self, key: str) -> "Config":
        values: dict[str, Any] = self._get((key,), {}, _is_a(dict), "an object")
        return Config(values, f"{self._where}, in {key}", self._used)

    def sections(self, key: str) -> "list[Config]":
        entries: list[dict[str, Any]] = self._get((key,), [], _list_of(_is_a(dict)), "a list of objects")
        return [Config(values, f"{self._where}, in {key}[{index}]", self._used) for index, values in enumerate(entries)]

    def keys_set(self) -> list[str]:
        return [key for key, value in self._values.items() if value is not None]

    def unread(self) -> list[str]:
        return [key for key in self.keys_set() if key not in self._used]

    def used(self) -> dict[str, Any]:
        """Each key that was asked for, and the value that was taken for it, which may be a default."""
        return {key: self._values.get(key, value) for key, value in self._used.items()}

    def only(self, *keys: str) -> "Config":
        return Config({key: self.raw(key) for key in keys}, self._where, self._used)

    def over(self, defaults: "Config") -> "Config":
        """These settings, and those of `defaults` that they lack."""
        own = {key: self._values[key] for key in self.keys_set()}
        return Config({**defaults._values, **own}, self._where, self._used)

    def require(self, **supported: object) -> None:
        """Refuses settings that would make another model than llama.cpp runs."""
        for key, value in supported.items():
            if key in self and self.raw(key) != value:
                raise self.error(f"{key} is {_show(self.raw(key))}, but only {_show(value)} can be converted")
            self._used[key] = value

    def _get(self, keys: tuple[str, ...], default: T | None, is_valid: _Test, expected: str) -> T:
        present = [key for key in keys if key in self]
        if not present:
            if default is None:
                raise self.error(f"{keys[0]} is missing")
            self._used[keys[0]] = default
            return default
        first: T = self.raw(present[0])
        for key in present:
            if not is_valid(self.raw(key)):
                raise self.error(f"{key} should be {expected}, not {_show(self.raw(key))}")
            if self.raw(key) != first:
                raise self.error(f"{present[0]} is {_show(first)} but {key} is {_show(self.raw(key))}; remove one")
        return first


def _is_a(kind: type) -> _Test:
    return lambda value: isinstance(value, kind)


def _list_of(test: _Test, length: int | None = None) -> _Test:
    return lambda value: isinstance(value, list) and length in (None, len(value)) and all(map(test, value))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and -math.inf < value < math.inf


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == int(value) and abs(value) < 2**31


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _are_ids(value: Any) -> bool:
    return all(map(_is_whole, _as_list(value)))


def _is_positive(value: Any) -> bool:
    return _is_number(value) and 0 < value < 1e38  # GGUF stores these as F32


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
