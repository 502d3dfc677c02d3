"""Rewrites a Poetry project for uv, which reads neither `[tool.poetry]` nor `poetry.lock`.

The installer runs it in its copy of the project, given the project's name and extras, and with
poetry-core, which Roving itself does not have. It prints what the installer must add to its plan.
"""

import json
import sys
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from poetry.core.factory import Factory
from poetry.core.packages.dependency import Dependency
from poetry.core.packages.path_dependency import PathDependency
from poetry.core.packages.project_package import ProjectPackage
from poetry.core.packages.vcs_dependency import VCSDependency
from poetry.core.pyproject.toml import PyProjectTOML
from poetry.core.version.markers import parse_marker

# isort: split
# poetry-core has a copy of this, which it has now put on the path.
from packaging.markers import default_environment
from packaging.utils import canonicalize_name

Table = dict[str, Any]

_PYPROJECT, _LOCK, _PINS = Path("pyproject.toml"), Path("poetry.lock"), Path("roving-pins.txt")


def _holds(marker: object, extras: Collection[str]) -> bool:
    """Whether a marker is true on this machine. A lock may have one for each group."""
    if isinstance(marker, dict):
        return any(_holds(each, extras) for each in marker.values())
    return parse_marker(str(marker)).validate({**default_environment(), "extra": {*extras}})


def _wanted(project: ProjectPackage, extras: Collection[str]) -> Iterator[Dependency]:
    """What `poetry install` asks for: the main packages and the groups that are not optional."""
    for group in sorted(project.dependency_group_names()):
        for each in project.dependency_group(group).dependencies_for_locking:
            is_asked_for = not each.is_optional() or {*each.in_extras} & {*extras}
            # A `file:` address is of the user's machine. The plan lists that package's new path.
            has_moved = isinstance(each, PathDependency) and each.path.is_absolute()
            is_shipped = each.name in ("roving", project.name)
            if is_asked_for and _holds(each.marker, extras) and not (has_moved or is_shipped):
                yield each


def _locked_for_here(packages: list[Table], extras: Collection[str]) -> dict[str, Table]:
    """Map names to the lock's entries, less those for another machine or other extras."""
    found: dict[str, Table] = {}
    names = [canonicalize_name(package["name"]) for package in packages]
    for name, package in zip(names, packages, strict=True):
        markers = package.get("markers", "")
        if isinstance(markers, dict):  # A group that is missing has the package everywhere.
            markers = dict.fromkeys(package["groups"], "") | markers
        if names.count(name) == 1 or _holds(markers, extras):
            if name in found:
                sys.exit(
                    f"poetry.lock has several versions of {name}, and does not say which is for "
                    "where. Write it again with `poetry lock`, of Poetry 2."
                )
            found[name] = package
    return found


def _needed(wanted: list[Dependency], locked: dict[str, Table]) -> set[str]:
    """The names of the wanted packages, and of all that the lock says they need."""
    found: list[tuple[str, set[str]]] = [(each.name, {*each.extras}) for each in wanted]
    for name, extras in found:
        for other, given in locked.get(name, {}).get("dependencies", {}).items():
            for spec in given if isinstance(given, list) else [given]:
                details = spec if isinstance(spec, dict) else {}
                need = canonicalize_name(other), {*details.get("extras", ())}
                if need not in found and _holds(details.get("markers", ""), extras):
                    found.append(need)
    return {name for name, _ in found}


def _line(wanted: Dependency, locked: dict[str, Table]) -> str:
    if locked and wanted.name not in locked:
        sys.exit(f"poetry.lock is out of date: it has no {wanted.name}. Run `poetry lock`.")
    line = wanted.base_pep_508_name
    if "||" not in line and not (locked and wanted.is_vcs()):
        return line
    if not locked:
        sys.exit(f"Only Poetry can choose among the versions of {line}. Run `poetry lock`.")
    return wanted.complete_name  # The pins say which.


