"""Making a workspace's links to large data of the project behave, for Python, as copies would.

Just before Python changes a path, each such link on that path is replaced: a folder's by a folder
of links, and a file's, hard or symbolic, by a copy. Python is also told that they are no links,
since `os.walk` and `Path.rglob` would pass over a linked folder, and `Path.resolve` would lead into
the project. A run that is not apart is meant to write to the user's files, and copies none.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import shutil
import stat
import sys
import threading
from collections.abc import Callable
from importlib import machinery
from os.path import islink, realpath
from typing import Any

from .paths import below, has_any, json_of, partial_in

STATE = ".roving-workspace.json"
"""The name of a file in the workspace that lists its symbolic links."""

# For each audit event, which arguments are paths that gain or lose an entry in their folder.
_ENTRIES = {
    "os.remove": (0,), "os.rmdir": (0,), "os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,),
}  # fmt: skip
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_MOST_IN_AN_OUTPUT_FOLDER = 20_000
_COPY_OF_PROJECT = re.compile(r"\.work|code-[0-9a-f]{8}")


def install(workspace: str, origin: str) -> None:
    """Watch this Python's use of files in the workspace."""
    if not (state := json_of(os.path.join(workspace, STATE))):
        return
    # Until it ends, another run may have the environment's editable install point at its own copy.
    _, mark, rest = workspace.rpartition("/.work/root/")
    anothers = re.compile(f".*{re.escape(mark + rest)}(?=/|$)")
    sys.path[:] = [anothers.sub(lambda _: workspace, entry) for entry in sys.path]
    _hide(links := _Links(workspace, origin, set(state["links"]), state["is_apart"]))
    sys.meta_path.insert(0, _EditableInstalls(workspace, origin))
    if state["links"] or (state["has_hard_links"] and state["is_apart"]):

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open":
                if arguments[2] & _WRITING:
                    links.replace(arguments[0], keeps_content=not arguments[2] & os.O_TRUNC)
            elif event == "os.mkdir":  # A library may be about to write there, unseen.
                is_output = islink(arguments[0]) and _is_small_folder(arguments[0])
                links.replace(arguments[0], only_above=not is_output)
            elif event in _ENTRIES:
                for place in _ENTRIES[event]:
                    links.replace(arguments[place], only_above=True)
            elif event in ("os.truncate", "sqlite3.connect"):
                links.replace(arguments[0])
            elif event == "shutil.rmtree":
                links.replace(arguments[0], keeps_content=False, is_emptied=True)

        sys.addaudithook(audit)
        sys.meta_path.insert(0, _CompiledWriters(links))


def _is_hard_link(path: str) -> bool:
    with contextlib.suppress(OSError):
        facts = os.lstat(path)
        return stat.S_ISREG(facts.st_mode) and facts.st_nlink > 1
    return False


def _is_small_folder(path: Any) -> bool:
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        return not any(itertools.islice(entries, _MOST_IN_AN_OUTPUT_FOLDER, None))
    return False


