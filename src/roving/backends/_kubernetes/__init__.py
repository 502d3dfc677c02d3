"""Pods of plain Jobs, in one namespace."""

import functools
import os
import platform
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Self

from roving._bundle import environment, images, recipe
from roving._bundle.bundle import project_folder
from roving._errors import UsageError
from roving._messages import inform, notice
from roving.backends import Backend, Entrypoint, Settings, Storage, WorkerJobs
from roving.backends import _containers as containers
from roving.backends._kubernetes import kueue, limits, manifests, pod_template
from roving.backends._kubernetes.cluster import Cluster
from roving.backends._kubernetes.drivers import KubernetesDrivers
from roving.backends._kubernetes.workers import KubernetesWorkers
from roving.backends._options import KubernetesOptions

_MOST_BYTES_TO_INSTALL = 12 << 20
_USUAL_PLATFORM = "linux/amd64"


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
        options = options._replace(pod_template=pod_template.read(options.pod_template))
        for volume in settings.volumes:
            cluster.check_claim(volume)
        for secret in options.secret_from:
            cluster.check_secret(secret)
        if not settings.dry_run:
            options = options._replace(context=cluster.api.context, namespace=cluster.api.namespace)
        if not cluster.is_checked:
            options = options._replace(queue=self._check_queue(settings._replace(options=options)))
            if advice := limits.advice(cluster.rules.bounds, options.cpu_limit):
                notice(advice)
        image = settings.image or self._image_of_own_pod()
        if not image and settings.registry:
            options = options._replace(platform=options.platform or self._platform_of_nodes())
            image = self._build(extras, for_project, options.platform)
        elif not image:
            self._refuse_without_registry(for_project)
        base_image = settings.base_image if image else recipe.base_image(settings)
        prepared = self.replace(image=image, base_image=base_image, options=options)
        packages = {} if image else self._packages(prepared.settings, extras)
        prepared._cluster = Cluster(prepared.settings, packages)
        if not settings.dry_run:
            prepared._cluster.api, prepared._cluster.rules = cluster.api, cluster.rules
        return prepared

    def _check_queue(self, settings: Settings) -> str:
        """Refuse to queue jobs where none would start, and return the setting `queue`."""
        cluster = self._cluster
        if named := kueue.queue_of(settings):
            kueue.check(cluster.api, named)
            return str(settings.options.queue)
        if cluster.queue_policy.holds and not cluster.queue_policy.default_queue:
            kueue.check(cluster.api, "")
        return cluster.queue_policy.default_queue

    def _image_of_own_pod(self) -> str:
        pod = None if self.settings.dry_run else self._cluster.own_pod
        return str(pod["spec"]["containers"][0]["image"]) if pod and "spec" in pod else ""

    def _refuse_without_registry(self, for_project: bool) -> None:
        """Refuse pods that could not simply install their packages."""
        advice = "Set `registry` to one that the cluster can pull from, and Roving builds it"
        if not for_project:
            raise UsageError(f"Pods need an image. {advice}.")
        has_dockerfile = Path(project_folder(), "Dockerfile").is_file()
        if has_dockerfile and manifests.POD_PACKAGES not in os.environ:
            raise UsageError(
                f"Pods need the Dockerfile's image. {advice}; or name one with --image or "
                "ROVING_IMAGE."
            )

    def _build(self, extras: Collection[str], for_project: bool, target: str) -> str:
        # A build for this machine is not told its platform, so that Docker's jobs share it.
        is_native = (target, platform.machine()) == (_USUAL_PLATFORM, "x86_64")
        return images.provide(
            self.settings,
            {*extras, "kubernetes"},
            push=True,
            platform="" if is_native and not self.settings.options.platform else target,
            bare=not for_project,
        )

    def _packages(self, settings: Settings, extras: Collection[str]) -> dict[str, bytes]:
        """Pack what each pod installs as it starts. A driver's pod has been sent it already."""
        if manifests.POD_PACKAGES in os.environ:  # Only a controller has them mounted.
            mounted = Path(containers.PACKAGES).glob("[!.]*")
            return {path.name: path.read_bytes() for path in sorted(mounted)}
        wanted = environment.for_project(project_folder(), settings, {*extras, "kubernetes"})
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

    def _platform_of_nodes(self) -> str:
        """Return the platform of most of the nodes that pods may get."""
        selector = self.settings.options.node_selector
        if manifests.ARCHITECTURE in selector:
            return f"linux/{selector[manifests.ARCHITECTURE]}"
        nodes = None if self.settings.dry_run else self._cluster.api.visible("nodes")
        # An autoscaler may have left the selected pool with no node.
        chosen = [n for n in nodes or () if selector.items() <= n["metadata"]["labels"].items()]
        untainted = [node for node in chosen if not node["spec"].get("taints")]
        candidates = untainted or chosen or nodes or ()
        kinds = Counter(node["status"]["nodeInfo"]["architecture"] for node in candidates)
        # A tie goes by name, so that every run builds the same image.
        return f"linux/{max(sorted(kinds), key=kinds.__getitem__)}" if kinds else _USUAL_PLATFORM
