"""The files from which an image, a host or a pod installs a project's packages.

They are the installer, its plan, and what the plan names. None of them holds a login.
"""

import hashlib
import io
import json
import os
import re
import shlex
import sys
import tarfile
from collections.abc import Collection, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from roving._bundle.credentials import Logins, text_with_logins
from roving._bundle.requirements import Requirements, names_in, of_roving
from roving._bundle.snapshot import Snapshot
from roving._config import Settings, read_text
from roving._config.files import parse_toml
from roving._errors import UsageError
from roving._runner.installer import FROM_POETRY, PLAN, canonical

INSTALLER = "installer.py"
_INDEX_VARIABLES = (
    "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_TRUSTED_HOST",
    "UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL",
)  # fmt: skip
_BUILD_FILES = "pyproject.toml", "setup.py", "setup.cfg"
_FOR_PIP_ALONE = "--use-feature", "--use-deprecated", "--prefer-binary", "--require-hashes"
# pip passes over these after a package's name, and uv refuses them.
_LATE_INDEX = re.compile(r"\s+(?:-[if]|--(?:(?:extra-)?index-url|find-links|trusted-host))[ =]+\S+")
_BUILD_SETTING = re.compile(r"""\s(?:-C|--config-settings)[ =]*((?:"[^"]*"|'[^']*'|\S)+)""")
_WHOLE_PATH = re.compile(r'\b(path|directory|editable|url) *= *"(file://)?(/[^"]*)"')
# A requirement cannot have this marker, which PDM gives to each package of a pylock.toml.
_OF_LOCKS_ALONE = re.compile(r"""["']([\w.-]+)["']\s*(not\s+)?in\s+(extras|dependency_groups)""")
# uv reads these only as UTF-8.
_TEXT_FILES = (".toml", ".cfg", ".lock")
# A build tool that only lists the dependencies reads no data.
_LARGEST_FOR_METADATA = 256 << 10
_ANY_NAME = "unnamed-project"
_VERSION_ALONE = b"Metadata-Version: 1.0\nName: project\nVersion: 0.0.0\n"
_NO_STEPS: Mapping[str, Any] = {
    "origin": "the project",
    "folder": "project",
    "workspace": ".",
    "conda": {},
    "lock": "",
    "poetry": [],
    "by_hash": [],
    "extras": [],
    "sources": [],
    "constraints": [],
    "indexes": [],
    "merges_indexes": False,
    "options": [],
    "has_own_index": False,
    "uv_version": "",
    "named": [],
    "excluded": ["roving"],
}


class InstallPlan(NamedTuple):
    """All that the installer needs to install one project's packages."""

    origin: str
    """The files that it comes from, in words. It is empty if it has only Roving's packages."""
    files: dict[str, bytes]
    digest: str
    """A hash that changes when the packages may, and not with the project's own code."""
    is_conda: bool
    logins: Logins
    indexes: dict[str, str]
    """The variables that name indexes, without their logins."""

    def archive(self) -> bytes:
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w:gz") as archive:
            for name, content in self.files.items():
                member = tarfile.TarInfo(name)
                # A wheel cannot hold a file from before 1980, and a build may run a script.
                member.size, member.mtime, member.mode = len(content), 1 << 30, 0o755
                archive.addfile(member, io.BytesIO(content))
        return data.getvalue()

    def name_on_hosts(self, root: str, python: str) -> str:
        """Return the name of this environment's venv on a plain host."""
        digest = hashlib.sha256(repr((python, sys.version_info[:2], self.digest)).encode())
        project = hashlib.sha256(os.fsencode(root)).hexdigest()[:6]
        return f"{slug_of(root)}-{project}-{digest.hexdigest()[:16]}"


def for_project(
    root: str, settings: Settings, extras: Collection[str], optional: Collection[str] = ()
) -> InstallPlan:
    """Plan the project's packages, Roving's `extras`, and those `optional` ones that fit."""
    wanted, logins = Requirements(root), logins_of(settings)
    extras = {*extras, *wanted.extras}
    has_lines = wanted.lines or wanted.constraints or wanted.indexes
    if not (has_lines or wanted.lock or wanted.project_file or wanted.conda):
        return for_roving(settings, {*extras, *optional})
    try:
        inputs, others = _files(wanted, logins)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    plan = _plan(wanted, inputs, logins)
    # Paths keep their places, so that `../sibling` is found.
    top = os.path.commonpath([wanted.root, *map(os.path.dirname, inputs | others)])
    plan["folder"] = _name(wanted.root, top)
    plan["needs"] = of_roving(extras, pinned=False)
    plan["optional"] = sorted({*of_roving(optional, pinned=False)} - {*plan["needs"]})
    inputs, others = ({_name(p, top): data for p, data in x.items()} for x in (inputs, others))
    if wanted.is_poetry:
        inputs[FROM_POETRY] = resources.files("roving._bundle").joinpath(FROM_POETRY).read_bytes()
    return _environment(plan["origin"], plan, inputs, others, settings, logins)


