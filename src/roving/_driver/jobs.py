"""All of a driver's jobs on one backend: submitting them, and placing workers in them."""

import math
from collections import defaultdict

from roving import _stdlib
from roving._backends.base import Backend, JobSpec, JobStatus
from roving._driver.children import python_command
from roving._driver.engine import Engine
from roving._driver.invitation import Invitation
from roving._driver.job import Job
from roving._driver.link import Link, Message
from roving._driver.listener import Listener
from roving._driver.node import here
from roving._driver.worker import Worker
from roving._wire import tls

_AFTER_CHILDREN_ARE_JOINED = -10


class Jobs:
    """Made on any thread; its methods run on the I/O thread."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._by_name: dict[str, Job] = {}
        self._by_team: defaultdict[object, list[Job]] = defaultdict(list)
        own, self._job_credentials = tls.issue()
        self._listener = Listener(backend.listen_address(), own, self)
        self._engine = Engine(backend, self._on_status)
        _stdlib.finalize(None, self._engine.stop_all_and_wait, _AFTER_CHILDREN_ARE_JOINED)

    def reserve(self, team: object, size: int) -> None:
        """See that the team's jobs have places for `size` workers in all."""
        places = sum(len(job.workers) + job.free_places for job in self._by_team.get(team, ()))
        if size > places:
            self._submit(team, math.ceil((size - places) / self._backend.settings.workers_per_job))

    def place(self, worker: Worker) -> None:
        roomy = (job for job in self._by_team.get(worker.team, ()) if job.free_places)
        (next(roomy, None) or self._submit(worker.team, 1)[0]).place(worker)

    def send_signal(self, worker: Worker, number: int) -> None:
        for job in self._by_team.get(worker.team, ()):
            if worker.name in job.workers:
                job.send_signal(worker, number)
                return

    def release(self, team: object) -> None:
        for job in list(self._by_team.get(team, ())):
            job.release()

    def on_message(self, link: Link, message: Message) -> None:
        """A new link's hello. An engine may start a job twice, and only the first one counts."""
        job = self._by_name.get(message.get("job", ""))
        if job and not job.link:
            job.connect(link, message)
        else:
            link.abort()

    def on_link_closed(self, link: Link) -> None:
        """It never said which job it was, so there is nothing to undo."""

    def _submit(self, team: object, count: int) -> list[Job]:
        settings = self._backend.settings
        name = here.new_name(f"{here.address.replace('/', '-')}-")
        jobs = [Job(f"{name}-{index}", team, settings, self._on_end) for index in range(count)]
        self._by_name.update((job.name, job) for job in jobs)
        self._by_team[team] += jobs
        invitation = Invitation(
            here.address, name, self._listener.address, self._job_credentials, settings.lost_after
        )
        command = python_command(self._backend.python, [], "roving._driver.supervisor")
        self._engine.submit(JobSpec(name, command, invitation.encode()), [job.name for job in jobs])
        return jobs

    def _on_status(self, name: str, status: JobStatus, log: str) -> None:
        if job := self._by_name.get(name):
            job.on_status(status, log)

    def _on_end(self, job: Job) -> None:
        del self._by_name[job.name]
        self._by_team[job.team].remove(job)
        if not self._by_team[job.team]:
            del self._by_team[job.team]
        self._engine.stop(job.name)
