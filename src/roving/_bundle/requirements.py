"""Which files say what a project needs, and what else on this machine they name.

Nothing is resolved here: that is for uv and micromamba, on the machine that installs. Roving itself
is shipped, so it is taken out of each list and never asked of an index.

`explain_missing_module` says why a job could not import a module, as seen from this machine.
"""

import glob
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from importlib import metadata, util
from typing import Any
from urllib.parse import unquote

from roving._bundle.pyproject import LOCKS, LockFile, Project, existing
from roving._config.files import read_text
from roving._errors import UsageError, unknown
from roving._runner.installer import canonical
from roving._runner.paths import is_within

_NESTED = re.compile(r"(-r|--requirement|-c|--constraint)[ =]*(\S.*)")
_INDEX = re.compile(r"-[if]|--(index-url|extra-index-url|find-links|no-index|trusted-host)\b")
_BARE_EDITABLE = re.compile(r"""^(?:-e|--editable)[ =]+(["']?)([\w.][^:@"']*)\1$""")
_LOCAL_LINKS = re.compile(r"(?:-f|--find-links)[ =]*(?!\w+://|[ =$])(.+)")
_ROVING = re.compile(r"(?:roving|.*[#&]egg=roving)(?![\w.-])\s*(?:\[([^]]*)\])?", re.IGNORECASE)
_ROVING_IN_CODE = re.compile(r"""(?im)(?:^\s*|["'=]\s*)(roving\s*\[[^]]*\])""")
_LOCAL = re.compile(
    r"""
    (?:-e|--editable)?[ =]* (?:\w[\w.-]*\s*(?P<early>\[[^]]*\])?\s*@\s*)?
    (?P<scheme>file:(?://)?)?
    (?P<path>(?(scheme)[^[;\#]+|(?:[./~][^[;\#]*|[\w.-]+/[^:@[;\#\s]*|[^:@[;\s]+\.(?:whl|zip|tar\.gz))))
    (?:\#[^[;\s]*)? (?P<late>\[[^]]*\])? (?P<rest>.*)
    """,
    re.VERBOSE,
)
_LEADS_TO_OTHERS = re.compile(r"""(?m)^\s*-\s*["']?(-r|-e|--requirement|--editable|\.)""")
_HASH = re.compile(r"\s+--hash[ =]\S+")
_NAMED = re.compile(r"(\w[\w.-]*)\s*(\[.*?\])?\s*(?:==\s*([\d.]+)(?!\S)|[<>=!~@(;]|$)")
_PINNED = re.compile(r"(\w[\w.-]*)(?:\[[^]]*\])?\s*(?:[>!]=?\s*[\w.*]+\s*,\s*)*(?:==?|<=?|~=)\s*\d")
# A run repeats exactly only with the same versions of these.
_DECIDE_RESULTS = {"rl": ("numpy", "gymnasium", "mujoco"), "pettingzoo": ("pettingzoo", "mpe2")}


