"""The import hook that gives each module in a worker its parent's state, once it has been run.

A module of the project has been run once already, in the driver. So when it is run again here, it
does not print again, or change the files and SQLite databases that the program has been writing.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import importlib.util
import io
import marshal
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from roving._core import large_values
from roving._core.routing import Endpoint
from roving._core.state import libraries, project, restore
from roving._core.state.resources import Unavailable, problem_of
from roving._core.state.snapshot import ASSIGNED, MAIN, REGISTERED, Startup, settings_owner
from roving._core.wire import by_value
from roving._core.wire.pickling import summarise
from roving._errors import RovingError
from roving._messages import notice
from roving._variables import BUNDLE, SNAPSHOT

_paths: dict[str, str] = {}
_statements: dict[str, list[tuple[int, int]]] = {}
_awaited: set[str] = set()
_restored: list[types.ModuleType] = []
_with_threads: set[types.ModuleType] = set()


def start(startups: list[Startup]) -> None:
    """Install the hook, and import the modules that the script imports."""
    for startup in startups:
        _paths.update(startup.paths)
    for library, position in dict.fromkeys(s for each in startups for s in each.settings):
        _statements.setdefault(library, []).append(position)
    owners = (owner[1:] for owner in restore.owners() if owner.startswith(settings_owner("")))
    _awaited.update(_paths, _statements, owners)
    sys.meta_path.insert(0, _StateFinder())
    with restore.busy():
        for name in _awaited & sys.modules.keys():
            _on_import(sys.modules[name])
        restore.import_all(name for startup in startups for name in startup.imports)


class _StateFinder:
    """Finds modules as usual, and wraps the loaders of those that have state waiting."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _awaited:
            return None
        others = (each for each in sys.meta_path if each is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        # The program may have loaded it from a file that is on no search path.
        if spec is None and os.path.exists(file := restore.relocate(_paths.get(name, ""))):
            spec = importlib.util.spec_from_file_location(name, file)
        if spec and spec.loader:
            spec.loader = _StateLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _StateLoader:
    """Wraps a module's own loader, to restore the module's state after it has been run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        name = module.__spec__.name
        with restore.busy():
            with _without_side_effects(module) if name in _paths else contextlib.nullcontext():
                if source := _source_if_edited(name, module):
                    by_value.show_in_tracebacks(source, _paths[name])
                    exec(compile(source, _paths[name], "exec", dont_inherit=True), vars(module))
                else:
                    self._loader.exec_module(module)
            _on_import(sys.modules.get(name, module), name)


def _source_if_edited(name: str, module: types.ModuleType) -> str | None:
    """Return the driver's text of a module, if the file that this worker has is another."""
    driver, path = restore.inherited[0][1], _paths.get(name)
    if name in driver.edited:
        if not driver.edited[name]:
            raise RovingError(
                f"{path} has been edited since it was imported, so a worker would run other code "
                f"than this program does. Call `importlib.reload({name})`, and start a new pool."
            )
        return _fetch_sources(driver.sources).get(name)
    is_copy = BUNDLE in os.environ or SNAPSHOT in os.environ
    if not driver.sources or name not in driver.modified or is_copy or path != module.__file__:
        return None
    is_edited = path and project.modified(path) != driver.modified[name]
    return _fetch_sources(driver.sources).get(name) if is_edited else None


@functools.cache
def _fetch_sources(endpoint: Endpoint) -> dict[str, str]:
    return dict(marshal.loads(large_values.fetch(endpoint)[0]))


def _on_import(module: types.ModuleType, name: str = "") -> None:
    _awaited.discard(name := name or module.__name__)
    if name in _paths:
        restore.when_idle(_restore_module, module, name)
    elif name in libraries.HOLD_USERS_CODE:
        restore.when_idle(_configure, module, name, [])
    else:
        # Plain settings apply at once, since arrays that are being loaded may depend on them.
        plain = [*restore.take_all(settings_owner(name), _is_plain_setting)]
        _apply(module, plain)
        restore.when_idle(_configure, module, name, plain)


def _is_plain_setting(name: str) -> bool:
    return name[0] not in (ASSIGNED, REGISTERED)


def _restore_module(module: types.ModuleType, owner: str) -> None:
    for own in filter(project.has_finalizer, [*vars(module).values()]):
        from roving._core.state import objects

        objects.never_finalize(own)
    for name, value in [*restore.take_all(owner)]:
        if module in _with_threads and type(value).__module__ in ("queue", "threading", "_thread"):
            continue  # The module's threads are waiting on the ones that it made here.
        # The module may define other things on this machine than on the driver's.
        with contextlib.suppress(AttributeError, IndexError, TypeError):
            project.write(module, name, value)
    _restored.append(module)


def _configure(module: types.ModuleType, name: str, applied: list[tuple[str, Any]]) -> None:
    """Run the script's statements for a library, and then apply its settings, which are newer."""
    positions = _statements.pop(name, [])
    for position in positions:
        _run_statement(position)
    _apply(module, [*(applied if positions else ()), *restore.take_all(settings_owner(name))])


def _apply(module: types.ModuleType, settings: list[tuple[str, Any]]) -> None:
    for name, value in settings:
        try:
            if name.startswith(ASSIGNED):
                project.write(module, name, value)
            elif type(value) is Unavailable:
                notice(problem_of(value))
            elif not name.startswith(REGISTERED):  # Loading a definition has run its decorators.
                libraries.apply(module, name, value)
        except Exception as error:
            notice(f"A worker could not set {module.__name__}'s {name}: {summarise(error)}")


def _run_statement(position: tuple[int, int]) -> None:
    from roving._core.state import analysis

    source = by_value.current()
    assert source
    code = analysis.compile_only(source, frozenset([position]))
    restore.need(analysis.usage(code).reads)
    try:
        with _replaced(warnings, "showwarning", _do_nothing):
            exec(code, dict(vars(sys.modules[MAIN])))
    except Exception as error:
        notice(f"A worker could not repeat line {position[0]} of the script: {summarise(error)}")


@contextlib.contextmanager
def _without_side_effects(module: types.ModuleType) -> Iterator[None]:
    """Keep a module from doing again what the driver's import of it has done."""
    import shutil

    namespaces = [(vars(each), vars(each).copy()) for each in _restored]
    handlers = _log_handlers()
    files = _FileGuard()
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (builtins, "open", files.open), (io, "open", files.open),
        (os, "remove", files.change), (os, "unlink", files.change), (os, "mkdir", files.change),
        (os, "rename", files.change), (os, "replace", files.change),
        (shutil, "rmtree", files.change),
        (atexit, "register", _register_nothing), (warnings, "showwarning", _do_nothing),
    ]  # fmt: skip
    # `print` is replaced in each module, since Numba and others must find the real builtin.
    projects = {module, *filter(None, map(sys.modules.get, _paths))}
    replacements += (
        (each, "print", _print_nothing) for each in projects if "print" not in vars(each)
    )
    threads = threading.active_count()
    with contextlib.ExitStack() as stack:
        if any(startup.has_sqlite for _, startup in restore.inherited):
            replacements += _guard_databases(stack, files)
        for replacement in replacements:
            stack.enter_context(_replaced(*replacement))
        yield
    if threading.active_count() > threads:
        _with_threads.add(module)
    for namespace, before in namespaces:
        namespace.update(before)
    for logger, handler in _log_handlers() - handlers:
        library = logger.name.partition(".")[0]
        if not (library in sys.modules and project.is_third_party(library)):
            logger.removeHandler(handler)  # The parent's stands in its place.


