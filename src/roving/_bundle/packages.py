"""The user's code that a snapshot of the working folder alone would miss.

That is the rest of the project, when a job is submitted from a subfolder, and the packages that
are installed editable. A job on a shared disk has all of it frozen. Any other job is sent the
packages that it may import.
"""

from __future__ import annotations

import collections
import configparser
import contextlib
import glob
import itertools
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib import util
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

from roving._bundle import credentials
from roving._bundle.library import ROVING
from roving._bundle.snapshot import Rules, Snapshot
from roving._messages import notice
from roving._runner.frozen import is_code
from roving._runner.paths import below, has_any, is_within, text_of
from roving._variables import BUNDLE

_MOST_ENTRIES, _MOST_IN_ONE_FOLDER = 100_000, 5000
_MOST_BYTES_OF_PROJECT = 20 << 20
_MOST_DATA_READ = 1000
# Each past experiment has left settings files in these, which are results and not code.
_RECORDS = {".hydra", "lightning_logs", "mlruns", "ray_results", "wandb"}
_INSTALLED = {"site-packages", "dist-packages"}
_NOT_PACKAGES = {"roving", "tests", "test", "docs", "examples", "setup", "conftest"}
_IMPORT = re.compile(r"(?:^|;)[ \t]*(?:from +(\w+)|import +([\w., ]+))|import_module\(.(\w+)", re.M)
_SETS_PATH = re.compile(r"^.*(?:sys\.path|PYTHONPATH).*$", re.M)


class Selection(Snapshot):
    """Some of a folder's files: its code, or all that may be shipped. It refuses no size.

    With `tops`, it has only those files and folders. It never has the folder `without`.
    """

    def __init__(
        self,
        root: str,
        only_code: bool,
        tops: Collection[str] = (),
        without: str = "",
        include: Iterable[str] = (),
        volumes: Iterable[str] = (),
    ) -> None:
        self._only_code, self._tops, self._without = only_code, sorted(tops), without
        self.is_whole = True
        self._data_files = 0
        super().__init__(root, include, None, volumes)

    def _walk(self, folder: str, rules: Rules, forced: bool = False) -> None:
        """Take the shallow files first, since a folder of data may be too large to look through."""
        if forced:
            super()._walk(folder, rules, forced)
            return
        pending = collections.deque([] if self._tops else [(folder, rules)])
        for top in (each for each in self._tops if each != self._without):
            if os.path.isdir(top):
                above = map(str, reversed(Path(top).parents))
                within = rules
                for parent in (each for each in above if is_within(folder, each)):
                    within = within.within(parent)
                pending.append((top, within))
            elif not (credentials.by_name(os.path.basename(top), False) or _is_secret(top)):
                self._add_file(os.path.relpath(top, self.root))
        seen = 0
        while pending and seen < _MOST_ENTRIES:
            folder, rules = pending.popleft()
            with contextlib.suppress(PermissionError, FileNotFoundError):
                with os.scandir(folder) as listing:
                    entries = list(itertools.islice(listing, _MOST_IN_ONE_FOLDER))
                    if any(each.name.endswith(".py") for each in entries):
                        entries += listing
                seen, rules = seen + len(entries), rules.within(folder)
                for entry in sorted(entries, key=lambda entry: entry.name):
                    with contextlib.suppress(PermissionError, FileNotFoundError):
                        if self._sift(entry, rules):
                            pending.append((entry.path, rules))
        self.is_whole = not pending

    def _sift(self, entry: os.DirEntry[str], rules: Rules) -> bool:
        """Take a file if it is wanted, and say whether it is a folder to look through."""
        if entry.path == self._without:
            return False
        if self._only_code and entry.name in _RECORDS and not _has_modules(entry.path):
            return False
        if self._only_code and not entry.is_dir() and not (entry.is_file() and is_code(entry.path)):
            if credentials.by_name(entry.name, False) or self._holds_secret(entry):
                self.skipped[os.path.relpath(entry.path, self.root)] = credentials.REASON
            return False
        if entry.name == "_version.py":  # Build tools write it, and Git is told to ignore it.
            rules = Rules()
        return self._consider(entry, rules)

    def _holds_secret(self, entry: os.DirEntry[str]) -> bool:
        """Whether a data file is a credential. Only the first few files are read."""
        self._data_files += 1
        return self._data_files <= _MOST_DATA_READ and entry.is_file() and _is_secret(entry.path)

    def _add_file(self, name: str) -> None:
        if os.access(os.path.join(self.root, name), os.R_OK):
            super()._add_file(name)

    def _asked_for_by_image(self) -> Iterator[str]:
        return iter(())


