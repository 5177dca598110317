"""A checkpoint's tokenizer, special tokens and chat template, read without transformers."""

from ...errors import ModelError
from ...spec import Family
from ...vocabulary import Vocabulary
from ..config import read_json
from ..families.recipe import Recipe
from ..source import Source, open_source
from .chat_templates import read_chat_templates
from .sentencepiece_model import read_sentencepiece
from .special_tokens import add_listed_tokens, read_special_ids
from .table import TokenTable
from .tokenizer_json import read_tokenizer_json, read_vocab_and_merges

_SENTENCEPIECE_NAMES = ("tokenizer.model", "tokenizer.model.v3")
_ALL_NAMES = ("tokenizer.json", *_SENTENCEPIECE_NAMES, "vocab.json")
# The original Mamba-2 releases ship no tokenizer. They use this one, of 50277 tokens, with some padding.
_NEOX = "EleutherAI/gpt-neox-20b"
_NEOX_SIZES = range(50277, 50433)


def read_vocabulary(
    checkpoint: Source, chosen: Source | None, recipe: Recipe, pre_tokenizer: str | None, warnings: list[str]
) -> Vocabulary:
    """Reads the `chosen` source's tokenizer, or else the checkpoint's."""
    source = chosen or _default_source(checkpoint, recipe)
    try:
        settings: dict[str, object] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if path := source.find(name):
                settings |= {key: value for key, value in read_json(path).items() if value is not None}
        table = _read_table(source, settings, recipe.spec.family, pre_tokenizer, warnings)
        add_listed_tokens(table, source, settings)
        vocabulary = table.finish(recipe.spec.n_vocab, warnings)
        vocabulary.special_ids |= read_special_ids(vocabulary, settings, checkpoint, recipe.config)
        vocabulary.add_bos &= "bos" in vocabulary.special_ids
        vocabulary.add_eos &= "eos" in vocabulary.special_ids
        vocabulary.chat_templates = read_chat_templates(source, settings)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"the tokenizer in {source.name} is malformed: {type(error).__name__}: {error}") from error
    return vocabulary


def _default_source(checkpoint: Source, recipe: Recipe) -> Source:
    if (
        checkpoint.find(*_ALL_NAMES)
        or recipe.spec.family is not Family.MAMBA2
        or recipe.spec.n_vocab not in _NEOX_SIZES
    ):
        return checkpoint
    try:
        return open_source(_NEOX)
    except ModelError as error:
        raise ModelError(f"{checkpoint.name} has no tokenizer, so pass --tokenizer with GPT-NeoX's: {error}") from error


def _read_table(
    source: Source, settings: dict[str, object], family: Family, pre_tokenizer: str | None, warnings: list[str]
) -> TokenTable:
    model = source.find(*_SENTENCEPIECE_NAMES)
    if path := source.find("tokenizer.json"):
        content = read_json(path)
        # SentencePiece's own file has the scores, which tokenizer.json only implies.
        if not model or not content["model"].get("byte_fallback"):
            return read_tokenizer_json(path, content, family, pre_tokenizer, warnings)
        table = read_sentencepiece(model, settings, warnings)
        table.add_all(content.get("added_tokens") or [])
        return table
    if model:
        return read_sentencepiece(model, settings, warnings)
    if (vocab := source.find("vocab.json")) and (merges := source.find("merges.txt")):
        return read_vocab_and_merges(vocab, merges, settings, pre_tokenizer)
    raise ModelError(f"{source.name} has no tokenizer.json or tokenizer.model; name a tokenizer with --tokenizer")
