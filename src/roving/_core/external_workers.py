"""Jobs that no backend started: machines that come with an invitation, and join a pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from roving._core import join_script, loop, reporting, versions
from roving._core.jobs import Job
from roving._core.link import Link, Message
from roving._core.listener import Listener
from roving._core.routing import here
from roving._core.wire import tls
from roving._core.worker_group import WorkerGroup, bundle_for
from roving._core.worker_handle import Worker
from roving.backends._base import EVERY_ADDRESS

if TYPE_CHECKING:
    from roving._core.control import Scalable


class ExternalWorkers:
    """They have a port and credentials of their own, made when the first invitation is."""

    def __init__(self, model: WorkerGroup, find_pool: Callable[[], Scalable | None]) -> None:
        self._find_pool = find_pool
        self._bundle = bundle_for(model.backend)
        own, theirs = tls.issue()
        listener = Listener(EVERY_ADDRESS, own, self, model.backend.settings)
        listener.bundles[self._bundle.digest] = self._bundle
        lost_after = model.backend.settings.lost_after
        self.invitation = join_script.program(theirs, lost_after, self._bundle, listener.addresses)
        reporting.serve()
        versions.serve()

    def on_message(self, link: Link, hello: Message) -> None:
        if not (pool := self._find_pool()):
            link.send("dismissed", reason="The run has no pool to join just now.")
        elif f"j{hello['job']}" in here.edges:
            link.abort()
        else:
            worker_group = _Volunteer(pool._worker_group, self, link, hello)
            pool._welcome(worker_group, worker_group.workers_per_job)

    def on_link_closed(self, link: Link) -> None:
        """It never said who it was, so there is nothing to undo."""


class _Volunteer(WorkerGroup):
    """The workers of one machine, which has brought the only job that they will have."""

    def __init__(
        self, model: WorkerGroup, volunteers: ExternalWorkers, link: Link, hello: Message
    ) -> None:
        self.backend, self.resources = model.backend, model.resources._replace(gpu=None)
        self.bundle, self.workers_per_job = volunteers._bundle, hello["places"]
        self.role, self._jobs, self._share_of_cpus = "", None, None
        self._job = Job(hello["job"], self)
        self._job.connect(link, hello["host"])

    def _place(self, worker: Worker) -> None:
        loop.call(self._job.place, worker)

    def close(self, reason: str = "") -> None:
        if reason and self._job.link:
            loop.call(lambda link=self._job.link: link.send("dismissed", reason=reason))
        loop.call(self._job.release)