def _is_secret(path: str) -> bool:
    with contextlib.suppress(OSError):
        return credentials.by_content(path)
    return True


class _Editable(NamedTuple):
    """A package that is installed editable."""

    folder: str
    modules: dict[str, str]
    """The file or folder of each top-level name that only its finder leads to."""
    commands: dict[str, str]
    """Its console scripts, as `module:function`."""


class Packages:
    """Finds the code that a job needs from beyond `snapshot`, and the search path for it."""

    def __init__(self, snapshot: Snapshot, command: Sequence[str], shares_disk: bool) -> None:
        self._snapshot, self._root, self._shares_disk = snapshot, snapshot.root, shares_disk
        self._project, self._is_marked = _project_of(self._root)
        installed = _installed_folders()
        self._editables = list(_editables(installed))
        self.modules = {k: path for each in self._editables for k, path in each.modules.items()}
        """Top-level names that are on no search path, with their files or folders."""
        self.parts: dict[str, Snapshot] = {}
        """By their folders in the bundle."""
        self._texts = list(self._read(snapshot))
        self._command = command
        self._tops: dict[str, str] = {}
        """Each module or package that is wanted, with the folder that it is imported from."""
        self._uses_files = False
        self._choose(installed)
        self._take_parts()
        inside = [folder for folder in installed if is_within(self._root, folder)]
        named = (path for name, path in self.modules.items() if Path(path).stem == name)
        inside += (os.path.dirname(path) for path in named if below(self._root, path))
        self.search_path = list(dict.fromkeys([*inside, *filter(None, self._tops.values())]))

    def commands(self) -> dict[str, str]:
        """Return the console scripts of the editable installs that the job has."""
        taken = [self._root, *(part.root for part in self.parts.values())]
        return {
            name: target
            for each in self._editables
            if any(is_within(folder, each.folder) for folder in taken)
            for name, target in each.commands.items()
        }

    def _read(self, snapshot: Snapshot) -> Iterator[str]:
        for name in snapshot.paths:
            if name.endswith((".py", ".sh", ".bash")):
                yield text_of(os.path.join(snapshot.root, name))

    def _choose(self, installed: list[str]) -> None:
        """Find the packages of the project's own installs, and all that the code names."""
        script = getattr(sys.modules["__main__"], "__file__", "") or ""
        if script and not is_within(ROVING, os.path.realpath(script)):
            self._texts.append(text_of(script))
        else:
            script = ""
        folders = dict.fromkeys([*_users_folders(sys.path), *self._guess_folders()])
        outside = [folder for folder in folders if self._may_take(folder)]
        for folder in installed:
            if folder in outside and is_within(self._project, folder) and self._is_marked:
                self._tops |= dict.fromkeys(_packages_in(folder), folder)
        for name, path in self.modules.items():
            if self._is_marked and is_within(self._project, path):
                self._want(name, [])
        for word in [*self._command, script] if self._shares_disk else ():
            if word.endswith((".py", ".sh")) and os.path.isfile(word):
                path = os.path.realpath(word)
                if self._may_take(path) and _users_folders([os.path.dirname(path)]):
                    self._tops.setdefault(path, "")
                    outside.append(os.path.dirname(path))
        if outside or self.modules:
            self._follow_imports(outside)

    def _follow_imports(self, outside: list[str]) -> None:
        """Take each package that the code names from these folders, and those that it names."""
        names = {*self._named_in_command(), *_imports_in(self._texts)}
        if not hasattr(sys.modules["__main__"], "__file__"):  # A notebook's imports are in no file.
            names |= {name for name in sys.modules.copy() if "." not in name}
        read: set[str] = set()
        tried = {"roving", *sys.stdlib_module_names}
        while names or self._tops.keys() - read:
            for name in sorted(names - tried):
                self._want(name, outside)
            tried |= names
            tops = sorted(self._tops.keys() - read)
            parts = (Selection(os.path.dirname(top), True, [top], self._root) for top in tops)
            texts = [text for part in parts for text in self._read(part)]
            self._uses_files |= any("__file__" in text for text in texts)
            names, read = _imports_in(texts) - tried, read | set(tops)

    def _may_take(self, path: str) -> bool:
        if is_within(self._root, path):
            return False
        owners = [self._project, *(each.folder for each in self._editables)]
        return self._shares_disk or any(is_within(owner, path) for owner in owners)

    def _named_in_command(self) -> set[str]:
        """Return the packages named as `-m package`, `package:Env` or a console script."""
        words = {word.rpartition("/")[2] for word in " ".join(self._command).split()}
        names = set(re.findall(r"(?:-m |\b(?=[\w.]+:\w))(\w+)", " ".join(self._command)))
        for text in self._texts:
            names.update(re.findall(r"python[\d.]* .*?-m (\w+)", text))
        for each in self._editables:
            for name, target in each.commands.items():
                pattern = re.compile(rf"^\s*(exec |srun )?{re.escape(name)}(\s|$)", re.M)
                if name in words or any(map(pattern.search, self._texts)):
                    names.add(re.split(r"\W", target)[0])
        return names

    def _guess_folders(self) -> list[str]:
        """Return the folders that the code may add to its search path as it runs."""
        lines = [line for text in self._texts for line in _SETS_PATH.findall(text)]
        if not lines:
            return []
        written = re.findall(r"""["'=:](\.\.[^"':\s]*|/[^"':\s]+)""", "\n".join(lines))
        above = [str(each) for each in Path(self._root).parents]
        above = [each for each in above if is_within(self._project, each)] or above[:1]
        return _users_folders([*written, *above, *(os.path.join(each, "src") for each in above)])

    def _want(self, name: str, folders: Sequence[str]) -> None:
        if path := self.modules.get(name):
            if self._may_take(path):
                self._tops[path] = os.path.dirname(path) if Path(path).stem == name else ""
            return
        for folder in folders:
            path = os.path.join(folder, name)
            is_there = _has_modules(path) or os.path.isfile(path := f"{path}.py")
            if is_there and not _is_installed(name):
                self._tops[path] = folder
                return

    def _take_parts(self) -> None:
        owners = [each.folder for each in self._editables]
        if self._project != self._root:
            owners.insert(0, self._project)
        tops: dict[str, list[str]] = {}
        for top, folder in self._tops.items():
            within = (owner for owner in owners if is_within(owner, top))
            tops.setdefault(next(within, folder or os.path.dirname(top)), []).append(top)
        whole = set()
        if self._shares_disk:
            whole = {each.folder for each in self._editables if self._may_take(each.folder)}
            if self._is_marked and self._project != self._root:
                whole = {each for each in whole if not is_within(self._project, each)}
                whole.add(self._project)
        for number, folder in enumerate(sorted({*tops, *whole})):
            wanted = () if folder in whole else tops[folder]
            part = Selection(folder, self._shares_disk, wanted, self._root)
            if folder == self._project and self._is_marked and not self._shares_disk:
                part = self._with_data(part)
            self.parts["project" if folder == self._project else f"packages/{number}"] = part
        for each in (self._snapshot, *self.parts.values()):
            if isinstance(each, Selection) and not each.is_whole:
                notice(
                    f"{each.root} has too many files to look through, so its deepest code is "
                    "not frozen. Name its data in .rovingignore."
                )

    def _with_data(self, packages: Selection) -> Selection:
        """Widen a selection to the whole project, if it is small and its code uses `__file__`."""
        if not self._uses_files:
            return packages
        whole = Selection(self._project, False, without=self._root)
        is_small = whole.is_whole and whole.size <= _MOST_BYTES_OF_PROJECT
        return whole if is_small and whole.paths.keys() >= packages.paths.keys() else packages


