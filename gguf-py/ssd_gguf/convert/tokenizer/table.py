"""Tokens by id, gathered from several files."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from gguf import TokenType

from ...errors import ModelError
from ...vocabulary import Vocabulary, padding_token


class Token(NamedTuple):
    text: str
    type: TokenType
    score: float = 0.0


@dataclass
class TokenTable:
    tokens: dict[int, Token]

    def __post_init__(self) -> None:
        self._n_base = max(self.tokens, default=-1) + 1

    def add(self, token_id: int, text: str, special: bool) -> None:
        """An added token is matched before the text is split. A special one is also hidden from the output."""
        old = self.tokens.get(token_id)
        if old and old.text == text and old.type not in (TokenType.NORMAL, TokenType.USER_DEFINED):
            return
        self.tokens[token_id] = Token(text, TokenType.CONTROL if special else TokenType.USER_DEFINED)

    def ids(self) -> dict[str, int]:
        return {token.text: token_id for token_id, token in self.tokens.items()}

    def vocabulary(self, n_vocab: int) -> Vocabulary:
        """Up to the last token that has a row of the embedding, so that its cost does not grow with `n_vocab`."""
        if self._n_base > n_vocab:
            raise ModelError(f"the tokenizer has {self._n_base} tokens, but the config's vocab_size is {n_vocab}")
        n_token = max(token_id for token_id in self.tokens if token_id < n_vocab) + 1
        tokens = [self.tokens.get(index) or Token(padding_token(index), TokenType.UNUSED) for index in range(n_token)]
        texts = [token.text for token in tokens]
        [(text, count)] = Counter(texts).most_common(1)
        if count > 1:
            raise ModelError(f"the tokenizer has the token {text!r} {count} times, which llama.cpp refuses")
        return Vocabulary(texts, [token.type for token in tokens], scores=[token.score for token in tokens])
