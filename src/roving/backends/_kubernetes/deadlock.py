"""Drivers that hold the quota for which their workers wait.

A driver cannot see who else holds a Kueue queue's quota, so it cannot be sure that no more will
come free. It can see that all of Roving's running pods are drivers whose workers wait, and that
they hold what those lack. The newest of them then counts its wait towards `start_timeout`, and so
gives way unless room is made first. Each marks its own Job, since it may not change a pod.
"""

import os
import re

from roving.backends._kubernetes import limits, manifests, states
from roving.backends._kubernetes.api import Api, Object

REASON = (
    ". Other drivers wait too, and together they hold what is lacking, so this one gives up after "
    "`start_timeout`. Run fewer drivers at once (--parallel), or use --workers-on local"
)
_WAITING_POD = "roving/waiting-pod"


def mark(api: Api, is_waiting: bool) -> None:
    """Tell other drivers whether all of this driver's workers wait for quota."""
    pod = os.environ[manifests.POD_NAME]
    for own in api.items("pods", fieldSelector=f"metadata.name={pod}"):
        notes = {_WAITING_POD: pod if is_waiting else None}
        api.patch(_job_of(own), {"metadata": {"annotations": notes}})


def must_give_way(api: Api, refusal: str) -> bool:
    """Whether this driver is the newest of several that hold what `refusal` says is lacking."""
    pods = list(filter(states.is_live, api.items("pods", labelSelector=manifests.ROLE)))
    ages = sorted((pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]) for pod in pods)
    if len(pods) < 2 or ages[-1][1] != os.environ[manifests.POD_NAME]:
        return False
    lacking = _shortfall(refusal)
    is_ours = all(sum(_held(pod, key) for pod in pods) >= lacking[key] - 1e-9 for key in lacking)
    return bool(lacking) and is_ours and all(_is_marked(api, pod) for pod in pods)


def _job_of(pod: Object) -> str:
    return f"jobs/{pod['metadata']['labels'][manifests.JOB]}"


def _is_marked(api: Api, pod: Object) -> bool:
    job = api.get(_job_of(pod)) or {"metadata": {}}
    return bool(job["metadata"].get("annotations", {}).get(_WAITING_POD) == pod["metadata"]["name"])


def _shortfall(refusal: str) -> dict[str, float]:
    """Read how much more of each resource a pod needs, in Kueue's words or a ResourceQuota's."""
    asked, used, hard = limits.amounts_in(refusal)
    of_queue = re.findall(r"unused quota for (\S+) in flavor \S+, (\S+) more needed", refusal)
    return {key: limits.number(amount) for key, amount in of_queue} | {
        key: asked[key] + used.get(key, 0) - hard[key] for key in asked.keys() & hard.keys()
    }


def _held(pod: Object, key: str) -> float:
    """Return a pod's use of a resource, such as `cpu`, `limits.memory` or `pods`."""
    if key in ("pods", "count/pods"):
        return 1
    kind = "limits" if key.startswith("limits.") else "requests"
    amounts = (each.get("resources", {}).get(kind, {}) for each in pod["spec"]["containers"])
    return sum(limits.number(each.get(key.removeprefix(f"{kind}."), 0)) for each in amounts)
