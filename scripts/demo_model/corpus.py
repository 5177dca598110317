"""Jane Austen's novels, split three ways, and a tokenizer for them."""

import re
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


@dataclass(frozen=True)
class Corpus:
    training: str
    validation: str  # chooses the step whose weights are kept
    demo: str  # has no part in training


def split_novels(novels: str) -> Corpus:
    """Puts each paragraph on one line, and holds out chapters 1 to 5 and 6 to 8 of Pride and Prejudice."""
    paragraphs = (" ".join(block.replace("_", "").split()) for block in re.split(r"\n\s*\n", novels))
    text = "".join(f"{paragraph}\n\n" for paragraph in paragraphs if paragraph)
    title = text.index("PRIDE AND PREJUDICE")
    first, sixth, ninth = (text.index(f"Chapter {number}\n", title) for number in (1, 6, 9))
    return Corpus(text[:first] + text[ninth:], text[sixth:ninth], text[first:sixth].rstrip() + "\n")


def train_tokenizer(text: str, n_vocab: int) -> Tokenizer:
    """Byte-level BPE with GPT-2's rule for splitting words."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=n_vocab,
        special_tokens=list(SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(text.splitlines(), trainer)
    return tokenizer


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encodes the paragraphs in parallel. No token spans a line's end, so the result is the whole text's."""
    return [token for piece in tokenizer.encode_batch(text.splitlines(keepends=True)) for token in piece.ids]
