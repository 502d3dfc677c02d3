"""A Ray cluster that is already running."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Self

from roving._errors import RovingError, UsageError
from roving.backends import (
    EVERY_ADDRESS,
    Backend,
    JobSpec,
    JobStatus,
    Settings,
    Storage,
    WorkerJobs,
)
from roving.backends._hosts import with_plain_volumes
from roving.backends._options import RayOptions
from roving.backends._ray import cluster
from roving.backends._ray.drivers import OnNode, RayDrivers


class RayBackend(Backend):
    """Ray: workers are actors, and drivers are jobs of its Jobs API."""

    Options = RayOptions
    cluster_options = ("address",)
    client_options = "address", "dashboard", "token_file"
    isolated = counts_cpus = splits_gpus = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(with_plain_volumes(settings))

    @functools.cached_property
    def workers(self) -> WorkerJobs:
        return RayWorkers(self.settings)

    @functools.cached_property
    def drivers(self) -> RayDrivers:
        return RayDrivers(self.settings)

    @functools.cached_property
    def storage(self) -> Storage:
        return OnNode(self.drivers)

    def prepare(self, extras: Collection[str], for_project: bool = True) -> Self:
        options = self.settings.options
        if own := options.resources.keys() & {"CPU", "GPU", "memory"}:
            raise UsageError(f"resources cannot have {min(own)}. Set `worker_{min(own).lower()}`.")
        if not self.settings.dry_run:
            cluster.require_ray()
        if not options.pip:
            return self
        runtime_env = {**options.runtime_env, "pip": _requirements(extras)}
        return self.replace(options=options._replace(pip=False, runtime_env=runtime_env))

    def remedy_for_packages(self) -> str:
        return "Name it in requirements.txt or pyproject.toml, and set `pip = true` for Ray."


class RayWorkers(WorkerJobs):
    """Workers in Ray's actors, which hold their resources. Tasks go by Roving's own link."""

    poll_seconds = 0.1, 2.0

    @functools.cached_property
    def _client_process(self) -> cluster.ClientProcess:
        return cluster.connect(self.settings.options, self.settings.options.runtime_env)

    def listen_address(self) -> str:
        assert self._client_process  # A wrong address or token is plainest now.
        return EVERY_ADDRESS

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        options, sizes = self.settings.options, self._client_process.ask("sizes")
        custom = {
            name: cluster.times(each, spec.workers) for name, each in options.resources.items()
        }
        room = cluster.room_for(spec.needs, sizes, options.autoscale, custom)
        avoid = self.hosts_to_avoid() if room.keys() - self.hosts_to_avoid() else ()
        needs = cluster.in_rays_terms(spec.needs) | custom
        request = spec.name, spec.run, spec.program.decode(), needs, count, [*avoid]
        return list(self._client_process.ask("submit", *request))

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        try:
            statuses = self._client_process.ask("status", list(ids))
        except RovingError as error:
            return dict.fromkeys(ids, JobStatus("ended", f"is out of reach. {error}"))
        return {job: JobStatus(*status) for job, status in statuses.items()}

    def logs(self, job_id: str) -> str:
        try:
            return str(self._client_process.ask("logs", job_id))
        except RovingError:
            return ""

    def cancel(self, ids: Collection[str]) -> None:
        self._client_process.ask("cancel", list(ids))


def _requirements(extras: Collection[str]) -> list[str]:
    from roving._bundle import credentials
    from roving._bundle.bundle import project_folder
    from roving._bundle.requirements import Requirements, of_roving

    wanted = Requirements(project_folder())
    lines = wanted.as_list()
    if secret := [credentials.hidden(line) for line in lines if credentials.removed(line) != line]:
        raise UsageError(
            f"Ray shows a job's packages to all of its users, and `{secret[0]}` has a login. Write "
            "${NAME} in its place and set that variable on Ray's nodes, or give them a netrc file."
        )
    return [*lines, *of_roving({*extras, *wanted.extras}, pinned=not wanted.lines)]
