"""A tokenizer in the terms that GGUF stores."""

from dataclasses import dataclass, field, replace

from gguf import GGUFWriter, TokenType

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece's tokens spell it


@dataclass
class Vocabulary:
    """BPE by merges if it names a `pre_tokenizer`, otherwise SentencePiece."""

    tokens: list[str]
    types: list[TokenType]
    pre_tokenizer: str | None = None  # llama.cpp's name for the rule that splits text into words
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    special_ids: dict[str, int] = field(default_factory=dict)  # by role: bos, eos, eot, eom, unk, pad
    add_bos: bool = False
    add_eos: bool = False
    add_space_prefix: bool = False  # SentencePiece's: a space goes before the text, and after each special token
    add_first_space: bool = False  # BPE's: a space goes before a text that starts with none
    suppressed: list[int] = field(default_factory=list)  # never generated
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name; llama.cpp uses "default"

    def is_marker(self, token_id: int) -> bool:
        """Whether this is a special or added token, not a piece of ordinary text."""
        return 0 <= token_id < len(self.types) and self.types[token_id] in (TokenType.CONTROL, TokenType.USER_DEFINED)

    def padded(self, n_token: int) -> "Vocabulary":
        """With unused tokens up to that number."""
        added = range(len(self.tokens), n_token)
        return replace(
            self,
            tokens=[*self.tokens, *map(padding_token, added)],
            types=self.types + [TokenType.UNUSED] * len(added),
            scores=self.scores + [0.0] * len(added),
        )


def padding_token(token_id: int) -> str:
    return f"[PAD{token_id}]"


# Shows the model the messages and nothing else, so that a chat tool continues the user's text.
PASS_THROUGH_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def add_vocabulary(writer: GGUFWriter, vocabulary: Vocabulary) -> None:
    writer.add_tokenizer_model("gpt2" if vocabulary.pre_tokenizer else "llama")
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer or "default")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types([int(token_type) for token_type in vocabulary.types])
    if vocabulary.pre_tokenizer:
        # llama.cpp insists on a merge. No token holds this one's halves, which are not characters.
        writer.add_token_merges(vocabulary.merges or ["\ufffe \uffff"])
    else:
        writer.add_token_scores(vocabulary.scores)
        writer.add_add_space_prefix(vocabulary.add_space_prefix)
    if vocabulary.add_first_space:
        writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", "first")
        writer.add_bool("tokenizer.ggml.clean_spaces", False)
    writer.add_array("tokenizer.ggml.suppress_tokens", vocabulary.suppressed)
    for role, token_id in sorted(vocabulary.special_ids.items()):
        getattr(writer, f"add_{role}_token_id")(token_id)
    writer.add_add_bos_token(vocabulary.add_bos)
    writer.add_add_eos_token(vocabulary.add_eos)
    for name, template in sorted(vocabulary.chat_templates.items()):
        writer.add_string("tokenizer.chat_template" + ("" if name == "default" else f".{name}"), template)
    writer.add_array("tokenizer.chat_templates", sorted(vocabulary.chat_templates.keys() - {"default"}))
