"""What a project's pyproject.toml and lock file say, as far as this machine must know it.

That is which files to send, and what to refuse at once. uv reads them again where it installs.
"""

import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from roving._config.files import parse_toml, read_text
from roving._errors import UsageError
from roving._runner.installer import canonical

Table = dict[str, Any]

LOCKS = "uv.lock", "poetry.lock", "pylock.toml"


class Project:
    """The build files of the package or workspace in `folder`. It may have none."""

    def __init__(self, folder: str) -> None:
        self.folder, self.path = folder, os.path.join(folder, "pyproject.toml")
        self.table = _toml(self.path)

    def tool(self, name: str) -> Table:
        return dict(self.table.get("tool", {}).get(name, {}))

    @functools.cached_property
    def name(self) -> str:
        """The project's name, or "" unless it is plain to see without running anything."""
        if name := self.table.get("project", {}).get("name") or self.tool("poetry").get("name"):
            return canonical(name)
        patterns = {
            "setup.cfg": r"(?mi)^\[metadata\](?:\n(?!\[).*)*?\nname[ \t]*[=:][ \t]*([\w.-]+)",
            "setup.py": r"""\bsetup\((?:\s*#.*\n)*\s*name *= *["']([\w.-]+)["']""",
        }
        return next((canonical(found[1]) for _, found in self._search(patterns)), "")

    @functools.cached_property
    def workspace(self) -> "Project":
        """The uv workspace that has this project as a member, or else the project itself."""
        folder = self.folder
        while "project" in self.table and folder != os.path.dirname(folder):
            if found := existing(folder := os.path.dirname(folder), "pyproject.toml"):
                has_uv = "tool.uv" in read_text(found[0], errors="replace")
                if has_uv and self.folder in Project(folder).members():
                    return Project(folder)
                break
        return self

    @property
    def uv(self) -> Table:
        """uv's settings for the project."""
        own_file = _toml(os.path.join(self.workspace.folder, "uv.toml"))
        return self.workspace.tool("uv") | self.tool("uv") | own_file

    @property
    def needs_poetry(self) -> bool:
        """Whether Poetry's tables decide what is installed, if there is no lock."""
        poetry = self.tool("poetry")
        has_moved_to_uv = "dependencies" in self.table.get("project", ()) and (
            self.uv.keys() & {"sources", "index"}
        )
        has_lists = poetry.keys() & {"dependencies", "dev-dependencies", "group", "source"}
        return bool(poetry and not has_moved_to_uv and (has_lists or self._groups()))

    def members(self) -> set[str]:
        def matches(key: str) -> set[str]:
            patterns = self.tool("uv").get("workspace", {}).get(key, ())
            names = (name for each in patterns for name in glob.glob(each, root_dir=self.folder))
            return {os.path.normpath(os.path.join(self.folder, name)) for name in names}

        return {m for m in matches("members") - matches("exclude") if existing(m, "pyproject.toml")}

    def lock(self) -> "LockFile | None":
        """The first of `LOCKS` that the project can have, and has."""
        is_for_uv = self.table.keys() & {"project", "dependency-groups"} or "workspace" in self.uv
        found = existing(self.workspace.folder, "uv.lock") if is_for_uv else []
        found += existing(self.folder, "poetry.lock") if self.table else []
        found += existing(self.folder, "pylock.toml")
        return LockFile(found[0]) if found else None

    def build_files(self) -> list[str]:
        """Return the files from which only a build tool can tell the dependencies.

        A setup.cfg may hold only a linter's settings, and a setup.py may be any script.
        """
        signs = {
            "pyproject.toml": r"(?m)^\s*dynamic\s*=|^\[tool\.flit\.metadata",
            "setup.py": r"setuptools|distutils|skbuild",
            "setup.cfg": r"(?m)^\[(options|metadata)",
        }
        return [path for path, _ in self._search(signs)]

    def dependencies(self, extras: Iterable[str]) -> list[str]:
        """The lines of `[project]`."""
        project = self.table.get("project", {})
        optional = {canonical(k): v for k, v in project.get("optional-dependencies", {}).items()}
        lists = project.get("dependencies", []), *(optional.get(canonical(e), []) for e in extras)
        for listed in lists:
            if not isinstance(listed, list) or not all(isinstance(line, str) for line in listed):
                raise UsageError(
                    f"In {self.path}, dependencies must be a list of text: {listed!r}."
                )
        return [line.strip() for listed in lists for line in listed]

    def poetry_lines(self, extras: Iterable[str], with_groups: bool = True) -> Iterator[str]:
        """What Poetry's tables ask for on every machine, with no version but an exact one."""
        listed = {canonical(k): v for k, v in self.tool("poetry").get("extras", {}).items()}
        asked = {canonical(name) for extra in extras for name in listed.get(canonical(extra), ())}
        for name, spec in self._poetry_specs(with_groups):
            line = f"{name}[{','.join(spec['extras'])}]" if spec.get("extras") else name
            is_everywhere = name == "roving" or not spec.keys() & {"markers", "platform", "python"}
            if is_everywhere and (name in asked or not spec.get("optional")):
                is_exact = re.fullmatch(r"[\d.]+", version := str(spec.get("version", "")))
                yield f"{line}=={version}" if is_exact else line
        for group in self._groups().values() if with_groups else ():
            yield from (line for line in group if isinstance(line, str))

    def sources(self) -> Iterator[str]:
        """The paths on this machine that uv's sources and Poetry's tables name."""
        for project in (self.workspace, self):
            for name, spec in _specs(project.tool("uv").get("sources", {})):
                if "path" in spec and name != "roving":
                    yield os.path.join(project.folder, spec["path"])
                elif spec.get("workspace"):
                    yield from self.workspace.members()
        for name, spec in self._poetry_specs(with_groups=True):
            if "path" in spec and name != "roving":
                path = os.path.join(self.folder, spec["path"])
                if os.path.exists(path):  # One that is missing may be for another machine.
                    yield path

    def _poetry_specs(self, with_groups: bool) -> Iterator[tuple[str, Table]]:
        poetry = self.tool("poetry")
        tables = [poetry.get("dependencies", {})]
        if with_groups:
            groups = (g for g in poetry.get("group", {}).values() if not g.get("optional"))
            tables += [poetry.get("dev-dependencies", {})]
            tables += (group.get("dependencies", {}) for group in groups)
        return ((name, spec) for t in tables for name, spec in _specs(t) if name != "python")

    def _groups(self) -> Table:
        """Return the `[dependency-groups]` that Poetry installs."""
        settings, groups = self.tool("poetry").get("group", {}), self.table.get("dependency-groups")
        return {k: v for k, v in (groups or {}).items() if not settings.get(k, {}).get("optional")}

    def _search(self, patterns: dict[str, str]) -> Iterator[tuple[str, re.Match[str]]]:
        for path in existing(self.folder, *patterns):
            text = read_text(path, errors="replace")
            if found := re.search(patterns[os.path.basename(path)], text):
                yield path, found


