"""Workers in pods. Each submission is one indexed Job, which owns its pods and its Secret.

Kueue admits a Job whole, and holds its quota until all of it has ended. So in a queue each pod has
a Job of its own, and a pool runs with what fits. A role's replicas need each other, and share one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Collection

from roving._interpreter import python_command
from roving._messages import notice
from roving._variables import RUN_ID
from roving.backends import EVERY_ADDRESS, EngineError, JobSpec, JobStatus, WorkerJobs
from roving.backends import _containers as containers
from roving.backends._kubernetes import api, deadlock, kueue, manifests, states
from roving.backends._kubernetes.api import Object
from roving.backends._kubernetes.cluster import Cluster, PodWatcher
from roving.backends._kubernetes.manifests import job_name
from roving.backends._kubernetes.no_restarts import CONTAINER
from roving.backends._options import KubernetesOptions

# It reads until the driver ends, by SIGKILL too. The last line selects the Jobs that were left.
# It runs nothing from PATH, on which Kubernetes needs no program.
_WATCHDOG = """
trap "" TERM; left=
while read -r line; do left=$line; done
[ -z "$left" ] || exec "$@" "$left"
"""
_SECONDS_UNEXPLAINED = 2.0
_LONGEST_BETWEEN_WARNINGS = 30.0
_BEHIND_DRIVER = (
    ". The driver holds some of that quota. If it cannot fit the workers too, ask for less, "
    "run fewer drivers at once, or use --workers-on local"
)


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
        self._job_of: dict[str, str] = {}
        """The name of the Job that holds each wanted id."""
        self._wanted: dict[str, set[str]] = {}
        """The same, by Job."""
        self._queues: dict[str, str] = {}
        self._strays: set[str] = set()
        """Pods that were made for ids that had been cancelled, as when a quota gains room."""
        self._on_trial: dict[str, tuple[float, float]] = {}
        """For each Job that has a deadline, when it was made and when that was last set."""
        self._statuses: dict[str, JobStatus] = {}
        self._pods: dict[str, str] = {}
        self._warned: dict[str, JobStatus] = {}
        self._is_marked = self._gives_way = False
        self._ask_at, self._pause = 0.0, _SECONDS_UNEXPLAINED

    def listen_address(self) -> str | None:
        if (connect := self.settings.options.connect) == "forward":
            return None
        if pod := self._cluster.own_pod:
            return str(pod["status"]["podIP"])
        return EVERY_ADDRESS if connect == "dial" else None

    @api.quota_as_full_queue()
    def submit(self, spec: JobSpec, count: int) -> list[str]:
        selector = f"{manifests.OWNER}={self._labels[manifests.OWNER]}"
        if not self._watcher:
            self._watcher = PodWatcher(self._cluster.api, selector, self._on_pod)
        self._tell_watchdog(selector)
        name, ids = job_name(spec.name), [f"{spec.name}-{number}" for number in range(count)]
        secrets = manifests.in_secrets(f"{name}-packages", self._cluster.packages)
        packages = [*secrets] or os.environ.get(manifests.POD_PACKAGES, "").split()
        secrets[name] = {"start.py": containers.FIND_GPU_DRIVER + spec.program}
        try:
            jobs = self._create_jobs(spec, ids, () if self.settings.image else packages)
            for secret in secrets.items():
                self._cluster.api.create(manifests.owned_by(manifests.secret(*secret), *jobs))
        except EngineError as refusal:
            if refusal.status:
                with contextlib.suppress(EngineError):
                    self.cancel(ids)
            raise
        now = time.monotonic()
        self._on_trial.update((job["metadata"]["name"], (now, now)) for job in jobs)
        self._pause = _SECONDS_UNEXPLAINED
        self._ask_at = time.monotonic() + self._pause
        return [job for job in ids if job in self._job_of]

    def _create_jobs(
        self, spec: JobSpec, ids: list[str], packages: Collection[str]
    ) -> list[Object]:
        """Create the Jobs of a request, or as many of them as a quota has room for."""
        cluster, jobs = self._cluster, list[Object]()
        if not self._job_of:
            cluster.forget_rules()
        is_divided = kueue.queue_of(self.settings) and not spec.role
        for number, held in enumerate([[job] for job in ids] if is_divided else [ids]):
            manifest = manifests.workers(
                self.settings,
                job_name(spec.name),
                spec,
                len(held),
                self._labels,
                packages,
                cluster.rules,
                number if is_divided else None,
            )
            if cluster.own_pod:  # It is no controller, or Kueue would count them as part of it.
                manifest = manifests.owned_by(manifest, cluster.own_pod)
            name = manifest["metadata"]["name"]
            self._wanted[name] = set(held)
            self._job_of.update(dict.fromkeys(held, name))
            try:
                jobs.append(cluster.api.create(manifest))
            except EngineError as refusal:
                if not (jobs and api.is_over_quota(refusal)):
                    raise
                self.cancel(held)
                break
            self._queues[name] = kueue.queue_of_job(jobs[-1])
        return jobs

    def _on_pod(self, pod: Object) -> None:
        request, name = pod["metadata"]["labels"][manifests.JOB], pod["metadata"]["name"]
        job = f"{request.removeprefix(job_name(''))}-{manifests.number_of(pod)}"
        status, before = states.of_pod(pod), self._statuses.get(job)
        if job not in self._job_of:
            if request in self._wanted and not api.is_deleted(pod):
                self._strays.add(name)
        elif not before or before.state != "ended":
            self._pods[job], self._statuses[job] = name, status

    def status(self, ids: Collection[str]) -> dict[str, JobStatus]:
        while self._strays:
            self._cluster.api.delete(f"pods/{self._strays.pop()}")
        known = {job: self._statuses.get(job, JobStatus("pending")) for job in ids}
        self._name_preemptions(known)
        silent = [job for job, status in known.items() if status[:2] == ("pending", "")]
        if is_due := bool(silent) and time.monotonic() > self._ask_at:
            self._pause = min(2 * self._pause, _LONGEST_BETWEEN_WARNINGS)
            self._ask_at = time.monotonic() + self._pause
            self._warned = self._cluster.warnings()
        known |= {job: status for job in silent if (status := self._explain(job))}
        if manifests.POD_UID in os.environ:
            known |= self._waits_behind_drivers(known, is_due)
        for name, (made, renewed) in list(self._on_trial.items()):
            if all(job in known and known[job].state != "pending" for job in self._wanted[name]):
                self._set_deadline(name, None)
                del self._on_trial[name]
            elif (now := time.monotonic()) > renewed + self.settings.start_timeout:
                # A wait for quota may last longer, and the deadline would end running pods too.
                self._set_deadline(name, manifests.deadline(self.settings, now - made))
                self._on_trial[name] = made, now
        return known

    def _waits_behind_drivers(
        self, known: dict[str, JobStatus], is_due: bool
    ) -> dict[str, JobStatus]:
        """If all of this driver's workers wait for quota, say that drivers hold some of it."""
        is_starved = not any(status.state == "running" for status in known.values())
        waits = {j: s for j, s in known.items() if is_starved and s.queued and "quota" in s.reason}
        with contextlib.suppress(EngineError):  # It may have an account of the user's own.
            if bool(waits) != self._is_marked:
                self._is_marked, self._gives_way = bool(waits), False
                deadlock.mark(self._cluster.api, self._is_marked)
            if waits and is_due:
                refusal = next(iter(waits.values())).reason
                self._gives_way = deadlock.must_give_way(self._cluster.api, refusal)
        advice = deadlock.REASON if self._gives_way else _BEHIND_DRIVER
        return {
            job: status._replace(reason=status.reason + advice, queued=not self._gives_way)
            for job, status in waits.items()
        }

    def _name_preemptions(self, known: dict[str, JobStatus]) -> None:
        """Tell a pod that Kueue took back from one that someone deleted. Only its Job shows it."""
        deleted = [job for job, status in known.items() if status.reason == states.DELETED]
        for name in {self._job_of[job] for job in deleted}:
            queue = self._queues.get(name)
            found = self._cluster.api.get(f"jobs/{name}") if queue else None
            if found and found["spec"]["suspend"]:
                for job in self._wanted[name].intersection(deleted):
                    status = known[job]._replace(reason=f"was preempted in the queue {queue}")
                    known[job] = self._statuses[job] = status

    def _explain(self, job: str) -> JobStatus | None:
        """Say why a job waits, when it has no pod or its pod does not say."""
        name, pod = self._job_of[job], self._pods.get(job)
        queue = "" if pod else self._queues.get(name)
        in_queue = kueue.waiting(name, queue, self._warned) if queue else None
        return self._warned.get(pod or name, in_queue)

    def _set_deadline(self, name: str, seconds: int | None) -> None:
        try:
            self._cluster.api.patch(f"jobs/{name}", {"spec": {"activeDeadlineSeconds": seconds}})
        except EngineError as refusal:
            if refusal.status != 403:
                raise
            notice(f"Workers will be ended two minutes after `start_timeout`. {refusal}")

    def logs(self, job_id: str) -> str:
        # A pod that was taken away may be on a node that does not answer.
        if self._statuses.get(job_id, JobStatus("pending")).exit_status is None:
            return ""
        path = f"pods/{self._pods[job_id]}/log"
        with contextlib.suppress(EngineError, ConnectionError):
            lines = self._cluster.api.lines(path, 5, container=CONTAINER, tailLines=50)
            return b"".join(lines).decode(errors="replace")
        return ""

    def cancel(self, ids: Collection[str]) -> None:
        names = {job: self._job_of.pop(job) for job in ids if job in self._job_of}
        doomed = []
        for job, name in names.items():
            self._wanted[name].remove(job)
            if not self._wanted[name]:
                del self._wanted[name]
                self._queues.pop(name, None)
                self._on_trial.pop(name, None)
                doomed.append(f"jobs/{name}")
        for job, name in names.items():
            self._statuses.pop(job, None)
            if (pod := self._pods.pop(job, None)) and name in self._wanted:
                doomed.append(f"pods/{pod}")
        for path in doomed:
            self._cluster.api.delete(path)
        if doomed and not self._wanted:
            self._tell_watchdog("")

    def _tell_watchdog(self, selector: str) -> None:
        if manifests.POD_UID not in os.environ:  # There it would end with the driver's container.
            assert self._watchdog.stdin
            with contextlib.suppress(BrokenPipeError):
                self._watchdog.stdin.write(f"{selector}\n".encode())

    @functools.cached_property
    def _watchdog(self) -> subprocess.Popen[bytes]:
        """A shell that deletes the Jobs of a driver that is killed.

        A pod that has started ends with its driver, but one that waits would keep its place.
        """
        place = self._cluster.api.context, self._cluster.api.namespace
        return subprocess.Popen(
            [
                "/bin/sh",
                "-c",
                _WATCHDOG,
                "roving",
                *python_command(sys.executable, [], __name__),
                *place,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def relay(self, job_id: str, port: int, stream: socket.socket) -> None:
        try:
            api.forward(self._cluster.api, self._pods.get(job_id, "gone"), port, stream)
        except EngineError as refusal:
            if refusal.status in (401, 403):
                raise
            raise ConnectionError(str(refusal)) from None


def main(context: str, namespace: str, selector: str) -> None:
    """Delete the Jobs that a dead driver has left."""
    client = api.Api(KubernetesOptions(context=context, namespace=namespace))
    for job in client.items("jobs", labelSelector=selector):
        client.delete(f"jobs/{job['metadata']['name']}")
