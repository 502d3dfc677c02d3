"""A pool's workers: how many there are, and starting more. All under the scheduler's lock."""

from __future__ import annotations

import re
import signal
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._driver.node import here
from roving._errors import RovingError, notice, record_event
from roving.pool._member import Member
from roving.pool._waste import watch_for_waste
from roving.pool._worker import PoolWorker

if TYPE_CHECKING:
    from roving._driver.team import Team

SECONDS_TO_OBEY = 2.0
# Beyond one for each worker, since whatever killed one may have killed them all.
_SPARE_FAILED_STARTS = 8


class Crew:
    def __init__(
        self,
        team: Team,
        size: int,
        setup: tuple[Any, ...],
        on_ready: Callable[[Member, socket.socket, str], None],
        on_drain: Callable[[Member], None],
        on_end: Callable[[Member], None],
    ) -> None:
        self.team, self.size = team, size
        self.members: dict[Member, None] = {}
        self.volunteers: dict[Team, int] = {}
        """Machines that have joined by invitation, and their workers, who are beyond `size`."""
        self.shortfall = ""
        """Why the last worker that the engine did not start is missing."""
        self.started = False
        self.failed_starts = 0
        self._setup = setup
        self._on_ready, self._on_drain, self._on_end = on_ready, on_drain, on_end

    @property
    def full_size(self) -> int:
        return self.size + sum(self.volunteers.values())

    @property
    def staying(self) -> list[Member]:
        return [member for member in self.members if not (member.leaving or member.volunteer)]

    def fill(self) -> None:
        """Start workers until there are `size`."""
        if not self.started:
            watch_for_waste(self)
        self.started = True
        if (missing := self.size - len(self.staying)) > 0:
            self.team.expect(self.size)
            for _ in range(missing):
                self._start(None)
        for team, count in self.volunteers.items():
            for _ in range(count - sum(member.volunteer is team for member in self.members)):
                self._start(team)

    def resize(self, size: int) -> list[Member]:
        """Returns the workers to let go: first those that have not started, last the busy."""
        self.size = size
        surplus = sorted(self.staying, key=lambda m: (not m.was_ready, m.batch is None))[size:]
        for member in surplus:
            member.leaving = True
        return surplus

    def remove(self, member: Member) -> None:
        """Forget a worker that has ended. Raises if it is plain that no worker can start."""
        del self.members[member]
        ending = member.worker.ending
        assert ending
        if ending.exitcode and not member.leaving:
            record_event("error", member.worker.obituary())
        if member.volunteer and (ending.host_lost or not member.was_ready):
            return self._dismiss(member.volunteer, member.worker.obituary())
        if member.was_ready or member.leaving:
            return None
        if ending.never_scheduled:  # A full cluster: go on with the workers that there are.
            hopeless = not any(other.was_ready for other in self.members)
            self.shortfall = member.worker.obituary()
            if not hopeless:
                notice(f"The pool goes on with fewer workers: {_without_names(ending.cause)}")
        elif ending.exitcode >= 0 and not ending.host_lost:  # Its own code failed, and would again.
            hopeless = True
        else:  # A signal or a lost host may be bad luck.
            self.failed_starts += 1
            hopeless = self.failed_starts > self.size + _SPARE_FAILED_STARTS
        if hopeless:
            raise RovingError(f"The pool's workers cannot start. {member.worker.obituary()}")
        return None

    def _dismiss(self, team: Team, reason: str) -> None:
        if self.volunteers.pop(team, None):
            notice(f"A machine that had joined has left the pool. {reason}")
            team.close(reason)

    def stop(self) -> None:
        """End every worker now, and wait until they have."""
        for member in self.members:
            member.worker.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + SECONDS_TO_OBEY
        for member in self.members:
            if not member.worker.wait(deadline - time.monotonic()):
                member.kill()
        for member in self.members:
            member.worker.wait()
        self.members.clear()
        for team in (self.team, *self.volunteers):
            team.close()

    def _start(self, volunteer: Team | None) -> None:
        member = Member(volunteer)
        endpoint = here.serve(lambda stream, origin: self._on_ready(member, stream, origin))

        def on_end() -> None:
            here.withdraw(endpoint)
            member.worker.on_drain = lambda: None  # Or the two would keep each other.
            self._on_end(member)

        process = PoolWorker(volunteer or self.team, endpoint, *self._setup)
        try:
            process.start()
        except BaseException:
            here.withdraw(endpoint)
            raise
        member.worker = process._worker
        self.members[member] = None
        member.worker.on_drain = lambda: self._on_drain(member)
        if member.worker.is_draining:
            self._on_drain(member)
        member.worker.when_ended(on_end)


def _without_names(cause: str) -> str:
    """So that a refusal that recurs is one notice."""
    return re.sub(r'^was lost: its job \S+( on \S+)?|"roving-[^"]+"', "a job", cause) + "."
