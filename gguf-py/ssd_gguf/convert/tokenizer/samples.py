"""The texts on which two tokenizers are compared: the kinds of text where rules differ, and the vocabulary itself."""

# ruff: noqa: RUF001

from collections.abc import Iterator, Sequence

from gguf import TokenType
from tokenizers import decoders

from ...vocabulary import SPACE, Vocabulary

_TEXTS = (
    *("", "a", " a", "a ", "  a  b", " ", "\n", "\ta\n", "\n\nA"),
    "The quick brown fox doesn't jump; THEY'LL say we've \"seen it\", and 'some' won't.",
    "camelCase PascalCase HTTPServer snake_case kebab-case iPhone McDonald's x86_64 utf8",
    "1 12 123 1234 12345678 3.14159 1,000,000 2024-01-31 12:30pm v2.0 $5 100% ½ x² ٣٤٥ Ⅳ",
    "def f(x):\n    if x:  # why?\n        return {'a': [1, 2]}\n\n\n\treturn None\r\n    }\n",
    'https://example.org/a/b?c=d&e=f <p class="x">a</p> a->b a::b ...!!! (a) [b] ./c/\n//d\n',
    "a  b   c        d\t\te \n\n  f\r\n\r\ng" + " " * 30 + "h    ",
    "café naïve Ångström São Paulo İstanbul STRAẞE straße Œuvre ﬁne ＡＢＣ１２３",
    "cafe\u0301 nai\u0308ve A\u030angstro\u0308m",
    "no\u00a0break thin\u2009space wide\u3000space zero\u200bwidth soft\u00adhyphen \ufeff \x01\x1b[0m",
    "Привет, мир! Γειά σου Κόσμε. Tiếng Việt có dấu. «Oui» — „ja“ it’s…",
    "日本語のテキスト、中文文本。한국어 문장 123円",
    "नमस्ते दुनिया สวัสดีชาวโลก مَرْحَبًا بالعالم שָׁלוֹם தமிழ்",
    "🙂 👩‍👩‍👧 🇫🇷 ❤️ x🚀y \U00010000",
)
_MARKER_CONTEXTS = ("{0}", "a{0}b", "a {0} b", "{0}\n{0}{0}\n", "a\n\n{0}  b")
_WORD_CONTEXTS = " ({0}) {0}'s a'{0} a({0} \t{0} 1{0}2 {0}{0}. a{0}A A{0}  {0}\n\n{0}/\n"
_N_IN_CONTEXT = 512  # of the ordinary tokens, evenly spread
_WORDS_PER_TEXT = 32


def samples(vocabulary: Vocabulary, *, is_byte_level: bool) -> list[str]:
    """Each added token is in them, and each ordinary one that is whole characters."""
    typed = list(zip(vocabulary.tokens, vocabulary.types, strict=True))
    markers = [text for n, text in enumerate(vocabulary.tokens) if vocabulary.is_marker(n)]
    pieces = [text for text, kind in typed if kind in (TokenType.NORMAL, TokenType.UNKNOWN)]
    if is_byte_level:
        decode = decoders.ByteLevel().decode
        words = [word for piece in pieces if "\N{REPLACEMENT CHARACTER}" not in (word := decode([piece]))]
    else:
        words = [piece.replace(SPACE, " ") for piece in pieces]
    spread = [word for word in words if len(word) > 1]
    spread = spread[:: len(spread) // _N_IN_CONTEXT + 1]
    return [
        *_TEXTS,
        *(context.format(marker) for marker in markers for context in _MARKER_CONTEXTS),
        *(_WORD_CONTEXTS.format(word.strip()) for word in spread),
        *_in_lines(words),
    ]


def _in_lines(words: Sequence[str]) -> Iterator[str]:
    return ("\n".join(words[at : at + _WORDS_PER_TEXT]) for at in range(0, len(words), _WORDS_PER_TEXT))
