"""A new worker's orders: the process that it is to run, and all that makes it like its parent."""

from __future__ import annotations

import socket
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

from roving import _init, _stdlib
from roving._driver import abroad, foreign, loans
from roving._driver.node import Endpoint, here
from roving._driver.stored import Stored
from roving._wire import by_value, pickling, script
from roving._wire.frames import Reader

if TYPE_CHECKING:
    from roving._driver.team import Team

foreign.register()


class Offer:
    """In the parent: orders that wait at `endpoint` for their worker to fetch them."""

    def __init__(self, process: BaseProcess, team: Team) -> None:
        with _stdlib.spawning(foreign.LentDescriptor):
            body, self.loans = loans.pack((process, by_value.inherited_globals()))
        foreign.lend_resource_tracker()
        preparation, main_script = _stdlib.preparation(process.name), script.current()
        settings = _init.arguments
        if team.parcel:
            preparation, main_script = abroad.adapt_start(preparation, main_script, team.parcel)
            settings = {}
        elif not team.backend.is_here:
            preparation = abroad.keep_own_packages(preparation)
        orders = preparation, main_script, settings, by_value.depth + 1, body
        stored = Stored(pickling.pack(orders))  # Only the service holds it, and not for long.

        async def hand_over(stream: socket.socket, origin: str) -> None:
            here.withdraw(self.endpoint)
            await stored.serve(stream, origin)

        self.endpoint = here.serve(hand_over)

    def withdraw(self) -> None:
        here.withdraw(self.endpoint)
        loans.end(self.loans)


def load(offer: Endpoint) -> BaseProcess:
    """In the worker: become like its parent, which includes running the script."""
    with offer.connect() as stream:
        preparation, main_script, settings, depth, body = pickling.unpack(Reader(stream).read())
    _init.arguments.update(settings)
    main_script = abroad.complete_start(preparation, main_script)
    with _stdlib.bootstrapping():
        spawn.prepare(preparation)
        if here.shares_host_with(offer.address):
            foreign.borrow_resource_tracker(offer.address)
        else:
            from roving._driver import versions

            versions.tell(offer.address)
        main_globals = script.install(main_script)
        by_value.start_worker(depth, main_globals)
        process, inherited = pickling.unpack(body)
    main_globals.update(inherited)
    return process  # type: ignore[no-any-return]
