"""Turns the flags of a llama-server or a llama-bench into the work to explain."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host

_LONG_NAMES = {
    "-p": ("--n-prompt",),
    "-n": ("--n-gen",),
    "-d": ("--n-depth",),
    "-pg": (),
    "-b": ("--batch-size",),
    "-ub": ("--ubatch-size",),
    "-fa": ("--flash-attn",),
    "-ngl": ("--n-gpu-layers", "--gpu-layers"),
    "-ncmoe": ("--n-cpu-moe",),
    "-cmoe": ("--cpu-moe",),
    "-nopo": ("--no-op-offload",),
    "-ctk": ("--cache-type-k",),
    "-ctv": ("--cache-type-v",),
    "-t": ("--threads",),
    "-lm": ("--load-mode",),
    "-embd": ("--embeddings", "--embedding"),
}
_SHORT_NAMES = {name: short for short, names in _LONG_NAMES.items() for name in (short, *names)}
# What a server means by a flag that it gives no value.
_BARE_VALUES = {"-fa": "1", "-cmoe": "1", "-nopo": "1", "-embd": "1"}
_PLACING = ("-ngl", "-ncmoe", "-cmoe", "-nopo")
_FLAG = re.compile(r"--?[a-zA-Z][\w.-]*")
_ALL_LAYERS = 9999


@dataclass(frozen=True)
class Work:
    values: dict[str, str]  # by the flag's short name
    ignored: list[str]  # the names alone, as a value may be a secret

    @property
    def flags(self) -> list[str]:
        return _words(self.values)

    def bench_flags(self, changes: dict[str, str] | None = None) -> list[str]:
        """Those for a llama-bench that has no GPU to place anything on."""
        return _words({flag: value for flag, value in (self.values | (changes or {})).items() if flag not in _PLACING})

    @property
    def depth(self) -> int:
        return self.number("-d", 0)

    @property
    def placement(self) -> str:
        """The value of GGML_SSD_EXPLAIN_PLACEMENT."""
        n_gpu_layer = -1 if self.values.get("-ngl") in ("all", "auto") else self.number("-ngl", -1)
        n_cpu_moe = _ALL_LAYERS if "-cmoe" in self.values else self.number("-ncmoe", 0)
        return f"{n_gpu_layer} {n_cpu_moe} {int(not self.number('-nopo', 0))}"

    def number(self, flag: str, default: int) -> int:
        value = self.values.get(flag, str(default))
        if not re.fullmatch(r"-1|[0-9]{1,9}", value):
            raise UserError(f"{flag} needs one whole number, not {value!r}")
        return int(value)


def read_work(host: Host, flags: Sequence[str], usual: Sequence[str]) -> Work:
    """`usual` gives the values of the flags that are not named."""
    values, ignored = dict(zip(usual[::2], usual[1::2], strict=True)), []
    given = _grouped(flags)
    for name, words in given:
        if not (flag := _SHORT_NAMES.get(name)):
            ignored.append(name)
        elif len(words) > 1 or not (words or flag in _BARE_VALUES):
            raise UserError(f"{name} needs one value")
        elif (flag, words) != ("-n", ["-1"]):  # with which a server generates without end
            values[flag] = words[0] if words else _BARE_VALUES[flag]
    _refuse_unknown(host, ignored)
    work = Work(values, list(dict.fromkeys(ignored)))
    if all(_SHORT_NAMES.get(name) != "-p" for name, _ in given) and "-ub" in usual and values["-ub"].isdecimal():
        values["-p"] = str(max(work.number("-p", 0), work.number("-ub", 0)))  # so that it fills a ubatch
    if work.depth and (lists := [flag for flag, value in values.items() if _is_list(flag, value)]):
        raise UserError(f"with -d, give one value for {' and '.join(lists)}")
    return work


def _is_list(flag: str, value: str) -> bool:
    return flag != "-pg" and bool(re.search(r",|\d-\d", value))


def _words(values: dict[str, str]) -> list[str]:
    return [word for flag, value in values.items() for word in ((flag,) if flag == "-cmoe" else (flag, value))]


def _grouped(flags: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag, with the words that follow it."""
    groups: list[tuple[str, list[str]]] = []
    for word in flags:
        if _FLAG.fullmatch(word):
            groups.append((word.replace("_", "-"), []))
        elif groups and not word.startswith("--"):
            groups[-1][1].append(word)
        else:
            raise UserError(f"{word.partition('=')[0]!r} is not a flag with its value after a space, as in -ub 512")
    return groups


def _refuse_unknown(host: Host, names: Sequence[str]) -> None:
    """A host without a server cannot tell a server's flag from a mistake."""
    if not (names and host.find_command("llama-server")):
        return
    unknown = list(names)
    for tool in ("llama-server", "llama-bench"):
        text = host.run(tool, "--help", environment=host.environment() | {"CUDA_VISIBLE_DEVICES": ""})
        if not (unknown := [name for name in unknown if name not in _FLAG.findall(text)]):
            return
    raise UserError(f"neither llama-server nor llama-bench has the flag {', '.join(unknown)}")
