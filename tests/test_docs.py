"""The manual's links lead somewhere, and every page can be reached."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parent.parent
README = CHECKOUT / "README.md"
PAGES = sorted(CHECKOUT.glob("docs/**/*.md"))

pytestmark = pytest.mark.skipif(not PAGES, reason="the tests were copied out of the checkout")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve():
    broken = [
        f"{page.relative_to(CHECKOUT)}: {link}"
        for page in [README, *PAGES]
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), {README}
    while waiting:
        reached |= waiting
        waiting = {target for page in waiting for _, target, _ in links(page) if target in PAGES} - reached
    assert not set(PAGES) - reached


def test_pages_that_the_source_names_exist():
    sources = (source.read_text(encoding="utf-8") for source in CHECKOUT.glob("apex/**/*.py"))
    named = {name for source in sources for name in re.findall(r"docs/[\w/-]+\.md", source)}
    assert not [name for name in named if not (CHECKOUT / name).exists()]


def test_file_names_have_one_style():
    assert not [path for path in CHECKOUT.glob("docs/**/*") if not re.fullmatch(r"[a-z0-9-]+", path.stem)]
