"""The BPE tokenizers of the `tokenizers` library, byte-level or from SentencePiece, as transformers runs them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from ...errors import ModelError
from ...vocabulary import SPACE, Vocabulary
from ..config import read_json, read_text
from ..report import Report
from .original import Original
from .settings import Settings
from .split_rules import FIRST_SPACE_RULE, RULES, Rule, names_to_try, steps_of
from .table import Token, TokenTable

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


class TokenizerJson(Original):
    def __init__(self, path: Path, content: dict[str, Any], settings: Settings, report: Report) -> None:
        self.file_name = path.name
        model = content["model"]
        if model.get("type", "BPE") != "BPE":
            raise ModelError(f"{path} is a {model['type']} tokenizer; only BPE can be converted")
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps_of(content.get("pre_tokenizer")))
        if not is_byte_level and not model.get("byte_fallback"):
            raise ModelError(f"{path} is neither byte-level nor has byte fallback, so llama.cpp cannot run it")
        content = content | _class_pipeline(content, settings, is_byte_level)
        self._splits, self._normalizers = (steps_of(content.get(stage)) for stage in ("pre_tokenizer", "normalizer"))
        if is_byte_level:
            unprefixed = [step | {"add_prefix_space": False} for step in self._splits]
            self.rule = Rule(unprefixed, bool(model.get("ignore_merges")))
        self._merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]

        self._tokenizer = _load(path, content)
        self.table = _byte_level_table(model) if is_byte_level else _scored_table(model, self._merges)
        self._add_tokens(content, settings, report)
        framed = self._tokenizer.encode("a text")
        own = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        self.before, self.after = framed.ids[: own[0]], framed.ids[own[-1] + 1 :]
        self.suspects = list(self._suspects())

    @classmethod
    def of_two_files(cls, vocab: Path, merges: Path, settings: Settings, report: Report) -> "TokenizerJson":
        """GPT-2's. With no post-processor, the settings decide the frame."""
        lines = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
        model = {"type": "BPE", "vocab": read_json(vocab), "merges": lines}
        tokenizer = cls(vocab, {"model": model, "pre_tokenizer": _BYTE_LEVEL}, settings, report)
        tokenizer.before, tokenizer.after = settings.frame(tokenizer.table.ids(), add_bos=False)
        return tokenizer

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._tokenizer.encode(text, add_special_tokens=False).ids for text in texts]

    def candidates(self, base: Vocabulary) -> list[Vocabulary]:
        if self.rule:
            return [replace(base, pre_tokenizer=name, merges=self._merges) for name in names_to_try(self.rule)]
        schemes = [_prepend_scheme(step) for step in (*self._normalizers, *self._splits)]
        by_scores = replace(base, add_space_prefix=any(scheme != "never" for scheme in schemes))
        if "first" not in schemes:
            return [by_scores]
        return [replace(base, pre_tokenizer=FIRST_SPACE_RULE, merges=self._merges, add_first_space=True), by_scores]

    def _suspects(self) -> Iterator[str]:
        others = [step for step in self._normalizers if SPACE not in (step.get("prepend"), step.get("content"))]
        if kinds := [step["type"] for step in others]:
            yield f"it has a normalizer, {', '.join(kinds)}"
        added = self._tokenizer.get_added_tokens_decoder().values()
        if flags := [flag for flag in ("lstrip", "rstrip", "single_word") if any(getattr(t, flag) for t in added)]:
            yield f"it has added tokens with {', '.join(flags)}"
        if not self.rule:
            yield from (f"its prepend_scheme is {_prepend_scheme(s)}" for s in self._splits if s["type"] == "Metaspace")
            return
        if any(step.get("add_prefix_space") for step in self._splits):
            yield "it has add_prefix_space"
        alike = [rule for rule in RULES.values() if rule.splits_like(self.rule)]
        if not alike:
            yield "its rule for splitting words is none that we know; --pre-tokenizer names llama.cpp's"
        elif all(rule.ignore_merges != self.rule.ignore_merges for rule in alike):
            yield f"its ignore_merges is {json.dumps(self.rule.ignore_merges)}"

    def _add_tokens(self, content: dict[str, Any], settings: Settings, report: Report) -> None:
        """A token that is new gets the next free id, whatever id a file lists it with."""
        tokenizer = self._tokenizer
        kept = tokenizer.get_added_tokens_decoder().keys() - settings.described.keys()
        tokenizer.add_tokens([token for n, token in sorted(settings.listed.items()) if n not in kept])
        settings.take_class_names(tokenizer.get_vocab())
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_tokens([token for token in settings.special if token.content not in added])
        special = {token.content for token in settings.special}
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            self.table.add(token_id, token.content, token.special or token.content in special)

        stated = [(entry["id"], entry["content"]) for entry in content.get("added_tokens") or []]
        stated += [(token_id, token.content) for token_id, token in settings.listed.items()]
        for token_id, text in stated:
            if text and (real := tokenizer.token_to_id(text)) != token_id:
                report.differ(f"the added token {text!r} is listed as {token_id}, and transformers makes it {real}")
                break


def _load(path: Path, content: dict[str, Any]) -> Tokenizer:
    """Padding and truncation are a call's settings, which transformers sets anew each time."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = [flags | entry for entry in content.get("added_tokens") or []]
    whole = content | {"version": "1.0", "added_tokens": added, "padding": None, "truncation": None}
    try:
        return Tokenizer.from_buffer(json.dumps(whole, ensure_ascii=False).encode())
    except ValueError as error:
        raise ModelError(f"{path} is malformed: {error}") from error


def _class_pipeline(content: dict[str, Any], settings: Settings, is_byte_level: bool) -> dict[str, Any]:
    """The stages that the tokenizer's class builds from its settings, in the stead of the file's."""
    config = settings.config
    if settings.class_name.startswith("Llama") and not is_byte_level:
        scheme = "always" if config.flag("legacy", default=False) else "first"
        scheme = scheme if config.flag("add_prefix_space", default=True) else "never"
        metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
        return {"normalizer": None, "pre_tokenizer": metaspace}
    stage = content.get("pre_tokenizer") or {}
    if settings.class_name.startswith("GPT") and stage.get("type") == "ByteLevel" and "add_prefix_space" in config:
        return {"pre_tokenizer": stage | {"add_prefix_space": config.flag("add_prefix_space", default=False)}}
    return {}


def _prepend_scheme(step: Any) -> str:
    if step["type"] == "Metaspace" and step.get("add_prefix_space", True):
        return str(step.get("prepend_scheme", "always"))
    return "always" if step["type"] == "Prepend" else "never"


def _byte_level_table(model: dict[str, Any]) -> TokenTable:
    return TokenTable({token_id: Token(text, TokenType.NORMAL) for text, token_id in model["vocab"].items()})


def _scored_table(model: dict[str, Any], merges: list[str]) -> TokenTable:
    """llama.cpp joins the pair whose result scores highest, so a token scores by its earliest merge."""
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault(merge.replace(" ", "", 1), len(ranks))

    def token(text: str) -> Token:
        if text == model.get("unk_token"):
            return Token(text, TokenType.UNKNOWN)
        if _BYTE_TOKEN.fullmatch(text):
            return Token(text, TokenType.BYTE)
        return Token(text, TokenType.NORMAL, float(-ranks.get(text, len(ranks))))

    return TokenTable({token_id: token(text) for text, token_id in model["vocab"].items()})
