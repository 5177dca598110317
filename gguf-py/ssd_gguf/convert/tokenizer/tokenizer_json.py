"""The BPE tokenizers of the `tokenizers` library: byte-level ones, and those converted from SentencePiece."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType

from ...errors import ModelError
from ...spec import Family
from ...vocabulary import Vocabulary
from ..config import read_json, read_text
from .split_rules import name_split_rule, steps_of
from .table import Token, TokenTable

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def read_tokenizer_json(
    path: Path, content: Mapping[str, Any], family: Family, pre_tokenizer: str | None, warnings: list[str]
) -> TokenTable:
    model = content["model"]
    if model.get("type", "BPE") != "BPE":
        raise ModelError(f"{path} is a {model['type']} tokenizer; only BPE can be converted")
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    splits, normalizers = steps_of(content.get("pre_tokenizer")), steps_of(content.get("normalizer"))
    if any(step["type"] == "ByteLevel" for step in splits):
        name = pre_tokenizer or name_split_rule(path, splits, bool(model.get("ignore_merges")), family, warnings)
        table = _byte_level(model["vocab"], merges, name)
        if any(step["type"] == "ByteLevel" and step.get("add_prefix_space") for step in splits):
            warnings.append("llama.cpp will not put a space before the text, as this tokenizer does")
    elif model.get("byte_fallback"):
        table = _sentencepiece(model, merges, splits + normalizers)
        normalizers = [step for step in normalizers if _SPACE not in (step.get("prepend"), step.get("content"))]
    else:
        raise ModelError(f"{path} is neither byte-level nor has byte fallback, so llama.cpp cannot run it")
    if normalizers:
        kinds = ", ".join(step["type"] for step in normalizers)
        warnings.append(f"llama.cpp skips the tokenizer's normalizer ({kinds}): text that it changes gets other tokens")
    table.add_all(content.get("added_tokens") or [])
    _read_framing(table.rules, content.get("post_processor"))
    return table


def read_vocab_and_merges(
    vocab: Path, merges: Path, settings: Mapping[str, Any], pre_tokenizer: str | None
) -> TokenTable:
    """GPT-2's two files."""
    lines = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
    table = _byte_level(read_json(vocab), [tuple(line.split(" ")) for line in lines], pre_tokenizer or "gpt-2")
    table.rules.add_bos = bool(settings.get("add_bos_token"))
    return table


def _byte_level(vocab: Mapping[str, int], merges: list[tuple[str, ...]], pre_tokenizer: str) -> TokenTable:
    # llama.cpp insists on a merge. No word holds this one's halves, as they are outside the byte alphabet.
    lines = [f"{left} {right}" for left, right in merges] or [f"{_SPACE} {_SPACE}"]
    tokens = {int(token_id): Token(text, TokenType.NORMAL) for text, token_id in vocab.items()}
    return TokenTable(tokens, Vocabulary([], [], pre_tokenizer, lines))


def _sentencepiece(model: Mapping[str, Any], merges: list[tuple[str, ...]], steps: list[dict[str, Any]]) -> TokenTable:
    """llama.cpp joins the pair whose result scores highest, so a token scores by its earliest merge."""
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))

    def token(text: str) -> Token:
        if text == model.get("unk_token"):
            return Token(text, TokenType.UNKNOWN)
        if _BYTE_TOKEN.fullmatch(text):
            return Token(text, TokenType.BYTE)
        return Token(text, TokenType.NORMAL, float(-ranks.get(text, len(ranks))))

    has_prefix = any(
        step["type"] == "Prepend"
        or (
            step["type"] == "Metaspace" and step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        )
        for step in steps
    )
    tokens = {int(token_id): token(text) for text, token_id in model["vocab"].items()}
    return TokenTable(tokens, Vocabulary([], [], add_space_prefix=has_prefix))


def _read_framing(rules: Vocabulary, post_processor: dict[str, Any] | None) -> None:
    """Whether a token goes before the text, and after it."""
    for step in steps_of(post_processor):
        if step["type"] == "TemplateProcessing":
            rules.add_bos = "SpecialToken" in step["single"][0]
            rules.add_eos = "SpecialToken" in step["single"][-1]
            for role, piece in (("bos", step["single"][0]), ("eos", step["single"][-1])):
                if "SpecialToken" in piece:
                    rules.special_ids[role] = int(step["special_tokens"][piece["SpecialToken"]["id"]]["ids"][0])
