"""A checkpoint's tokenizer, special tokens and chat template, in the form that llama.cpp is seen to follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from jinja2 import TemplateError

from ...errors import ModelError
from ...spec import Family, ModelSpec
from ...text import listed
from ...vocabulary import Vocabulary
from ..config import read_json
from ..generation import Generation
from ..llama_cpp import LlamaCpp
from ..report import Report
from ..source import Source, open_source
from ..unread_settings import check_unread
from .chat_prompts import prompts, with_token_names
from .chat_templates import read_chat_templates
from .comparison import Comparison
from .original import Original
from .rule_names import warn_if_unknown
from .sentencepiece_model import SentencePiece
from .settings import Settings
from .special_tokens import assign_roles
from .tokenizer_json import TokenizerJson

_SENTENCEPIECE_NAMES = ("tokenizer.model", "tokenizer.model.v3")
_ALL_NAMES = ("tokenizer.json", *_SENTENCEPIECE_NAMES, "vocab.json")
# The original Mamba-2 releases ship no tokenizer. They use this one, of 50277 tokens, with some padding.
_NEOX = "EleutherAI/gpt-neox-20b"
_NEOX_SIZES = range(50277, 50433)


def find_tokenizer(checkpoint: Source, spec: ModelSpec) -> Source:
    if checkpoint.find(*_ALL_NAMES) or spec.family is not Family.MAMBA2 or spec.n_vocab not in _NEOX_SIZES:
        return checkpoint
    try:
        return open_source(_NEOX)
    except ModelError as error:
        raise ModelError(f"{checkpoint.name} has no tokenizer, so pass --tokenizer with GPT-NeoX's: {error}") from error


def read_vocabulary(
    source: Source, n_vocab: int, generation: Generation, pre_tokenizer: str | None, llama_cpp: LlamaCpp, report: Report
) -> Vocabulary:
    """It is not yet padded to `n_vocab`, which costs time and memory: check that against the embedding first."""
    with _blaming(source):
        settings = Settings(source)
        originals = _read_originals(source, settings, report)
        first = originals[0]
        base = first.table.vocabulary(n_vocab).padded(max(generation.ends, default=0) + 1)
        templates = read_chat_templates(source, settings.config)
        _check_settings(first, n_vocab, settings, report)
        ends = assign_roles(base, first, settings, generation, report)
        base.suppressed = generation.suppressed
        chats = _add_templates(base, templates, settings, report)

        candidates = [candidate for original in originals for candidate in original.candidates(base)]
        if pre_tokenizer and first.rule:
            warn_if_unknown(pre_tokenizer, report)
            candidates = [replace(candidates[0], pre_tokenizer=pre_tokenizer)]
        elif pre_tokenizer:
            report.warn(f"--pre-tokenizer {pre_tokenizer!r} is ignored: SentencePiece does not split words")
        return Comparison(originals, chats, ends, report).choose(candidates, llama_cpp)


@contextmanager
def _blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # `tokenizers` raises a bare Exception, or a panic of Rust's, which has no class to import.
        is_theirs = type(error) is Exception or type(error).__name__ == "PanicException"
        if is_theirs or isinstance(error, LookupError | TypeError | ValueError | AttributeError | OverflowError):
            raise ModelError(f"the tokenizer in {source.name} is malformed: {type(error).__name__}: {error}") from error
        raise


def _read_originals(source: Source, settings: Settings, report: Report) -> list[Original]:
    """The one that transformers runs, and then a SentencePiece model that it was made from."""
    model = source.find(*_SENTENCEPIECE_NAMES)
    if path := source.find("tokenizer.json"):
        first = TokenizerJson(path, read_json(path), settings, report)
        return [first, SentencePiece(model, settings, beside=first)] if model and not first.rule else [first]
    if model:
        return [SentencePiece(model, settings)]
    if (vocab := source.find("vocab.json")) and (merges := source.find("merges.txt")):
        return [TokenizerJson.of_two_files(vocab, merges, settings, report)]
    raise ModelError(f"{source.name} has no tokenizer.json or tokenizer.model; name a tokenizer with --tokenizer")


def _check_settings(original: Original, n_vocab: int, settings: Settings, report: Report) -> None:
    beyond = [token.text for n, token in original.table.tokens.items() if n >= n_vocab]
    if used := [repr(text) for text in beyond if text != settings.text_of("pad")]:  # no text holds padding
        report.differ(f"the added token {listed(used, 1)} has no row in the embedding, so the file lacks it")
    for key, side in (("add_bos_token", original.before), ("add_eos_token", original.after)):
        if settings.config.flag(key, default=bool(side)) != bool(side):
            report.warn(f"{key} is ignored, as in transformers: {original.file_name} decides what frames a text")
    for key in ("split_special_tokens", "fix_mistral_regex"):
        if settings.config.flag(key, default=False):
            report.differ(f"the tokenizer's settings have {key}, which a GGUF file cannot hold")
    check_unread(settings.config, "tokenizer_config.json", report)


def _add_templates(
    vocabulary: Vocabulary, templates: dict[str, str], settings: Settings, report: Report
) -> list[tuple[str, str]]:
    """Returns their prompts, as transformers renders them and as llama.cpp tokenizes them."""
    names = {key: token.content for key, token in settings.named.items()}
    chats: list[tuple[str, str]] = []
    for name, template in templates.items():
        written = template
        try:
            written = with_token_names(template, names, vocabulary)
            chats += prompts(template, names, written, vocabulary)
        except (TemplateError, RecursionError) as error:
            report.warn(f"the chat template {name!r} is copied untested, as transformers cannot render it: {error}")
        vocabulary.chat_templates[name] = written
    return chats