def _pin(name: str, package: Table) -> str:
    """A locked package as a constraint."""
    source = package.get("source", {})
    kind, folder = source.get("type", "legacy"), source.get("subdirectory")
    if kind == "git":
        commit = source["resolved_reference"]
        return VCSDependency(name, "git", source["url"], rev=commit, directory=folder).to_pep_508()
    if kind != "legacy":
        address = source["url"] if kind == "url" else Path(source["url"]).resolve().as_uri()
        return f"{name} @ {address}" + (f"#subdirectory={folder}" if folder else "")
    hashes = (file["hash"] for file in package.get("files", ()))
    options = "".join(f" --hash={each}" for each in hashes if each.startswith("sha"))
    return f"{name}=={package['version']}{options}"


def _indexes(sources: list[Table], locked: list[Table]) -> list[Table]:
    """Translate sources to `tool.uv.index`. A locked package is asked of its own index alone."""
    for source in sources:
        is_second = source.get("priority") in ("supplemental", "secondary") or source.get(
            "secondary"
        )
        if is_second and not locked:  # uv would ask it before the public index.
            sys.exit(f"Only Poetry can tell what comes from {source['name']}. Run `poetry lock`.")
    primary = [s for s in sources if s.get("priority", "primary") in ("primary", "default")]
    # Older versions of Poetry kept the public index beside the primary ones.
    has_public = any("url" not in s for s in primary) or any("source" not in p for p in locked)
    indexes = []
    for source in (source for source in sources if "url" in source):
        is_default = not has_public and primary[-1:] == [source]
        is_explicit = not is_default and (bool(locked) or source.get("priority") == "explicit")
        indexes.append({**source, "default": is_default, "explicit": is_explicit})
    return indexes


def _write_pyproject(lines: list[str], indexes: list[Table], index_of: Table) -> None:
    """Poetry ignores the case of a source's name."""
    names = {index["name"].lower(): f"source-{number}" for number, index in enumerate(indexes)}
    text = ["[project]", 'name = "poetry-project"', 'version = "0"']
    text += [f"dependencies = {json.dumps(lines)}", "[tool.uv.sources]"]
    for name, source in index_of.items():
        if source.lower() in names:
            text.append(f'{name} = {{index = "{names[source.lower()]}"}}')
        elif source.lower() != "pypi":
            sys.exit(f"{name} is to come from {source}, but pyproject.toml has no such source.")
    for index in indexes:
        text += ["[[tool.uv.index]]", f'name = "{names[index["name"].lower()]}"']
        text += [f"{key} = {json.dumps(index[key])}" for key in ("url", "default", "explicit")]
    _PYPROJECT.write_text("\n".join(text), "utf-8")


def main(name: str, *extras: str) -> None:
    file, project = PyProjectTOML(_PYPROJECT), Factory.get_package(name or "project", "0")
    file.data.setdefault("tool", {}).setdefault("poetry", {})
    file.data.get("project", {}).pop("license", None)  # It may name a file that was not sent.
    try:
        Factory.configure_package(project, file, Path.cwd())
        wanted = list(_wanted(project, extras))
    except (LookupError, ValueError) as error:
        sys.exit(f"Poetry cannot read pyproject.toml: {error}")
    packages = tomllib.loads(_LOCK.read_text("utf-8"))["package"] if _LOCK.exists() else []
    locked = _locked_for_here(packages, extras)
    needed = _needed(wanted, locked) - {"roving", project.name}
    lines = [_line(each, locked) for each in wanted]
    indexes = _indexes(file.poetry_config.get("source", []), packages)
    index_of: Table = {each.name: each.source_name for each in wanted if each.source_name}
    pins = []
    for each, package in locked.items():
        source = package.get("source", {})
        if each in needed or source.get("type") not in ("directory", "file"):
            pins.append(_pin(each, package))
        if each in needed and source.get("type") == "legacy":
            index_of[each] = source["reference"]
            lines.append(each)  # uv follows a source only for a package that the project names.
    _PINS.write_text("\n".join(pins), "utf-8")
    _write_pyproject(lines, indexes, index_of)
    print(json.dumps({"pins": str(_PINS), "indexes": indexes, "named": [w.name for w in wanted]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
