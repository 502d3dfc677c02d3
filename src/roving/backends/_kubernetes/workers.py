"""Workers in pods. Each submission is one indexed Job, which owns its pods and its Secret."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections import defaultdict
from collections.abc import Collection

from roving._messages import notice
from roving._variables import RUN_ID
from roving.backends import EVERY_ADDRESS, EngineError, JobSpec, JobStatus, WorkerJobs
from roving.backends._kubernetes import api, manifests, states
from roving.backends._kubernetes.api import Object
from roving.backends._kubernetes.cluster import Cluster, PodWatcher
from roving.backends._kubernetes.manifests import job_name

_SECONDS_UNEXPLAINED = 2.0
_LONGEST_BETWEEN_WARNINGS = 30.0


class KubernetesWorkers(WorkerJobs):
    """Workers' jobs as the pods of indexed Jobs, followed by one watch."""

    poll_seconds = 0.05, 0.05  # A poll reads what the watch has brought, and asks nothing.

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster.settings)
        self._cluster = cluster
        self._labels = {manifests.OWNER: os.urandom(6).hex()}
        if run := os.environ.get(RUN_ID):
            self._labels[manifests.RUN] = run
        self._watcher: PodWatcher | None = None
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)
        self._on_trial: set[str] = set()
        self._statuses: dict[str, JobStatus] = {}
        self._pods: dict[str, str] = {}
        self._warned: dict[str, JobStatus] = {}
        self._ask_at, self._pause = 0.0, _SECONDS_UNEXPLAINED

    def listen_address(self) -> str | None:
        connect = self.settings.options.connect
        if connect == "forward" or (connect == "auto" and not self._cluster.own_pod):
            return None
        return (
            str(self._cluster.own_pod["status"]["podIP"])
            if self._cluster.own_pod
            else EVERY_ADDRESS
        )

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        if not self._watcher:
            selector = f"{manifests.OWNER}={self._labels[manifests.OWNER]}"
            self._watcher = PodWatcher(self._cluster.api, selector, self._on_pod)
        name, ids = job_name(spec.name), [f"{spec.name}-{index}" for index in range(count)]
        secrets = manifests.package_secrets(name, self._cluster.packages)
        packages = [*secrets] or os.environ.get(manifests.POD_PACKAGES, "").split()
        manifest = manifests.workers(
            self.settings, name, spec, count, self._labels, () if self.settings.image else packages
        )
        self._wanted[name].update(ids)
        try:
            job = self._cluster.api.create(
                manifests.owned_by(manifest, self._cluster.own_pod)
                if self._cluster.own_pod
                else manifest
            )
            for secret, files in (secrets | {name: {"start.py": spec.program}}).items():
                self._cluster.api.create(manifests.owned_by(manifests.secret(secret, files), job))
        except EngineError as refusal:
            if refusal.status:
                with contextlib.suppress(EngineError):
                    self.cancel(ids)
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

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        known = {job: self._statuses.get(job, JobStatus("pending")) for job in ids}
        silent = [job for job, status in known.items() if status[:2] == ("pending", "")]
        if silent and time.monotonic() > self._ask_at:
            self._pause = min(2 * self._pause, _LONGEST_BETWEEN_WARNINGS)
            self._ask_at = time.monotonic() + self._pause
            self._warned = self._cluster.warnings()
        for job in silent:
            subject = self._pods.get(job) or job_name(job.rpartition("-")[0])
            known[job] = self._warned.get(subject, known[job])
        for name in list(self._on_trial):
            if all(job in known and known[job].state != "pending" for job in self._wanted[name]):
                self._lift_deadline(name)
        return known

    def _lift_deadline(self, name: str) -> None:
        try:
            self._cluster.api.patch(f"jobs/{name}", {"spec": {"activeDeadlineSeconds": None}})
        except EngineError as refusal:
            if refusal.status != 403:
                raise
            notice(f"Workers will be ended two minutes after `start_timeout`. {refusal}")
        self._on_trial.remove(name)

    def logs(self, job_id: str) -> str:
        # A pod that was taken away may be on a node that does not answer.
        if self._statuses.get(job_id, JobStatus("pending")).exit_status is None:
            return ""
        path = f"pods/{self._pods[job_id]}/log"
        with contextlib.suppress(EngineError, ConnectionError):
            lines = self._cluster.api.lines(path, 5, container=states.CONTAINER, tailLines=50)
            return b"".join(lines).decode(errors="replace")
        return ""

    def cancel(self, ids: Collection[str]) -> None:
        names = {job: job_name(job.rpartition("-")[0]) for job in ids}
        for job, name in names.items():
            self._wanted[name].discard(job)
        for name in set(names.values()):
            if not self._wanted[name]:
                del self._wanted[name]
                self._on_trial.discard(name)
                self._cluster.api.delete(f"jobs/{name}")
        for job, name in names.items():
            self._statuses.pop(job, None)
            if (pod := self._pods.pop(job, None)) and name in self._wanted:
                self._cluster.api.delete(f"pods/{pod}")

    def relay(self, job_id: str, port: int, stream: socket.socket) -> None:
        try:
            api.forward(self._cluster.api, self._pods.get(job_id, "gone"), port, stream)
        except EngineError as refusal:
            if refusal.status in (401, 403):
                raise
            raise ConnectionError(str(refusal)) from None
