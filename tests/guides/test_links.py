"""Every link between the documents leads to a file, and to a heading in it."""

import re

import pytest

from tests.guides.pages import FENCED, ROOT

DOCUMENTS = [*ROOT.glob("*.md"), *ROOT.glob("host/**/*.md"), *ROOT.glob("docs/**/*.md")]


def prose(document):
    return FENCED.sub("", document.read_text("utf-8"))


def anchors(document):
    """As GitHub makes them."""
    headings = re.findall("^#+ (.*)", prose(document), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(document):
    for link in re.findall(r"\]\(([^)]+)\)", re.sub("`[^`]*`", "", prose(document))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (document.parent / path).resolve() if path else document, anchor


@pytest.mark.parametrize("document", sorted(DOCUMENTS), ids=lambda path: str(path.relative_to(ROOT)))
def test_every_link_leads_somewhere(document):
    broken = [
        link
        for link, target, anchor in links(document)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    linked = {target for _, target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} <= linked


def test_every_page_that_the_source_names_exists():
    folders = ("firmware", "shared", "host", "scripts", "examples", "tests")
    files = [
        file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".toml")
    ]
    named = {
        (file.relative_to(ROOT).as_posix(), page)
        for file in files
        if not file.is_relative_to(ROOT / "tests" / "released")  # which names the pages of its release
        for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))
    }
    assert named
    assert [(file, page) for file, page in sorted(named) if not (ROOT / page).exists()] == []