class Requirements:
    """The packages of the project in `root`. Paths are whole, except in `lines` and `indexes`."""

    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
        self.project = Project(self.root)
        self.origins: list[str] = []
        """The names of the files that count."""
        self.lines: list[str] = []
        """What uv is given as a list."""
        self.declared: list[str] = []
        """What is known here of the dependencies that uv reads from the project's own files."""
        self.constraints: list[str] = []
        self.indexes: list[str] = []
        """The lines that say where packages are."""
        self.extras: set[str] = set()
        """Those of Roving that the project asks for."""
        self.own_extras: set[str] = set()
        """Those of the project's own that its requirements ask for."""
        self.archives: dict[str, str] = {}
        """By name, the wheels that are named by their paths."""
        self.folders: set[str] = set()
        """The packages that are named by their paths."""
        self.settings: set[str] = set()
        """The files that uv reads for itself."""
        self.project_file = ""
        """The one from which uv takes the dependencies, where `lines` cannot hold them."""
        self.is_dynamic = False
        """Whether only the project's build tool knows them."""
        self.is_poetry = False
        self.lock: LockFile | None = None
        self.conda: dict[str, Any] = {}
        self._seen: set[str] = set()
        self._has_read_project = False
        try:
            self._gather()
        except (AttributeError, LookupError, TypeError) as error:
            names = " or ".join(self.origins or ["pyproject.toml"])
            why = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UsageError(
                f"In {root}, {names} is not laid out as it should be: {why}."
            ) from None

    @property
    def paths(self) -> set[str]:
        """The files and folders that are sent to be installed, even if they are ignored."""
        return {*self.archives.values(), *self.folders, *self.settings}

    def as_list(self) -> list[str]:
        """Return the requirements as plain lines, for Ray, or raise if they cannot be."""
        main = self.project.dependencies(self.own_extras)
        main += self.project.poetry_lines(self.own_extras, with_groups=False)
        is_exported = "requirements.txt" in self.origins and (
            not self.lock or names_in(main) - {"roving"} <= names_in(self.lines)
        )
        needs_export = self.lock or self.project.uv.get("index")
        has_sources = self.project_file and not (self.is_poetry and self.lock)
        if has_sources or self.conda or (needs_export and not is_exported):
            raise UsageError(
                "Ray can be sent only a list of packages, which would not honour "
                f"{' and '.join(self.origins)}. Export one as requirements.txt, or leave `pip` off."
            )
        constraints = {*self.constraints} - {*(self.lock.pins() if self.lock else ())}
        if self.archives or self.folders or constraints:
            raise UsageError(
                "Ray cannot be sent the wheels, folders or constraints that the requirements name. "
                "Leave `pip` off, and list the packages in `runtime_env`."
            )
        return [*self.indexes, *self.lines]

    def _gather(self) -> None:
        if lock := self.project.lock():
            self._read_lock(lock)
        if os.path.isfile(path := self._path("requirements.txt")):
            self.origins.append("requirements.txt")
            self._read(path, self.lines)
        elif not self.lock:
            self._read_project([])
        self._read_conda()
        if lock and lock.name == "pylock.toml":
            self._check_has_extras(lock)
        if self.project.uv and not self.is_poetry:
            for folder in (self.root, self.project.workspace.folder):
                self.settings.update(existing(folder, "pyproject.toml", "uv.toml"))

    def _read_lock(self, lock: LockFile) -> None:
        self.lock, self.is_poetry = lock, lock.name == "poetry.lock"
        workspace = self.project.workspace
        self.origins.append(lock.name)
        self.settings.add(lock.path)
        self.constraints += (pin for pin in lock.pins() if not _ROVING.match(pin))
        for kind, path in lock.places():
            if kind == "virtual" or path == workspace.folder:
                self.settings.update(existing(path, "pyproject.toml"))
            elif kind in ("editable", "directory", "path"):
                self._take_path(path, lock.path)
            elif kind == "registry":
                self._take_wheels(path)
        if lock.name == "uv.lock":
            self.settings.update(existing(self.root, "pyproject.toml"), [workspace.path])
            needed = {each["name"] for p in lock.packages for each in p.get("dependencies", ())}
            if workspace.name in needed - {self.project.name}:
                self.folders.add(workspace.folder)
        self._read_project([])
        if lock.name != "pylock.toml":
            self._check_is_current(lock)

    def _check_is_current(self, lock: LockFile) -> None:
        uv, versions = self.project.uv, lock.versions()
        overrides = [*uv.get("override-dependencies", ()), *uv.get("exclude-dependencies", ())]
        exempt = {self.project.name, *names_in(x for x in overrides if isinstance(x, str))}
        for name, pin in _names(self.declared).items():
            is_locked = any(not pin or release(pin) == release(v) for v in versions.get(name, ()))
            if not is_locked and name not in exempt:
                raise UsageError(
                    f"{lock.path} is out of date: it has no {name}{'==' + pin if pin else ''}. "
                    f"Run `{lock.name.replace('.', ' ')}`."
                )

    def _check_has_extras(self, lock: LockFile) -> None:
        asked, main = (_names(self.project.dependencies(each)) for each in (self.own_extras, ()))
        known = {*main, *lock.versions(), *names_in(self.lines), self.project.name}
        if missing := sorted(asked.keys() - known):
            raise UsageError(
                f"{lock.path} has no {missing[0]}, which is in an extra that the requirements ask "
                "for. Write it again with that extra."
            )

    def _read(self, path: str, into: list[str]) -> None:
        if os.path.realpath(path) not in self._seen:
            self._seen.add(os.path.realpath(path))
            lines = read_text(path, errors="replace").replace("\\\n", " ").split("\n")
            self._take((re.sub(r"(^|\s)#.*", "", line).strip() for line in lines), path, into)

    def _take(self, lines: Iterable[str], source: str, into: list[str]) -> None:
        for line in filter(None, lines):
            line = _BARE_EDITABLE.sub(r"-e ./\2", line)
            if (nested := _NESTED.fullmatch(line)) and not re.match(r"https?://", nested[2]):
                name = nested[2].strip("\"'").removeprefix("file:")
                path = os.path.join(os.path.dirname(source), name)
                self._read(path, self.constraints if nested[1] in ("-c", "--constraint") else into)
            elif own := _ROVING.match(line):
                self.extras.update(_extras_of_roving(own[1], source))
            elif _INDEX.match(line):
                for option in re.split(r"\s+(?=-[-if])", line):  # uv reads one on each line.
                    if _INDEX.match(option):
                        self._take_index(option, source)
                    else:
                        self.lines.append(option)
            elif (local := _LOCAL.match(_HASH.sub("", line))) and self._is_here(local):
                self._take_local(local, source)
            elif (named := _NAMED.match(line)) and canonical(named[1]) == self.project.name:
                self._read_project([] if into is self.constraints else _split(named[2]))
            else:  # uv has no editable checkouts, and a job has no use for one.
                into.append(re.sub(r"^(-e|--editable)[ =]*(?=\w+\+)", "", line))

    def _take_index(self, line: str, source: str) -> None:
        if links := _LOCAL_LINKS.match(line):
            folder = os.path.join(
                os.path.dirname(source), os.path.expanduser(links[1].strip("\"'"))
            )
            if not os.path.isdir(folder):
                raise UsageError(f"{source} has `{line}`, but there is no such folder.")
            self._take_wheels(folder := os.path.realpath(folder))
            line = f'--find-links "${{PROJECT_ROOT}}/{os.path.relpath(folder, self.root)}"'
        self.indexes.append(line)

    def _take_wheels(self, folder: str) -> None:
        for pattern in ("*.whl", "*.tar.gz", "*.zip"):
            for name in glob.glob(pattern, root_dir=folder):
                self.archives[name] = os.path.join(folder, name)

    def _is_here(self, local: re.Match[str]) -> bool:
        """Whether a path is this machine's. A missing `file:` may be where it installs."""
        return not local["scheme"] or os.path.exists(self._path(unquote(local["path"].strip())))

    def _take_local(self, local: re.Match[str], source: str) -> None:
        given = unquote(local["path"]) if local["scheme"] else local["path"]
        path = os.path.realpath(self._path(os.path.expanduser(given.strip())))
        brackets = local["early"] or local["late"] or ""
        if _is_roving(path):
            self.extras.update(_extras_of_roving(brackets, source))
        elif path == self.root:
            self._read_project(_split(brackets))  # Its own code is shipped.
        else:
            self._take_path(path, source)
            line = f"./{os.path.relpath(path, self.root)}{brackets} {local['rest'].strip()}"
            self.lines.append(line.strip())

    def _take_path(self, path: str, source: str) -> None:
        path = os.path.normpath(path)
        if not os.path.exists(path):
            raise UsageError(f"{source} names {path}, but there is no such file or folder.")
        if os.path.isfile(path):
            self.archives[os.path.basename(path)] = path
        elif path != self.root and path not in self.folders and not _is_roving(path):
            self.folders.add(path)
            self._take_sources(Project(path))

    def _take_sources(self, project: Project) -> None:
        for path in project.sources():
            self._take_path(path, project.path)

    def _read_project(self, extras: list[str]) -> None:
        if self._has_read_project and self.own_extras >= {*extras}:
            return
        self._has_read_project = True
        self.own_extras.update(extras)
        project, known = self.project, {*self.lines}
        dynamic = project.table.get("project", {}).get("dynamic", ())
        is_static = "project" in project.table and not (
            "dependencies" in dynamic or (extras and "optional-dependencies" in dynamic)
        )
        if self.lock and not self.is_poetry:
            self.declared += project.dependencies(extras)
            self._note_extras(self.declared, project.path)
        elif self.is_poetry or project.needs_poetry:
            self.project_file, self.is_poetry = "pyproject.toml", True
            self.settings.add(project.path)
            declared = [*project.dependencies(extras), *project.poetry_lines(extras)]
            self._take(declared, project.path, self.declared)
        elif is_static and project.uv.get("sources"):
            self.project_file = "pyproject.toml"
            self._take(project.dependencies(extras), project.path, self.declared)
        elif is_static:
            self._take(project.dependencies(extras), project.path, self.lines)
        elif found := project.build_files():
            self.project_file, self.is_dynamic = os.path.basename(found[0]), True
            for path in found:
                self._note_extras(_ROVING_IN_CODE.findall(read_text(path, errors="replace")), path)
        if self.project_file:
            self._take_sources(project)
        self.lines[:] = dict.fromkeys(self.lines)
        name = self.project_file or "pyproject.toml"
        if (self.project_file or known != {*self.lines}) and name not in self.origins:
            self.origins.append(name)

    def _note_extras(self, lines: Iterable[str], source: str) -> None:
        for own in filter(None, map(_ROVING.match, lines)):
            self.extras.update(_extras_of_roving(own[1], source))

    def _read_conda(self) -> None:
        """Read environment.yml. Beside other lists, it needs a sign that it is in use."""
        if not (found := existing(self.root, "environment.yml", "environment.yaml")):
            return
        text = read_text(path := found[0], errors="replace")
        # Conda's base environment, which has `condabin`, is no project's.
        is_in_conda = {"conda-meta", "condabin"} & {*os.listdir(sys.prefix)} == {"conda-meta"}
        leads_to_others = _LEADS_TO_OTHERS.search(text)
        has_others = self.lock or self.lines or self.project_file
        if has_others and not (is_in_conda or leads_to_others):
            return
        import yaml

        try:
            # Every value as text, so that `3.10` is no number.
            document = yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise UsageError(f"{path} is not valid YAML: {error}") from None
        if not isinstance(document, dict) or "dependencies" not in document:
            return  # It describes some other environment, such as a simulator's.
        self.origins.append(os.path.basename(path))
        if not isinstance(listed := document["dependencies"] or [], list):
            raise UsageError(f"In {path}, dependencies must be a list, each line after a dash.")
        packages = [each.strip() for each in listed if isinstance(each, str)]
        for section in (each for each in listed if not isinstance(each, str)):
            if list(section) != ["pip"] or not isinstance(section["pip"] or [], list):
                raise UsageError(f"In {path}, {section} is neither a package nor a `pip:` list.")
            self._take(map(str.strip, section["pip"]), path, self.lines)
        names = [re.split(r"[^\w.-]", each.rpartition("::")[2])[0].lower() for each in packages]
        packages = [each for each, name in zip(packages, names, strict=True) if name != "roving"]
        python = "python>=3.11" if "python" in names else "python={}.{}".format(*sys.version_info)
        channels = document.get("channels") or ["conda-forge"]
        self.conda = {
            "channels": [channels] if isinstance(channels, str) else channels,
            "dependencies": [*packages, python],
            "variables": dict(document.get("variables") or {}),
        }

    def _path(self, name: str) -> str:
        return os.path.join(self.root, name)


