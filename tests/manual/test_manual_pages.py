"""The users' pages stay short, and every link of the docs leads somewhere."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
USERS_PAGES = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.name != "backend.md")]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens = tokens_of(page)
    headings = [tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    targets = (each.attrs.get("href") or each.attrs.get("src") for each in inline)
    return [target for target in targets if target and "://" not in target]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_the_users_pages_have_under_8000_words():
    """As `wc -w` counts them. Methods and details belong in docs/internals."""
    counts = {page.name: len(page.read_text().split()) for page in USERS_PAGES}
    assert sum(counts.values()) < 8000, counts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    assert [link for link in links_of(page) if not leads_somewhere(page, link)] == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A card's `-ub`\n\n| [a](#a-cards--ub) | [b](#gone) | ![c](gone.png) |\n|---|---|---|\n")
    assert [leads_somewhere(page, link) for link in links_of(page)] == [True, False, False]
