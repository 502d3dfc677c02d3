"""What a Job, its pods, and the warnings about them say of a job."""

import re
import time
from collections.abc import Callable
from datetime import datetime

from roving.backends import JobStatus
from roving.backends._kubernetes import kueue, limits
from roving.backends._kubernetes.api import Object, is_deleted
from roving.backends._kubernetes.no_restarts import CONTAINER, JOB, ran_out_of_memory

HOLDER = "roving-files"
"""The container that keeps a pod, and so its files, where the run has no claim."""
INSTALLER = "roving-install"
INSTALLING, NO_IMAGE = "installing the project's packages", "has no image"

_IMAGE_IS_REFUSED = re.compile(
    r"not found|denied|unauthorized|forbidden|authorization failed|no basic auth|manifest unknown"
    r"|no match for platform|no such host|InvalidImageName|ErrImageNeverPull",
    re.IGNORECASE,
)
_REGISTRY_IS_AWAY = re.compile(
    r"time.?out|deadline exceeded|connection (refused|reset)|unreachable|\bEOF\b"
    r"|too ?many ?requests|\b5\d\d [A-Z]|temporar",
    re.IGNORECASE,
)
_AMOUNT_IS_REFUSED = re.compile(
    r"exceeded quota|must specify|No limit is specified|(maximum|minimum|max limit) .* per "
)
_NO_SUCH_CLAIM = re.compile(r'persistentvolumeclaim "[^"]+" not found')
_NO_SUCH_SECRET = re.compile(r"""secret "[^"]+" not found|couldn't find key \S+ in Secret \S+""")
DELETED = "was deleted"
WITHDRAWN = "roving/withdrawn"
"""The annotation that says why a Job that could never start has been left with no pod."""
_Warnings = Callable[[], dict[str, JobStatus]]


def of_driver(job: Object, pods: list[Object], warnings: _Warnings) -> JobStatus:
    """Judge a driver's Job and its pods, oldest first. Warnings explain a silent wait."""
    if reason := job["metadata"].get("annotations", {}).get(WITHDRAWN):
        return JobStatus("ended", reason, permanent=True)
    status = _judge(job, pods, warnings)
    # The pod whose failure ended the Job is no restart.
    is_last = status.state == "ended" and status.exit_status != 0 and not status.never_ran
    failed = job["status"].get("failed", 0) - is_last
    # Suspending deletes a pod and leaves no count. The first two versions are the launch's own.
    is_waiting = status.state == "pending" or status.never_ran
    was_suspended = is_waiting and job["metadata"].get("generation", 0) > 2
    if status[:2] == ("pending", "") and was_suspended and job["spec"]["suspend"]:
        status = status._replace(reason="its Job is suspended")
    return status._replace(restarts=max(0, failed, len(pods) - 1, int(was_suspended)))


def of_pod(pod: Object) -> JobStatus:
    """Judge one pod."""
    spec = pod["spec"]
    return _state(pod)._replace(host=spec.get("nodeName", ""), granted=limits.held_by(spec))


def of_warning(event: Object) -> JobStatus:
    """Judge a warning about a job that has no pod, or whose pod does not say why it waits."""
    message = event.get("message", "").removeprefix("Error creating: ")
    # The pod's name is new at each try.
    message = re.sub(r'^pods "[^"]+" is (forbidden: )?', "", message)
    # Kueue may admit a Job in the moment before its own account is made.
    is_early = f'serviceaccount "{event["involvedObject"]["name"]}" not found' in message
    if "exceeded quota" in message and limits.could_fit(message):
        return JobStatus("pending", message, queued=True)
    if event.get("reason") != "FailedCreate" or is_early:
        return JobStatus("pending", message)
    if _AMOUNT_IS_REFUSED.search(message):
        advice = "Ask for amounts that it allows, with --cpu, --cpu-limit and --memory"
        message = f"{message.rstrip('.')}. {advice}, or --worker-cpu and --worker-memory"
    elif not re.search("violates|must |invalid|serviceaccount .* not found", message):
        return JobStatus("pending", message)
    return JobStatus("ended", f"was refused: {message}", permanent=True)


def container_state(pod: Object, name: str = CONTAINER) -> Object:
    kind = "initContainerStatuses" if name == INSTALLER else "containerStatuses"
    return next((each["state"] for each in pod["status"].get(kind, ()) if each["name"] == name), {})


def conditions_of(found: Object) -> dict[str, Object]:
    """Map the types of a Job's or a pod's conditions to those conditions."""
    return {each["type"]: each for each in found["status"].get("conditions", ())}


def is_live(pod: Object) -> bool:
    """Whether a pod's command runs. On a lost node, only the pod's readiness shows otherwise."""
    conditions = {kind: each["status"] for kind, each in conditions_of(pod).items()}
    is_lost = conditions.get("Ready") == "False" and conditions.get("ContainersReady") == "True"
    return "running" in container_state(pod) and not is_lost


def container_to_enter(pod: Object) -> str:
    """The container in which a driver's files can be reached, if one runs."""
    return CONTAINER if is_live(pod) else HOLDER if _is_held(pod) else ""


def has_started_with_holder(pod: Object) -> bool:
    """Whether a pod has, or is about to have, the only copy of its run's files."""
    return bool(container_state(pod, HOLDER) and container_to_enter(pod))


def _is_held(pod: Object) -> bool:
    is_going = is_deleted(pod) or pod["status"].get("phase") == "Failed"
    return "running" in container_state(pod, HOLDER) and not is_going


