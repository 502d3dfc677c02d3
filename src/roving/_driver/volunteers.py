"""Jobs that no backend started: machines that come with an invitation, and join a pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from roving._backends.base import EVERY_ADDRESS
from roving._driver import invitation, loop, reporting, versions
from roving._driver.job import Job
from roving._driver.link import Link, Message
from roving._driver.listener import Listener
from roving._driver.node import here
from roving._driver.team import Team, parcel_for
from roving._driver.worker import Worker
from roving._wire import tls

if TYPE_CHECKING:
    from roving._driver.control import Scalable


class Volunteers:
    """They have a port and credentials of their own, made when the first invitation is."""

    def __init__(self, model: Team, find_pool: Callable[[], Scalable | None]) -> None:
        self._find_pool = find_pool
        self._parcel = parcel_for(model.backend)
        own, theirs = tls.issue()
        listener = Listener(EVERY_ADDRESS, own, self, model.backend.settings)
        listener.parcels[self._parcel.digest] = self._parcel
        lost_after = model.backend.settings.lost_after
        self.invitation = invitation.program(theirs, lost_after, self._parcel, listener.addresses)
        reporting.serve()
        versions.serve()

    def on_message(self, link: Link, hello: Message) -> None:
        if not (pool := self._find_pool()):
            link.send("dismissed", reason="The run has no pool to join just now.")
        elif f"j{hello['job']}" in here.edges:
            link.abort()
        else:
            team = _Volunteer(pool._team, self, link, hello)
            pool._welcome(team, team.workers_per_job)

    def on_link_closed(self, link: Link) -> None:
        """It never said who it was, so there is nothing to undo."""


class _Volunteer(Team):
    """The workers of one machine, which has brought the only job that they will have."""

    def __init__(self, model: Team, volunteers: Volunteers, link: Link, hello: Message) -> None:
        self.backend, self.resources = model.backend, model.resources._replace(gpu=None)
        self.parcel, self.workers_per_job = volunteers._parcel, hello["places"]
        self.role, self._jobs, self._share_of_cpus = "", None, None
        self._job = Job(hello["job"], self)
        self._job.connect(link, hello["host"])

    def _place(self, worker: Worker) -> None:
        loop.call(self._job.place, worker)

    def close(self, reason: str = "") -> None:
        if reason and self._job.link:
            loop.call(lambda link=self._job.link: link.send("dismissed", reason=reason))
        loop.call(self._job.release)
