"""`Process`, which runs a function in a worker on the backend in force."""

from __future__ import annotations

import signal
import socket
from multiprocessing.process import BaseProcess, active_children, current_process, parent_process
from typing import TYPE_CHECKING

from roving import _init, _resources, _stdlib
from roving._driver import foreign, loans, loop
from roving._driver.node import here
from roving._driver.shares import Stored
from roving._wire import by_value, pickling, script, sockets

if TYPE_CHECKING:
    from roving._driver.team import Team
    from roving._driver.worker import Worker

__all__ = ["BaseProcess", "Process", "active_children", "current_process", "parent_process"]

_TRACKER = "resource tracker"
_SECONDS_TO_OBEY_AT_EXIT = 5.0

foreign.register()


class Process(_stdlib.Process):
    """`multiprocessing.Process`, but `start` never waits, and a daemon may have children.

    Until a remote job runs, the process is alive and its `pid` is None.
    """

    @staticmethod
    def _Popen(process: BaseProcess) -> _Started:
        """The standard library calls this too, once its start method is set to `roving`."""
        from roving._driver.team import Team

        team = Team(_resources.of(_stdlib.target_of(process)) or _resources.Resources())
        try:
            return _Started(process, team)
        finally:
            team.close()

    @property
    def _worker(self) -> Worker:
        return self._popen.worker  # type: ignore[no-any-return]


def _lend_resource_tracker(stream: socket.socket, origin: str) -> None:
    with stream:
        sockets.send_with(stream, b"+", [_stdlib.resource_tracker_fd()])


class _Started:
    """What `BaseProcess` asks of a started process."""

    def __init__(self, process: BaseProcess, team: Team, is_replaced: bool = False) -> None:
        """If it `is_replaced` when it dies, that is no reason to stop waiting for what it holds."""
        self._sentinel: socket.socket | None = None
        with _stdlib.spawning(foreign.LentDescriptor):
            body, lent = loans.pack((process, by_value.inherited_globals()))
        here.serve(_lend_resource_tracker, _TRACKER)
        start, settings = (_stdlib.preparation(process.name), script.current()), _init.arguments
        if team.parcel:
            from roving._driver import abroad

            start, settings = abroad.adapt_start(*start, team.parcel), {}
        elif not team.backend.is_here:
            from roving._driver import abroad

            start = abroad.keep_own_packages(start[0]), start[1]
        orders = Stored(pickling.pack((*start, settings, by_value.depth + 1, body)))

        async def hand_over(stream: socket.socket, origin: str) -> None:
            here.withdraw(endpoint)
            await orders.serve(stream, origin)

        def clean_up() -> None:
            here.withdraw(endpoint)
            loans.end(lent)

        endpoint = here.serve(hand_over)
        try:
            self.worker = team.start(process.name, "roving._bootstrap", list(endpoint))
        except BaseException:
            clean_up()
            raise
        for loan in () if is_replaced else lent:
            loan.borrower = self.worker
        self.worker.when_ended(clean_up)

    @property
    def pid(self) -> int | None:
        return self.worker.pid

    @property
    def sentinel(self) -> int:
        if self._sentinel is None:
            self._sentinel, other_end = socket.socketpair()
            self.worker.when_ended(loop.private(other_end).close)
        return self._sentinel.fileno()

    def poll(self) -> int | None:
        ending = self.worker.ending
        return None if ending is None else ending.exitcode

    def wait(self, timeout: float | None = None) -> int | None:
        self.worker.wait(timeout)
        return self.poll()

    def terminate(self) -> None:
        self.worker.send_signal(signal.SIGTERM)
        if _stdlib.is_exiting():  # The standard library would wait for it for ever.
            loop.call(loop.get().call_later, _SECONDS_TO_OBEY_AT_EXIT, self.kill)

    def kill(self) -> None:
        self.worker.send_signal(signal.SIGKILL)

    def close(self) -> None:
        if self._sentinel:
            self._sentinel.close()

    __del__ = close
