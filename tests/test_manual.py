"""The manual's links lead somewhere, its Python compiles, and its commands parse."""

import re
import shlex

import pytest
import typer
from manual import reading
from manual.reading import BLOCK

from roving._cli import _application

pytestmark = pytest.mark.pure
OTHERS = "ARCHITECTURE.md", "CHANGELOG.md", "CONTRIBUTING.md", "lab/README.md"
PAGES = [*reading.PAGES, *(reading.PROJECT / name for name in OTHERS)]


def blocks(language):
    found = (block for page in PAGES for block in BLOCK.findall(page.read_text()))
    return [text for kind, text in found if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    dead = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)(\S+?)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {link}")
    assert not dead


def test_the_source_points_to_no_page_since_an_installed_copy_has_none():
    sources = (reading.PROJECT / "src").rglob("*.py")
    assert not [path for path in sources if re.search(r"\bdocs/[\w/-]+\.md", path.read_text())]


def test_every_python_example_compiles():
    assert [compile(text, "the manual", "exec") for text in blocks("python")]


def commands():
    lines = "".join(blocks("sh")).replace("\\\n", " ").splitlines()
    for line in filter(re.compile(r"(\w+=\S+ )*roving ").match, lines):
        yield line[line.index("roving ") :].partition(" | ")[0]


def test_every_command_has_a_real_verb_and_real_options():
    verbs = typer.main.get_command(_application()).commands
    used = set()
    for command in commands():
        _, verb, *words = shlex.split(command, comments=True)
        verbs[verb].make_context(command, words)
        used.add(verb)
    assert {"run", "train", "serve", "sweep", "dashboard"} <= used