def names_needed(root: str) -> dict[str, str]:
    """The packages that the project asks for whatever the platform, and the versions it pins."""
    wanted = Requirements(root)
    needed = _names([*wanted.declared, *wanted.lines])
    pins = _names(_HASH.sub("", line) for line in wanted.constraints)
    if wanted.lock:
        pins |= {name: only[0] for name, only in wanted.lock.versions().items() if len(only) == 1}
    return {name: pin or pins.get(name, "") for name, pin in needed.items()}


def names_in(lines: Iterable[str]) -> set[str]:
    """The packages that these lines name, on any platform."""
    return {canonical(named[1]) for named in map(_NAMED.match, lines) if named}


def names_pinned(root: str, paths: Iterable[str], text: str) -> set[str]:
    """The packages to which a text or one of these files gives a highest version."""
    names = set(_PINNED.findall(text))
    for path in (os.path.join(root, path) for path in paths):
        if os.path.basename(path) in LOCKS:
            names.update(LockFile(path).versions())
        else:
            names.update(_PINNED.findall(read_text(path, errors="replace")))
    return {canonical(name) for name in names}


def release(version: str) -> str:
    """A version in a form that is the same for `1.0`, `01` and `1.0.0+cpu`."""
    return re.sub(r"(\.0)*(\+.*)?$", "", re.sub(r"\b0+(?=\d)", "", version))