def _guard_databases(
    stack: contextlib.ExitStack, files: _FileGuard
) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    with contextlib.suppress(ImportError):  # This machine's Python may lack SQLite.
        import sqlite3

        from roving._core.state.databases import DatabaseGuard

        guard = stack.enter_context(contextlib.closing(DatabaseGuard(files.claim)))
        yield from ((each, "connect", guard.connect) for each in (sqlite3, sqlite3.dbapi2))


def _log_handlers() -> set[tuple[Any, Any]]:
    if "logging" not in sys.modules:
        return set()
    from roving._core.state import logs

    return {(logger, each) for logger in logs.loggers().values() for each in logger.handlers}


class _FileGuard:
    """Lets an import change only the files that it has made itself."""

    def __init__(self) -> None:
        self._made: set[str] = set()

    def open(self, real: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if {*mode} & {*"wax"} and not isinstance(file, int) and not self.claim(file):
            file, mode = os.devnull, mode.replace("x", "w")
        return real(file, mode, *args, **options)

    def change(self, real: Any, path: Any, *args: Any, **options: Any) -> None:
        if options.get("dir_fd") or self.claim(path):
            real(path, *args, **options)

    def claim(self, path: Any) -> bool:
        """Whether a path is new, or is one that was new earlier in this import."""
        if not os.path.exists(path := os.path.abspath(path)):
            self._made.add(path)
        return path in self._made


def _print_nothing(real: Any, *args: Any, file: Any = None, **options: Any) -> None:
    if file not in (None, sys.stdout, sys.stderr):
        real(*args, file=file, **options)


def _register_nothing(real: Any, function: Any, *args: Any, **options: Any) -> Any:
    """Skip the project's `atexit` handlers, which are the driver's to run, but not a library's."""
    is_projects = sys._getframe(2).f_globals.get("__name__") in _paths
    return function if is_projects else real(function, *args, **options)


def _do_nothing(real: Any, *args: Any, **options: Any) -> None:
    pass


@contextlib.contextmanager
def _replaced(module: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send the project's top-level calls of a function to `replacement(real, *arguments)`."""
    own = vars(module).get(name)
    real = own or getattr(builtins, name)
    if isinstance(real, _Interceptor) and real.thread == threading.get_ident():
        yield
        return
    setattr(module, name, stand_in := _Interceptor(real, replacement))
    try:
        yield
    finally:
        stand_in.thread = None  # Whatever has kept it gets the real one from now on.
        if vars(module).get(name) is stand_in:
            delattr(module, name)
            vars(module).update({name: own} if own else {})


class _Interceptor:
    """The callable that `_replaced` installs. A function would become a method in a class."""

    def __init__(self, real: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real)
        self._real, self._replacement = real, replacement
        self.thread: int | None = threading.get_ident()

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self.thread == threading.get_ident() and _is_in_top_level_of_project():
            return self._replacement(self._real, *args, **options)
        return self._real(*args, **options)


def _is_in_top_level_of_project() -> bool:
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    name = frame.f_globals.get("__name__")
    return name in _paths or frame.f_code.co_filename == getattr(by_value.current(), "path", None)
