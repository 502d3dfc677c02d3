"""Withdrawing a detached run whose image cannot be pulled.

Kubernetes would try for ever while the pod holds its node, and a Job's deadline would count an
honest wait too. So the submitter waits a little for the pull. If the driver is slow to get a node,
a small pod tries in its place. If neither gets one, a process on the submitting machine goes on
watching. It leaves the Job with no pod and with the reason, for whoever asks about the run next.
"""

import contextlib
import os
import subprocess
import time

from roving._errors import RovingError
from roving._messages import inform
from roving.backends import EngineError, JobStatus, Settings
from roving.backends._kubernetes import kueue, limits, manifests, states
from roving.backends._kubernetes.api import Object
from roving.backends._kubernetes.cluster import Cluster
from roving.backends._options import KubernetesOptions
from roving.backends._processes import start_apart

_SECONDS_FOR_OWN_POD, _SECONDS_FOR_PULL = 6.0, 20.0
_LONGEST_PAUSE = 30.0
_READ_BYTES = 1 << 20
# The images that this process has tried, each with its watcher if it is not known to be good.
_watchers: dict[tuple[str, ...], subprocess.Popen[bytes] | None] = {}


def check(cluster: Cluster, job: Object) -> None:
    """Raise if a new Job can never start, or else see that it is withdrawn if its pull fails."""
    api, settings, name = cluster.api, cluster.settings, job["metadata"]["name"]
    image = settings.image or settings.base_image
    key = api.context, api.namespace, image, *settings.options.pull_secrets
    watcher = _watchers.get(key)
    if key not in _watchers or (watcher and watcher.poll() is not None):
        pipe = {"stdin": subprocess.PIPE, "bufsize": 0}
        is_pulled = _try(cluster, job, image)
        watcher = _watchers[key] = None if is_pulled else start_apart(__name__, *key[:2], **pipe)
    if watcher and watcher.stdin:
        with contextlib.suppress(BrokenPipeError):
            watcher.stdin.write(f"{name}\n".encode())


def _try(cluster: Cluster, job: Object, image: str) -> bool:
    """Wait a little for a node to pull the image, and say whether one has."""
    name, options = job["metadata"]["name"], cluster.settings.options
    trial = manifests.job_name(f"pull-{job['metadata']['labels'][manifests.RUN]}")
    options = options._replace(
        service_account=job["spec"]["template"]["spec"].get("serviceAccountName", ""),
        tolerations=(*options.tolerations, limits.GPU),
    )
    with contextlib.suppress(EngineError), contextlib.ExitStack() as stack:
        if _await_pull(cluster, [name], 0 if kueue.queue_of_job(job) else _SECONDS_FOR_OWN_POD):
            return True
        inform(f"Checking that the cluster can pull {image}.")
        cluster.api.create(cluster.helper(cluster.settings._replace(options=options), trial, None))
        stack.callback(cluster.api.delete, f"jobs/{trial}")
        return _await_pull(cluster, [name, trial], _SECONDS_FOR_PULL)
    return False


def _await_pull(cluster: Cluster, jobs: list[str], seconds: float) -> bool:
    """Wait until one of these Jobs is past its pull. Raises if the first can never start."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        for job in jobs:
            status = cluster.status_of(job) or JobStatus("ended")
            if status.never_ran and (job == jobs[0] or states.NO_IMAGE in status.reason):
                raise RovingError(f"The run was withdrawn, since its job {status.reason}.")
            if not _is_before_pull(status):
                return True
        time.sleep(0.1 + waited / 10)
    return False


def _is_before_pull(status: JobStatus) -> bool:
    return status.state == "pending" and status.reason != states.INSTALLING


def main(context: str, namespace: str) -> None:
    """Watch the Jobs that standard input names, until each has had its pull."""
    cluster = Cluster(Settings(options=KubernetesOptions(context=context, namespace=namespace)))
    jobs, began = os.read(0, _READ_BYTES).decode().split(), time.monotonic()
    os.set_blocking(0, False)
    while jobs:
        time.sleep(min(1 + (time.monotonic() - began) / 10, _LONGEST_PAUSE))
        for job in list(jobs):
            try:
                status = cluster.status_of(job) or JobStatus("ended")
                if status.never_ran:
                    notes = {"annotations": {states.WITHDRAWN: status.reason}}
                    cluster.api.patch(
                        f"jobs/{job}", {"metadata": notes, "spec": {"parallelism": 0}}
                    )
            except EngineError as error:
                if error.status:  # With none, this machine may only be off the network.
                    raise
                break
            if not _is_before_pull(status):
                jobs.remove(job)
        with contextlib.suppress(BlockingIOError):
            jobs += os.read(0, _READ_BYTES).decode().split()
