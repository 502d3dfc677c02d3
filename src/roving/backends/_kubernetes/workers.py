"""Workers in pods. Each submission is one indexed Job, which owns its pods and its Secret."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import socket
import time
from collections import defaultdict
from collections.abc import Collection

from roving._config import Settings, Volume
from roving._errors import UsageError, unknown
from roving._messages import inform, notice
from roving._variables import RUN_ID
from roving.backends import _containers as containers
from roving.backends._base import EVERY_ADDRESS, Backend, JobSpec, JobStatus, Launcher, Refusal
from roving.backends._kubernetes import api, manifests, states
from roving.backends._kubernetes.api import Api, Object
from roving.backends._kubernetes.states import Watcher
from roving.backends._options import KubernetesOptions

_SECONDS_UNEXPLAINED = 2.0
_LONGEST_BETWEEN_WARNINGS = 30.0
_MOST_BYTES_TO_INSTALL = 12 << 20


class KubernetesBackend(Backend):
    Options = KubernetesOptions
    isolated = True
    seconds_between_looks = 0.05  # A look reads what the watch has brought, and asks nothing.

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._labels = {manifests.OWNER: os.urandom(6).hex()}
        if run := os.environ.get(RUN_ID):
            self._labels[manifests.RUN] = run
        self.packages: dict[str, bytes] = {}
        """What each pod installs as it starts, where no image has it."""
        self._watcher: Watcher | None = None
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)
        self._on_trial: set[str] = set()
        self._statuses: dict[str, JobStatus] = {}
        self._pods: dict[str, str] = {}
        self._warned: dict[str, JobStatus] = {}
        self._ask_at, self._pause = 0.0, _SECONDS_UNEXPLAINED

    @functools.cached_property
    def api(self) -> Api:
        return Api(self.settings.options)

    @functools.cached_property
    def _own_pod(self) -> Object | None:
        """If the driver is in a pod of this namespace."""
        if manifests.POD_UID in os.environ:
            names = {"name": os.environ[manifests.POD_NAME], "uid": os.environ[manifests.POD_UID]}
            found = [{"metadata": names, "status": {"podIP": os.environ[manifests.POD_IP]}}]
        elif self.api.in_cluster:
            found = self.api.items("pods", fieldSelector=f"metadata.name={socket.gethostname()}")
        else:
            return None
        return {"apiVersion": "v1", "kind": "Pod", **found[0]} if found else None

    def prepare(self, extras: Collection[str]) -> None:
        options = self.settings.options
        options = options._replace(pod_template=manifests.read(options.pod_template))
        for volume in self.settings.volumes:
            self.check_claim(volume)
        if not self.settings.dry_run:
            options = options._replace(context=self.api.context, namespace=self.api.namespace)
        image = self.settings.image or self._image(extras)
        self.settings = self.settings._replace(image=image, options=options)
        if not image:
            self._prepare_packages(extras)

    def check_claim(self, volume: Volume) -> None:
        if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", volume.source):
            raise UsageError(
                f"{volume.source!r} cannot name a claim, and pods cannot mount a folder of this "
                "machine. Copy it to a claim with `roving cp`, or ship it with --include."
            )
        if self.settings.dry_run or manifests.POD_UID in os.environ:
            return
        with contextlib.suppress(Refusal):  # If we may not look, the scheduler will tell.
            claims = [each["metadata"]["name"] for each in self.api.items("persistentvolumeclaims")]
            missing = f'persistentvolumeclaim "{volume.source}" not found in {self.api.namespace}.'
            if not claims:
                raise UsageError(f"{missing} Create it; docs/kubernetes.md shows how.")
            if volume.source not in claims:
                raise UsageError(f"{missing} {unknown('claim', volume.source, claims)}")

    def _image(self, extras: Collection[str]) -> str:
        """Empty if pods are to start from `base_image`, and install their packages."""
        from roving._bundle import images

        if not self.settings.dry_run and self._own_pod and "spec" in self._own_pod:
            return str(self._own_pod["spec"]["containers"][0]["image"])
        if not self.settings.registry:
            advice = "Set `registry` to one that the cluster can pull from, and Roving builds it"
            if not self.builds_for_project:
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
            bare=not self.builds_for_project,
        )

    def _prepare_packages(self, extras: Collection[str]) -> None:
        from roving._bundle import environment, recipe

        self.settings = self.settings._replace(base_image=recipe.base_image(self.settings))
        if manifests.POD_PACKAGES in os.environ:
            return
        wanted = environment.for_project(os.getcwd(), self.settings, {*extras, "kubernetes"})
        if len(archive := wanted.archive()) > _MOST_BYTES_TO_INSTALL:
            raise UsageError(
                f"The wheels and folders that {wanted.origin} names are {len(archive) >> 20} MB, "
                f"and pods can be sent {_MOST_BYTES_TO_INSTALL >> 20} MB. Set `registry`, and "
                "Roving builds an image of them."
            )
        self.packages = containers.packages(archive, wanted.logins.as_netrc(), wanted.indexes)
        what = f"what {wanted.origin} asks for" if wanted.origin else "Roving's dependencies"
        inform(
            f"Each pod starts from {self.settings.base_image}, and installs {what}. To build an "
            "image once instead, set `registry`."
        )

    def _platform(self) -> str:
        """A laptop is often ARM where its cluster is not."""
        if self.settings.options.platform or platform.machine() == "x86_64":
            return str(self.settings.options.platform)
        with contextlib.suppress(Refusal, IndexError):
            node = self.api.items("nodes", limit=1)[0]
            return f"linux/{node['status']['nodeInfo']['architecture']}"
        return "linux/amd64"

    def launcher(self) -> Launcher:
        from roving.backends._kubernetes.drivers import KubernetesLauncher

        return KubernetesLauncher(self)

    def listen_address(self) -> str | None:
        connect = self.settings.options.connect
        if connect == "forward" or (connect == "auto" and not self._own_pod):
            return None
        return str(self._own_pod["status"]["podIP"]) if self._own_pod else EVERY_ADDRESS

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        if not self._watcher:
            selector = f"{manifests.OWNER}={self._labels[manifests.OWNER]}"
            self._watcher = Watcher(self.api, selector, self._on_pod)
        name, ids = job_name(spec.name), [f"{spec.name}-{index}" for index in range(count)]
        secrets = manifests.package_secrets(name, self.packages)
        packages = [*secrets] or os.environ.get(manifests.POD_PACKAGES, "").split()
        manifest = manifests.workers(
            self.settings, name, spec, count, self._labels, () if self.settings.image else packages
        )
        self._wanted[name].update(ids)
        try:
            job = self.api.create(
                manifests.owned_by(manifest, self._own_pod) if self._own_pod else manifest
            )
            for secret, files in (secrets | {name: {"start.py": spec.program}}).items():
                self.api.create(manifests.owned_by(manifests.secret(secret, files), job))
        except Refusal as refusal:
            if refusal.status:
                with contextlib.suppress(Refusal):
                    self.stop(ids)
            raise
        self._on_trial.add(name)
        self._pause = _SECONDS_UNEXPLAINED
        self._ask_at = time.monotonic() + self._pause
        return ids

    def _on_pod(self, pod: Object) -> None:
        name = pod["metadata"]["labels"][manifests.JOB]
        job = f"{name.removeprefix(job_name(''))}-{pod['metadata']['annotations'][manifests.INDEX]}"
        has_ended = job in self._statuses and self._statuses[job].state == "ended"
        if job in self._wanted.get(name, ()) and not has_ended:
            self._pods[job], self._statuses[job] = pod["metadata"]["name"], states.of_pod(pod)

    def watch(self, ids: Collection[str]) -> dict[str, JobStatus]:
        known = {job: self._statuses.get(job, JobStatus("pending")) for job in ids}
        silent = [job for job, status in known.items() if status[:2] == ("pending", "")]
        if silent and time.monotonic() > self._ask_at:
            self._pause = min(2 * self._pause, _LONGEST_BETWEEN_WARNINGS)
            self._ask_at = time.monotonic() + self._pause
            self._warned = self.warnings()
        for job in silent:
            subject = self._pods.get(job) or job_name(job.rpartition("-")[0])
            known[job] = self._warned.get(subject, known[job])
        for name in list(self._on_trial):
            if all(job in known and known[job].state != "pending" for job in self._wanted[name]):
                self._lift_deadline(name)
        return known

    def _lift_deadline(self, name: str) -> None:
        try:
            self.api.patch(f"jobs/{name}", {"spec": {"activeDeadlineSeconds": None}})
        except Refusal as refusal:
            if refusal.status != 403:
                raise
            notice(f"Workers will be ended two minutes after `start_timeout`. {refusal}")
        self._on_trial.remove(name)

    def warnings(self) -> dict[str, JobStatus]:
        """By the name of a pod or a Job. One request covers them all."""
        with contextlib.suppress(Refusal):
            events = self.api.items("events", fieldSelector="type=Warning")
            events.sort(key=lambda event: event.get("lastTimestamp") or "")
            about_now = (event for event in events if event["reason"] != "FailedScheduling")
            return {each["involvedObject"]["name"]: states.of_warning(each) for each in about_now}
        return {}

    def logs(self, job_id: str) -> str:
        # A pod that was taken away may be on a node that does not answer.
        if self._statuses.get(job_id, JobStatus("pending")).exit_status is None:
            return ""
        path = f"pods/{self._pods[job_id]}/log"
        with contextlib.suppress(Refusal, ConnectionError):
            lines = self.api.lines(path, 5, container=states.CONTAINER, tailLines=50)
            return b"".join(lines).decode(errors="replace")
        return ""

    def stop(self, ids: Collection[str]) -> None:
        names = {job: job_name(job.rpartition("-")[0]) for job in ids}
        for job, name in names.items():
            self._wanted[name].discard(job)
        for name in set(names.values()):
            if not self._wanted[name]:
                del self._wanted[name]
                self._on_trial.discard(name)
                self.api.delete(f"jobs/{name}")
        for job, name in names.items():
            self._statuses.pop(job, None)
            if (pod := self._pods.pop(job, None)) and name in self._wanted:
                self.api.delete(f"pods/{pod}")

    def relay(self, job_id: str, port: int, stream: socket.socket) -> None:
        try:
            api.forward(self.api, self._pods.get(job_id, "gone"), port, stream)
        except Refusal as refusal:
            if refusal.status in (401, 403):
                raise
            raise ConnectionError(str(refusal)) from None


def job_name(name: str) -> str:
    return f"roving-{name}"
