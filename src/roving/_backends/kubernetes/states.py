"""What a pod, or a warning about it, says of its job."""

import re

from roving._backends.base import JobStatus
from roving._backends.kubernetes.api import Object
from roving._errors import describe_container_exit

CONTAINER = "roving"

_NO_SUCH_IMAGE = re.compile(
    r"not found|denied|unauthorized|authoriz|manifest unknown|no match for platform|no such host"
    r"|InvalidImageName|ErrImageNeverPull",
    re.IGNORECASE,
)
_NO_SUCH_CLAIM = re.compile(r'persistentvolumeclaim "[^"]+" not found')


def of_pod(pod: Object) -> JobStatus:
    return _state(pod)._replace(host=pod["spec"].get("nodeName", ""))


def of_warning(event: Object) -> JobStatus:
    """For a job that has no pod, or a pod that does not say why it waits."""
    message = event.get("message", "").removeprefix("Error creating: ")
    # The pod's name is new at each try.
    message = re.sub(r'^pods "[^"]+" is (forbidden: )?', "", message)
    lasting = event["reason"] == "FailedCreate" and re.search("violates|must |invalid", message)
    if lasting or re.search("serviceaccount .* not found|(maximum|minimum) .* per ", message):
        return JobStatus("ended", f"was refused: {message}", hopeless=True)
    return JobStatus("pending", message)


def container_state(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((each["state"] for each in statuses if each["name"] == CONTAINER), {})


def _state(pod: Object) -> JobStatus:
    status, state = pod["status"], container_state(pod)
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    ending = state.get("terminated", {})
    disruption = conditions.get("DisruptionTarget", {})
    if disruption.get("status") == "True" or status.get("reason") == "Evicted":
        cause = (status.get("message") or disruption.get("message") or "").strip().rstrip(".")
        return JobStatus("ended", f"was evicted: {cause}")
    if "deletionTimestamp" in pod["metadata"]:
        return JobStatus("ended", "was deleted")
    if ending.get("reason") in ("StartError", "ContainerCannotRun"):
        return JobStatus("ended", f"could not start: {ending.get('message')}", hopeless=True)
    if ending:
        code = ending["exitCode"]
        reason = describe_container_exit(code, ending.get("reason") == "OOMKilled")
        return JobStatus("ended", reason, 0 < code < 128, code)
    if status.get("phase") == "Failed":
        return JobStatus("ended", f"failed: {status.get('reason')}: {status.get('message')}")
    if "running" in state:
        return JobStatus("running")
    if waiting := state.get("waiting"):
        reason = ": ".join(filter(None, (waiting.get("reason"), waiting.get("message"))))
        if "Image" in waiting.get("reason", "") and _NO_SUCH_IMAGE.search(reason):
            advice = "Check its name, and that the cluster may pull it (`pull_secrets`)"
            return JobStatus("ended", f"has no image: {reason}. {advice}", hopeless=True)
        return JobStatus("pending", reason if waiting.get("message") else "")
    why = conditions.get("PodScheduled", {}).get("message", "")
    if missing := _NO_SUCH_CLAIM.search(why):
        return JobStatus("ended", f"cannot be placed: {missing[0]}", hopeless=True)
    why = re.split(r"\.? (?:no new claims|preemption:)", why)[0]
    if short := re.findall(r"Insufficient [\w./-]*\w", why):
        why = f"{', '.join(short).lower()} ({why})"
    return JobStatus("pending", why)
