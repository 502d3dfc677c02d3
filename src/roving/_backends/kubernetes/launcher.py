"""Drivers in pods. A run is one Job, which owns its code, its secrets and its account."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from roving._backends import containers, errands
from roving._backends.base import JobStatus, Refusal
from roving._backends.kubernetes import manifests, states
from roving._backends.kubernetes.api import Object
from roving._backends.kubernetes.streams import execute
from roving._backends.kubernetes.workers import KubernetesBackend, job_name
from roving._backends.launcher import HIDDEN, DriverSpec, Launcher, Streams, WorkersJob
from roving._errors import RovingError, UsageError
from roving._notices import inform, notice
from roving._settings import Volume
from roving._shipping.recipe import base_image
from roving._standalone.keeper import SECONDS_TO_STOP

LONGEST_NAME = 48
# Secrets lie in the cluster's own database, so more than this goes by the volume.
MOST_BYTES_IN_SECRETS = 12 << 20
_SECONDS_OF_SILENCE = 30
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_NEEDED_TO_LAUNCH = (
    ("create", "batch", "jobs"),
    ("create", "", "secrets"),
    ("create", "", "serviceaccounts"),
    ("create", "rbac.authorization.k8s.io", "roles"),
    ("create", "rbac.authorization.k8s.io", "rolebindings"),
    ("get", "", "pods/log"),
    ("create", "", "pods/exec"),
)

# Run by the keeper when the command has failed by itself. A failure policy would do the same, but
# a Job that has one waits for ever for a pod whose node is cut off.
_NO_MORE_RESTARTS = """\
import os, ssl, sys, urllib.request as web
account = "/var/run/secrets/kubernetes.io/serviceaccount/"
token, namespace = (open(account + name).read().strip() for name in ("token", "namespace"))
host, port = (os.environ["KUBERNETES_SERVICE_" + part] for part in ("HOST", "PORT"))
host = f"[{host}]" if ":" in host else host
url = f"https://{host}:{port}/apis/batch/v1/namespaces/{namespace}/jobs/{sys.argv[1]}"
headers = {"Authorization": "Bearer " + token, "Content-Type": "application/merge-patch+json"}
request = web.Request(url, b'{"spec": {"backoffLimit": 0}}', headers, method="PATCH")
secure = web.HTTPSHandler(context=ssl.create_default_context(cafile=account + "ca.crt"))
try:
    web.build_opener(web.ProxyHandler({}), secure).open(request, timeout=20)
except OSError as error:
    sys.exit(f"Roving could not tell Kubernetes not to start this again: {error}.")
