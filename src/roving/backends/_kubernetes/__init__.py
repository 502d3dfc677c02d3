"""Pods of plain Jobs, in one namespace."""

import contextlib
import functools
import os
import platform
from collections.abc import Collection
from typing import Self

from roving._bundle import environment, images, recipe
from roving._errors import UsageError
from roving._messages import inform
from roving.backends import Backend, EngineError, Entrypoint, Settings, Storage, WorkerJobs
from roving.backends import _containers as containers
from roving.backends._kubernetes import manifests
from roving.backends._kubernetes.cluster import Cluster
from roving.backends._kubernetes.drivers import KubernetesDrivers
from roving.backends._kubernetes.workers import KubernetesWorkers
from roving.backends._options import KubernetesOptions

_MOST_BYTES_TO_INSTALL = 12 << 20


class KubernetesBackend(Backend):
    """Kubernetes. Pods run a given image, one that is built, or a base image that installs."""

    Options = KubernetesOptions
    cluster_options = "context", "namespace"
    client_options = ("context",)
    isolated = True

    @functools.cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self.settings)

    @functools.cached_property
    def workers(self) -> WorkerJobs:
        return KubernetesWorkers(self._cluster)

    @functools.cached_property
    def drivers(self) -> KubernetesDrivers:
        return KubernetesDrivers(self._cluster)

    @functools.cached_property
    def storage(self) -> Storage:
        return self.drivers.claims

    def entrypoint_of(self, image: str) -> Entrypoint:
        return images.look_up(image, platform=self.settings.options.platform)

    def prepare(self, extras: Collection[str], for_project: bool = True) -> Self:
        settings, cluster = self.settings, self._cluster
        options = settings.options
        options = options._replace(pod_template=manifests.read(options.pod_template))
        for volume in settings.volumes:
            cluster.check_claim(volume)
        if not settings.dry_run:
            options = options._replace(context=cluster.api.context, namespace=cluster.api.namespace)
        image = settings.image or self._image(extras, for_project)
        base_image = settings.base_image if image else recipe.base_image(settings)
        prepared = self.replace(image=image, base_image=base_image, options=options)
        packages = {} if image else self._packages(prepared.settings, extras)
        prepared._cluster = Cluster(prepared.settings, packages)
        if not settings.dry_run:
            prepared._cluster.api = cluster.api
        return prepared

    def _image(self, extras: Collection[str], for_project: bool) -> str:
        """Find or build the pods' image. It is "" if they are to install their packages."""
        if not self.settings.dry_run and self._cluster.own_pod and "spec" in self._cluster.own_pod:
            return str(self._cluster.own_pod["spec"]["containers"][0]["image"])
        if not self.settings.registry:
            advice = "Set `registry` to one that the cluster can pull from, and Roving builds it"
            if not for_project:
                raise UsageError(f"Pods need an image. {advice}.")
            if os.path.isfile("Dockerfile") and manifests.POD_PACKAGES not in os.environ:
                raise UsageError(
                    f"Pods need the Dockerfile's image. {advice}; or name one with --image or "
                    "ROVING_IMAGE."
                )
            return ""
        return images.provide(
            self.settings,
            {*extras, "kubernetes"},
            push=True,
            platform=self._platform(),
            bare=not for_project,
        )

    def _packages(self, settings: Settings, extras: Collection[str]) -> dict[str, bytes]:
        """Pack what each pod installs as it starts. A driver's pod has been sent it already."""
        if manifests.POD_PACKAGES in os.environ:
            return {}
        wanted = environment.for_project(os.getcwd(), settings, {*extras, "kubernetes"})
        if len(archive := wanted.archive()) > _MOST_BYTES_TO_INSTALL:
            raise UsageError(
                f"The wheels and folders that {wanted.origin} names are {len(archive) >> 20} MB, "
                f"and pods can be sent {_MOST_BYTES_TO_INSTALL >> 20} MB. Set `registry`, and "
                "Roving builds an image of them."
            )
        what = f"what {wanted.origin} asks for" if wanted.origin else "Roving's dependencies"
        inform(
            f"Each pod starts from {settings.base_image}, and installs {what}. To build an "
            "image once instead, set `registry`."
        )
        return containers.packages(archive, wanted.logins.as_netrc(), wanted.indexes)

    def _platform(self) -> str:
        """Choose the platform to build for. A laptop is often ARM where its cluster is not."""
        if self.settings.options.platform or platform.machine() == "x86_64":
            return str(self.settings.options.platform)
        with contextlib.suppress(EngineError, IndexError):
            node = self._cluster.api.items("nodes", limit=1)[0]
            return f"linux/{node['status']['nodeInfo']['architecture']}"
        return "linux/amd64"
