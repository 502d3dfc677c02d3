"""The files, classes and functions that ARCHITECTURE.md names exist."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

pytestmark = pytest.mark.pure

PROJECT = Path(__file__).parents[1]
PAGE = (PROJECT / "ARCHITECTURE.md").read_text(encoding="utf-8")
SOURCE_LINK = re.compile(r"\[([^\]]+)\]\(([^)#]+)\)")
NAME = re.compile(r"`([A-Za-z_]\w*(?:\.\w+)?)`")
FILE_SUFFIXES = ".py", ".json", ".jsonl", ".toml"
WALK_THROUGHS = "A task, from", "A run, from", "One PPO iteration"
# Slurm's commands, a variable and a setting.
NOT_CODE = {"sbatch", "squeue", "sacct", "ROVING_HOME", "job_folder"}


def names_in(text):
    names = set(NAME.findall(text)) - NOT_CODE
    return {name for name in names if not name.endswith(FILE_SUFFIXES)}


def definitions(body):
    """Yield the names that a module or class defines, and each member as Class.member too."""
    for node in body:
        match node:
            case ast.ClassDef(name=name):
                yield name
                for member in definitions(node.body):
                    yield from (member, f"{name}.{member}")
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name


@cache
def defined_in(link):
    path = PROJECT / link
    return set(definitions(ast.parse(path.read_bytes()).body)) if path.is_file() else set()


def test_every_linked_file_exists():
    links = {link for _, link in SOURCE_LINK.findall(PAGE)}
    assert links
    assert not {link for link in links if not (PROJECT / link).exists()}


def test_a_linked_name_is_defined_in_the_file_that_it_links_to():
    misplaced = [
        f"{name} in {link}"
        for text, link in SOURCE_LINK.findall(PAGE)
        for name in names_in(text)
        if link.endswith(".py") and name not in defined_in(link)
    ]
    assert not misplaced


@pytest.mark.parametrize("title", WALK_THROUGHS)
def test_a_walk_through_names_only_what_its_linked_files_define(title):
    [section] = (part for part in PAGE.split("\n## ") if part.startswith(title))
    links = [link for _, link in SOURCE_LINK.findall(section) if link.endswith(".py")]
    names = names_in(section)
    assert names
    assert not names.difference(*map(defined_in, links))
