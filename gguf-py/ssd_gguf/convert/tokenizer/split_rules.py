"""llama.cpp has a fixed set of rules for splitting text into words. This lists those that may fit a tokenizer."""

from typing import Any, NamedTuple

from ...vocabulary import SPACE

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _plain_words(digits: str) -> str:
    return "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _cased_words(ending: str, digits: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


class Rule(NamedTuple):
    steps: list[dict[str, Any]]  # as in tokenizer.json's pre_tokenizer
    ignore_merges: bool = False  # whether a word that is a token is taken whole

    def splits_like(self, other: "Rule") -> bool:
        return list(filter(None, map(_pattern, self.steps))) == list(filter(None, map(_pattern, other.steps)))


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_level(*patterns: str, ignore_merges: bool = False) -> Rule:
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return Rule([*map(_split, patterns), to_bytes], ignore_merges)


# Every name is known to llama.cpp 7700.
_BYTE_LEVEL_RULES = {
    "gpt-2": _byte_level(_GPT2),  # also GPT-NeoX
    "smollm": _byte_level(r"\p{N}", _GPT2),  # also StarCoder and Granite 3
    "dbrx": _byte_level(_plain_words(r"\p{N}{1,3}")),  # also Granite 4
    "llama-bpe": _byte_level(_plain_words(r"\p{N}{1,3}"), ignore_merges=True),  # also Bamba
    "qwen2": _byte_level(_plain_words(r"\p{N}")),
    "tekken": _byte_level(_cased_words("", r"\p{N}"), ignore_merges=True),  # also Nemotron
    "gpt-4o": _byte_level(_cased_words(f"{_CONTRACTIONS}?", r"\p{N}{1,3}")),
}
CASED_RULES = ("tekken", "gpt-4o")
# Unlike those above and each other. Only a llama.cpp can try them.
_FURTHER_NAMES = ("falcon", "default", "qwen35", "deepseek-v3", "deepseek-coder", "seed-coder", "bloom", "viking")

# SentencePiece's tokens, joined by merges a line at a time. A build too old for the first space lacks this name too.
FIRST_SPACE_RULE = "domyn-small"
_METASPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}

RULES = _BYTE_LEVEL_RULES | {FIRST_SPACE_RULE: Rule([_METASPACE, _split(r"\n+")])}


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A stage of tokenizer.json's pipeline as a flat list."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    members = stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or []
    return [step for member in members for step in steps_of(member)]


def names_to_try(own: Rule) -> list[str]:
    """The name of just this rule, or else all names: on one vocabulary, two rules can give the same tokens."""
    alike = [name for name, rule in _BYTE_LEVEL_RULES.items() if rule.splits_like(own)]
    exact = [name for name in alike if RULES[name].ignore_merges == own.ignore_merges]
    return exact or list(dict.fromkeys([*alike, *_BYTE_LEVEL_RULES, *_FURTHER_NAMES]))


def _pattern(step: dict[str, Any]) -> str | None:
    """The pattern whose matches the step makes into words. Any other kind of step gives what no table lists."""
    if step["type"] == "ByteLevel":
        return _GPT2 if step.get("use_regex", True) else None
    if step["type"] == "Digits":
        return r"\p{N}" if step.get("individual_digits") else r"\p{N}+"
    if step["type"] == "Split" and (
        step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step["invert"])
    ):
        return str(step["pattern"].get("Regex")).replace("\r", r"\r").replace("\n", r"\n")
    return str(step)
