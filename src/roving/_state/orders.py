"""A new worker's orders: the process that it is to run, and all that makes it like its parent."""

from __future__ import annotations

import os
import socket
import sys
from importlib.machinery import ModuleSpec
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, NamedTuple

from roving import _init, _stdlib, context
from roving._driver import abroad, loans
from roving._driver.node import Endpoint, here
from roving._driver.stored import Stored
from roving._state import foreign, imports, libraries, restore
from roving._variables import PARCEL
from roving._wire import pickling, script
from roving._wire.frames import Parts, Reader

if TYPE_CHECKING:
    from roving._driver.team import Team
    from roving._state.inheritance import Inheritance

foreign.register()


class _Orders(NamedTuple):
    preparation: dict[str, Any]
    script: script.Script | None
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


def inheritance(root: object, team: Team, is_for_many: bool) -> Inheritance:
    """The program's state as it is now, for workers of `team` that are to run `root`."""
    from roving._state.inheritance import Inheritance  # Most workers start none of their own.

    return Inheritance(root, is_for_many, team.parcel.root if team.parcel else None)


class Offer:
    """In the parent: orders that wait at `endpoint` for their worker to fetch them."""

    def __init__(
        self, process: BaseProcess, team: Team, inherits: bool, shared: Inheritance | None = None
    ) -> None:
        """A pool's workers have one `shared` inheritance, and find its root in `inherited_root`."""
        self._own = inheritance(process, team, False) if inherits and not shared else None
        body = None
        if self._own:
            self.loans = self._own.loans
        else:
            with _stdlib.spawning(foreign.LentDescriptor):
                body, self.loans = loans.pack(process)
        foreign.lend_resource_tracker()
        preparation, main_script = _stdlib.preparation(process.name), script.current()
        settings = _init.arguments
        if team.parcel:
            preparation, main_script = abroad.adapt_start(preparation, main_script, team.parcel)
            settings = {}
        elif not team.backend.is_here:
            preparation = abroad.keep_own_packages(preparation)
        state = self._own or shared
        orders = _Orders(
            preparation,
            main_script,
            settings,
            context.get_start_method(allow_none=True),
            restore.depth + 1,
            (team.parcel.root if team.parcel else None, restore.moved),
            state.variables if state and team.is_remote else {},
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
            loans.end(self.loans)


inherited_root: list[Any] = []


def load(offer: Endpoint) -> BaseProcess:
    """In the worker: become like its parent."""
    with offer.connect() as stream:
        orders: _Orders = pickling.unpack(Reader(stream).read())
    _init.arguments.update(orders.settings)
    main_script = abroad.complete_start(orders.preparation, orders.script)
    restore.depth, (folder, restore.moved) = orders.depth, orders.folders
    if folder:
        restore.moved = folder, os.path.realpath(os.path.join(os.environ[PARCEL], "code"))
    with _stdlib.bootstrapping():
        spawn.prepare(orders.preparation)
        if here.shares_host_with(offer.address):
            foreign.borrow_resource_tracker(offer.address)
        else:
            from roving._driver import versions

            versions.tell(offer.address)
        script.install(main_script, run=orders.snapshots is None)
        context.set_start_method(orders.start_method, force=True)
        if orders.snapshots is None:
            restore.adopt_script((main_script and main_script.guarded_names) or ())
        else:
            libraries.set_variables(orders.variables)
            _inherit(orders.snapshots, main_script)
        return pickling.unpack(orders.process) if orders.process else inherited_root.pop()  # type: ignore[no-any-return]


def _inherit(packed: Parts, main_script: script.Script | None) -> None:
    if main_script and main_script.module:  # For relative imports, and `spawn` in this worker.
        sys.modules["__main__"].__spec__ = ModuleSpec(main_script.module, None)
    source = restore.inherit(pickling.unpack(packed))
    imports.start([startup for _, startup in restore.inherited])
    inherited_root.append(restore.load_root(source))
