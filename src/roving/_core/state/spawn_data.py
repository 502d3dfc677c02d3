"""Spawn data: the process that a new worker is to run, and all that makes it like its parent.

The parent makes a `SpawnData` and gives the worker its endpoint. The worker passes that to `load`.
"""

from __future__ import annotations

import os
import socket
import sys
from importlib.machinery import ModuleSpec
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, NamedTuple

from roving import _init, _stdlib
from roving._core import in_flight, path_mapping, start_method
from roving._core.large_values import Stored
from roving._core.routing import Endpoint, here
from roving._core.state import (
    imports,
    libraries,
    rebuild,
    reducers,
    resources,
    restore,
)
from roving._core.wire import by_value, pickling
from roving._core.wire.frames import FrameReader, Parts
from roving._variables import BUNDLE

if TYPE_CHECKING:
    from roving._core.state.capture import Inheritance
    from roving._core.worker_group import WorkerGroup

reducers.register()


class _Payload(NamedTuple):
    """The spawn data as it travels."""

    preparation: dict[str, Any]
    script: by_value.MainScript | None
    settings: dict[str, Any]
    start_method: str | None
    depth: int
    folders: tuple[str | None, tuple[str, str] | None]
    """The folder that the worker's job has a copy of, and the parent's own `restore.moved`."""
    variables: dict[str, str | None]
    """Changes to the environment, which a job has not inherited."""
    snapshots: Parts | None
    """The pickled snapshots, or None for the start methods that run the script again."""
    process: Parts | None
    """The pickled process, or None if it is the root of the snapshot."""


def inheritance(root: object, worker_group: WorkerGroup, is_for_many: bool) -> Inheritance:
    """Capture the program's state as it is now, for workers of a group that are to run `root`."""
    # Imported here, since most workers start none of their own.
    from roving._core.state.capture import Inheritance

    return Inheritance(root, is_for_many, worker_group.bundle.root if worker_group.bundle else None)


class SpawnData:
    """The parent's side: spawn data that waits at `endpoint` until its worker fetches it."""

    def __init__(
        self,
        process: BaseProcess,
        worker_group: WorkerGroup,
        inherits: bool,
        shared: Inheritance | None = None,
    ) -> None:
        """Prepare the data for `process`.

        A pool's workers have one `shared` inheritance, and find its root in `inherited_root`.
        """
        self._own = inheritance(process, worker_group, False) if inherits and not shared else None
        body = None
        if self._own:
            self.references = self._own.references
        else:
            with _stdlib.spawning(resources.LentDescriptor):
                body, self.references = in_flight.pack(process)
        resources.lend_resource_tracker()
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
        payload = _Payload(
            preparation,
            main_script,
            settings,
            start_method.get_start_method(allow_none=True),
            restore.depth + 1,
            (worker_group.bundle.root if worker_group.bundle else None, restore.moved),
            state.variables if state and worker_group.is_remote else {},
            state.parts if state else None,
            body,
        )
        stored = Stored(pickling.pack(payload))  # Only the service holds it, and not for long.
        if self._own:
            self._own.parts = ()

        async def hand_over(stream: socket.socket, origin: str) -> None:
            here.withdraw(self.endpoint)
            await stored.serve(stream, origin)

        self.endpoint = here.serve_workers(hand_over)

    def withdraw(self) -> None:
        here.withdraw(self.endpoint)
        if self._own:
            self._own.close()
        else:
            in_flight.end(self.references)


inherited_root: list[Any] = []


def load(endpoint: Endpoint) -> BaseProcess:
    """Fetch the spawn data, make this worker like its parent, and return the process to run."""
    with endpoint.connect() as stream:
        payload: _Payload = pickling.unpack(FrameReader(stream).read())
    _init.arguments.update(payload.settings)
    main_script = path_mapping.complete_start(payload.preparation, payload.script)
    restore.depth, (folder, restore.moved) = payload.depth, payload.folders
    if folder:
        restore.moved = folder, os.path.realpath(os.path.join(os.environ[BUNDLE], "code"))
    with _stdlib.bootstrapping():
        spawn.prepare(payload.preparation)
        if here.shares_host_with(endpoint.address):
            resources.borrow_resource_tracker(endpoint.address)
        else:
            from roving._core import versions

            versions.tell(endpoint.address)
        by_value.install(main_script, run=payload.snapshots is None)
        start_method.set_start_method(payload.start_method, force=True)
        if payload.snapshots is None:
            restore.adopt_script((main_script and main_script.guarded_names) or ())
        else:
            libraries.set_variables(payload.variables)
            _inherit(payload.snapshots, main_script)
        return pickling.unpack(payload.process) if payload.process else inherited_root.pop()  # type: ignore[no-any-return]


def _inherit(packed: Parts, main_script: by_value.MainScript | None) -> None:
    if main_script and main_script.module:  # Relative imports and `spawn` need the spec.
        sys.modules["__main__"].__spec__ = ModuleSpec(main_script.module, None)
    loader = restore.inherit(pickling.unpack(packed), rebuild.RebuildingLoader)
    imports.start([startup for _, startup in restore.inherited])
    inherited_root.append(restore.load_root(loader))