def without_roving(text: str, name: str) -> tuple[str, set[str]]:
    """A requirements file or a pyproject.toml less Roving, and the extras that it asked of it."""
    if name.endswith(".toml"):
        pattern = r"""(?<=[\[,\s])(?<!= )(["'])(?P<line>roving(?![\w.-])[^\n]*?)\1\s*(,|(?=\]))"""
        start = text.find("dependencies")
    else:
        pattern = r"(?m)^[ \t]*(?P<line>(?:roving|.*[#&]egg=roving)(?![\w.-])(?:.*\\\n)*.*)"
        start = 0
    extras: set[str] = set()

    def drop(found: re.Match[str]) -> str:
        if found.start() < start or start < 0 or not (own := _ROVING.match(found["line"])):
            return found[0]
        extras.update(_extras_of_roving(own[1], name))
        return ""

    return re.sub(pattern, drop, text, flags=re.IGNORECASE), extras


def _extras_of_roving(text: str | None, source: str) -> list[str]:
    known = metadata.metadata("roving").get_all("Provides-Extra") or []
    if strange := sorted(set(_split(text)) - set(known)):
        raise UsageError(f"{unknown('extra of Roving', strange[0], known)} (in {source})")
    return _split(text)


def of_roving(extras: Collection[str], pinned: bool) -> list[str]:
    """Return Roving's own dependencies. If `pinned`, results will match those of this machine."""
    return sorted({*_dependencies(extras), *(_pins(extras) if pinned else ())})


