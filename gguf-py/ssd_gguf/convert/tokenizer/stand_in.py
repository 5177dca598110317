"""What llama.cpp makes of a vocabulary, for when none is at hand to ask. It uses only what the file would hold."""

import heapq
import json
from collections.abc import Callable, Mapping, Sequence

from tokenizers import AddedToken, Tokenizer

from ...vocabulary import SPACE, Vocabulary
from ..llama_cpp import Tokenized
from .original import around_markers
from .sentencepiece_model import MARKER_TYPES
from .special_tokens import END_ROLES, KNOWN_ENDS
from .split_rules import Rule


def tokenize_like_llama_cpp(vocabulary: Vocabulary, rule: Rule | None, texts: Sequence[str]) -> Tokenized:
    """`rule` is None for SentencePiece."""
    ids = {text: n for n, text in enumerate(vocabulary.tokens)}
    markers = {text: n for text, n in ids.items() if vocabulary.types[n] in MARKER_TYPES}
    if rule:
        encode = _by_merges(vocabulary, ids, markers, rule)
    else:
        prefix = " " * vocabulary.add_space_prefix
        encode = around_markers(markers, lambda text: _by_scores(prefix + text, ids, vocabulary.scores))
    roles = {"eos": 11 if rule else 2} | vocabulary.special_ids
    before, after = [roles.get("bos", 0)] * vocabulary.add_bos, [roles["eos"]] * vocabulary.add_eos
    ends = [roles[role] for role in END_ROLES if role in roles] + [ids[text] for text in KNOWN_ENDS if text in ids]
    return Tokenized([before + encode(text) + after for text in texts], ends)


def _by_merges(
    vocabulary: Vocabulary, ids: Mapping[str, int], markers: Mapping[str, int], rule: Rule
) -> Callable[[str], list[int]]:
    model = {"type": "BPE", "vocab": ids, "merges": vocabulary.merges, "ignore_merges": rule.ignore_merges}
    content = {
        "model": model | {"byte_fallback": vocabulary.add_first_space},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": rule.steps},
    }
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in markers])
    return lambda text: list(tokenizer.encode(text).ids)


def _by_scores(text: str, ids: Mapping[str, int], scores: Sequence[float]) -> list[int]:
    """Joins neighbours while they make a token: the highest score first, and of equals the leftmost."""
    text = text.replace(" ", SPACE)
    end_of = {at: at + 1 for at in range(len(text))}  # each piece, by where it starts
    start_of = {end: start for start, end in end_of.items()}
    pairs: list[tuple[float, int, int]] = []

    def offer(middle: int) -> None:
        if middle in start_of and middle in end_of:
            start, end = start_of[middle], end_of[middle]
            if (token := ids.get(text[start:end])) is not None:
                heapq.heappush(pairs, (-scores[token], start, end))

    for middle in range(1, len(text)):
        offer(middle)
    while pairs:
        _, start, end = heapq.heappop(pairs)
        if end_of.get(middle := end_of.get(start, -1)) == end:
            del end_of[middle], start_of[middle]
            end_of[start], start_of[end] = end, start
            offer(start)
            offer(end)

    def ids_of(piece: str) -> list[int]:
        return [ids[piece]] if piece in ids else [ids.get(f"<0x{byte:02X}>", -1) for byte in piece.encode()]

    return [n for start, end in end_of.items() for n in ids_of(text[start:end])]