def for_roving(settings: Settings, extras: Collection[str]) -> InstallPlan:
    """Plan only the packages that Roving itself needs."""
    plan = {**_NO_STEPS, "needs": of_roving(extras, pinned=True), "optional": []}
    return _environment("", plan, {}, {}, settings, logins_of(settings))


def logins_of(settings: Settings) -> Logins:
    return Logins({**os.environ, **_variables(settings.env)})


def indexes_of(settings: Settings, logins: Logins) -> dict[str, str]:
    """Return the jobs' variables that name indexes. A secret one counts only if it has a login."""
    plain, secret = _variables(settings.env), _variables(settings.secret)
    given = {key: (plain | secret)[key] for key in _INDEX_VARIABLES if key in plain | secret}
    bare = {key: logins.take(value) for key, value in given.items()}
    return {key: value for key, value in bare.items() if key not in secret or value != given[key]}


def slug_of(root: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", os.path.basename(root).lower()))[:60] or "project"


def _variables(items: Collection[str]) -> dict[str, str]:
    """Read `NAME=VALUE` and `NAME` items. One may be unset, since `roving down` needs none."""
    parts = [item.partition("=") for item in items]
    return {
        k: v if equals else os.environ[k] for k, equals, v in parts if equals or k in os.environ
    }


def _environment(
    origin: str,
    plan: Mapping[str, Any],
    inputs: dict[str, bytes],
    others: dict[str, bytes],
    settings: Settings,
    logins: Logins,
) -> InstallPlan:
    inputs = {**inputs, PLAN: json.dumps(plan, indent=1).encode()}
    hashes = sorted((name, hashlib.sha256(data).digest()) for name, data in inputs.items())
    digest = hashlib.sha256(repr(hashes).encode()).hexdigest()
    installer = resources.files("roving._runner").joinpath(INSTALLER).read_bytes()
    files = {**others, **inputs, INSTALLER: installer}
    return InstallPlan(
        origin, files, digest, bool(plan["conda"]), logins, indexes_of(settings, logins)
    )


def _plan(wanted: Requirements, files: dict[str, bytes], logins: Logins) -> dict[str, Any]:
    """Return what the installer is to do, and add to `files` the lists that this names."""

    def write(name: str, text: str) -> str:
        files[os.path.join(wanted.root, name)] = logins.take(text).encode()
        return name

    extras = [word for extra in sorted(wanted.own_extras) for word in ("--extra", extra)]
    lines, options = _for_uv(wanted.lines)
    project, sources, constraints, by_hash = wanted.project, [], [], []
    if wanted.is_poetry:  # uv is given only what `FROM_POETRY` makes of its files.
        poetry = [project.name, *map(canonical, sorted(wanted.own_extras))]
        uv, lock, extras, indexes = {}, "", [], project.tool("poetry").get("source", [])
    else:
        uv, lock = project.uv | project.uv.get("pip", {}), wanted.lock.name if wanted.lock else ""
        poetry, indexes = [], uv.get("index", [])
    if wanted.project_file in ("setup.py", "setup.cfg"):
        # uv needs both a setup.py and a name, which a project need not have.
        if wanted.project_file == "setup.cfg":
            name = project.name or _ANY_NAME
            write("setup.py", f"import setuptools\nsetuptools.setup(name={name!r})")
        elif os.path.join(wanted.root, "setup.cfg") not in files:
            write("setup.cfg", f"[metadata]\nname = {_ANY_NAME}")
        sources += ["-r", "setup.py", *extras]
    elif wanted.project_file:
        sources += ["-r", wanted.project_file, *extras]
    if lines:
        sources += ["-r", write("roving-requirements.txt", "\n".join(lines))]
    if wanted.constraints:
        constraints.append(write("roving-constraints.txt", "\n".join(wanted.constraints)))
    for index in indexes:
        _take_login(index, logins)
    if lock == "pylock.toml":
        text = _without_shipped(files[path := os.path.join(wanted.root, lock)].decode(), path)
        table = parse_toml(text, path)
        chosen = sorted({*map(canonical, wanted.own_extras)} & {*table.get("extras", ())})
        extras = [word for extra in chosen for word in ("--extra", extra)]
        by_hash = list(_by_hash(table, chosen))
        write(lock, text)
    for line in wanted.indexes:
        if trusted := re.match(r"--trusted-host[ =]+(\S+)", line):
            options.append(f"--allow-insecure-host={trusted[1]}")
    version = uv.get("required-version", "")
    return {
        **_NO_STEPS,
        "origin": " and ".join(wanted.origins),
        "workspace": os.path.relpath(project.workspace.folder, wanted.root),
        "conda": json.loads(logins.take(json.dumps(wanted.conda))),
        "lock": lock,
        "poetry": poetry,
        "by_hash": by_hash,
        "extras": extras,
        "sources": sources,
        "constraints": constraints,
        "indexes": [logins.take(line) for line in wanted.indexes],
        "merges_indexes": not (indexes or uv.keys() & {"extra-index-url", "index-strategy"}),
        "options": options,
        "has_own_index": any(index.get("default") for index in uv.get("index", ()))
        or "index-url" in uv
        or any(re.match(r"-i|--index-url|--no-index", line) for line in wanted.indexes),
        "uv_version": f"=={version}" if version[:1].isdigit() else version,
        "named": sorted(names_in([*wanted.lines, *([] if lock else wanted.declared)])),
        "excluded": ["roving", *filter(None, [project.name])],
    }


def _for_uv(given: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the lines without the options that only pip reads there, and uv's own for them."""
    lines, options = [], []
    for line in given:
        bare = _LATE_INDEX.sub("", _BUILD_SETTING.sub("", line))
        if line == "--pre":
            options.append("--prerelease=allow")
        elif names := names_in([bare]):
            lines.append(bare)
            for setting in _BUILD_SETTING.findall(line):
                options.append(f"--config-settings-package={min(names)}:{shlex.split(setting)[0]}")
        elif not line.startswith(_FOR_PIP_ALONE):
            lines.append(line)
    return lines, options


def _files(wanted: Requirements, logins: Logins) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Read the files to send: those whose change calls for a new environment, and the others."""
    paths = wanted.paths - wanted.folders
    for folder in wanted.folders:
        paths.update(_tree(folder))
    tree: set[str] = set()
    if wanted.is_dynamic:
        tree = {p for p in _tree(wanted.root) if os.path.getsize(p) <= _LARGEST_FOR_METADATA}
        own = [p for name in _BUILD_FILES if os.path.isfile(p := os.path.join(wanted.root, name))]
        text = "".join(read_text(path, errors="replace") for path in own)
        lists = (p for p in tree if p.endswith((".txt", ".in")))
        paths.update(own, (p for p in lists if Path(p).stem in text or "requirements" in p))
    inputs = {path: _content(path, logins, wanted.paths) for path in paths}
    others = {path: _content(path, logins, wanted.paths) for path in tree - paths}
    for folder in (*wanted.folders, wanted.root):
        build = b"".join(inputs.get(os.path.join(folder, name), b"") for name in _BUILD_FILES)
        if re.search(rb"setuptools.scm|use_scm_version|hatch-vcs", build):
            # Git's history is not sent, so the version is given as a source archive gives it.
            others.setdefault(f"{folder}/PKG-INFO", _VERSION_ALONE)
    return inputs, others


def _tree(folder: str) -> Iterator[str]:
    snapshot = Snapshot(folder, (), None)
    paths = (os.path.join(folder, name) for name in (*snapshot.paths, *snapshot.links))
    return (path for path in paths if os.path.isfile(path) and ".egg-info/" not in path)


def _content(path: str, logins: Logins, sent: Collection[str]) -> bytes:
    """Read a file without its logins, and make its paths to other `sent` files relative."""

    def relative(found: re.Match[str]) -> str:
        place = os.path.normpath(unquote(found[3]) if found[2] else found[3])
        if place not in sent:
            return found[0]
        key = "path" if found[1] == "url" else found[1]
        return f'{key} = "{os.path.relpath(place, os.path.dirname(path))}"'

    is_text = path.endswith(_TEXT_FILES)
    text = read_text(path, errors="replace") if is_text else text_with_logins(path)
    if text is None:
        return Path(path).read_bytes()
    return logins.take(_WHOLE_PATH.sub(relative, text), path).encode()


def _name(path: str, top: str) -> str:
    return os.path.normpath(os.path.join("project", os.path.relpath(path, top)))


def _take_login(index: Mapping[str, Any], logins: Logins) -> None:
    """Keep a named index's login, from the variables in which uv and Poetry look for it."""
    name = re.sub(r"\W", "_", index.get("name", "")).upper()
    for prefix in (f"UV_INDEX_{name}", f"POETRY_HTTP_BASIC_{name}"):
        logins.take_variables(urlsplit(index.get("url", "")).hostname or "", prefix)


def _without_shipped(text: str, path: str) -> str:
    """A pylock.toml less Roving and the project itself."""
    head, *packages = re.split(r"(?m)^(?=\s*\[\[packages\]\])", text)
    for part in filter(str.strip, packages):
        (package,) = parse_toml(part, path)["packages"]
        is_own = package.get("directory", {}).get("path") in (".", "")
        if not is_own and canonical(package["name"]) != "roving":
            head += part
    return head if "packages" in parse_toml(head, path) else f"packages = []\n{head}"


def _by_hash(lock: Mapping[str, Any], extras: Collection[str]) -> Iterator[str]:
    """The packages of a pylock.toml that are from an index, as pinned requirements."""

    def decided(test: re.Match[str]) -> str:
        chosen = extras if test[3] == "extras" else lock.get("default-groups", ())
        return f"python_version {'>' if (test[1] in chosen) != bool(test[2]) else '<'} '0'"

    for package in lock["packages"]:
        files = [*package.get("wheels", ()), *filter(None, [package.get("sdist")])]
        hashes = [file.get("hashes", {}).get("sha256") for file in files if "path" not in file]
        if hashes and all(hashes) and "version" in package:
            pin = f"{package['name']}=={package['version']}"
            if "marker" in package:
                pin += f" ; {_OF_LOCKS_ALONE.sub(decided, package['marker'])}"
            yield " ".join([pin, *(f"--hash=sha256:{each}" for each in hashes)])
