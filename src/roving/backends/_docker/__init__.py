"""Containers on one Docker engine."""

import functools
import os
from collections.abc import Collection
from typing import Self

from roving._bundle import images
from roving._errors import UsageError
from roving.backends import Backend, DriverJobs, Entrypoint, Storage, WorkerJobs
from roving.backends._docker.client import Client
from roving.backends._docker.drivers import DockerDrivers, InContainer
from roving.backends._docker.workers import DockerWorkers, ProxiedWorkers, has_proxy
from roving.backends._options import DockerOptions


class DockerBackend(Backend):
    """Docker. A driver that is itself in a container reaches the engine only through a proxy."""

    Options = DockerOptions
    client_options = ("docker_host",)
    isolated = True

    @functools.cached_property
    def _client(self) -> Client:
        return Client(self.settings.options.docker_host)

    @functools.cached_property
    def workers(self) -> WorkerJobs:
        if has_proxy():
            return ProxiedWorkers(self.settings)
        return DockerWorkers(self.settings, self._client)

    @functools.cached_property
    def drivers(self) -> DriverJobs:
        if has_proxy():
            raise UsageError("A run in a container cannot submit others to Docker.")
        return DockerDrivers(self.settings, self._client)

    @functools.cached_property
    def storage(self) -> Storage:
        return InContainer(self.drivers, self._client)

    def prepare(self, extras: Collection[str], for_project: bool = True) -> Self:
        if has_proxy():  # The proxy has the settings that the submitter prepared.
            return self
        volumes = [v._replace(source=v.local_path) for v in self.settings.volumes]
        for volume in volumes:
            if volume.read_only and not os.path.exists(volume.source):
                raise UsageError(f"Cannot mount {volume.source}: there is no such folder.")
        options = self.settings.options
        if not self.settings.dry_run:
            self._client.connect()  # A missing engine is plainer news than a failed build.
            options = options._replace(docker_host=self._client.host)
        image = self.settings.image or images.provide(
            self.settings,
            extras,
            volumes=self.host_folders(),
            host=options.docker_host,
            bare=not for_project,
        )
        if not self.settings.dry_run:
            self._client.ensure_image(image)
            self._make_host_folders()
        prepared = self.replace(image=image, volume=tuple(map(str, volumes)), options=options)
        prepared._client = self._client
        return prepared

    def _make_host_folders(self) -> None:
        for folder in self.host_folders():
            try:
                os.makedirs(folder, exist_ok=True)  # Docker would make it as root.
            except FileExistsError:
                pass  # A file can be mounted too.
            except OSError as error:
                raise UsageError(f"Cannot make the folder {folder}: {error.strerror}.") from None

    def host_folders(self) -> list[str]:
        return [] if has_proxy() else [volume.local_path for volume in self.settings.volumes]

    def entrypoint_of(self, image: str) -> Entrypoint:
        return images.look_up(image, engine=self.settings.options.docker_host)
