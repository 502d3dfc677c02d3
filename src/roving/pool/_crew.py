"""A pool's workers: starting them, knowing which are idle, and letting them go.

It knows nothing of tasks. All but its waits is under the scheduler's lock.
"""

from __future__ import annotations

import re
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from roving._driver.node import here
from roving._errors import RovingError
from roving._notices import notice, record_event
from roving.pool._mailbox import Mailbox
from roving.pool._member import Member
from roving.pool._waste import watch_for_waste
from roving.pool._worker import PoolWorker, Setup

if TYPE_CHECKING:
    from roving._driver.children import Ending
    from roving._driver.team import Team

SECONDS_TO_OBEY = 2.0
# Beyond one for each worker, since whatever killed one may have killed them all.
_SPARE_FAILED_STARTS = 8


class Crew:
    def __init__(
        self,
        team: Team,
        size: int,
        setup: Setup,
        selector: selectors.BaseSelector,
        mailbox: Mailbox,
        on_end: Callable[[Member], None],
    ) -> None:
        """`on_end` is to rescue a dead worker's tasks, and then `remove` it."""
        self.team, self.size = team, size
        self.members: dict[Member, None] = {}
        self.idle: list[Member] = []
        self.connected = 0
        self.volunteers: dict[Team, int] = {}
        """Machines that have joined by invitation, and their workers, who are beyond `size`."""
        self.shortfall = ""
        """Why the last worker that the engine did not start is missing."""
        self.may_be_short = False
        """Whether `fill` may have something to do."""
        self.failed_starts = 0
        self._setup, self._selector, self._mailbox, self._on_end = setup, selector, mailbox, on_end
        self._has_started = self._has_ended = False
        self._changed = threading.Condition(threading.Lock())

    @property
    def full_size(self) -> int:
        return self.size + sum(self.volunteers.values())

    @property
    def staying(self) -> list[Member]:
        return [member for member in self.members if not (member.leaving or member.volunteer)]

    def fill(self) -> None:
        """Start workers until there are `size`."""
        if not self._has_started:
            watch_for_waste(self)
        self._has_started, self.may_be_short = True, False
        if (missing := self.size - len(self.staying)) > 0:
            self.team.expect(self.size)
            for _ in range(missing):
                self._start(None)
        for team, count in self.volunteers.items():
            for _ in range(count - sum(member.volunteer is team for member in self.members)):
                self._start(team)

    def welcome(self, team: Team, count: int) -> None:
        self.volunteers[team] = count
        self.may_be_short = True

    def resize(self, size: int) -> None:
        """The first to go are those that have not started, and the last the busy."""
        self.size = size
        self.may_be_short |= self._has_started
        for member in sorted(self.staying, key=lambda m: (not m.was_ready, m.batch is None))[size:]:
            self._let_go(member)
            if not member.was_ready:
                member.kill()

    def rest(self, member: Member) -> None:
        """It has nothing to do."""
        if member.batches_run == self._setup.most_batches:
            member.leaving = True  # It is replaced when it has gone, and its memory with it.
        if member.leaving:
            self.disconnect(member)
        elif member.slowness > 1:
            self.idle.insert(0, member)  # the last to be chosen
        else:
            self.idle.append(member)

    def disconnect(self, member: Member) -> None:
        if member in self.idle:
            self.idle.remove(member)
        self.connected -= member.stream is not None
        member.disconnect()

    def drop_share(self, share: tuple[str, ...]) -> None:
        for member in self.members:
            member.dropped_shares.append(share)

    def remove(self, member: Member) -> None:
        """Forget a worker that has ended. Raises if it is plain that no worker can start."""
        del self.members[member]
        self.may_be_short = True
        ending = member.worker.ending
        assert ending
        if ending.exitcode and not member.leaving:
            record_event("error", member.worker.obituary())
        if member.volunteer and (ending.host_lost or not member.was_ready):
            self._part_with(member.volunteer, member.worker.obituary())
        elif not (member.was_ready or member.leaving):
            self._on_failed_start(member, ending)

    def dismiss(self) -> None:
        """Have every worker exit by itself."""
        self.idle.clear()
        for member in self.members:
            member.leaving = True
            self.disconnect(member)
            if member.worker.pid is None:  # Its job may stay in the engine's queue for hours.
                member.kill()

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
        if self._setup.inheritance:
            self._setup.inheritance.close()

    def wait_for(self, count: int) -> bool:
        """Whether `count` workers come up, before one is refused or the pool ends."""
        self.shortfall = ""
        with self._changed:
            self._changed.wait_for(
                lambda: self.connected >= count or self.shortfall or self._has_ended
            )
        return self.connected >= count

    def end_waits(self) -> None:
        self._has_ended = True
        self._announce()

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _start(self, volunteer: Team | None) -> None:
        member, ask = Member(volunteer), self._mailbox.ask
        endpoint = here.serve(lambda stream, origin: ask(self._on_ready, member, stream, origin))

        def on_end() -> None:
            here.withdraw(endpoint)
            member.worker.on_drain = lambda: None  # Or the two would keep each other.
            ask(self._on_end, member)

        process = PoolWorker(endpoint, self._setup)
        try:
            process._start_in(volunteer or self.team, self._setup.inheritance)
        except BaseException:
            here.withdraw(endpoint)
            raise
        member.worker = process._worker
        self.members[member] = None
        member.worker.on_drain = lambda: ask(self._on_drain, member)
        if member.worker.is_draining:
            ask(self._on_drain, member)
        member.worker.when_ended(on_end)

    def _on_ready(self, member: Member, stream: socket.socket, origin: str) -> None:
        member.connect(stream, origin, self._selector)
        self.connected += 1
        self.failed_starts = 0
        self.rest(member)
        self._announce()

    def _on_drain(self, member: Member) -> None:
        """Its successor joins the engine's queue while it finishes what it has."""
        self._let_go(member)
        self.may_be_short = True

    def _let_go(self, member: Member) -> None:
        member.leaving = True
        if member.batch is None:
            self.disconnect(member)

    def _on_failed_start(self, member: Member, ending: Ending) -> None:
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
        self._announce()

    def _part_with(self, team: Team, reason: str) -> None:
        if self.volunteers.pop(team, None):
            notice(f"A machine that had joined has left the pool. {reason}")
            team.close(reason)


def _without_names(cause: str) -> str:
    """So that a refusal that recurs is one notice."""
    return re.sub(r'^was lost: its job \S+( on \S+)?|"roving-[^"]+"', "a job", cause) + "."
