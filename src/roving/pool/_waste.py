"""Noticing a pool that holds machines and gives them nothing to do."""

from __future__ import annotations

import os
import time
import weakref
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from roving._driver import loop
from roving._notices import notice
from roving._variables import RUN_ID

if TYPE_CHECKING:
    from roving._driver.worker import Worker
    from roving.pool._crew import Crew

_LOOKS = 4
_LEAST_BUSY_SHARE = 0.05


def watch_for_waste(crew: Crew) -> None:
    """A script's or a notebook's own local pool costs nothing, and is left alone."""
    backend = crew.team.backend
    is_asked_for = "warn_after" in backend.settings.changed() or RUN_ID in os.environ
    if backend.settings.warn_after and (is_asked_for or not backend.is_here):
        loop.call(_Watch(crew, backend.settings.warn_after).look)


class _Look(NamedTuple):
    time: float
    seconds_busy: dict[str, float]
    tasks_done: int


class _Watch:
    """Runs on the I/O thread, until it has warned or the pool has gone."""

    def __init__(self, crew: Crew, span: float) -> None:
        self._crew, self._span = weakref.ref(crew), span
        self._looks: deque[_Look] = deque(maxlen=_LOOKS + 1)

    def look(self) -> None:
        if not (crew := self._crew()):
            return
        workers: list[Worker] = [m.worker for m in list(crew.members) if m.was_ready]
        now = time.perf_counter()
        busy = {worker.name: worker.seconds_busy(now) for worker in workers}
        self._looks.append(_Look(now, busy, sum(worker.tasks_done for worker in workers)))
        is_due = len(self._looks) > _LOOKS
        if is_due and (warning := warning_between(self._looks[0], self._looks[-1], self._span)):
            notice(f"{warning} To hear no more of this, set `warn_after` to 0.")
        else:
            loop.get().call_later(self._span / _LOOKS, self.look)


def warning_between(first: _Look, last: _Look, span: float) -> str:
    (then, before, done_before), (now, after, done) = first, last
    lasting = before.keys() & after.keys()
    if 2 * len(lasting) <= len(after):  # Workers that come and go are doing something.
        return ""
    share = sum(after[name] - before[name] for name in lasting) / (now - then) / len(lasting)
    unused = sum(after[name] == before[name] for name in lasting)
    if done - done_before <= len(lasting) - unused:  # This may be the end of a long `map`.
        unused = sum(not after[name] for name in lasting)
    if share < _LEAST_BUSY_SHARE:
        if before.keys() != after.keys():  # One that came or went may have had all the work.
            return ""
        return (
            f"A pool of {len(after)} is not being used: its workers have been idle for "
            f"{1 - share:.0%} of the last {span:g} s. Give it the program's work with "
            "`map` or `imap_unordered`, or close it until there is some."
        )
    if 2 * unused >= len(after):
        return (
            f"{unused} of a pool's {len(after)} workers have had no task in {span:g} s. "
            "Give it more tasks at a time (`map` or `apply_async`, where `apply` waits for "
            "each), or make it smaller."
        )
    return ""
