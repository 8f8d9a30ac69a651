"""The README and docs/ point only at what exists, and their lists of pages and packages are whole."""

import re
import tomllib
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def anchors(page):
    """As GitHub makes them from headings."""
    found, seen = set(), Counter()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            name = re.sub(r"[^\w -]", "", "".join(child.content for child in heading.children).lower()).replace(
                " ", "-"
            )
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found


def links(page):
    """Each relative link, with the file and the anchor that it names."""
    for address in filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline(page))):
        if not (parts := urlsplit(address)).scheme:
            yield address, (page.parent / unquote(parts.path)).resolve() if parts.path else page, parts.fragment


def dead_links(page):
    return [
        address
        for address, file, anchor in links(page)
        if not file.exists() or (anchor and file.suffix == ".md" and unquote(anchor) not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_anchor_and_source_path_resolves(page):
    assert dead_links(page) == []
    words = (token.content for token in inline(page) if token.type == "code_inline")
    paths = (word for word in words if re.fullmatch(r"(adamk|tests|scripts)/[a-z0-9_/.]*", word))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set(index.parent.glob("*.md")) - {file for _, file, _ in links(index)} == {index}


def test_the_architecture_has_the_layers_that_import_linter_holds():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["importlinter"]
    (layers,) = (contract["layers"] for contract in contracts["contracts"] if contract["type"] == "layers")
    table = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("| Layer,")[1].split("\n\n")[0]
    shown = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()[2:]]
    assert shown == [layer.split(" | ") for layer in layers]


def test_a_dead_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n# A b c\n[1](#a-b-c) [2](page.md#a-b-c-1) [3](#d) ![4](none.png) `[5](code.md)`")
    assert dead_links(page) == ["#d", "none.png"]
