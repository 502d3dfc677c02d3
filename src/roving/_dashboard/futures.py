"""Run calls that may wait on a cluster or a disk in the background, so that no request hangs.

A browser opens six connections to a server, and six that hang would freeze the page. So a slow call
is answered with an id, with which the page asks again.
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
MOST_CALLS_PER_TARGET = 24
_SECONDS_TO_COLLECT = 60


class BackgroundCall(NamedTuple):
    """A call in a thread of its own, and the target that it may be waiting for."""

    id: str
    target: str
    outcome: "asyncio.Future[Any]"


class BackgroundCalls:
    """The calls whose results have not been collected. Only the event loop uses this.

    Each target has its own limit on calls, so a dead one cannot hold up the others.
    """

    def __init__(self) -> None:
        self._calls: dict[str, BackgroundCall] = {}
        self._asked: dict[str, float] = {}

    def start(self, target: str, work: Callable[[], Any]) -> BackgroundCall:
        self._drop_abandoned()
        waiting = sum(c.target == target and not c.outcome.done() for c in self._calls.values())
        if waiting >= MOST_CALLS_PER_TARGET:
            raise Unreachable(f"{target} has not answered the last {waiting} questions.")
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def carry_out() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        # An executor's threads would hold up the exit for as long as a cluster hangs.
        threading.Thread(target=carry_out, name="roving-dashboard", daemon=True).start()
        call = BackgroundCall(secrets.token_hex(8), target, asyncio.wrap_future(future))
        self._calls[call.id], self._asked[call.id] = call, time.monotonic()
        return call

    def find(self, call_id: str) -> BackgroundCall:
        if call_id not in self._calls:
            raise Missing("The dashboard has lost track of this request. It may have been done.")
        self._asked[call_id] = time.monotonic()
        return self._calls[call_id]

    async def is_ready(self, call: BackgroundCall) -> bool:
        done, _ = await asyncio.wait([call.outcome], timeout=SECONDS_TO_WAIT)
        return bool(done)

    async def collect(self, call: BackgroundCall) -> Any:
        await asyncio.wait([call.outcome])
        self._drop(call)
        return call.outcome.result()

    def _drop_abandoned(self) -> None:
        for call in list(self._calls.values()):
            is_old = time.monotonic() - self._asked[call.id] > _SECONDS_TO_COLLECT
            if is_old and call.outcome.done():
                call.outcome.exception()  # Otherwise asyncio would log it.
                self._drop(call)

    def _drop(self, call: BackgroundCall) -> None:
        self._calls.pop(call.id, None)
        self._asked.pop(call.id, None)
