"""A pool's workers: how many there are, and starting more. All under the scheduler's lock."""

from __future__ import annotations

import signal
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._driver.node import here
from roving._errors import RovingError
from roving._wire.frames import Frame, Reader
from roving.pool._backlog import Batch
from roving.pool._worker import PoolWorker

if TYPE_CHECKING:
    from roving._driver.team import Team
    from roving._driver.worker import Worker

SECONDS_TO_OBEY = 2.0
# Beyond one for each worker, since whatever killed one may have killed them all.
_SPARE_FAILED_STARTS = 8


class Member:
    """One worker, as its pool sees it: starting, then idle or busy by turns, then leaving."""

    worker: Worker
    reader: Reader

    def __init__(self) -> None:
        self.stream: socket.socket | None = None
        self.same_host = False
        self.was_ready = False
        self.leaving = False
        self.batch: Batch | None = None
        self.unsent: Frame | None = None
        self.blameless = False
        """If it dies, its tasks are not charged: they never reached it."""
        self.timed_out = False
        self.batches_run = 0
        self.dropped_shares: list[tuple[str, ...]] = []


class Crew:
    def __init__(
        self,
        team: Team,
        size: int,
        initializer: Callable[..., object] | None,
        initargs: Any,
        on_ready: Callable[[Member, socket.socket, str], None],
        on_end: Callable[[Member], None],
    ) -> None:
        self.team, self.size = team, size
        self.members: dict[Member, None] = {}
        self.started = False
        self.failed_starts = 0
        self._setup = initializer, initargs
        self._on_ready, self._on_end = on_ready, on_end

    @property
    def staying(self) -> list[Member]:
        return [member for member in self.members if not member.leaving]

    def fill(self) -> None:
        """Start workers until there are `size`."""
        self.started = True
        if (missing := self.size - len(self.staying)) > 0:
            self.team.expect(self.size)
            for _ in range(missing):
                self._start()

    def remove(self, member: Member) -> None:
        """Forget a worker that has ended. Raises if it is plain that no worker can start."""
        del self.members[member]
        if member.was_ready or member.leaving:
            return
        ending = member.worker.ending
        assert ending
        self.failed_starts += 1
        # Its own code failed, and would again. A signal or a lost host may be bad luck.
        certain = ending.exitcode >= 0 and not ending.host_lost
        if certain or self.failed_starts > self.size + _SPARE_FAILED_STARTS:
            raise RovingError(f"The pool's workers cannot start. {member.worker.obituary()}")

    def stop(self) -> None:
        """End every worker now, and wait until they have."""
        for member in self.members:
            member.worker.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + SECONDS_TO_OBEY
        for member in self.members:
            if not member.worker.wait(deadline - time.monotonic()):
                member.worker.send_signal(signal.SIGKILL)
        for member in self.members:
            member.worker.wait()
        self.members.clear()
        self.team.close()

    def _start(self) -> None:
        member = Member()
        endpoint = here.serve(lambda stream, origin: self._on_ready(member, stream, origin))

        def on_end() -> None:
            here.withdraw(endpoint)
            self._on_end(member)

        process = PoolWorker(self.team, endpoint, *self._setup)
        try:
            process.start()
        except BaseException:
            here.withdraw(endpoint)
            raise
        member.worker = process._popen.worker
        self.members[member] = None
        member.worker.when_ended(on_end)
