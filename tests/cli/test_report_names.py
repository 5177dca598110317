"""A name of the user's is only text to whatever reads a report: Markdown, a spreadsheet or a shell."""

import csv
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from ggml_ssd import cli
from ggml_ssd.sweep import report, store
from ggml_ssd.sweep.table import Table, to_csv

NAMES = [
    "- a",
    "+ a",
    "1. a",
    "2) a",
    "---",
    "# a",
    "> a",
    "<b>a",
    "[a](b)",
    "a|b",
    "`a`",
    "*a*",
    "_a_",
    "&amp;",
    "a\\",
]


@pytest.mark.parametrize("name", [*NAMES, "     a"])
def test_in_markdown(name):
    tokens = MarkdownIt().enable("table").parse(Table([name], ["test"], "<", [[name]], [name]).markdown())
    texts = [token.children for token in tokens if token.type == "inline"]
    assert [[(each.type, each.content) for each in text] for text in texts] == [
        [("text", text)] for text in (name.strip(), "test", name.strip(), name.strip())
    ]
    assert [token.tag for token in tokens if token.level == 0 and token.nesting >= 0] == ["p", "table", "p"]


@pytest.mark.parametrize("name", ["www.a.b", "http://a", "a@b.c", "#12", ":fire:"])
def test_what_a_forge_would_make_a_link_or_a_picture(name):
    text = Table([name], ["test"], "<", [[name]], []).markdown()
    assert name not in text
    assert MarkdownIt().render(text).replace("\u200b", "").count(name) == 2


@pytest.mark.parametrize("separator", ",;")
def test_in_a_spreadsheet(separator):
    text = to_csv([{"model": name, "ubatch": 1} for name in ("=1", "\t@a", "a;=1+1;", "a;-1")])
    cells = [cell.strip() for row in csv.reader(text.splitlines(), delimiter=separator) for cell in row]
    assert len(cells) >= 8
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


@pytest.mark.parametrize("name", ["-x.gguf", "a b;$(c)'.gguf"])
def test_in_the_command_that_repeats_a_sweep(name):
    sweep = store.load(Path(__file__).parents[2] / "docs" / "nano-9b-sweep")
    sweep.environment["model"] = name
    assert cli.build_parser().parse_args(shlex.split(report.command(sweep))[1:]).model == Path(name)
