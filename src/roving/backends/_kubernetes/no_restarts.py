"""An in-job program that tells Kubernetes not to start the job again.

The job runner runs it when the command has failed by itself. A failure policy would do the same,
but a Job that has one waits for ever for a pod whose node is cut off.

On cgroup v2 a lack of memory kills all of a container, and so the job runner too. So each pod also
runs this first, and ends there if an earlier pod of its Job died in that way.
"""

from __future__ import annotations

import contextlib
import json
import os
import ssl
import sys
import urllib.request
from pathlib import Path
from typing import Any

from roving._runner.run_record import record_killed

CONTAINER = "roving"
JOB = "roving/job"
KILLED = 137
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def main(job: str, folder: str = "", submission: str = "", reason: str = "") -> None:
    """End the Job's restarts. With a run `folder`, do so only after a lack of memory."""
    if not folder:
        sys.exit(_end_restarts(job))
    try:
        pods = _call("GET", "api/v1", f"pods?labelSelector={JOB}%3D{job}")["items"]
    except OSError:
        return
    if any(map(ran_out_of_memory, pods)):
        with contextlib.suppress(OSError):
            record_killed(folder, submission, KILLED, reason)
        print(_end_restarts(job) or f"{reason} It is not started again.", file=sys.stderr)
        sys.exit(KILLED)


def ran_out_of_memory(pod: dict[str, Any]) -> bool:
    """Whether a pod's container was killed for its memory, and not while the pod was taken away."""
    status = pod["status"]
    is_disrupted = any(each["type"] == "DisruptionTarget" for each in status.get("conditions", ()))
    states = {each["name"]: each["state"] for each in status.get("containerStatuses", ())}
    ending = states.get(CONTAINER, {}).get("terminated", {})
    is_killed = (ending.get("reason"), ending.get("exitCode")) == ("OOMKilled", KILLED)
    return is_killed and not (is_disrupted or "deletionTimestamp" in pod["metadata"])


def _end_restarts(job: str) -> str | None:
    """Patch the Job, and return the complaint if that fails."""
    try:
        _call("PATCH", "apis/batch/v1", f"jobs/{job}", b'{"spec": {"backoffLimit": 0}}')
    except OSError as error:
        return f"Roving could not tell Kubernetes not to start this again: {error}."
    return None


def _call(method: str, group: str, path: str, body: bytes | None = None) -> Any:
    token, namespace = ((_ACCOUNT / name).read_text().strip() for name in ("token", "namespace"))
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    if ":" in host:
        host = f"[{host}]"
    request = urllib.request.Request(
        f"https://{host}:{port}/{group}/namespaces/{namespace}/{path}",
        body,
        {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"},
        method=method,
    )
    context = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with opener.open(request, timeout=20) as answer:
        return json.load(answer)
