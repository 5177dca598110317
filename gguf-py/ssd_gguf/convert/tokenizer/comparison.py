"""Runs a checkpoint's own tokenizer and llama.cpp's on the same texts, and says where they part."""

import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import normalizers

from ...file_types import FILE_TYPES, byte_size
from ...layout import Tensor
from ...spec import MAMBA, Family, ModelSpec, Ssm
from ...tensor_types import TensorType
from ...text import listed
from ...vocabulary import Vocabulary
from ...writer import Model, write_file
from ..llama_cpp import CURRENT, Feature, LlamaCpp, Tokenized
from ..report import Report
from .original import Original
from .samples import samples
from .split_rules import CASED_RULES, RULES
from .stand_in import tokenize_like_llama_cpp

_SHOWN = 4  # tokens, from the first that differs


@dataclass
class Outcome:
    vocabulary: Vocabulary
    follows: Original
    n_wrong: int
    causes: list[str]


class Comparison:
    """`prompts` are a chat's, as transformers renders it and as llama.cpp tokenizes it. `ends` end a generation."""

    def __init__(
        self, originals: Sequence[Original], prompts: Sequence[tuple[str, str]], ends: list[int], report: Report
    ) -> None:
        self._originals = originals
        self._prompts = prompts
        self._ends = ends
        self._report = report

    def choose(self, candidates: Sequence[Vocabulary], llama_cpp: LlamaCpp) -> Vocabulary:
        """The first that llama.cpp runs as the checkpoint does, or else the nearest, with its differences reported."""
        first, report = self._originals[0], self._report
        texts = self._texts(candidates[0], llama_cpp)
        chats = self._chat_ids(candidates[0])
        n_token = len(candidates[0].tokens)
        expected = [[each.before + ids + each.after for ids in each.encode(texts)] for each in self._originals]
        outcomes = []
        for vocabulary, answer in self._answers(candidates, [*texts, *(ours for _, ours in self._prompts)], llama_cpp):
            for original, wanted in zip(self._originals, expected, strict=True):
                rows = zip([*texts, *[None] * len(chats)], wanted + chats, answer.ids, strict=True)
                # A token that has no embedding is a difference of its own.
                wrong = [row for row in rows if row[1] != row[2] and max(row[1], default=0) < n_token]
                causes = [_describe(first, *row) for row in wrong[:1]] + self._wrong_ends(vocabulary, answer.ends)
                outcomes.append(Outcome(vocabulary, original, len(wrong), causes))
            if not outcomes[-len(expected)].n_wrong:
                break
        best = min(outcomes, key=lambda outcome: (outcome.n_wrong, outcome.follows is not first))
        for cause in best.causes:
            report.differ(cause)
        if best.follows is not first and not best.n_wrong:
            report.warn(f"the checkpoint's two tokenizers disagree; the file follows {best.follows.file_name}")
        return best.vocabulary

    def _texts(self, likeliest: Vocabulary, llama_cpp: LlamaCpp) -> list[str]:
        first, name = self._originals[0], likeliest.pre_tokenizer
        texts = samples(likeliest, is_byte_level=first.rule is not None)
        apart, composed = first.encode(["e\N{COMBINING ACUTE ACCENT}", "\N{LATIN SMALL LETTER E WITH ACUTE}"])
        if apart == composed:  # GPT-NeoX's, of the original Mamba-2 releases
            self._report.tolerate("llama.cpp does not compose accents, so text that is not in NFC gets other tokens")
            texts = list(map(normalizers.NFC().normalize_str, texts))
        is_cased = name in CASED_RULES and first.rule and first.rule.splits_like(RULES[name])
        if is_cased and llama_cpp.lacks(Feature.MARKS_IN_WORDS):
            self._report.warn(
                f"{llama_cpp.name} ends a word at a combining mark, as in Hindi or Thai, against the file's rule "
                f"{name!r}; {CURRENT} does not"
            )
            texts = ["".join(c for c in text if not unicodedata.category(c).startswith("M")) for text in texts]
        return texts

    def _chat_ids(self, vocabulary: Vocabulary) -> list[list[int]]:
        """transformers frames no chat, and llama.cpp frames all text alike. Nemotron's tokenizer has that conflict."""
        chats = self._originals[0].encode([theirs for theirs, _ in self._prompts])
        start = [vocabulary.special_ids["bos"]] if vocabulary.add_bos else []
        if all(ids[: len(start)] == start for ids in chats):
            return chats
        text = vocabulary.tokens[start[0]]
        self._report.tolerate(f"the tokenizer opens a text with {text!r}, so llama.cpp opens a chat with it too")
        return [ids if ids[:1] == start else start + ids for ids in chats]

    def _answers(
        self, candidates: Sequence[Vocabulary], texts: Sequence[str], llama_cpp: LlamaCpp
    ) -> Iterator[tuple[Vocabulary, Tokenized]]:
        """For the candidates that the host loads. If there is none, the stand-in answers for those that it can."""
        is_answered = False
        try:
            for vocabulary in candidates:
                if answer := _ask_host(llama_cpp, vocabulary, texts):
                    is_answered = True
                    yield vocabulary, answer
        except OSError as error:
            self._report.warn(f"{llama_cpp.name} cannot run a tokenizer here: {error}")
        else:
            if llama_cpp.tokenize and not is_answered:
                self._report.warn(f"{llama_cpp.name} does not load this file's tokenizer")
        if is_answered:
            return
        for vocabulary in candidates:
            name = vocabulary.pre_tokenizer
            if not name or name in RULES:
                yield vocabulary, tokenize_like_llama_cpp(vocabulary, RULES.get(name or ""), texts)
            elif len(candidates) == 1:  # by the user's word, this name stands for the tokenizer's own rule
                self._report.warn(f"only a llama.cpp that has the rule {name!r} can test it, so it is taken on trust")
                yield vocabulary, tokenize_like_llama_cpp(vocabulary, self._originals[0].rule, texts)

    def _wrong_ends(self, vocabulary: Vocabulary, ends: list[int]) -> list[str]:
        """llama.cpp also ends at some added tokens for their names, which no file can prevent."""

        def named(ids: list[int]) -> str:
            return listed([f"{n} ({vocabulary.tokens[n]!r})" for n in ids])

        causes = []
        if lost := [n for n in self._ends if n not in ends]:
            causes.append(f"a GGUF file has three roles that end a generation, so eos_token_id {named(lost)} ends none")
        if extra := [n for n in ends if n not in self._ends and not vocabulary.is_marker(n)]:
            causes.append(f"llama.cpp ends a generation at the token {named(extra)}, which is no eos_token_id")
        return causes


