"""What a sweep is to measure, from llama-bench's own flags."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from ggml_ssd.errors import UserError

DEFAULT_UBATCHES = tuple(32 << power for power in range(9))
DEFAULT_SEQUENCES = (4, 8, 32)
SEQUENCES_FLAG = "-npl"  # llama-batched-bench's

# The flags that the plan sets for each run. llama-bench would add a second value to the first.
_SHORT_NAMES = {
    "--n-prompt": "-p",
    "--n-depth": "-d",
    "--n-cpu-moe": "-ncmoe",
    "--n-gen": "-n",
    "--batch-size": "-b",
    "--ubatch-size": "-ub",
    "--repetitions": "-r",
    "--flash-attn": "-fa",
    SEQUENCES_FLAG: SEQUENCES_FLAG,
}
_REFUSED = {
    ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-hff", "--hf-file", "-hft", "--hf-token"): (
        "name the model with -m, before the --"
    ),
    ("-o", "--output", "-oe", "--output-err"): "choose the output with --format, before the --",
    ("-pg",): "a sweep measures the prompt (-p) and generation (-n) apart",
    ("-h", "--help", "--version", "--list-devices"): "run llama-bench itself for that",
}
_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10})(?:([+*])([0-9]{1,10}))?)?")
_LLAMA_CPP_UBATCH = 512  # its default
_MOST_SIZES = 256
_MOST_CASES = 1024  # lists multiply, and each case loads the model twice
_MOST_SEQUENCES = 256  # in one of llama.cpp's contexts


class Case(NamedTuple):
    """What sets a row of a sweep apart from the others."""

    n_cpu_moe: int  # layers whose experts are on the CPU
    depth: int  # tokens in the context before the test
    n_prompt: int = 0  # 0 for generation
    ubatch: int | None = None  # None for generation
    n_seq: int | None = None  # that generate at once; None in llama-bench's tests


@dataclass(frozen=True)
class Plan:
    """The settings of a sweep."""

    prompts: tuple[int, ...]  # their lengths, ascending
    n_gen: int  # 0 leaves generation out
    n_batch: int
    ubatches: tuple[int, ...]  # ascending
    repetitions: int  # in each process
    rounds: int  # processes of each kind, for each row
    flash_attn: str
    other_flags: tuple[str, ...]
    sequences: tuple[int, ...] = ()  # that generate at once, ascending
    depths: tuple[int, ...] = (0,)  # ascending
    cpu_moe_layers: tuple[int, ...] = (0,)  # ascending

    def __post_init__(self) -> None:
        n_case = len(self._prompt_sizes()) + bool(self.n_gen) + len(self.sequences)
        if (n_case := n_case * len(self.depths) * len(self.cpu_moe_layers)) > _MOST_CASES:
            raise UserError(f"these lists make {n_case} tests, and a sweep has at most {_MOST_CASES}: shorten them")

    @classmethod
    def from_flags(cls, flags: Sequence[str], rounds: int = 1) -> "Plan":
        """The default plan, changed by these llama-bench flags. Those that it does not know are kept for every run."""
        given, other_flags = _split(flags)
        prompts, n_batch = read_list("-p", given.get("-p", ["16384"])), _number(given, "-b", 8192)
        largest = min(prompts[-1], n_batch)
        if "-ub" in given:
            ubatches = read_list("-ub", given["-ub"])
            if ubatches[-1] > largest:
                raise UserError(
                    f"a ubatch of {ubatches[-1]} is never filled with -p {prompts[-1]} -b {n_batch}: raise those too"
                )
        else:
            ubatches = tuple(size for size in DEFAULT_UBATCHES if size <= largest) or (largest,)
        n_gen = _number(given, "-n", 128, least=0)
        return cls(
            prompts=prompts,
            n_gen=n_gen,
            n_batch=n_batch,
            ubatches=ubatches,
            repetitions=_number(given, "-r", 3),
            rounds=rounds,
            flash_attn=given.get("-fa", ["1"])[-1],
            other_flags=tuple(other_flags),
            sequences=_sequences(given.get(SEQUENCES_FLAG, []), n_gen),
            depths=read_list("-d", given.get("-d", ["0"]), least=0),
            cpu_moe_layers=read_list("-ncmoe", given.get("-ncmoe", ["0"]), least=0),
        )

    def joined(self, other: "Plan") -> "Plan":
        """This plan, with the values in the other's lists too, and as many rounds."""
        names = ("prompts", "ubatches", "sequences", "depths", "cpu_moe_layers")
        lists: dict[str, Any] = {name: tuple(sorted({*getattr(self, name), *getattr(other, name)})) for name in names}
        return dataclasses.replace(self, rounds=max(self.rounds, other.rounds), **lists)

    @property
    def lists(self) -> dict[str, tuple[int, ...]]:
        """By flag, the lists at whose every value the ubatches are swept."""
        return {"-p": self.prompts, "-d": self.depths, "-ncmoe": self.cpu_moe_layers}

    @property
    def varied(self) -> set[str]:
        """Those of `lists` that have several values."""
        return {flag for flag, values in self.lists.items() if len(values) > 1}

    def cases(self) -> list[Case]:
        """The prompts, then generation, then parallel sequences."""
        contexts = list(product(self.cpu_moe_layers, self.depths))
        return [
            *(Case(*context, *sizes) for context, sizes in product(contexts, self._prompt_sizes())),
            *(Case(*context) for context in contexts if self.n_gen),
            *(Case(*context, n_seq=count) for context, count in product(contexts, self.sequences)),
        ]

    def _prompt_sizes(self) -> list[tuple[int, int]]:
        """Each prompt with each ubatch. Those that a prompt does not fill are all one ubatch, of its own length."""
        return sorted({(length, min(size, length)) for length, size in product(self.prompts, self.ubatches)})

    @property
    def generation_ubatch(self) -> int:
        return min(_LLAMA_CPP_UBATCH, self.n_batch)

    def flags(self, case: Case | None = None) -> list[str]:
        """llama-bench's flags for one case, or for all."""
        lists, n_gen, ubatches = self.lists, self.n_gen, self.ubatches
        if case:
            lists = {"-p": (case.n_prompt,), "-d": (case.depth,), "-ncmoe": (case.n_cpu_moe,)}
            n_gen, ubatches = 0 if case.n_prompt else n_gen, (case.ubatch or self.generation_ubatch,)
        words = ["-fa", self.flash_attn, "-p", write_list(lists["-p"]), "-n", n_gen, "-b", self.n_batch]
        words += ["-ub", write_list(ubatches), "-r", self.repetitions]
        words += [word for flag in ("-d", "-ncmoe") if any(lists[flag]) for word in (flag, write_list(lists[flag]))]
        return [*map(str, words), *self.other_flags]