"""


class KubernetesLauncher(Launcher):
    keeps_files = False
    restarts_of_training = 10
    name_rule = f"use up to {LONGEST_NAME} lower-case letters, digits and '-', with a letter first"

    def __init__(self, backend: KubernetesBackend) -> None:
        self._backend = backend

    def valid_name(self, name: str) -> str:
        if len(name) <= LONGEST_NAME and re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
            return name
        words = "-".join(re.findall("[a-z0-9]+", name.lower()))
        words = (words if words[:1].isalpha() else f"run-{words}").strip("-")
        # The end often holds what tells runs apart, such as a seed.
        return words if len(words) <= LONGEST_NAME else words[: LONGEST_NAME - 16] + words[-16:]

    def check(self) -> None:
        api, denied = self._backend.api, []
        for verb, group, resource in _NEEDED_TO_LAUNCH:
            kind, _, part = resource.partition("/")
            asked = {"verb": verb, "group": group, "resource": kind, "subresource": part}
            review = {"spec": {"resourceAttributes": {**asked, "namespace": api.namespace}}}
            if not api.call("POST", _REVIEWS, review)["status"]["allowed"]:
                denied.append(f"{verb} {resource}")
        if denied:
            raise RovingError(
                f"In {api.namespace} you may not {', '.join(denied)}. "
                "Ask for the role that docs/kubernetes.md lists."
            )

    def up(self) -> None:
        api = self._backend.api
        try:
            api.create(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": api.namespace}}
            )
        except Refusal as refusal:
            if refusal.status not in (403, 409):  # If we may not make one, it may still be there.
                raise

    def render(self, spec: DriverSpec) -> str:
        import yaml

        objects = self._manifests(spec)
        for secret in (each for each in objects if each["kind"] == "Secret"):
            secret["data"] = dict.fromkeys(secret["data"], HIDDEN)
        return str(yaml.safe_dump_all(objects, sort_keys=False, allow_unicode=True))

    def _manifests(self, spec: DriverSpec) -> list[Object]:
        name, settings = spec.job_name, self._backend.settings
        hook = ["-I", "-c", _NO_MORE_RESTARTS, name] if settings.requeue > 0 else None
        place = self._place_for_parcel(spec)
        files = containers.inbox(spec, place[1] if place else "", no_more_restarts=hook)
        return manifests.driver(settings, name, spec, files)

    def _place_for_parcel(self, spec: DriverSpec) -> tuple[Volume, str] | None:
        if len(spec.parcel) <= MOST_BYTES_IN_SECRETS:
            return None
        folder = spec.orders["folder"]
        for volume in self._backend.settings.volumes:
            if volume.holds(folder):
                return volume, f"{folder}/code-{spec.id}.tar.gz"
        raise UsageError(
            f"The code is {len(spec.parcel) / 2**20:.0f} MB packed, and without a volume "
            f"Kubernetes can hold {MOST_BYTES_IN_SECRETS >> 20} MB of it. Add -v CLAIM, or name "
            "the large files in .rovingignore."
        )

    def launch(self, spec: DriverSpec) -> str:
        api = self._backend.api
        manifest, *belongings = self._manifests(spec)
        if place := self._place_for_parcel(spec):
            with self.mounted(place[0]) as helper, tempfile.NamedTemporaryFile() as parcel:
                errands.write_all(parcel.fileno(), spec.parcel)
                errands.upload(self, helper, parcel.name, place[1])
        job = api.create(manifest)
        name: str = job["metadata"]["name"]
        try:
            granted = [self._create_belonging(manifests.owned_by(each, job)) for each in belongings]
            # Without its role, a driver could not say that a failure is its own, and final.
            once = {} if all(granted) else {"backoffLimit": 0}
            api.patch(f"jobs/{name}", {"spec": {"suspend": False, **once}})
        except BaseException:
            with contextlib.suppress(Refusal):
                self.remove(name)
            raise
        return name

    def _create_belonging(self, manifest: Object) -> bool:
        """A program that starts no pods can do without a role."""
        try:
            self._backend.api.create(manifest)
        except Refusal as refusal:
            if not manifest["kind"].startswith("Role") or refusal.status not in (403, 404):
                raise
            notice(
                "You may not give the driver a role, so it can start no pods, and will not be "
                "requeued. Set `service_account` to one that has the rights in "
                "docs/kubernetes.md, or use --workers-on local."
            )
            return False
        return True

    def look(self, job: str) -> JobStatus | None:
        if not (found := self._backend.api.get(f"jobs/{job}")):
            return None
        return states.of_driver(found, self._pods(job), self._backend.warnings)

    def _pods(self, job: str, index: str = "") -> list[Object]:
        pods = self._backend.api.items("pods", labelSelector=f"{manifests.JOB}={job}")
        if index:
            pods = [pod for pod in pods if pod["metadata"]["annotations"][manifests.INDEX] == index]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        for pod in self._pods(job):
            name, state = pod["metadata"]["name"], states.container_state(pod)
            if "terminated" in state or states.is_live(pod):
                try:
                    yield from self._log(name, follow, cursor)
                except ConnectionError:
                    continue
                except Refusal as refusal:
                    if refusal.status in (401, 403):
                        notice(f"The run's output cannot be shown. {refusal}")

    def _log(self, pod: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        seen = cursor.get(pod, b"")
        query = {"container": states.CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if seen:
            query["sinceTime"] = seen.decode()
        for line in self._backend.api.lines(f"pods/{pod}/log", _SECONDS_OF_SILENCE, **query):
            stamp, _, text = line.partition(b" ")
            if stamp[:4].isdigit() and stamp > seen:
                cursor[pod] = max(stamp, cursor.get(pod, b""))
                yield 1, text

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        name, _, index = job_name(worker.id).rpartition("-") if worker else (job, "", "")
        pods = list(filter(states.is_live, self._pods(name, index)))
        if not pods:
            raise RovingError(f"The job {worker.id if worker else job} has no running pod.")
        pod, command = pods[-1]["metadata"]["name"], containers.in_project(command)
        try:
            return execute(self._backend.api, pod, states.CONTAINER, command, streams)
        except BrokenPipeError:
            raise
        except (ConnectionError, TimeoutError) as error:
            raise Refusal(f"The connection to the pod {pod} broke: {error}") from None

    def stop(self, job: str) -> None:
        """Suspended first, so that the driver keeps its account while it saves and tidies up."""
        self._backend.api.patch(f"jobs/{job}", {"spec": {"suspend": True}})
        deadline = time.monotonic() + SECONDS_TO_STOP + 15
        while time.monotonic() < deadline and any(map(states.is_live, self._pods(job))):
            time.sleep(0.25)
        self.remove(job)

    def remove(self, job: str) -> None:
        self._backend.api.delete(f"jobs/{job}")

    def notes(self) -> dict[str, str]:
        jobs = self._backend.api.items("jobs", labelSelector=f"{manifests.ROLE}=driver")
        return {j["metadata"]["name"]: j["metadata"]["annotations"][manifests.NOTE] for j in jobs}

    def remove_leftovers(self) -> list[str]:
        """Only those that have ended: another's driver may be waiting for the rest."""
        jobs = self._backend.api.items(
            "jobs", labelSelector=f"{manifests.ROLE} in (workers,helper)"
        )
        names = [
            job["metadata"]["name"]
            for job in jobs
            if {"Complete", "Failed"} & {c["type"] for c in job["status"].get("conditions", ())}
        ]
        for name in names:
            self.remove(name)
        return names

    @contextlib.contextmanager
    def mounted(self, volume: Volume) -> Iterator[str]:
        self._backend.check_claim(volume)
        settings = self._backend.settings
        settings = settings._replace(image=settings.image or base_image(settings))
        name = job_name(f"copy-{os.urandom(4).hex()}")
        self._backend.api.create(manifests.helper(settings, name, volume))
        try:
            self._wait_for_helper(name, volume)
            yield name
        finally:
            self.remove(name)

    def _wait_for_helper(self, name: str, volume: Volume) -> None:
        began, said = time.monotonic(), ""
        while (status := self.look(name) or JobStatus("ended", "was deleted")).state != "running":
            waited = time.monotonic() - began
            if status.state == "ended" or waited > self._backend.settings.start_timeout:
                fate = (
                    status.reason
                    if status.state == "ended"
                    else f"is still pending: {status.reason}"
                )
                advice = " It needs an image with Python (--image)." if "image" in fate else ""
                raise RovingError(
                    f"Cannot reach the claim {volume.source}: the pod that was to mount it "
                    f"{fate}.{advice}"
                )
            if status.reason not in ("", said):
                inform(f"Waiting for a pod to mount {volume.source}: {(said := status.reason)}")
            time.sleep(min(0.1 + waited / 10, 3))
