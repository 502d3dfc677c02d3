"""Running frozen code in the user's own folder, on a disk that the job shares with the user.

A *snapshot* is a code bundle that was unpacked on that disk. The job never enters it. Each Python
that the job starts calls `install`, and from then on finds and reads the project's modules in the
snapshot, but under their original paths. So `__file__`, the working folder and all data are the
user's own, and no later edit reaches the code. Some runs have a `workspace`, which holds real
copies of the code, and imports are led there instead.

A copy of the folder could not make new files appear at once, and a mount needs rights that clusters
do not give. Scripts often replace `PYTHONPATH`, so `BASH_ENV` and a stand-in for `python` put the
hooks back.

This file, `copy_on_write` and `paths` are copied into each snapshot as the package `_roving`, for
Pythons that lack Roving. So they import nothing else of it, and each other by relative names.
"""

from __future__ import annotations

import builtins
import contextlib
import filecmp
import functools
import io
import json
import linecache
import os
import pkgutil
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import machinery, util
from typing import Any

from .paths import below, discard, json_of, size_and_time

SNAPSHOT_VARIABLE = "ROVING_SNAPSHOT"
WORKSPACE_VARIABLE = "ROVING_WORKSPACE"
EDITS_VARIABLE = "ROVING_EDITS"
"""A file that lists the files, modules apart, that were edited while the run waited."""
BASH_VARIABLE = "ROVING_OWN_BASH_ENV"
MANIFEST, HOOKS = "origins.json", "hooks"
STAND_IN = ".roving-frozen"
"""The ending of a script's frozen copy, which runs beside the script."""

