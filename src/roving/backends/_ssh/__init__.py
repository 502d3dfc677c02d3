"""Hosts that the user's own OpenSSH can reach."""

import functools
import os
from collections.abc import Collection
from typing import Self

from roving._errors import UsageError
from roving._messages import inform
from roving._variables import HOST
from roving.backends import Backend, DriverJobs, Settings, Storage, WorkerJobs
from roving.backends._hosts import OnHost, with_plain_volumes
from roving.backends._options import SshOptions
from roving.backends._ssh.drivers import SshDrivers
from roving.backends._ssh.hosts import HostSet
from roving.backends._ssh.workers import SshWorkers


class SshBackend(Backend):
    """Plain hosts, reached by SSH, which need only Python."""

    Options = SshOptions
    cluster_options = ("hosts",)
    client_options = ("ssh_options",)
    isolated = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(with_plain_volumes(settings))
        self._hosts = HostSet(self.settings)

    @functools.cached_property
    def workers(self) -> WorkerJobs:
        return SshWorkers(self.settings, self._hosts)

    @functools.cached_property
    def drivers(self) -> DriverJobs:
        return SshDrivers(self.settings, self._hosts)

    @functools.cached_property
    def storage(self) -> Storage:
        return OnHost(self.drivers)

    def prepare(self, extras: Collection[str], for_project: bool = True) -> Self:
        options = self._hosts.options
        if not (self.settings.dry_run or HOST in os.environ):  # Else it has been checked.
            self._check_environments()
            if self.settings.up:  # A host that was down has no environment, should it come back.
                options = options._replace(hosts=tuple(self._hosts.reachable))
        prepared = self.replace(options=options)
        prepared._hosts = self._hosts
        return prepared

    def _check_environments(self) -> None:
        named, found = self.settings.options.environment, self._hosts.reachable
        bare = {name: host.python for name, host in found.items() if not host.is_ready}
        # A group's controller is given settings that were prepared once already.
        if bare and named and named != self._hosts.usual_environment():
            raise UsageError(f"There is no environment {named} on {', '.join(bare)}.")
        if bare and not self.settings.options.python:
            inform(
                f"On {', '.join(bare)}, {' or '.join(set(bare.values()))} is used as it is. To "
                f"install the project's requirements, run `roving up {self.settings.target}`."
            )

    def can_start_workers_on(self, other: Backend) -> bool:
        """Allow any SSH target, since a host can reach others than those of its own."""
        return other.is_here or isinstance(other, SshBackend)

    def remedy_for_packages(self) -> str:
        return (
            "Name it in requirements.txt or pyproject.toml, and run "
            f"`roving up {self.settings.target}`."
        )
