"""A checkpoint's own tokenizer, whichever library runs it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from ...vocabulary import Vocabulary
from .split_rules import Rule
from .table import TokenTable


class Original(ABC):
    file_name: str
    table: TokenTable
    before: list[int]  # the tokens that frame a text
    after: list[int]
    rule: Rule | None = None  # by which a byte-level tokenizer splits words
    suspects: Sequence[str] = ()  # its parts that llama.cpp lacks, to explain a difference that the comparison finds

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Without the frame."""

    @abstractmethod
    def candidates(self, base: Vocabulary) -> list[Vocabulary]:
        """`base` with each of the settings under which llama.cpp may follow this tokenizer, the likeliest first."""


def around_markers(markers: Mapping[str, int], encode: Callable[[str], list[int]]) -> Callable[[str], list[int]]:
    """Gives the markers in a text their ids, and has `encode` do each stretch between them."""
    longest_first = sorted(markers, key=len, reverse=True)
    pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def run(text: str) -> list[int]:
        parts = filter(None, pattern.split(text))
        return [n for part in parts for n in ([markers[part]] if part in markers else encode(part))]

    return run