class _Links:
    """A workspace's links that stand for copies."""

    def __init__(self, workspace: str, origin: str, large: set[str], is_apart: bool) -> None:
        self._is_apart = is_apart
        self._workspace, self._origin, self._large = realpath(workspace), origin, large
        self._prefixes = f"{workspace}/", f"{self._workspace}/"  # `runs` may itself be a link.
        self._thread = threading.local()

    def name_of(self, path: Any) -> str | None:
        """The path relative to the workspace, if it is spelled as one in there."""
        with contextlib.suppress(OSError, TypeError):  # It is a descriptor, or has no folder.
            whole = os.path.abspath(os.fsdecode(path)) + "/"
            for prefix in self._prefixes:
                if whole.startswith(prefix):
                    return whole[len(prefix) : -1]
        return None

    def has(self, path: Any) -> bool:
        """Whether this is a link where the project has a real file or folder."""
        if not ((name := self.name_of(path)) and islink(path)):
            return False
        original = os.path.join(self._origin, name)
        with contextlib.suppress(OSError):
            return os.fsdecode(os.readlink(path)) == original and not islink(original)
        return False

    def resolved(self, path: Any, real: str) -> str:
        """Return where `path` leads if these links are not followed, given its `real` path."""
        if self.name_of(path) is not None and self.name_of(real) is None:
            above = real
            while above != "/":
                if name := self._names_by_target.get(above):
                    inside = os.path.join(self._workspace, name) + real[len(above) :]
                    return inside if realpath(inside) == real else real
                above = os.path.dirname(above)
        return real

    @functools.cached_property
    def _names_by_target(self) -> dict[str, str]:
        return {realpath(os.path.join(self._origin, name)): name for name in self._large}

    def replace(
        self,
        path: Any,
        only_above: bool = False,
        keeps_content: bool = True,
        is_emptied: bool = False,
    ) -> None:
        """Replace the links that lead to `path`, and unless `only_above`, the one that it is."""
        if getattr(self._thread, "is_busy", False) or not (name := self.name_of(path)):
            return
        path = os.path.join(self._workspace, os.path.dirname(name) if only_above else name)
        self._thread.is_busy = True
        try:
            self._replace_along(path, keeps_content, is_emptied)
            if not is_emptied:  # The user's own link, such as `latest.pt`, may lead to one.
                self._replace_along(self.resolved(path, realpath(path)), keeps_content, False)
        finally:
            self._thread.is_busy = False

    def _replace_along(self, path: str, keeps_content: bool, is_emptied: bool) -> None:
        whole, is_large = self.name_of(path) or "", False
        for name in itertools.accumulate(whole.split("/"), os.path.join):
            is_large = is_large or name in self._large
            if is_large and islink(os.path.join(self._workspace, name)):
                self._replace(name, keeps_content, is_emptied and name == whole)
        if _is_hard_link(path) and realpath(path) == path:
            self._replace(whole, keeps_content, False)

    def _replace(self, name: str, keeps_content: bool, is_emptied: bool) -> None:
        import fcntl

        link, original = os.path.join(self._workspace, name), os.path.join(self._origin, name)
        with open(os.path.join(self._workspace, STATE), "r+b") as lock:
            with contextlib.suppress(OSError):  # Some cluster disks have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if _is_hard_link(link):
                original = link  # It may have been renamed, or the user's replaced.
            elif not islink(link) or os.readlink(link) != original:
                return
            if not (self._is_apart or os.path.isdir(original)):
                return
            partial = partial_in(os.path.dirname(link))
            if os.path.isdir(original):
                os.mkdir(partial)
                for child in () if is_emptied else os.listdir(original):
                    os.symlink(os.path.join(original, child), os.path.join(partial, child))
                os.unlink(link)
            elif os.path.exists(original):
                mode = os.stat(original).st_mode & 0o777 | 0o200  # A credential stays private.
                os.close(os.open(partial, os.O_WRONLY | os.O_CREAT, mode))
                if keeps_content:
                    shutil.copyfile(original, partial)
            else:
                os.unlink(link)
                return
            os.replace(partial, link)


def _hide(links: _Links) -> None:
    """Make `os` report the links as plain files and folders.

    Listing by a descriptor still shows them, so `shutil.rmtree` never follows one.
    """
    scandir = os.scandir

    class Scandir:
        """Replaces `os.scandir`. A function would become a method if a class kept it."""

        __module__, __name__ = "os", "scandir"

        def __call__(self, path: Any = None) -> Any:
            listing = scandir(path)
            return listing if links.name_of(path or ".") is None else _Listing(listing, links)

        def __reduce__(self) -> str:
            return self.__name__

    @functools.wraps(islink)
    def is_users_link(path: Any) -> bool:
        return islink(path) and not links.has(path)

    @functools.wraps(realpath)
    def real_path(filename: Any, **options: Any) -> Any:
        real = realpath(filename, **options)
        return links.resolved(filename, real) if isinstance(real, str) else real

    is_users_link.__module__ = os.path.__name__  # Where `pickle` looks for it.
    os.scandir, os.path.islink, os.path.realpath = Scandir(), is_users_link, real_path
    os.supports_fd.add(os.scandir)