def _has_modules(folder: str) -> bool:
    return any(any(glob.iglob(each, root_dir=folder)) for each in ("*.py", "*/__init__.py"))


def _project_of(root: str) -> tuple[str, bool]:
    """The folder of the project that `root` is in, and whether a file marks it as one."""
    too_wide = {Path("/"), *Path(os.path.realpath(os.path.expanduser("~")), "home").parents}
    folders = [each for each in (Path(root), *Path(root).parents) if each not in too_wide]
    for marks in ((".git",), ("pyproject.toml", "setup.py", "setup.cfg")):
        for folder in folders:
            if has_any(str(folder), *marks):
                return str(folder), True
    return os.path.dirname(root), False


def _users_folders(entries: Iterable[str]) -> list[str]:
    """Return the entries of a search path that are not Python's, an installer's or a job's."""
    others = [os.path.dirname(os.__file__), os.path.dirname(sys.executable)]
    others = [os.path.realpath(each) for each in filter(None, [*others, os.environ.get(BUNDLE)])]
    folders = (os.path.realpath(entry) for entry in entries if os.path.isdir(entry or "."))
    return [
        folder
        for folder in dict.fromkeys(folders)
        if _INSTALLED.isdisjoint(folder.split("/"))
        and all(not is_within(other, folder) for other in others)
    ]


