"""What a pool's workers or a process inherit: which variables and settings are captured."""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any

from roving._driver import loans
from roving._state import analysis, libraries, project, restore
from roving._state.analysis import Position
from roving._state.capture import SHORT, Capture, keep_large_values, release_large_values
from roving._state.pickler import needs_of, script_globals
from roving._state.snapshot import (
    ASSIGNED,
    MAIN,
    REGISTERED,
    ROOT,
    Startup,
    settings_owner,
)
from roving._wire import by_value, pickling, script
from roving._wire.script import Script

_GENERATORS = "Random", "RandomState", "Generator"


class Inheritance:
    """The program's state as workers will find it. Keep this for as long as they may need it."""

    def __init__(self, root: object, is_for_many: bool, folder: str | None) -> None:
        """`root` is what they run. `folder` is the project's, if their jobs have a copy of it."""
        capture = Capture(whole=True, folder=folder)
        capture.add(ROOT, root)
        startup = _add_program(capture)
        self.variables = libraries.changed_variables()
        with loans.recording(reusable=is_for_many) as self.loans:
            snapshot = capture.finish(share_root=is_for_many)
        self.parts = pickling.pack([*restore.inherited, (snapshot, startup)])
        self._large = capture.large
        keep_large_values(self)

    def close(self) -> None:
        loans.end(self.loans)
        self._large, self.parts = [], ()
        release_large_values(self)


def _add_program(capture: Capture) -> Startup:
    modules = project.modules()
    for module_name, module in modules.items():
        for name, value in project.variables(module):
            if not _is_unseeded_generator(module, name, value):
                capture.add((module_name, name), value)
    for library, name, value in libraries.settings():
        capture.add((settings_owner(library), name), value)
    for module_name in (MAIN, *modules):
        for library, path in analysis.patched_attributes(sys.modules[module_name]):
            with contextlib.suppress(AttributeError):
                value = project.read(sys.modules[library], path)
                capture.add((settings_owner(library), f"{ASSIGNED}{path}"), value)
    paths = {name: str(module.__file__) for name, module in modules.items()}
    if not (source := script.current()):  # In a notebook, each function brings what it uses.
        return Startup([], [], paths)
    _add_script(capture, source)
    statements = _add_changes_to_libraries(capture, source)
    return Startup([*dict.fromkeys(analysis.imports(source))], statements, paths)


def _add_script(capture: Capture, source: Script) -> None:
    """Add what a task could name. Those bring in the globals that they read, and no others."""
    main = sys.modules[MAIN]
    # Functions that this worker has yet to load may read any, as may a module that imports it.
    is_all_needed = restore.depth or any(each is main for each in capture.values.values())
    only_called = analysis.only_called(source.source)
    for name, value in script_globals().items():
        if _is_unseeded_generator(main, name, value):
            capture.program.rebuilt[id(value)] = name
        is_cheap = type(value) in by_value.SCALARS and sys.getsizeof(value) < SHORT
        may_be_task = callable(value) and name not in only_called
        if is_all_needed or is_cheap or may_be_task or type(value) is types.ModuleType:
            capture.add_globals([name])


def _add_changes_to_libraries(capture: Capture, source: Script) -> list[tuple[str, Position]]:
    """Add what the script has registered. Returns its statements that configure."""
    main = vars(sys.modules[MAIN])
    for library, name in analysis.registered(source.source, main):
        if id(main[name]) in capture.program.rebuilt:
            capture.add((settings_owner(library), f"{REGISTERED}{name}"), main[name])
    statements = [*analysis.settings(source, main)]
    for _, position in statements:
        capture.add_globals(needs_of(analysis.compile_only(source, frozenset([position])))[0])
    return statements


def _is_unseeded_generator(module: types.ModuleType, name: str, value: Any) -> bool:
    """Whether a global is a random generator with no seed, of which each worker makes its own."""
    if type(value).__name__ not in _GENERATORS:
        return False
    is_rebuildable = module is not sys.modules[MAIN] or script.defines(name)
    return is_rebuildable and analysis.is_unseeded(project.source_of(module.__name__), name)