class _Listing:
    """What `os.scandir` returns for a folder of the workspace."""

    def __init__(self, entries: Any, links: _Links) -> None:
        self._entries, self._links, self.close = entries, links, entries.close

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> Any:
        entry = next(itertools.filterfalse(_is_copy_of_project, self._entries))
        return _Entry(entry) if entry.is_symlink() and self._links.has(entry.path) else entry

    def __enter__(self) -> _Listing:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _is_copy_of_project(entry: os.DirEntry[Any]) -> bool:
    """Whether it is a workspace or a snapshot, in which a walk would find each file again."""
    folder, name = os.path.split(os.fsdecode(entry.path))
    return bool(_COPY_OF_PROJECT.fullmatch(name)) and has_any(folder, "run.json", "sweep.json")


class _Entry:
    """A link's entry in a listing, which answers as that of its target would."""

    def __init__(self, entry: os.DirEntry[Any]) -> None:
        self._entry, self.name, self.path = entry, entry.name, entry.path

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_entry"), name)
        if name in ("is_dir", "is_file", "stat"):
            return lambda follow_symlinks=True: found()
        return found

    def __fspath__(self) -> Any:
        return self.path

    def is_symlink(self) -> bool:
        return False


class _CompiledWriters:
    """Wraps the usual ways to save a model as they are imported, since they raise no event."""

    def __init__(self, links: _Links) -> None:
        def overwrite(path: Any) -> None:
            links.replace(path, keeps_content=False)

        def open_hdf5(self: Any, name: Any = None, mode: str = "r", *_: Any, **__: Any) -> None:
            if mode != "r":
                links.replace(name, keeps_content=mode != "w")

        self._hooks: dict[str, tuple[str, Callable[..., None]]] = {
            "torch.serialization": ("save", lambda obj=None, f=None, *_, **__: overwrite(f)),
            "safetensors": (
                "serialize_file",
                lambda tensors=None, filename=None, *_, **__: overwrite(filename),
            ),
            "h5py._hl.files": ("File.__init__", open_hdf5),
        }

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = name in self._hooks and machinery.PathFinder.find_spec(name, path)
        if not (spec and spec.origin):
            return None
        execute, (place, hook) = spec.loader.exec_module, self._hooks[name]

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            *owners, attribute = place.split(".")
            with contextlib.suppress(AttributeError):  # Another version may have moved it.
                owner = functools.reduce(getattr, owners, module)
                setattr(owner, attribute, _preceded(getattr(owner, attribute), hook))

        spec.loader.exec_module = execute_and_wrap
        return spec


class _EditableInstalls:
    """Has `pip install -e` point an environment that outlasts the workspace at the user's folder.

    Imports from there are led to each run's own workspace.
    """

    def __init__(self, workspace: str, origin: str) -> None:
        self._workspace, self._origin = realpath(workspace), origin

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "pip._internal.req.constructors" or self._has_own_environment():
            return None
        spec: Any = machinery.PathFinder.find_spec(name, path)
        if not (spec and spec.origin):
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            with contextlib.suppress(AttributeError):  # Another version may have moved it.
                parse = module.parse_editable
                module.parse_editable = lambda wanted: parse(self._in_origin(wanted))

        spec.loader.exec_module = execute_and_wrap
        return spec

    def _has_own_environment(self) -> bool:
        """Whether this run made the environment, and so may point it at the workspace."""
        with contextlib.suppress(OSError):
            made = os.path.getmtime(os.path.join(sys.prefix, "pyvenv.cfg"))
            return made > os.path.getmtime(os.path.join(self._workspace, STATE))
        return False

    def _in_origin(self, wanted: str) -> str:
        extras = "".join(re.findall(r"\[[^\]/]+\]$", wanted))
        folder = wanted[: len(wanted) - len(extras)]
        if (name := below(self._workspace, realpath(folder))) is None:
            return wanted
        original = os.path.join(self._origin, name)
        return os.path.normpath(original) + extras if os.path.isdir(original) else wanted


def _preceded(function: Callable[..., Any], hook: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        hook(*args, **options)
        return function(*args, **options)

    return call