def _site_folders() -> list[str]:
    return [entry for entry in dict.fromkeys(sys.path) if os.path.basename(entry) in _INSTALLED]


def _installed_folders() -> list[str]:
    """The user's folders that any Python of this environment imports from."""
    entries = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    for site in _site_folders():
        for name in sorted(glob.glob("*.pth", root_dir=site)):
            lines = text_of(os.path.join(site, name)).splitlines()
            entries += (os.path.join(site, line.strip()) for line in lines if line.strip())
    in_use = _users_folders(sys.path)
    return [folder for folder in _users_folders(entries) if folder in in_use]


def _editables(installed: list[str]) -> Iterator[_Editable]:
    for site in _site_folders():
        for name in sorted(glob.glob("*.dist-info/direct_url.json", root_dir=site)):
            record = os.path.join(site, os.path.dirname(name))
            with contextlib.suppress(ValueError, KeyError, TypeError, configparser.Error):
                origin = json.loads(text_of(os.path.join(site, name)))
                folder = os.path.realpath(unquote(urlparse(origin["url"]).path))
                is_editable = origin["dir_info"]["editable"] and os.path.isdir(folder)
                if is_editable and not name.startswith("roving-"):
                    yield _Editable(folder, _modules_of(record, installed), _commands_of(record))


def _modules_of(record: str, installed: list[str]) -> dict[str, str]:
    names = text_of(os.path.join(record, "top_level.txt")).split()
    modules = {}
    for name in names or [os.path.basename(record).partition("-")[0]]:
        if (file := _file_of(name)) and file.endswith(".py"):
            path = os.path.realpath(file).removesuffix("/__init__.py")
            is_found = os.path.dirname(path) in installed and Path(path).stem == name
            if not is_found and _users_folders([os.path.dirname(path)]):
                modules[name] = path
    return modules


def _commands_of(record: str) -> dict[str, str]:
    parser = configparser.ConfigParser(delimiters=["="], interpolation=None)
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    parser.read_string(text_of(os.path.join(record, "entry_points.txt")))
    commands = parser["console_scripts"] if parser.has_section("console_scripts") else {}
    return {name: target.partition("[")[0].strip() for name, target in commands.items()}


def _packages_in(folder: str) -> list[str]:
    """The packages and modules that an install of this folder is likely to be for."""
    files = glob.glob("*/__init__.py", root_dir=folder)
    if os.path.basename(folder) == "src":
        files += glob.glob("*.py", root_dir=folder)
    names = sorted(file.partition("/")[0] for file in files)
    return [os.path.join(folder, name) for name in names if Path(name).stem not in _NOT_PACKAGES]


def _file_of(name: str) -> str | None:
    with contextlib.suppress(ImportError, ValueError):
        return getattr(util.find_spec(name), "origin", None) if name.isidentifier() else None
    return None


def _is_installed(name: str) -> bool:
    return not _INSTALLED.isdisjoint((_file_of(name) or "").split("/"))


def _imports_in(texts: Iterable[str]) -> set[str]:
    found = (",".join(groups) for text in texts for groups in _IMPORT.findall(text))
    return {re.split(r"\W", each.strip())[0] for line in found for each in line.split(",")} - {""}
