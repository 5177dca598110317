"""The tokens that transformers lists beside a tokenizer, and the roles that they play."""

from collections.abc import Mapping
from typing import Any

from ...vocabulary import Vocabulary
from ..config import Config, read_json
from ..source import Source
from .table import TokenTable

_ROLES = ("bos", "eos", "unk", "pad")


def add_listed_tokens(table: TokenTable, source: Source, settings: Mapping[str, Any]) -> None:
    if path := source.find("added_tokens.json"):
        for text, token_id in read_json(path).items():
            if token_id not in table.tokens:
                table.add(int(token_id), text, special=False)
    table.add_all({"id": key, **token} for key, token in settings.get("added_tokens_decoder", {}).items())
    named = {_text_of(settings, role) for role in _ROLES}
    for token_id, token in list(table.tokens.items()):
        if token.text in named:
            table.add(token_id, token.text, special=True)


def read_special_ids(
    vocabulary: Vocabulary, settings: Mapping[str, Any], checkpoint: Source, config: Config
) -> dict[str, int]:
    """The tokenizer's word counts first. A model's config often holds its class's default ids, which mean nothing."""
    id_of = {text: token_id for token_id, text in enumerate(vocabulary.tokens)}
    ids = vocabulary.special_ids | {role: id_of[text] for role in _ROLES if (text := _text_of(settings, role)) in id_of}
    if vocabulary.add_bos and "bos" in vocabulary.special_ids:
        ids["bos"] = vocabulary.special_ids["bos"]  # the token that really opens a text
    configs = [config]
    if path := checkpoint.find("generation_config.json"):
        configs.insert(0, Config.read(path))

    def listed(key: str) -> list[int]:
        values = [part.raw(key) for part in configs]
        candidates = [n for value in values for n in (value if isinstance(value, list) else [value])]
        return [n for n in dict.fromkeys(candidates) if isinstance(n, int) and vocabulary.is_marker(n)]

    if "bos" not in ids and (starts := listed("bos_token_id")):
        ids["bos"] = starts[0]
    # llama.cpp has three roles that end a generation.
    ends = [n for n in listed("eos_token_id") if "eos" not in ids or n not in (ids["eos"], ids.get("bos"))]
    ids |= dict(zip([role for role in ("eos", "eot", "eom") if role not in ids], ends, strict=False))
    if "eos" in ids:
        ids.setdefault("bos", ids["eos"])  # or llama.cpp would take token 11, and start an empty prompt with it
    return {role: token_id for role, token_id in ids.items() if token_id < len(vocabulary.tokens)}


def _text_of(settings: Mapping[str, Any], role: str) -> str:
    token = settings.get(f"{role}_token", "")
    return str(token["content"] if isinstance(token, dict) else token)
