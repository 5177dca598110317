"""SentencePiece's own tokenizer.model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import TokenType

from ...errors import ModelError
from ...vocabulary import SPACE, Vocabulary
from ..config import check_not_lfs_pointer
from .original import Original, around_markers
from .settings import Settings
from .table import Token, TokenTable

MARKER_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
# The field normalizer_spec.add_dummy_prefix, up to its value. In protobuf, a later field overrides an earlier one.
_DUMMY_PREFIX = b"\x1a\x02\x18"


class SentencePiece(Original):
    """A tokenizer.json `beside` it decides the added tokens and the frame."""

    def __init__(self, path: Path, settings: Settings, beside: Original | None = None) -> None:
        self.file_name = path.name
        self._model = model = _load(path)
        self.table = _read_table(model, path)
        has_prefix = model.id_to_piece(model.encode("a")[0]).startswith(SPACE)
        self._wants_prefix = settings.config.flag("add_prefix_space", default=has_prefix)
        if self._wants_prefix != has_prefix:
            model.LoadFromSerializedProto(model.serialized_model_proto() + _DUMMY_PREFIX + bytes([self._wants_prefix]))
        self._name_roles(settings)
        if beside:
            for token_id, token in beside.table.tokens.items():
                if token.type in MARKER_TYPES:
                    self.table.add(token_id, token.text, token.type is not TokenType.USER_DEFINED)
            self.before, self.after = beside.before, beside.after
        else:
            self._add_tokens(settings)
        added = [*settings.listed.values(), *settings.special]
        self._strips = [
            (re.compile(r"\s*" * token.lstrip + re.escape(token.content) + r"\s*" * token.rstrip), token.content)
            for token in added
            if token.lstrip or token.rstrip
        ]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        markers = {token.text: n for n, token in self.table.tokens.items() if token.type in MARKER_TYPES}
        encode = around_markers(markers, self._model.encode)
        return [encode(self._stripped(text)) for text in texts]

    def candidates(self, base: Vocabulary) -> list[Vocabulary]:
        tokens = [self.table.tokens.get(n) or Token(text, TokenType.UNUSED) for n, text in enumerate(base.tokens)]
        types, scores = [token.type for token in tokens], [token.score for token in tokens]
        return [replace(base, types=types, scores=scores, add_space_prefix=self._wants_prefix)]

    def _stripped(self, text: str) -> str:
        for pattern, marker in self._strips:
            text = marker.join(pattern.split(text))
        return text

    def _name_roles(self, settings: Settings) -> None:
        model = self._model
        ids = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id(), "pad": model.pad_id()}
        settings.name_absent({role: model.id_to_piece(n) for role, n in ids.items() if n >= 0})

    def _add_tokens(self, settings: Settings) -> None:
        for token_id, token in settings.listed.items():
            self.table.add(token_id, token.content, token.special)
        ids = self.table.ids()
        for token in settings.special:
            self.table.add(ids.setdefault(token.content, max(self.table.tokens) + 1), token.content, special=True)
        self.before, self.after = settings.frame(ids, add_bos=True)


def _load(path: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    check_not_lfs_pointer(path)
    model = SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(path.read_bytes())  # it cannot open a path that is not UTF-8
    except RuntimeError as error:
        raise ModelError(f"{path} is truncated, or is not a SentencePiece model") from error
    return model


def _read_table(model: Any, path: Path) -> TokenTable:
    tokens = {n: Token(model.id_to_piece(n), _type_of(model, n), model.get_score(n)) for n in range(model.vocab_size())}
    if not all(token.score.is_integer() for token in tokens.values()):  # BPE's scores are ranks
        raise ModelError(f"{path} is a unigram model; only BPE can be converted")
    if sum(token.type is TokenType.BYTE for token in tokens.values()) < 256:
        raise ModelError(f"{path} has no byte fallback, so llama.cpp would fail on characters that it lacks")
    return TokenTable(tokens)


def _type_of(model: Any, index: int) -> TokenType:
    def is_user_defined(index: int) -> bool:
        """The library does not tell. Such a piece scores 0, and no two others make it."""
        piece = model.id_to_piece(index)
        halves = (model.piece_to_id([piece[:at], piece[at:]]) for at in range(1, len(piece)))
        return model.get_score(index) == 0 and len(piece) > 1 and all(model.unk_id() in pair for pair in halves)

    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
        TokenType.USER_DEFINED: is_user_defined,
    }
    return next((token_type for token_type, test in tests.items() if test(index)), TokenType.NORMAL)
