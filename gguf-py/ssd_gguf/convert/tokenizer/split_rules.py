"""llama.cpp has a fixed set of rules for splitting text into words. This finds the name of a tokenizer's rule."""

from pathlib import Path
from typing import Any

from ...errors import ModelError
from ...spec import Family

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


# The patterns that are applied, in order. Every name is known to llama.cpp 7700.
_NAMES: dict[tuple[str, ...], str] = {
    (_GPT2,): "gpt-2",  # also GPT-NeoX
    (r"\p{N}", _GPT2): "smollm",  # also StarCoder and Granite 3
    (_plain_words(r"\p{N}{1,3}"),): "dbrx",  # also Granite 4
    (_plain_words(r"\p{N}"),): "qwen2",
    (_cased_words("", r"\p{N}"),): "tekken",  # also Nemotron
    (_cased_words(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),): "gpt-4o",
}


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A stage of tokenizer.json's pipeline as a flat list."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    members = stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or []
    return [step for member in members for step in steps_of(member)]


def name_split_rule(
    path: Path, steps: list[dict[str, Any]], ignore_merges: bool, family: Family, warnings: list[str]
) -> str:
    name = _NAMES.get(tuple(filter(None, map(_pattern, steps))))
    if name == "dbrx" and ignore_merges:
        return "llama-bpe"  # the same split, but a word that is a token is taken whole
    if name:
        return name
    if family is Family.FALCON_H1:
        warnings.append("the tokenizer's rule for splitting words is not one we know; using llama.cpp's for Falcon-H1")
        return "falcon-h1"
    raise ModelError(f"{path} splits words by an unknown rule; give llama.cpp's name for it with --pre-tokenizer")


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