def _dependencies(extras: Collection[str]) -> Iterator[str]:
    for line in metadata.requires("roving") or ():
        requirement, _, marker = line.partition(";")
        if not marker or re.findall(r"""['"](.+)['"]""", marker)[0] in extras:
            yield requirement.strip()


def _pins(extras: Collection[str]) -> Iterator[str]:
    for name in (name for extra in extras for name in _DECIDE_RESULTS.get(extra, ())):
        try:
            yield f"{name}=={metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue


def _names(lines: Iterable[str]) -> dict[str, str]:
    found = filter(None, (_NAMED.match(line) for line in lines if ";" not in line))
    return {canonical(each[1]): each[3] or "" for each in found if not _ROVING.match(each[0])}


def _is_roving(path: str) -> bool:
    if os.path.isfile(path):
        return bool(re.match(r"roving-\d", os.path.basename(path)))
    return Project(path).name == "roving"


def _split(extras: str | None) -> list[str]:
    return re.findall(r"[\w-]+", extras or "")


def explain_missing_module(
    module: str,
    this_side: str,
    image: str,
    shipped: str | None,
    remedy: str,
    runs_roving: bool = True,
) -> str:
    """Explain why a job lacks `module`, by where this machine has it, and say what to do."""
    top = module.partition(".")[0]
    if packages := metadata.packages_distributions().get(top):
        package = packages[0]
        place = f"the image {image}" if image else "the job's machine"
        facts = f"{this_side} has {package} {metadata.version(package)}; {place} has none."
        if image and runs_roving and canonical(package) in _needed_by_drivers():
            return (
                f"{facts} A driver needs Roving's own dependencies. Roving adds them if "
                "that image is not `image`, but `base_image` or a Dockerfile's FROM."
            )
        return f"{facts} {remedy}"
    origin = getattr(sys.modules.get(top), "__file__", None)
    if not (origin := origin or getattr(util.find_spec(top), "origin", None)):
        return f"{this_side} has no {top} either. Add it to requirements.txt or pyproject.toml."
    if shipped and is_within(shipped, os.path.realpath(origin)):
        return f"{this_side} has it at {origin}, which was not shipped. Add it with --include."
    return f"{this_side} has it at {origin}, outside the folder that is shipped."


def _needed_by_drivers() -> set[str]:
    try:
        return names_in(of_roving({"kubernetes"}, pinned=False))
    except metadata.PackageNotFoundError:  # This is a shipped copy.
        return set()
