"""Chat templates, from each of the places where transformers has kept them."""

from ...text import as_utf8
from ..config import Config, read_json, read_text
from ..source import Source


def read_chat_templates(source: Source, settings: Config) -> dict[str, str]:
    """By name."""
    listed = settings.raw("chat_template")
    if not listed and (path := source.find("chat_template.json")):
        listed = read_json(path).get("chat_template")
    if isinstance(listed, list):
        templates = {entry["name"]: entry["template"] for entry in listed}
    else:
        templates = {"default": listed} if isinstance(listed, str) else dict(listed or {})
    if path := source.find("chat_template.jinja"):
        templates["default"] = read_text(path)
    for path in source.find_all("additional_chat_templates/*.jinja"):
        templates[as_utf8(path.stem, f"the name of a file in {path.parent}")] = read_text(path)
    if not all(isinstance(text, str) for entry in templates.items() for text in entry):
        raise TypeError("chat_template should be a string")
    "".join([*templates, *templates.values()]).encode()  # JSON can spell half a character, and GGUF cannot
    return templates