def _ask_host(llama_cpp: LlamaCpp, vocabulary: Vocabulary, texts: Sequence[str]) -> Tokenized | None:
    """The vocabulary goes into the smallest model that any build loads."""

    def zeros(tensor: Tensor, ggml_type: TensorType) -> list[NDArray[Any]]:
        return [np.zeros(byte_size(tensor.size, ggml_type), np.uint8)]

    if not llama_cpp.tokenize:
        return None
    spec = ModelSpec(Family.MAMBA2, MAMBA, 8, len(vocabulary.tokens), Ssm(1, 16, 16, 1), tied_output=True)
    with tempfile.TemporaryDirectory(prefix="ggml-ssd-") as folder:
        path = Path(folder, "tokenizer.gguf")
        write_file(Model("tokenizer", spec, vocabulary, zeros), path, FILE_TYPES["f16"], progress=False)
        return llama_cpp.tokenize(path, texts)


def _describe(original: Original, text: str | None, wanted: list[int], got: list[int]) -> str:
    """`text` is None for a chat's prompt."""
    at = next((at for at, pair in enumerate(zip(wanted, got, strict=False)) if pair[0] != pair[1]), None)
    at = min(len(wanted), len(got)) if at is None else at
    tokens = original.table.tokens
    theirs, ours = ([tokens[n].text if n in tokens else n for n in ids[at : at + _SHOWN]] for ids in (wanted, got))
    where = "the chat template's prompt" if text is None else repr(text) if len(text) <= 40 else "a sample of text"
    hint = f" ({'; '.join(original.suspects)})" if original.suspects else ""
    return f"llama.cpp cannot follow the tokenizer{hint}: in {where} it has {ours} where the checkpoint has {theirs}"
