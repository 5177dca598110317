"""A user's flags for llama-server: which are passed on, what they set, and what must not be printed."""

import os
from collections.abc import Collection, Sequence

from ggml_ssd.errors import require

_SECRET_FLAGS = ("--api-key", "-hft", "--hf-token")
_SECRET_VARIABLES = ("LLAMA_API_KEY", "HF_TOKEN")
_HIDDEN = "(hidden)"

# How the real server is reached, and where it logs. Ours has a port, a key and a log of its own.
_SITE_FLAGS = ("--host", "--port", "--api-key", "--api-key-file", "--api-prefix", "--ssl-key-file", "--ssl-cert-file")
_LOG_FLAG = "--log-file"
SITE_VARIABLES = tuple(f"LLAMA_ARG_{flag[2:].upper().replace('-', '_')}" for flag in (*_SITE_FLAGS, _LOG_FLAG))
_MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-mu", "--model-url", "-dr", "--docker-repo")


def _name(word: str) -> str:
    """llama.cpp takes an underscore for a dash."""
    return word.partition("=")[0].replace("_", "-")


def _split(flags: Sequence[str], names: Collection[str]) -> tuple[list[str], list[str]]:
    """The values of these flags, and all other words."""
    values, others, words = [], [], iter(flags)
    for word in words:
        if _name(word) not in names:
            others.append(word)
        else:
            values.append(word.partition("=")[2] if "=" in word else next(words, ""))
    return values, others


def has(flags: Sequence[str], names: Collection[str]) -> bool:
    return any(_name(word) in names for word in flags)


def value(flags: Sequence[str], names: Collection[str], variable: str) -> str:
    """What the server will use: the last of these flags, or else the variable. Empty for its default."""
    return [os.environ.get(variable, ""), *_split(flags, names)[0]][-1]


def passed_on(flags: Sequence[str]) -> list[str]:
    kept = _split(flags, (*_SITE_FLAGS, _LOG_FLAG))[1]
    require(not has(kept, _MODEL_FLAGS), "name the model once, with -m before the --")
    return kept


def hidden(words: Sequence[str]) -> list[str]:
    """The same words, but for the values of keys and tokens."""
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        if "=" not in before and _name(before) in _SECRET_FLAGS:
            shown.append(_HIDDEN)
        else:
            shown.append(f"{_name(word)}={_HIDDEN}" if "=" in word and _name(word) in _SECRET_FLAGS else word)
    return shown


def scrubbed(log: str, flags: Sequence[str]) -> str:
    """A server's log may quote its arguments."""
    secrets = [*_split(flags, _SECRET_FLAGS)[0], *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    for secret in filter(None, secrets):
        log = log.replace(secret, _HIDDEN)
    return log
