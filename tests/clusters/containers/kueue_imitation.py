"""An imitation of what Kueue does to Jobs, which runs against the lab's real API server.

It follows Kueue's `pkg/controller/jobframework`: the webhook's defaults, and the reconciler's rules
for admission and eviction. One queue has a quota of CPUs. Workloads exist only in their events.
"""

import base64
import contextlib
import http.client
import json
import os
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from engines import NAMESPACE, apply, eventually, kubectl

LABEL = "kueue.x-k8s.io/queue-name"
GROUP = "kueue.x-k8s.io"
JOBS = f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs"
PKI = Path(os.environ.get("KUBECONFIG", "")).parent


class Kueue:
    def __init__(self):
        self.cpus = 0
        self.has_default_queue = self.manages_all_jobs = False
        self.admitted = {}
        """The millicores of each Job that holds quota."""
        self.escaped = []
        """The Jobs that someone else unsuspended."""
        self.seen = {}
        self._evicted, self._said = set(), set()
        self._stopping = threading.Event()

    def add_queue(self, name):
        apply(f"{GROUP}/v1beta2", "LocalQueue", name)
        self.has_default_queue |= name == "default"

    def preempt(self, job):
        self._evicted.add(job)

    def defaults(self, job):
        """Return the webhook's patch for a new Job."""
        labels, patch = job["metadata"].get("labels", {}), []
        if self.has_default_queue and LABEL not in labels:
            labels = {**labels, LABEL: "default"}
            patch.append({"op": "add", "path": "/metadata/labels", "value": labels})
        if LABEL in labels or self.manages_all_jobs:
            patch.append({"op": "add", "path": "/spec/suspend", "value": True})
        return patch

    def _reconcile(self, job):
        name, spec, status = job["metadata"]["name"], job["spec"], job["status"]
        self.seen[name] = job
        owners = job["metadata"].get("ownerReferences", ())
        is_child = any(owner.get("controller") for owner in owners)
        is_queued = LABEL in job["metadata"]["labels"]
        if is_child or not (is_queued or self.manages_all_jobs):
            return
        requests = (
            each["resources"]["requests"] for each in spec["template"]["spec"]["containers"]
        )
        needs = spec["parallelism"] * sum(millicores(each["cpu"]) for each in requests)
        if {"Complete", "Failed"} & {each["type"] for each in status.get("conditions", ())}:
            self.admitted.pop(name, None)
        elif name in self._evicted or self.admitted.get(name, needs) != needs:
            if not spec["suspend"]:
                self._suspend(name, True)
            elif not status.get("active"):
                self.admitted.pop(name, None)
                self._evicted.discard(name)
        elif name in self.admitted:
            if spec["suspend"]:
                self._suspend(name, False)
        elif not spec["suspend"]:
            self.escaped.append(name)
            self._suspend(name, True)
        elif (lack := sum(self.admitted.values()) + needs - int(self.cpus * 1000)) > 0:
            self._warn(
                name, f"insufficient unused quota for cpu in flavor lab, {lack}m more needed"
            )
        elif is_queued:
            self.admitted[name] = needs
            self._suspend(name, False)

    def _suspend(self, name, value):
        self._call("PATCH", f"{JOBS}/{name}", {"spec": {"suspend": value}})

    def _warn(self, name, text):
        if (name, text) not in self._said:
            self._said.add((name, text))
            about = {"kind": "Workload", "name": f"job-{name}-1a2b3", "namespace": NAMESPACE}
            event = {"metadata": {"generateName": "pending-"}, "involvedObject": about}
            message = f"couldn't assign flavors to pod set main: {text}"
            event |= {"type": "Warning", "reason": "Pending", "message": message}
            self._call("POST", f"/api/v1/namespaces/{NAMESPACE}/events", event)

    def _call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        self._connection.request(method, path, body and json.dumps(body), headers)
        return json.load(self._connection.getresponse())

    def _run(self):
        while not self._stopping.wait(0.2):
            jobs = self._call("GET", JOBS)["items"]
            for name in self.admitted.keys() - {job["metadata"]["name"] for job in jobs}:
                del self.admitted[name]
            for job in sorted(jobs, key=lambda job: job["metadata"]["creationTimestamp"]):
                self._reconcile(job)

    @contextlib.contextmanager
    def installed(self):
        with contextlib.ExitStack() as stack:
            self._add_definition(stack)
            self._add_webhook(stack)
            tls = ssl.create_default_context(cafile=PKI / "ca.crt")
            tls.load_cert_chain(PKI / "admin.crt", PKI / "admin.key")
            server = urlsplit(kubectl("config", "view", "--output=jsonpath={..server}"))
            self._connection = http.client.HTTPSConnection(server.netloc, context=tls)
            stack.callback(self._connection.close)
            (thread := threading.Thread(target=self._run, daemon=True)).start()
            stack.callback(thread.join)
            stack.callback(self._stopping.set)
            yield self

    def _add_definition(self, stack):
        name, schema = f"localqueues.{GROUP}", {"openAPIV3Schema": {"type": "object"}}
        spec = {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": "LocalQueue", "plural": "localqueues"},
            "versions": [{"name": "v1beta2", "served": True, "storage": True, "schema": schema}],
        }
        apply("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec=spec)
        stack.callback(kubectl, "delete", "customresourcedefinition", name)
        eventually(lambda: f"{GROUP}/v1beta2" in kubectl("api-versions"), "Kueue's API")

    def _add_webhook(self, stack):
        """Serve it on the loopback that the tests share with the API server."""
        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Webhook))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(PKI / "apiserver.crt", PKI / "apiserver.key")
        server.socket, server.kueue = tls.wrap_socket(server.socket, server_side=True), self
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(server.shutdown)
        rule = {"apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["jobs"]}
        hook = {
            "name": "jobs.kueue.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "rules": [{**rule, "operations": ["CREATE"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}},
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_port}/",
                "caBundle": base64.b64encode((PKI / "ca.crt").read_bytes()).decode(),
            },
        }
        kind = "MutatingWebhookConfiguration"
        apply("admissionregistration.k8s.io/v1", kind, NAMESPACE, webhooks=[hook])
        stack.callback(kubectl, "delete", kind, NAMESPACE)
        trial = "create", "job", "trial", "--image=trial", "--dry-run=server"
        self.manages_all_jobs = True
        eventually(lambda: kubectl(*trial, "--output=jsonpath={.spec.suspend}") == "true")
        self.manages_all_jobs = False


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        patch = base64.b64encode(json.dumps(self.server.kueue.defaults(request["object"])).encode())
        answer = {"allowed": True, "patchType": "JSONPatch", "patch": patch.decode()}
        body = json.dumps({**review, "response": {"uid": request["uid"], **answer}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details):
        pass


def millicores(text):
    return int(text[:-1]) if text.endswith("m") else 1000 * int(text)