def short_name(word: str) -> str:
    """The one spelling of a flag that the plan sets. llama-bench takes an underscore for a dash."""
    name = word.replace("_", "-")
    return _SHORT_NAMES.get(name, name)


def _split(flags: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    given: dict[str, list[str]] = {}
    others = []
    words = iter(flags)
    for word in words:
        name = short_name(word)
        for names, remedy in _REFUSED.items():
            if name in names:
                raise UserError(f"{word} cannot pass through to llama-bench: {remedy}")
        if name not in _SHORT_NAMES.values():
            others.append(word)
        elif (value := next(words, None)) is None:
            raise UserError(f"{word} needs a value")
        else:
            given.setdefault(name, []).append(value)
    return given, others


def _number(given: dict[str, list[str]], flag: str, default: int, least: int = 1) -> int:
    text = ",".join(given.get(flag, [str(default)]))
    if not (text.isdecimal() and least <= int(text) < 2**31):
        raise UserError(f"{flag} takes one whole number, {least} or more, not {text!r}")
    return int(text)


def _sequences(texts: list[str], n_gen: int) -> tuple[int, ...]:
    counts = read_list(SEQUENCES_FLAG, [text for text in texts if text != "0"])
    if counts and counts[-1] > _MOST_SEQUENCES:
        raise UserError(f"llama.cpp runs at most {_MOST_SEQUENCES} sequences at once, not {counts[-1]}")
    if counts and not n_gen:
        raise UserError(f"{SEQUENCES_FLAG} measures generation, which -n 0 leaves out")
    return counts


def write_list(values: Sequence[int]) -> str:
    return ",".join(map(str, values))


def read_list(flag: str, texts: Sequence[str], least: int = 1) -> tuple[int, ...]:
    """The values of lists in llama-bench's notation, such as `48,128-1024*2`, ascending and each once."""
    kind = "positive sizes, as in 32,128 or 32-256*2" if least else "whole numbers, as in 0,16 or 0-32+8"
    text = ",".join(texts)
    problem = UserError(f"{flag} takes up to {_MOST_SIZES} {kind}, not {text!r}")
    values: list[int] = []
    for item in text.split(",") if texts else ():
        if not (match := _RANGE.fullmatch(item.strip())):
            raise problem
        value, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
        if not least <= value <= last < 2**31:
            raise problem
        while value <= last:
            values.append(value)
            value = value * step if match[3] == "*" else value + step
            if len(values) > _MOST_SIZES:  # a step that does not advance ends here too
                raise problem
    return tuple(sorted(set(values)))
