"""Work that may wait on an engine or a disk, done so that no request waits for long.

A browser opens six connections to a server, and six that hang would freeze the page. So a call
that is slow is answered with a ticket, with which the page asks again.
"""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from roving._dashboard.storage import Missing
from roving._errors import Unreachable

SECONDS_TO_WAIT = 1.5
MOST_IN_A_LANE = 24
_SECONDS_TO_COLLECT = 60


class Ticket(NamedTuple):
    id: str
    lane: str
    outcome: "asyncio.Future[Any]"


class Tickets:
    """Only the event loop calls this. A lane is a target: a dead one can use up only its own."""

    def __init__(self) -> None:
        self._tickets: dict[str, Ticket] = {}
        self._asked: dict[str, float] = {}

    def start(self, lane: str, work: Callable[[], Any]) -> Ticket:
        self._drop_abandoned()
        waiting = sum(t.lane == lane and not t.outcome.done() for t in self._tickets.values())
        if waiting >= MOST_IN_A_LANE:
            raise Unreachable(f"{lane} has not answered the last {waiting} questions.")
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def carry_out() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        # An executor's threads would hold up the exit for as long as an engine hangs.
        threading.Thread(target=carry_out, name="roving-dashboard", daemon=True).start()
        ticket = Ticket(secrets.token_hex(8), lane, asyncio.wrap_future(future))
        self._tickets[ticket.id], self._asked[ticket.id] = ticket, time.monotonic()
        return ticket

    def find(self, ticket_id: str) -> Ticket:
        if ticket_id not in self._tickets:
            raise Missing("The dashboard has lost track of this request. It may have been done.")
        self._asked[ticket_id] = time.monotonic()
        return self._tickets[ticket_id]

    async def is_ready(self, ticket: Ticket) -> bool:
        done, _ = await asyncio.wait([ticket.outcome], timeout=SECONDS_TO_WAIT)
        return bool(done)

    async def collect(self, ticket: Ticket) -> Any:
        await asyncio.wait([ticket.outcome])
        self._drop(ticket)
        return ticket.outcome.result()

    def _drop_abandoned(self) -> None:
        for ticket in list(self._tickets.values()):
            is_old = time.monotonic() - self._asked[ticket.id] > _SECONDS_TO_COLLECT
            if is_old and ticket.outcome.done():
                ticket.outcome.exception()  # Otherwise asyncio would log it.
                self._drop(ticket)

    def _drop(self, ticket: Ticket) -> None:
        self._tickets.pop(ticket.id, None)
        self._asked.pop(ticket.id, None)