_SCRIPTS = {".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".r", ".jl", ".lua", ".pl", ".rb"}
_SOURCES = {
    ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".cuh", ".f", ".f90", ".pyx", ".pxd", ".rs",
    ".go", ".java", ".js", ".m", ".sql", ".awk", ".mk", ".smk", ".proto", ".fbs", ".thrift",
    "makefile", "cmakelists.txt", "snakefile",
}  # fmt: skip
_SETTINGS = {".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".ipynb"}
_JSON_SETTINGS = re.compile(r"(conf|setting).*\.json$", re.IGNORECASE)
_GENERATED = re.compile(r"^#.*generated (by|from)\b", re.IGNORECASE | re.MULTILINE)
_LARGEST_TEXT, _LARGEST_PROGRAM = 1 << 20, 32 << 20
_COMPILED = b"\x7fELF", b"\xcf\xfa\xed\xfe"  # Linux's and macOS's.
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def is_code(path: str) -> bool:
    """Whether a file is a module, script, source, program or settings file. All others are data."""
    if path.endswith(".py"):
        return True
    if is_script(path) or is_source(path) or is_settings(path):
        return os.path.getsize(path) <= _LARGEST_TEXT
    return _is_compiled(path) and os.path.getsize(path) <= _LARGEST_PROGRAM


def is_settings(path: str) -> bool:
    suffix = os.path.splitext(path)[1].lower()
    return suffix in _SETTINGS or bool(_JSON_SETTINGS.search("/".join(path.split("/")[-2:])))


def is_source(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name in _SOURCES or os.path.splitext(name)[1] in _SOURCES


def is_script(path: str) -> bool:
    if suffix := os.path.splitext(path)[1].lower():
        return suffix in _SCRIPTS
    return _start_of_program(path).startswith(b"#!")


def _is_compiled(path: str) -> bool:
    suffix = os.path.splitext(path)[1]
    if suffix in (".so", ".dylib"):
        return True
    return suffix in ("", ".out", ".exe", ".x") and _start_of_program(path) in _COMPILED


def _start_of_program(path: str) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.X_OK | os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(4)


class FrozenCode:
    """A snapshot, and the folders that it was taken of."""

    def __init__(self, folder: str, workspace: str = "", edits: str = "") -> None:
        self.folder, self.workspace = folder, workspace
        self.written = edits and f"{edits}.written"
        """A folder that has an empty file for each frozen module that the run has written."""
        self._start = edits or os.path.join(folder, MANIFEST)
        """A file whose time is the run's first start, or when a plain script froze its code."""
        with open(os.path.join(folder, MANIFEST), encoding="utf-8") as file:
            self.manifest: dict[str, Any] = json.load(file)
        self.origins: dict[str, str] = self.manifest["origins"]
        """For each folder of the snapshot, the one that it is a copy of. Inner ones come first."""
        self.root = self.origins["code"]

    @classmethod
    def current(cls, variables: Mapping[str, str] = os.environ) -> FrozenCode | None:
        """Return the frozen code of the job that has these variables, if it has any."""
        folder = variables.get(SNAPSHOT_VARIABLE)
        others = (variables.get(key, "") for key in (WORKSPACE_VARIABLE, EDITS_VARIABLE))
        return cls(folder, *others) if folder else None

    def copy_of(self, path: str) -> str | None:
        """Return where the snapshot has this file or folder, unless the run has written it."""
        try:
            real = os.path.realpath(path)
        except (OSError, ValueError):  # The working folder has gone, or this is no path.
            return None
        for name, origin in self.origins.items():
            rest = below(origin, real)
            if rest is not None and os.path.exists(copy := os.path.join(self.folder, name, rest)):
                is_thawed = self.written and os.path.isfile(os.path.join(self.written, name, rest))
                return None if is_thawed or self._is_regenerated(real) else copy
        return None

    def _is_regenerated(self, path: str) -> bool:
        """Whether a program such as `protoc` has written this module since the run began.

        Only its header tells that from an edit of the user's.
        """
        with contextlib.suppress(OSError):
            is_in_place = path.endswith(".py") and not self.workspace
            if is_in_place and os.path.getmtime(path) >= os.path.getmtime(self._start):
                return bool(_GENERATED.search(_read(path)[:500].decode(errors="replace")))
        return False

    def thaw(self, path: str) -> None:
        """Have all of the run's processes read this module in place from now on."""
        if copy := self.copy_of(path):
            mark = os.path.join(self.written, os.path.relpath(copy, self.folder))
            os.makedirs(os.path.dirname(mark), exist_ok=True)
            os.close(os.open(mark, os.O_WRONLY | os.O_CREAT, 0o666))
            linecache.cache.pop(os.path.abspath(path), None)

    def in_workspace(self, path: str) -> str:
        """Return the path by which a run in a workspace knows a path of the project."""
        if not (self.workspace and self.copy_of(path)):
            return path
        rest = below(self.root, os.path.realpath(path))
        return path if rest is None else os.path.normpath(os.path.join(self.workspace, rest))

    def code(self, name: str) -> Iterator[str]:
        """Yield the files in one of the snapshot's folders, by relative paths."""
        top = os.path.join(self.folder, name)
        for folder, _, files in os.walk(top):
            for path in (os.path.join(folder, file) for file in files):
                if not os.path.islink(path):
                    yield os.path.relpath(path, top)

    @functools.cached_property
    def copies(self) -> dict[str, str]:
        """Map each file of the snapshot that is whole to the one that it is a copy of."""
        return {
            os.path.join(self.folder, name, file): os.path.join(origin, file)
            for name, origin in self.origins.items()
            for file in self.code(name)
            if f"{name}/{file}" not in self.manifest["without_logins"]
        }

    def edits(self) -> dict[str, list[int]]:
        """Return the size and time of each edited file that is not a module."""
        pairs = (pair for pair in self.copies.items() if not pair[0].endswith(".py"))
        return {path: size_and_time(path) for copy, path in pairs if _differs(copy, path)}

    def edited_by_user(self, list_of_edits: str) -> set[str]:
        """Return the edited files, but for those that the job may have written."""
        edits = json_of(list_of_edits)
        return {
            path
            for copy, path in self.copies.items()
            if edits.get(path) == size_and_time(path)
            or (
                (copy.endswith(".py") or is_script(copy) or is_source(copy))
                and _differs(copy, path)
            )
        }


def _differs(copy: str, path: str) -> bool:
    try:
        return not filecmp.cmp(copy, path, shallow=False)
    except OSError:
        return True


def hooks_for(variables: Mapping[str, str], command: Sequence[str] = ()) -> dict[str, str]:
    """Return the variables that make each Python call `install`, whatever a script sets."""
    hooks = os.path.join(variables[SNAPSHOT_VARIABLE], HOOKS)

    def put_first(key: str, folder: str) -> str:
        others = (each for each in variables.get(key, "").split(os.pathsep) if each != folder)
        return os.pathsep.join([folder, *filter(None, others)])

    added = {"PYTHONPATH": put_first("PYTHONPATH", hooks), "BASH_ENV": f"{hooks}/roving.bash"}
    if not (own := variables.get("BASH_ENV", "")).endswith("/roving.bash"):
        added[BASH_VARIABLE] = own
    if command and not os.path.basename(command[0]).startswith("python"):
        added["PATH"] = put_first("PATH", os.path.join(hooks, "bin"))
    return added


def _scripts(code: FrozenCode, command: Sequence[str], cwd: str) -> Iterator[tuple[int, str, str]]:
    """Yield the index, path and copy of each script or program in a command, but for Python's."""
    for place, word in enumerate(command):
        path = os.path.join(cwd, word)
        copy = code.copy_of(path) if place or "/" in word else None
        if (
            copy
            and os.path.isfile(copy)
            and (is_script(copy) or (_is_compiled(copy) and not place))
        ):
            yield place, path, copy


def scripts_named(code: FrozenCode, commands: Sequence[Sequence[str]]) -> set[str]:
    """Return the files that `frozen_scripts` replaces with copies."""
    found = (each for command in commands for each in _scripts(code, command, os.getcwd()))
    return {os.path.realpath(path) for _, path, _ in found}


@contextlib.contextmanager
def frozen_scripts(code: FrozenCode, command: Sequence[str], cwd: str) -> Iterator[list[str]]:
    """Yield the command, with a frozen copy in place of each edited script but Python's.

    The copy lies beside the script for as long as the block lasts, since scripts look around
    themselves for their files.
    """
    words = list(command)
    with contextlib.ExitStack() as stack:
        for place, path, copy in _scripts(code, command, cwd):
            if code.in_workspace(path) != path:
                words[place] = code.in_workspace(path)
                continue
            if not _differs(copy, path):
                continue
            folder, name = os.path.split(path)
            words[place] = os.path.join(folder, f".{name}.{os.urandom(4).hex()}{STAND_IN}")
            try:
                shutil.copy(copy, words[place])
            except OSError:  # Its folder has gone, or cannot be written.
                words[place] = copy
            else:
                stack.callback(discard, words[place])
        yield words


def install() -> None:
    """Make this Python, and all that it starts, use the job's frozen code."""
    if any(getattr(hook, "is_frozen_code", False) for hook in sys.path_hooks):
        return
    if not (code := FrozenCode.current()):
        return
    os.environ.update(hooks_for(os.environ))
    edits = json_of(os.environ.get(EDITS_VARIABLE, ""), {})  # A plain script's workers have none.
    sys.path_hooks.insert(0, _PathHook(code, edits))
    sys.path_importer_cache.clear()
    after_path = sys.meta_path.index(machinery.PathFinder) + 1
    sys.meta_path.insert(after_path, _EditablePackages(code))
    pkgutil.iter_importer_modules.register(_Finder, _Finder.list_modules)  # type: ignore[attr-defined]
    _freeze_sources(code)
    _watch_files(code, edits)
    if code.workspace:
        from . import copy_on_write

        copy_on_write.install(code.workspace, code.root)


class _PathHook:
    """An entry of `sys.path_hooks`, which sees each folder on the path and the main script."""

    is_frozen_code = True

    def __init__(self, code: FrozenCode, edits: dict[str, list[int]]) -> None:
        self._code, self._edits = code, edits

    def __call__(self, path: str) -> Any:
        copy, moved = self._code.copy_of(path), self._code.in_workspace(path)
        if copy and os.path.isdir(copy):
            if moved != path:
                return machinery.FileFinder(moved, *_LOADERS)
            return _Finder(path, copy, self._edits)
        if copy and not copy.endswith((".zip", ".pyz", ".egg", ".whl")):
            if moved != path:
                return _Script(moved, moved)
            _show_source(path, _read(copy))
            if _differs(copy, path):
                return _Script(path, copy)
        raise ImportError(path)


class _Finder(machinery.FileFinder):
    """Finds a folder's modules in its copy first. Ignored ones are only in place."""

    def __init__(self, path: str, copy: str, edits: dict[str, list[int]]) -> None:
        super().__init__(os.path.abspath(path), *_LOADERS)
        self._edits = edits
        self._copy, self._frozen = copy, machinery.FileFinder(copy, *_LOADERS)

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        live, frozen = super().find_spec(fullname, target), self._frozen.find_spec(fullname, target)
        if not frozen:
            return live
        if live and isinstance(live.loader, machinery.ExtensionFileLoader):
            path = os.path.realpath(live.loader.path)  # The job may have built it itself.
            return frozen if self._edits.get(path) == size_and_time(path) else live
        folder = os.path.join(self.path, fullname.rpartition(".")[2])
        if not frozen.origin:  # A namespace package.
            frozen.submodule_search_locations = [folder]
            return live or frozen
        if not frozen.origin.endswith(".py"):
            return live or frozen
        path = os.path.join(self.path, os.path.relpath(frozen.origin, self._copy))
        return util.spec_from_file_location(fullname, path)

    def list_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """List the modules for `pkgutil`, but for those that are newer than the snapshot."""
        taken = os.path.getmtime(self._copy)
        listing = pkgutil.iter_importer_modules  # type: ignore[attr-defined]
        found = dict(listing(self._frozen))
        for name, is_package in listing(live := machinery.FileFinder(self.path, *_LOADERS)):
            spec = live.find_spec(name)
            if spec and spec.origin and os.path.getmtime(spec.origin) < taken:
                found.setdefault(name, is_package)
        return ((prefix + name, is_package) for name, is_package in sorted(found.items()))


class _EditablePackages:
    """Finds the frozen copies of editable installs, before their own finders can."""

    def __init__(self, code: FrozenCode) -> None:
        self._code = code

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not (file := self._code.manifest["packages"].get(name)):
            return None
        if not self._code.copy_of(file):
            return None
        return util.spec_from_file_location(name, self._code.in_workspace(file))


class _Script:
    """Runs a script from `source`. Python takes it for an archive that has a `__main__`."""

    def __init__(self, path: str, source: str) -> None:
        self._path, self._source = path, source

    def find_spec(self, name: str, target: Any = None) -> machinery.ModuleSpec | None:
        loader: Any = self
        return machinery.ModuleSpec(name, loader) if name == "__main__" else None

    def get_code(self, name: str) -> Any:
        return compile("__loader__.run(globals())", "<roving>", "exec")

    def run(self, namespace: dict[str, Any]) -> None:
        loader = machinery.SourceFileLoader("__main__", self._path)
        namespace.update(__file__=self._path, __loader__=loader, __spec__=None, __package__=None)
        if getattr(sys.flags, "safe_path", False):
            del sys.path[0]
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        exec(compile(_read(self._source), self._path, "exec", dont_inherit=True), namespace)


def _freeze_sources(code: FrozenCode) -> None:
    """Make every loader, and `runpy` too, read a module's frozen source."""
    get_code, open_code = machinery.SourceFileLoader.get_code, io.open_code

    def get_frozen_code(loader: Any, name: str) -> Any:
        if not (copy := code.copy_of(loader.path)):
            return get_code(loader, name)
        _show_source(loader.path, source := _read(copy))
        if _differs(copy, loader.path):  # The cached bytecode is the edited file's.
            return loader.source_to_code(source, loader.path)
        return get_code(loader, name)

    def open_frozen_code(path: str) -> Any:
        return open_code((path.endswith(".py") and code.copy_of(path)) or path)

    machinery.SourceFileLoader.get_code = get_frozen_code  # type: ignore[assignment,method-assign]
    io.open_code = open_frozen_code


def _show_source(path: str, source: bytes) -> None:
    """Put a frozen source in `linecache`, from which workers are sent it.

    An entry that has no time is never renewed.
    """
    with contextlib.suppress(SyntaxError, UnicodeError):
        lines = io.StringIO(util.decode_source(source)).readlines()
        linecache.cache[path] = len(source), None, lines, path


def _watch_files(code: FrozenCode, edits: dict[str, list[int]]) -> None:
    """Make `open` read edited files as they were submitted, and notice what the job writes.

    A module's time would not say who wrote it, and an audit hook would slow each call of `id`.
    """
    real_open, is_in_place = builtins.open, code.written and not code.workspace

    def note_write(file: Any) -> None:
        if is_in_place and not isinstance(file, int) and os.fsdecode(file).endswith(".py"):
            code.thaw(os.fsdecode(file))

    def open_file(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if set(mode) & set("wax+"):
            note_write(file)
        elif edits and not isinstance(file, int):
            path = os.path.realpath(os.fsdecode(file))
            if path in edits and edits[path] == size_and_time(path):
                file = code.copy_of(path)
        return real_open(file, mode, *args, **options)

    def move(real: Any, src: Any, dst: Any, **options: Any) -> None:
        real(src, dst, **options)
        note_write(dst)

    if edits or is_in_place:
        builtins.open = io.open = _Builtin(open_file, real_open, "io")
    if is_in_place:
        for real in (os.rename, os.replace):
            moving = _Builtin(functools.partial(move, real), real, "os")
            setattr(os, real.__name__, moving)
            if real in os.supports_dir_fd:
                os.supports_dir_fd.add(moving)


class _Builtin:
    """Replaces a built-in function. A function would become a method if a class kept it."""

    def __init__(self, function: Any, real: Any, module: str) -> None:
        functools.update_wrapper(self, real)
        self._function, self._name, self.__module__ = function, str(real.__name__), module

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(*args, **options)

    def __reduce__(self) -> str:
        return self._name


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
