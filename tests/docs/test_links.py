"""Whatever the manual points at exists, and the README leads to every page."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
IN_THE_REPOSITORY = re.compile(r"(\.ci|actors|cluster|docs|kernels|pipeline|src|tests)/[\w./*-]*")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans(page):
    return [span for block in blocks(page) for span in block.children or ()]


def links(page):
    """Each relative link or picture: as written, its file, and its anchor."""
    for span in spans(page):
        if written := span.attrs.get("href") or span.attrs.get("src"):
            if not (url := urlsplit(written)).scheme:
                file = (page.parent / unquote(url.path)).resolve() if url.path else page
                yield written, file, unquote(url.fragment)


def anchors(page):
    """As GitHub makes them: no punctuation, dashes for spaces, and a number on each repeat."""
    seen = Counter()
    for opening, heading in pairwise(blocks(page)):
        if opening.type == "heading_open":
            text = "".join(span.content for span in heading.children)
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


@every_page
def test_links_resolve(page):
    broken = [
        written
        for written, file, anchor in links(page)
        if not (file.exists() and file.is_relative_to(ROOT))
        or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@every_page
def test_paths_in_backticks_exist(page):
    code = (span.content for span in spans(page) if span.type == "code_inline")
    paths = [word for text in code for word in text.split() if IN_THE_REPOSITORY.fullmatch(word)]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_leads_to_every_page():
    reached = [README]
    for page in reached:
        reached += {file for _, file, _ in links(page) if file in PAGES and file not in reached}
    assert set(PAGES) - set(reached) == set()
