"""The prompts that a chat template gives, under transformers and under llama.cpp. It runs in Jinja's sandbox."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...vocabulary import Vocabulary

_SYSTEM = {"role": "system", "content": "Answer in one line."}
_TURNS = [
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "content": "It's 42."},
    {"role": "user", "content": "Und auf Französisch?\n\n  (bitte)"},
]
_TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {"type": "object", "properties": {"a": {"type": "number", "description": "The first."}}},
    },
}
_CHATS: list[dict[str, Any]] = [
    {"messages": _TURNS[:1]},
    {"messages": _TURNS},
    {"messages": [_SYSTEM, *_TURNS]},
    {"messages": _TURNS[:1], "tools": [_TOOL]},
]


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training, and renders as its body."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


_JINJA = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_JINJA.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
_JINJA.globals |= {"raise_exception": _refuse, "strftime_now": date(2025, 1, 31).strftime}


def with_token_names(template: str, names: Mapping[str, str], vocabulary: Vocabulary) -> str:
    """The template, after lines that set the names of tokens that llama.cpp would give it otherwise, or not at all."""
    given = _names_in_llama_cpp(vocabulary)
    used = meta.find_undeclared_variables(_JINJA.parse(template))
    wrong = [name for name in sorted(used) if names.get(name, "") != given.get(name, "")]
    lines = [f"{{% set {name} = {json.dumps(names.get(name, ''), ensure_ascii=False)} %}}\n" for name in wrong]
    return "".join([*lines, template])


def prompts(template: str, names: Mapping[str, str], written: str, vocabulary: Vocabulary) -> Iterator[tuple[str, str]]:
    """For each chat: transformers' prompt from `template`, and what llama.cpp tokenizes from `written`."""
    given = _names_in_llama_cpp(vocabulary)
    theirs, ours = map(_JINJA.from_string, (template, written))
    for chat in _CHATS:
        with suppress(Exception):  # a template raises what it likes at a chat that it does not take
            expected = theirs.render({**names, "tools": None, "add_generation_prompt": True, **chat})
            prompt = ours.render({**given, "tools": None, "add_generation_prompt": True, **chat})
            prompt = prompt.removeprefix(given["bos_token"] if vocabulary.add_bos else "")
            yield expected, prompt.removesuffix(given["eos_token"] if vocabulary.add_eos else "")


def _names_in_llama_cpp(vocabulary: Vocabulary) -> dict[str, str]:
    ids = vocabulary.special_ids
    return {f"{role}_token": vocabulary.tokens[ids[role]] for role in ("bos", "eos") if role in ids}
