"""A byte-level BPE tokenizer of any size, made without text."""

from string import ascii_lowercase

from gguf import TokenType

from ..vocabulary import PASS_THROUGH_TEMPLATE, Vocabulary

_SPECIAL = ["<s>", "</s>"]
_PRINTABLE_BYTES = list(b"\n" + bytes(range(0x20, 0x7F)))
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]

# The ids below this are the special tokens, and the bytes that are no text by themselves.
N_UNPRINTABLE = len(_SPECIAL) + len(_OTHER_BYTES)


def letter_vocabulary(n_vocab: int) -> Vocabulary:
    """Every byte, then the shortest runs of lower-case letters with and without a leading space."""
    letter_of = _byte_letters()
    tokens = _SPECIAL + [letter_of[byte] for byte in _OTHER_BYTES + _PRINTABLE_BYTES]
    stems = [letter_of[ord(" ")], *ascii_lowercase]
    merges = []
    for index in range(n_vocab - len(tokens)):
        stem, letter = stems[index // 26], ascii_lowercase[index % 26]
        merges.append(f"{stem} {letter}")
        stems.append(stem + letter)
        tokens.append(stem + letter)
    return Vocabulary(
        tokens,
        types=[TokenType.CONTROL] * len(_SPECIAL) + [TokenType.NORMAL] * (n_vocab - len(_SPECIAL)),
        pre_tokenizer="gpt-2",
        merges=merges,
        special_ids={"bos": 0, "eos": 1},
        chat_templates={"default": PASS_THROUGH_TEMPLATE},
    )


def _byte_letters() -> dict[int, str]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others, in order, as U+0100 and up."""
    invisible = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    return {byte: chr(0x100 + invisible.index(byte) if byte in invisible else byte) for byte in range(256)}
