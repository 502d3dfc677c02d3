"""All of a driver's jobs on one backend: submitting them, and placing workers in them."""

from __future__ import annotations

import math
import secrets
import weakref
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from roving import _stdlib
from roving._backends.base import Backend, JobSpec, JobStatus
from roving._driver import file_sync, invitation, loop
from roving._driver.engine import Engine
from roving._driver.job import Job
from roving._driver.link import Link, Message
from roving._driver.listener import Listener
from roving._driver.node import here
from roving._driver.worker import Worker
from roving._notices import inform
from roving._wire import tls

if TYPE_CHECKING:
    from roving._driver.team import Team

_AFTER_CHILDREN_ARE_JOINED = -10
_SECONDS_AFTER_REFUSAL = 10.0
_SECONDS_TO_SETTLE = 2.0
_SECONDS_UNEXPLAINED = 30.0
_FORWARDED_PORTS = range(20_000, 30_000)


class Jobs:
    """Made on any thread; its methods run on the I/O thread."""

    def __init__(self, backend: Backend) -> None:
        self._settings = backend.settings
        self._by_name: dict[str, Job] = {}
        self._by_team: defaultdict[Team, list[Job]] = defaultdict(list)
        self._refused: weakref.WeakSet[Team] = weakref.WeakSet()
        self._explained: weakref.WeakKeyDictionary[Team, str] = weakref.WeakKeyDictionary()
        own, self._job_credentials = tls.issue()
        self._listener = Listener(backend.listen_address(), own, self, backend.settings)
        self._first_port = 0 if self._listener.addresses else secrets.choice(_FORWARDED_PORTS)
        if backend.isolated:
            file_sync.start()
        self._engine = Engine(backend, self._on_status)
        _stdlib.finalize(None, self._engine.stop_all_and_wait, _AFTER_CHILDREN_ARE_JOINED)

    def reserve(self, team: Team, size: int) -> None:
        """See that the team's jobs have places for `size` workers in all."""
        places = sum(len(job.workers) + job.free_places for job in self._by_team.get(team, ()))
        if size > places:
            self._submit(team, math.ceil((size - places) / team.workers_per_job))

    def place(self, worker: Worker) -> None:
        roomy = (job for job in self._by_team.get(worker.team, ()) if job.free_places)
        (next(roomy, None) or self._submit(worker.team, 1)[0]).place(worker)

    def release(self, team: Team) -> None:
        for job in list(self._by_team.get(team, ())):
            job.release()

    def on_message(self, link: Link, message: Message) -> None:
        """A new link's hello. An engine may start a job twice, and only the first one counts."""
        job = self._by_name.get(message.get("job", ""))
        if job and not job.link:
            job.connect(link, message["host"])
            if job.team in self._explained:
                self._explain_soon(job.team)
        else:
            link.abort()

    def on_link_closed(self, link: Link) -> None:
        """It never said which job it was, so there is nothing to undo."""

    def _submit(self, team: Team, count: int) -> list[Job]:
        name = here.new_name(f"{here.address.replace('/', '-')}-")
        jobs = [Job(f"{name}-{n}", team, self._on_end, self._engine) for n in range(count)]
        self._by_name.update((job.name, job) for job in jobs)
        self._by_team[team] += jobs
        if team.parcel:
            self._listener.parcels[team.parcel.digest] = team.parcel
        program = invitation.program(
            self._job_credentials,
            self._settings.lost_after,
            team.parcel,
            self._listener.addresses,
            name,
            self._first_port,
            bool(team.role),
        )
        places = team.workers_per_job
        spec = JobSpec(name, program, team.resources.times(places), places, team.role)
        if team in self._refused:  # A pool replaces its workers at once, and would hammer away.
            loop.get().call_later(_SECONDS_AFTER_REFUSAL, self._hand_over, spec, jobs)
        else:
            self._hand_over(spec, jobs)
        loop.get().call_later(_SECONDS_UNEXPLAINED, self._explain, team, "still starting")
        return jobs

    def _hand_over(self, spec: JobSpec, jobs: list[Job]) -> None:
        if any(job.name in self._by_name for job in jobs):
            self._engine.submit(spec, [job.name for job in jobs])
            for job in jobs:
                if job.name not in self._by_name:
                    self._engine.stop(job.name)

    def _on_status(self, name: str, status: JobStatus, log: str) -> None:
        if not (job := self._by_name.get(name)):
            return
        if status.hopeless and job.workers and not job.link:
            self._refused.add(job.team)
        if status.state == "pending" and status.reason:
            self._explain_soon(job.team)
        if status.state == "running" and self._first_port and job.status.state != "running":
            port = self._first_port + int(name.rpartition("-")[2])
            self._engine.call(name, port, self._listener.adopt, lambda: job.is_awaited)
        job.on_status(status, log)

    def _explain_soon(self, team: Team) -> None:
        loop.get().call_later(_SECONDS_TO_SETTLE, self._explain, team)

    def _explain(self, team: Team, otherwise: str = "") -> None:
        waiting = [job for job in self._by_team.get(team, ()) if not job.link and job.workers]
        reasons = Counter(filter(None, (job.status.reason for job in waiting)))
        if not waiting or not (reasons or otherwise):
            return
        total = sum(len(job.workers) for job in self._by_team[team])
        pending = sum(len(job.workers) for job in waiting)
        reason = reasons.most_common(1)[0][0] if reasons else otherwise
        kind = f"replicas of {team.role}" if team.role else "workers"
        text = f"{total - pending} of {total} {kind} running, {pending} pending: {reason}"
        if self._explained.get(team) != text:
            self._explained[team] = text
            inform(text)

    def _on_end(self, job: Job) -> None:
        del self._by_name[job.name]
        self._by_team[job.team].remove(job)
        if not self._by_team[job.team]:
            del self._by_team[job.team]
        self._engine.stop(job.name)
