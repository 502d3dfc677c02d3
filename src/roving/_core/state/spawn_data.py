"""A new worker's orders: the process that it is to run, and all that makes it like its parent.

What a pool's workers or a process inherit: which variables and settings are captured.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import types
from importlib.machinery import ModuleSpec
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, NamedTuple

from roving import _init, _stdlib, context
from roving._core import in_flight, path_mapping
from roving._core.large_values import Stored
from roving._core.routing import Endpoint, here
from roving._core.state import analysis, imports, libraries, project, reducers, restore
from roving._core.state.analysis import Position
from roving._core.state.capture import SHORT, Capture, keep_large_values, release_large_values
from roving._core.state.pickler import needs_of, script_globals
from roving._core.state.snapshot import ASSIGNED, MAIN, REGISTERED, ROOT, Startup, settings_owner
from roving._core.wire import by_value, pickling
from roving._core.wire.by_value import Script
from roving._core.wire.frames import Parts, Reader
from roving._variables import BUNDLE

if TYPE_CHECKING:
    from roving._core.worker_group import WorkerGroup

reducers.register()


class _Orders(NamedTuple):
    preparation: dict[str, Any]
    script: by_value.Script | None
    settings: dict[str, Any]
    start_method: str | None
    depth: int
    folders: tuple[str | None, tuple[str, str] | None]
    """The folder that the worker's job has a copy of; and the parent's own `restore.moved`."""
    variables: dict[str, str | None]
    """Changes to the environment, which a job has not inherited."""
    snapshots: Parts | None
    """None for the start methods that run the script again."""
    process: Parts | None
    """None if it is the root of the snapshot."""


def inheritance(root: object, worker_group: WorkerGroup, is_for_many: bool) -> Inheritance:
    """The program's state as it is now, for workers of `team` that are to run `root`."""
    # Most workers start none of their own.

    return Inheritance(root, is_for_many, worker_group.bundle.root if worker_group.bundle else None)


class SpawnData:
    """In the parent: orders that wait at `endpoint` for their worker to fetch them."""

    def __init__(
        self,
        process: BaseProcess,
        worker_group: WorkerGroup,
        inherits: bool,
        shared: Inheritance | None = None,
    ) -> None:
        """A pool's workers have one `shared` inheritance, and find its root in `inherited_root`."""
        self._own = inheritance(process, worker_group, False) if inherits and not shared else None
        body = None
        if self._own:
            self.loans = self._own.loans
        else:
            with _stdlib.spawning(reducers.LentDescriptor):
                body, self.loans = in_flight.pack(process)
        reducers.lend_resource_tracker()
        preparation, main_script = _stdlib.preparation(process.name), by_value.current()
        settings = _init.arguments
        if worker_group.bundle:
            preparation, main_script = path_mapping.adapt_start(
                preparation, main_script, worker_group.bundle
            )
            settings = {}
        elif not worker_group.backend.is_here:
            preparation = path_mapping.keep_own_packages(preparation)
        state = self._own or shared
        orders = _Orders(
            preparation,
            main_script,
            settings,
            context.get_start_method(allow_none=True),
            restore.depth + 1,
            (worker_group.bundle.root if worker_group.bundle else None, restore.moved),
            state.variables if state and worker_group.is_remote else {},
            state.parts if state else None,
            body,
        )
        stored = Stored(pickling.pack(orders))  # Only the service holds it, and not for long.
        if self._own:
            self._own.parts = ()

        async def hand_over(stream: socket.socket, origin: str) -> None:
            here.withdraw(self.endpoint)
            await stored.serve(stream, origin)

        self.endpoint = here.serve(hand_over)

    def withdraw(self) -> None:
        here.withdraw(self.endpoint)
        if self._own:
            self._own.close()
        else:
            in_flight.end(self.loans)


inherited_root: list[Any] = []


def load(offer: Endpoint) -> BaseProcess:
    """In the worker: become like its parent."""
    with offer.connect() as stream:
        orders: _Orders = pickling.unpack(Reader(stream).read())
    _init.arguments.update(orders.settings)
    main_script = path_mapping.complete_start(orders.preparation, orders.script)
    restore.depth, (folder, restore.moved) = orders.depth, orders.folders
    if folder:
        restore.moved = folder, os.path.realpath(os.path.join(os.environ[BUNDLE], "code"))
    with _stdlib.bootstrapping():
        spawn.prepare(orders.preparation)
        if here.shares_host_with(offer.address):
            reducers.borrow_resource_tracker(offer.address)
        else:
            from roving._core import versions

            versions.tell(offer.address)
        by_value.install(main_script, run=orders.snapshots is None)
        context.set_start_method(orders.start_method, force=True)
        if orders.snapshots is None:
            restore.adopt_script((main_script and main_script.guarded_names) or ())
        else:
            libraries.set_variables(orders.variables)
            _inherit(orders.snapshots, main_script)
        return pickling.unpack(orders.process) if orders.process else inherited_root.pop()  # type: ignore[no-any-return]


def _inherit(packed: Parts, main_script: by_value.Script | None) -> None:
    if main_script and main_script.module:  # For relative imports, and `spawn` in this worker.
        sys.modules["__main__"].__spec__ = ModuleSpec(main_script.module, None)
    source = restore.inherit(pickling.unpack(packed))
    imports.start([startup for _, startup in restore.inherited])
    inherited_root.append(restore.load_root(source))


_GENERATORS = "Random", "RandomState", "Generator"


class Inheritance:
    """The program's state as workers will find it. Keep this for as long as they may need it."""

    def __init__(self, root: object, is_for_many: bool, folder: str | None) -> None:
        """`root` is what they run. `folder` is the project's, if their jobs have a copy of it."""
        capture = Capture(whole=True, folder=folder)
        capture.add(ROOT, root)
        startup = _add_program(capture)
        self.variables = libraries.changed_variables()
        with in_flight.recording(reusable=is_for_many) as self.loans:
            snapshot = capture.finish(share_root=is_for_many)
        self.parts = pickling.pack([*restore.inherited, (snapshot, startup)])
        self._large = capture.large
        keep_large_values(self)

    def close(self) -> None:
        in_flight.end(self.loans)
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
    if not (source := by_value.current()):  # In a notebook, each function brings what it uses.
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
    is_rebuildable = module is not sys.modules[MAIN] or by_value.defines(name)
    return is_rebuildable and analysis.is_unseeded(project.source_of(module.__name__), name)
