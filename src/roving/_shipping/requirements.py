"""What pip must install for a project. Roving itself is shipped, and never asked of an index."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from importlib import metadata
from typing import Any

from roving._errors import UsageError, unknown
from roving._settings.files import parse_toml, read_text

_NESTED = re.compile(r"(-r|--requirement|-c|--constraint)[ =]*(\S.*)")
_ROVING = re.compile(r"(?:roving|.*[#&]egg=roving)(?![\w.-])\s*(?:\[([^]]*)\])?", re.IGNORECASE)
_LOCAL = re.compile(
    r"(?:-e|--editable)?[ =]*(?:file:(?://)?)?([./~][^[;]*|[^:@[;\s]+\.(?:whl|zip|tar\.gz))(\[[^]]*\])?(.*)"
)
_LOCAL_LINKS = re.compile(r"(-f|--find-links)[ =]*(?!https?://)\S")
_NAMED = re.compile(r"(\w[\w.-]*)\s*(?:\[.*\])?\s*(?:==\s*([\d.]+)(?!\S)|[<>=!~@(]|$)")
# A run repeats exactly only with the same versions of these.
_DECIDE_RESULTS = ("numpy", "gymnasium", "mujoco")


class Requirements:
    def __init__(self, root: str) -> None:
        self.lines: list[str] = []
        self.constraints: list[str] = []
        self.extras: set[str] = set()
        """Those of Roving that the project asks for."""
        self.archives: dict[str, str] = {}
        self._root = root
        self._seen: set[str] = set()
        if os.path.isfile(path := os.path.join(root, "requirements.txt")):
            self._read(path, self.lines)
        else:
            self._read_project(root, [])

    def _read(self, path: str, into: list[str]) -> None:
        if os.path.realpath(path) not in self._seen:
            self._seen.add(os.path.realpath(path))
            lines = read_text(path).replace("\\\n", " ").split("\n")
            self._take((re.sub(r"(^|\s)#.*", "", line).strip() for line in lines), path, into)

    def _take(self, lines: Iterable[str], source: str, into: list[str]) -> None:
        for line in filter(None, lines):
            if (nested := _NESTED.fullmatch(line)) and "://" not in line:
                path = os.path.join(os.path.dirname(source), nested[2].strip("\"'"))
                self._read(path, self.constraints if nested[1] in ("-c", "--constraint") else into)
            elif own := _ROVING.match(line):
                self.extras.update(_extras_of_roving(own[1], source))
            elif _LOCAL_LINKS.match(line):
                raise UsageError(
                    f"{source} has `{line}`, a folder that an image cannot see. "
                    "Name each wheel by its path, or write a Dockerfile."
                )
            elif local := _LOCAL.match(line):
                path = os.path.join(self._root, os.path.expanduser(local[1].strip()))
                self._take_local(os.path.realpath(path), local[2] or "", local[3], source)
            else:
                into.append(line)

    def _take_local(self, path: str, brackets: str, rest: str, source: str) -> None:
        extras = _split(brackets)
        if os.path.isfile(path) and os.path.basename(path).startswith("roving-"):
            self.extras.update(extras)
        elif os.path.isfile(path):
            self.archives[os.path.basename(path)] = path
            self.lines.append(f"./{os.path.basename(path)}{brackets} {rest}".strip())
        elif _project(path).get("name") == "roving":
            self.extras.update(extras)
        elif os.path.isdir(path) and path == os.path.realpath(self._root):
            self._read_project(path, extras)  # Its own code is shipped.
        else:
            raise UsageError(
                f"{source} names {path}, which an image cannot be built from. "
                "Name a wheel of it, or write a Dockerfile."
            )

    def _read_project(self, folder: str, extras: list[str]) -> None:
        project, source = _project(folder), os.path.join(folder, "pyproject.toml")
        if "dependencies" in project.get("dynamic", ()):
            raise UsageError(
                f"{source} leaves its dependencies to its build tool. List them there or in a "
                "requirements.txt, or write a Dockerfile."
            )
        optional = project.get("optional-dependencies", {})
        for listed in (project.get("dependencies", []), *(optional.get(e, []) for e in extras)):
            if not isinstance(listed, list) or not all(isinstance(line, str) for line in listed):
                raise UsageError(f"In {source}, dependencies must be a list of text: {listed!r}.")
            self._take(listed, source, self.lines)


def names_needed(root: str) -> dict[str, str]:
    """The packages that the project asks for whatever the platform, and the versions it pins."""
    lines = (line for line in Requirements(root).lines if ";" not in line)
    found = filter(None, map(_NAMED.match, lines))
    return {re.sub(r"[_.]", "-", each[1].lower()): each[2] or "" for each in found}


def without_roving(text: str, name: str) -> tuple[str, set[str]]:
    """A requirements file or a pyproject.toml less Roving, and the extras that it asked of it."""
    if name.endswith(".toml"):
        pattern = r"""(?<=[\[,\s])(?<!= )(["'])(?P<line>roving(?![\w.-])[^\n]*?)\1\s*(,|(?=\]))"""
        start = text.find("dependencies")
    else:
        pattern, start = (
            r"(?m)^[ \t]*(?P<line>(?:roving|.*[#&]egg=roving)(?![\w.-])(?:.*\\\n)*.*)",
            0,
        )
    extras: set[str] = set()

    def drop(found: re.Match[str]) -> str:
        if found.start() < start or start < 0 or not (own := _ROVING.match(found["line"])):
            return found[0]
        extras.update(_extras_of_roving(own[1], name))
        return ""

    return re.sub(pattern, drop, text, flags=re.IGNORECASE), extras


def _extras_of_roving(text: str | None, source: str) -> list[str]:
    known = metadata.metadata("roving").get_all("Provides-Extra") or []
    for extra in set(_split(text)) - set(known):
        raise UsageError(f"{unknown('extra of Roving', extra, known)} (in {source})")
    return _split(text)


def of_roving(extras: Collection[str], pinned: bool) -> list[str]:
    """Roving's own dependencies. If `pinned`, results will match those of this machine."""
    return sorted({*_dependencies(extras), *(_pins() if pinned and "rl" in extras else ())})


def _dependencies(extras: Collection[str]) -> Iterator[str]:
    for line in metadata.requires("roving") or ():
        requirement, _, marker = line.partition(";")
        if not marker or re.findall(r"""['"](.+)['"]""", marker)[0] in extras:
            yield requirement.strip()


def _pins() -> Iterator[str]:
    for name in _DECIDE_RESULTS:
        try:
            yield f"{name}=={metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue


def _project(folder: str) -> dict[str, Any]:
    if not os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
        return {}
    table = parse_toml(read_text(path), path)
    if "project" not in table and "poetry" in table.get("tool", {}):
        raise UsageError(
            f"{path} lists its dependencies for Poetry alone. Move them to [project], "
            "or add a requirements.txt."
        )
    return dict(table.get("project", {}))


def _split(extras: str | None) -> list[str]:
    return re.findall(r"[\w-]+", extras or "")
