"""What transformers keeps beside a tokenizer: its settings, and the tokens that it adds."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

from ..config import Config, read_json
from ..source import Source

# In the order in which transformers gives new ids to them. Any other key that ends in _token comes after.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_LISTS = ("extra_special_tokens", "additional_special_tokens", "model_specific_special_tokens")
_FLAGS = ("lstrip", "rstrip", "single_word")
# The names that a tokenizer's class has for roles that the files leave out, by the start of the class's name.
_CLASS_NAMES = {
    "GPT": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "Llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
}


class Settings:
    def __init__(self, source: Source) -> None:
        own, older = (
            Config.read(path) if (path := source.find(name)) else Config({}, name)
            for name in ("tokenizer_config.json", "special_tokens_map.json")
        )
        self.config = config = own.over(older) if "added_tokens_decoder" in own else older.over(own)
        self.class_name = config.text("tokenizer_class", default="GPT2" if source.find("merges.txt") else "")

        path = source.find("added_tokens.json")
        bare = {int(n): AddedToken(text, special=False) for text, n in (read_json(path) if path else {}).items()}
        decoder = config.section("added_tokens_decoder")
        self.described = {int(key): _token(decoder.raw(key), special=False) for key in decoder.keys_set()}
        self.listed = bare | self.described  # by the id that the files give them; only the latter have flags

        keys = [f"{role}_token" for role in _ROLES]
        keys += [key for key in config.keys_set() if key.endswith("_token") and not key.startswith("add_")]
        named = {key: config.raw(key) for key in keys if config.raw(key)}
        unnamed: list[Any] = []
        for key in _LISTS:
            if isinstance(entries := config.raw(key) or [], dict):
                named |= entries
            else:
                unnamed += [entries] if isinstance(entries, str) else entries
        self.named = {key: _token(value, special=True) for key, value in named.items()}  # as templates know them
        self._unnamed = [_token(value, special=True) for value in unnamed]

    @property
    def special(self) -> list[AddedToken]:
        """Those that are named without an id."""
        return [*self.named.values(), *self._unnamed]

    def text_of(self, role: str) -> str | None:
        token = self.named.get(f"{role}_token")
        return str(token.content) if token else None

    def name_absent(self, texts: Mapping[str, str]) -> None:
        """Gives these texts to the roles that the files leave out."""
        for role, text in texts.items():
            self.named.setdefault(f"{role}_token", AddedToken(text, special=True))

    def take_class_names(self, ids: Mapping[str, int]) -> None:
        for names in (names for start, names in _CLASS_NAMES.items() if self.class_name.startswith(start)):
            self.name_absent({role: text for role, text in names.items() if text in ids})

    def frame(self, ids: Mapping[str, int], *, add_bos: bool) -> tuple[list[int], list[int]]:
        """The tokens before and after a text, where no tokenizer.json decides them."""

        def side(role: str, default: bool) -> list[int]:
            text = self.text_of(role)
            return [ids[text]] if self.config.flag(f"add_{role}_token", default=default) and text else []

        return side("bos", add_bos), side("eos", False)


def _token(value: Any, *, special: bool) -> AddedToken:
    if not isinstance(value, dict):
        return AddedToken(value, special=special)
    token = Config(value, f"the added token {value['content']!r}")
    special = special or token.flag("special", default=False)
    flags = {flag: token.flag(flag, default=False) for flag in _FLAGS}
    normalized = token.flag("normalized", default=not special)
    return AddedToken(token.text("content"), special=special, normalized=normalized, **flags)
