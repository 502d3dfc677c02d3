"""Kueue, which keeps a Job suspended until its queue has quota for it.

Kueue owns the `spec.suspend` of a Job that names a queue: it clears it to admit the Job, and sets
it again to preempt. So Roving creates such a Job suspended, and never touches that field again.
"""

import os
import re
from typing import NamedTuple

from roving._errors import UsageError, unknown
from roving.backends import EngineError, JobStatus, Settings
from roving.backends._kubernetes import pod_template
from roving.backends._kubernetes.api import Api, Object, is_over_quota

LABEL = "kueue.x-k8s.io/queue-name"
_GROUP = "/apis/kueue.x-k8s.io"
# A Workload is named job-NAME-HASH, and some sites have that cut to 63 characters.
_KEPT_OF_NAME = 53


class Policy(NamedTuple):
    """What a namespace does with a Job that names no queue."""

    default_queue: str = ""
    holds: bool = False
    """Whether Kueue suspends it. With no default queue, that is for ever."""
    refuses: bool = False


def queue_of(settings: Settings) -> str:
    """Return the queue that the settings name: in `queue`, or by a label in `pod_template`."""
    options = settings.options
    labels = pod_template.read(options.pod_template).get("metadata", {}).get("labels") or {}
    return str(options.queue or labels.get(LABEL) or "")


def queue_of_job(job: Object) -> str:
    return str(job["metadata"].get("labels", {}).get(LABEL, ""))


def policy(api: Api) -> Policy:
    """Learn a namespace's policy from a trial creation, since users may not read Kueue's own."""
    if not api.get(_GROUP):
        return Policy()
    pod = {"restartPolicy": "Never", "containers": [{"name": "trial", "image": "trial"}]}
    name = f"roving-trial-{os.urandom(4).hex()}"
    trial = {"metadata": {"name": name}, "spec": {"template": {"spec": pod}}}
    try:
        made = api.call("POST", "jobs", trial, dryRun="All")
    except EngineError as refusal:
        if not 400 <= refusal.status < 500:
            raise
        return Policy(refuses=not is_over_quota(refusal))
    return Policy(queue_of_job(made), made["spec"].get("suspend", False))


def check(api: Api, queue: str) -> None:
    """Refuse a queue in which a Job would wait for ever, since it does not exist."""
    if not (group := api.get(_GROUP)):
        raise UsageError(
            f"The queue {queue} was asked for, but this cluster has no Kueue. Leave out --queue, "
            f"and the label {LABEL} of `pod_template`."
        )
    version = group["preferredVersion"]["version"]
    found = api.visible(f"{_GROUP}/{version}/namespaces/{api.namespace}/localqueues")
    names = [each["metadata"]["name"] for each in found or ()]
    if not queue:
        choices = f" Choose from: {', '.join(names)}." if names else ""
        raise UsageError(
            f"In {api.namespace}, Kueue lets no Job start outside a queue. Give --queue.{choices}"
        )
    if found == []:
        raise UsageError(
            f"The queue {queue} was asked for, but {api.namespace} has no LocalQueue. Check the "
            "namespace, or ask the cluster's administrator for one."
        )
    if found and queue not in names:
        raise unknown("queue", queue, names)


def subject_of(event: Object) -> str:
    """Return the key under which a warning is filed: its object's name, unless it is Kueue's."""
    about = event["involvedObject"]
    if about.get("kind") != "Workload":
        return str(about["name"])
    return _subject(about["name"].removeprefix("job-").rpartition("-")[0])


def waiting(job: str, queue: str, warnings: dict[str, JobStatus]) -> JobStatus:
    """Describe a Job that awaits admission, with Kueue's reason if it has given one lately."""
    said = warnings.get(_subject(job), JobStatus("pending")).reason
    said = re.sub(r"couldn't assign flavors to pod set \S+: ", "", said)
    reason = f"waiting in the queue {queue}: {said}" if said else f"waiting in the queue {queue}"
    return JobStatus("pending", reason, queued=True)


def _subject(job: str) -> str:
    return f"Workload/{job[:_KEPT_OF_NAME]}"