class LockFile:
    """A lock file, which is one of `LOCKS`."""

    def __init__(self, path: str) -> None:
        self.path, self.name, table = path, os.path.basename(path), _toml(path)
        if self.name == "poetry.lock" and "package" not in table:
            raise UsageError(f"{path} lists no packages. Write it again with `poetry lock`.")
        self.packages: list[Table] = table.get("package") or table.get("packages", [])

    def versions(self) -> dict[str, list[str]]:
        """Map each package's name to the versions that are locked for some machine."""
        found: dict[str, list[str]] = {}
        for package in self.packages:
            found.setdefault(canonical(package["name"]), []).append(package.get("version", ""))
        return found

    def pins(self) -> list[str]:
        """The packages from an index that have one version on every machine."""
        names = (
            canonical(package["name"])
            for package in self.packages
            if package.get("wheels")
            or package.get("files")
            or "registry" in package.get("source", ())
        )
        versions = self.versions()
        return [f"{n}=={versions[n][0]}" for n in names if len(versions[n]) == 1 and versions[n][0]]

    def places(self) -> Iterator[tuple[str, str]]:
        """Yield each path that uv.lock or pylock.toml names, after uv's word for what is there."""
        for package in (each for each in self.packages if canonical(each["name"]) != "roving"):
            if self.name == "uv.lock":
                found = list(package.get("source", {}).items())
            else:
                files = [package.get(key, {}) for key in ("directory", "archive", "sdist")]
                files += package.get("wheels", ())
                found = [("path", path) for path in map(_path_of, files) if path]
            for kind, place in found:
                if kind != "registry" or not os.path.isabs(place):
                    yield kind, os.path.normpath(os.path.join(os.path.dirname(self.path), place))


def _path_of(file: Table) -> str:
    """Where a file of pylock.toml is, if it is on this machine. pip writes that as an address."""
    path = unquote(file.get("url", "").removeprefix("file://"))
    return str(file.get("path", path if os.path.isabs(path) and os.path.exists(path) else ""))


def existing(folder: str, *names: str) -> list[str]:
    return [path for name in names if os.path.isfile(path := os.path.join(folder, name))]


def _specs(table: Table) -> Iterator[tuple[str, Table]]:
    """Yield each package's tables. It may have a version, a table, or one for each machine."""
    for name, given in table.items():
        for spec in given if isinstance(given, list) else [given]:
            yield canonical(name), spec if isinstance(spec, dict) else {"version": spec}


def _toml(path: str) -> Table:
    return parse_toml(read_text(path), path) if os.path.isfile(path) else {}
