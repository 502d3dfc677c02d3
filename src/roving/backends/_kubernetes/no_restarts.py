"""An in-job program that tells Kubernetes not to start the job again.

The job runner runs it when the command has failed by itself. A failure policy would do the same,
but a Job that has one waits for ever for a pod whose node is cut off.
"""

from __future__ import annotations

import os
import ssl
import sys
import urllib.request
from pathlib import Path

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def main(job: str) -> None:
    token, namespace = ((_ACCOUNT / name).read_text().strip() for name in ("token", "namespace"))
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    if ":" in host:
        host = f"[{host}]"
    request = urllib.request.Request(
        f"https://{host}:{port}/apis/batch/v1/namespaces/{namespace}/jobs/{job}",
        b'{"spec": {"backoffLimit": 0}}',
        {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"},
        method="PATCH",
    )
    context = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    try:
        opener.open(request, timeout=20)
    except OSError as error:
        sys.exit(f"Roving could not tell Kubernetes not to start this again: {error}.")