def _awaits_holder(pod: Object) -> bool:
    """Whether a quick command has ended before the container that keeps its files has started."""
    return "terminated" in container_state(pod) and "waiting" in container_state(pod, HOLDER)


def _judge(job: Object, pods: list[Object], warnings: _Warnings) -> JobStatus:
    """Judge a Job by its last pod. An ended pod often goes with its node, so the Job decides."""
    pod = pods[-1] if pods else None
    conditions = conditions_of(job)
    failure = conditions.get("Failed") or conditions.get("FailureTarget")
    status = of_pod(pod) if pod else JobStatus("pending")
    if conditions.keys() & {"Complete", "SuccessCriteriaMet"}:
        return JobStatus.exited(0, status.host)
    if pod and is_live(pod):
        return JobStatus("running", host=status.host)  # It may be saving its work.
    if pod and _awaits_holder(pod) and not is_deleted(pod):
        return JobStatus("running", host=status.host)
    if killed := next(filter(ran_out_of_memory, pods), None):
        return of_pod(killed)  # Any later pod only ends the Job.
    if failure and status.state != "ended":
        return JobStatus("ended", f"failed, and its pod is gone: {failure['message']}")
    if not failure and job["spec"].get("parallelism") == 0:
        return JobStatus("pending", "it is being stopped")
    if not failure and job["spec"]["suspend"]:
        name, queue = job["metadata"]["name"], kueue.queue_of_job(job)
        return kueue.waiting(name, queue, warnings()) if queue else JobStatus("pending")
    if not failure and status.reason == DELETED:
        return JobStatus("pending")  # If that was not for a suspension, the Job will say so.
    if status[:2] == ("pending", "") and _is_old(job):
        return warnings().get((pod or job)["metadata"]["name"], status)
    may_restart = job["spec"]["backoffLimit"] and not failure
    has_failed = status.state == "ended" and status.exit_status != 0 and not status.never_ran
    if has_failed and may_restart and not (pod and _is_held(pod)):
        return JobStatus("pending", f"its pod {status.reason}, and another will take over")
    return status


def _is_old(job: Object) -> bool:
    made = datetime.fromisoformat(job["metadata"]["creationTimestamp"]).timestamp()
    return abs(time.time() - made) > 3


def _state(pod: Object) -> JobStatus:
    status, state = pod["status"], container_state(pod)
    conditions = conditions_of(pod)
    ending = state.get("terminated", {})
    disruption = conditions.get("DisruptionTarget", {})
    if disruption.get("status") == "True" or status.get("reason") == "Evicted":
        cause = (status.get("message") or disruption.get("message") or "").strip().rstrip(".")
        return JobStatus("ended", f"was evicted: {cause}")
    if is_deleted(pod):
        return JobStatus("ended", DELETED)
    installer = container_state(pod, INSTALLER)
    if "running" in installer and status.get("phase") != "Failed":
        return JobStatus("pending", INSTALLING)
    if (failure := installer.get("terminated", {})).get("exitCode"):
        said = (failure.get("message") or failure.get("reason", "")).strip().rstrip(".")
        said = "it ran out of memory" if failure.get("reason") == "OOMKilled" else said
        return JobStatus("ended", f"could not install its packages: {said}", permanent=True)
    if ending.get("reason") in ("StartError", "ContainerCannotRun"):
        return JobStatus("ended", f"could not start: {ending.get('message')}", permanent=True)
    if ending:
        out_of_memory = ending.get("reason") == "OOMKilled"
        return JobStatus.exited(ending["exitCode"], out_of_memory=out_of_memory)
    if status.get("phase") == "Failed":
        return JobStatus("ended", f"failed: {status.get('reason')}: {status.get('message')}")
    if "running" in state:
        return JobStatus("running")
    if waiting := installer.get("waiting") or state.get("waiting"):
        reason = ": ".join(filter(None, (waiting.get("reason"), waiting.get("message"))))
        if "Image" in waiting.get("reason", "") and _is_final(reason):
            advice = "Check its name, and that the cluster may pull it (`pull_secrets`)"
            return JobStatus("ended", f"{NO_IMAGE}: {reason}. {advice}", permanent=True)
        if (lack := _NO_SUCH_SECRET.search(reason)) and not _is_being_made(lack[0], pod):
            advice = "Create it, or correct `secret_from`"
            return JobStatus("ended", f"lacks a Secret: {lack[0]}. {advice}", permanent=True)
        return JobStatus("pending", reason if waiting.get("message") else "")
    why = conditions.get("PodScheduled", {}).get("message", "")
    if (missing := _NO_SUCH_CLAIM.search(why)) and not _is_being_made(missing[0], pod):
        return JobStatus("ended", f"cannot be placed: {missing[0]}", permanent=True)
    why = re.split(r"\.? (?:no new claims|preemption:)", why)[0]
    if short := re.findall(r"Insufficient [\w./-]*\w", why):
        why = f"{', '.join(short).lower()} ({why})"
    return JobStatus("pending", why)


def _is_final(failed_pull: str) -> bool:
    """Whether a registry has refused an image, and has not merely failed to answer."""
    words = re.sub(r'"[^"]*"|\S+/\S{2,}', "", failed_pull)  # An image may be called anything.
    return bool(_IMAGE_IS_REFUSED.search(words)) and not _REGISTRY_IS_AWAY.search(words)


def _is_being_made(complaint: str, pod: Object) -> bool:
    """Whether what a pod lacks is Roving's own. Kueue may admit a Job before that is made."""
    job = pod["metadata"].get("labels", {}).get(JOB)
    return any(own in complaint for own in (f'"{job}"', f'"{job}-secrets"', '"roving-code-'))
