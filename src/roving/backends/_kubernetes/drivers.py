"""Drivers in pods. A run is one Job, which owns its code, its secrets and its account."""

import contextlib
import functools
import hashlib
import os
import posixpath
import re
import time
from collections.abc import Iterator
from typing import Any

from roving._bundle import credentials, programs
from roving._errors import RovingError, UsageError
from roving._messages import notice
from roving._runner.job_runner import SECONDS_TO_STOP
from roving.backends import (
    HIDDEN,
    DriverJobs,
    DriverSpec,
    EngineError,
    JobStatus,
    Streams,
    Volume,
    WorkersJob,
)
from roving.backends import _containers as containers
from roving.backends._kubernetes import manifests, states
from roving.backends._kubernetes.api import Object, execute
from roving.backends._kubernetes.cluster import Cluster
from roving.backends._kubernetes.manifests import job_name
from roving.backends._kubernetes.storage import CannotShare, OnClaim

LONGEST_NAME = 48
# Secrets lie in the cluster's own database, so more than this goes on a claim.
MOST_BYTES_IN_SECRETS = 12 << 20
_MOST_BYTES_FOR_EACH_RUN = 2 << 20
_NOT_SHARED = (
    "The code is too large for Secrets and cannot be shared, so each run is sent its own copy. {} "
    "To store it once, add -v CLAIM, or set `storage_class` to one that several nodes can mount."
)
_CodePlace = tuple[Volume, str]
"""A claim, and the path of a bundle on it."""
_SECONDS_OF_SILENCE = 30
# If the command has just ended, this runs in the other container, which has no inbox.
_STOP_RUNNER = f"test ! -d {containers.INBOX} || kill -TERM 1"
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


class KubernetesDrivers(DriverJobs):
    """Drivers in pods. A job is its Job's name."""

    keeps_output = False  # A node keeps only the last 10 MB of a pod's log.
    default_requeue = 10
    name_rule = f"use up to {LONGEST_NAME} lower-case letters, digits and '-', with a letter first"

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster.settings)
        self._cluster = cluster
        self.claims = OnClaim(cluster, self)

    def valid_name(self, name: str) -> str:
        if len(name) <= LONGEST_NAME and re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
            return name
        words = "-".join(re.findall("[a-z0-9]+", name.lower()))
        words = (words if words[:1].isalpha() else f"run-{words}").strip("-")
        # The end often holds what tells runs apart, such as a seed.
        return words if len(words) <= LONGEST_NAME else words[: LONGEST_NAME - 16] + words[-16:]

    def check(self) -> None:
        api = self._cluster.api
        denied = [f"{need[0]} {need[2]}" for need in _NEEDED_TO_LAUNCH if not self._may(*need)]
        if denied:
            raise RovingError(
                f"In {api.namespace} you may not {', '.join(denied)}. "
                "Ask for the role that Roving's manual lists for Kubernetes."
            )

    def _may(self, verb: str, group: str, resource: str) -> bool:
        api, (kind, _, part) = self._cluster.api, resource.partition("/")
        asked = {"verb": verb, "group": group, "resource": kind, "subresource": part}
        review = {"spec": {"resourceAttributes": {**asked, "namespace": api.namespace}}}
        return bool(api.call("POST", _REVIEWS, review)["status"]["allowed"])

    def up(self) -> None:
        api = self._cluster.api
        try:
            api.create(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": api.namespace}}
            )
        except EngineError as refusal:
            if refusal.status not in (403, 409):  # If we may not make one, it may still be there.
                raise

    def render(self, spec: DriverSpec) -> str:
        import yaml

        settings, shared = self.settings, self._shared_place(spec)
        objects = self._manifests(spec, shared)
        if self._has_own_claim(spec, shared):
            objects.append(manifests.own_claim(settings, spec.job_name, spec.annotation))
        if shared:
            objects.append(manifests.code_claim(settings, shared[0].source, len(spec.bundle)))
        for secret in (each for each in objects if each["kind"] == "Secret"):
            secret["data"] = dict.fromkeys(secret["data"], HIDDEN)
        return credentials.hidden(yaml.safe_dump_all(objects, sort_keys=False, allow_unicode=True))

    def _can_have_claim(self, spec: DriverSpec) -> bool:
        has_no_volume = spec.runner["folder"].startswith(f"{manifests.OWN_FILES}/")
        return has_no_volume and not self.claims.why_no_claim

    def _has_own_claim(self, spec: DriverSpec, shared: _CodePlace | None) -> bool:
        holds_code = len(spec.bundle) > MOST_BYTES_IN_SECRETS and not shared
        return (holds_code or not self.settings.discard) and self._can_have_claim(spec)

    def _manifests(self, spec: DriverSpec, shared: _CodePlace | None) -> list[Object]:
        """Return the Job, and then the Secrets and the account that it owns."""
        name, settings = spec.job_name, self.settings
        _, *arguments = programs.command(self.python, f"{__package__}.no_restarts", name)
        hook = arguments if settings.requeue > 0 else None
        place = shared or self._place_beside_folder(spec)
        files = containers.inbox(spec, place[1] if place else "", no_more_restarts=hook)
        is_large = not place and len(spec.bundle) > _MOST_BYTES_FOR_EACH_RUN
        inbox = manifests.inbox_of(name, files, is_large and self._may_share_secrets)
        has_claim, packages = self._has_own_claim(spec, shared), self._cluster.packages
        return manifests.driver(settings, name, spec, inbox, has_claim, packages, place)

    @functools.cached_property
    def _may_share_secrets(self) -> bool:
        return self.settings.dry_run or self._may("patch", "", "secrets")

    @functools.cached_property
    def _shares_claims(self) -> bool:
        """Whether to try a shared claim for code. A sweep stops trying at its first refusal."""
        if self.settings.dry_run or self._may("patch", "", "persistentvolumeclaims"):
            return True
        notice(_NOT_SHARED.format("You may not patch claims."))
        return False

    def _shared_place(self, spec: DriverSpec) -> _CodePlace | None:
        """Find where runs with no volume can share code that is too large for Secrets."""
        is_large = len(spec.bundle) > MOST_BYTES_IN_SECRETS
        if is_large and self._can_have_claim(spec) and self._shares_claims:
            return self.claims.place_for_shared_code(spec.bundle)
        return None

    def _place_beside_folder(self, spec: DriverSpec) -> _CodePlace | None:
        """Find a place for large code that is not shared: on the claim of the run folder."""
        if len(spec.bundle) <= MOST_BYTES_IN_SECRETS:
            return None
        folder, volumes = spec.runner["folder"], self.settings.volumes
        if self._can_have_claim(spec):
            volumes = [Volume(spec.job_name, manifests.OWN_FILES)]
        if volume := next((volume for volume in volumes if volume.holds(folder)), None):
            # Under the run folder's first part, since the claim's top may not be writable.
            top = folder.removeprefix(volume.destination).lstrip("/").partition("/")[0]
            name = f"{hashlib.sha256(spec.bundle).hexdigest()[:32]}.tar.gz"
            return volume, posixpath.join(volume.destination, top, ".roving-code", name)
        raise UsageError(
            f"The code is {len(spec.bundle) / 2**20:.0f} MB packed, and without a claim "
            f"Kubernetes can hold {MOST_BYTES_IN_SECRETS >> 20} MB of it. Add -v CLAIM, or name "
            "the large files in .rovingignore."
        )

    def submit(self, spec: DriverSpec) -> str:
        api, name, shared = self._cluster.api, spec.job_name, self._shared_place(spec)
        manifest, *belongings = self._manifests(spec, shared)
        # It is suspended, and comes first so that the claim for its code always has an owner.
        job = api.create(manifest)
        try:
            if not shared or self._join(spec, shared, job):
                self._start(spec, shared, job, belongings)
                return name
        except BaseException:
            with contextlib.suppress(EngineError):
                self.remove(name)
                self.claims.release(name)
            raise
        self.remove(name)  # Its pod's claims cannot be changed.
        return self.submit(spec)

    def _join(self, spec: DriverSpec, shared: _CodePlace, job: Object) -> bool:
        """Give a Job its share in the claim for its code. False if it must look elsewhere."""
        try:
            return self.claims.share_code(spec.bundle, *shared, job)
        except CannotShare as error:
            notice(_NOT_SHARED.format(error))
            self._shares_claims = False
            return False

    def _start(
        self, spec: DriverSpec, shared: _CodePlace | None, job: Object, belongings: list[Object]
    ) -> None:
        api, name = self._cluster.api, spec.job_name
        if self._has_own_claim(spec, shared):
            api.create(manifests.own_claim(self.settings, name, spec.annotation))
        if not shared and (place := self._place_beside_folder(spec)):
            self.claims.upload_code(spec.bundle, *place)
        granted = [self._create_belonging(manifests.owned_by(each, job)) for each in belongings]
        # Without its role, a driver could not say that a failure is its own, and final.
        once = {} if all(granted) else {"backoffLimit": 0}
        api.patch(f"jobs/{name}", {"spec": {"suspend": False, **once}})

    def _create_belonging(self, manifest: Object) -> bool:
        """Create what a Job owns. Returns False if a role is refused, which is not fatal."""
        try:
            self._cluster.api.create(manifest)
        except EngineError as refusal:
            name = manifest["metadata"]["name"]
            if refusal.status == 409 and name.startswith(manifests.SHARED_PREFIX):
                owner = manifest["metadata"]["ownerReferences"][0]
                is_shared = self._cluster.api.add_owner(f"secrets/{name}", owner)
                return is_shared or self._create_belonging(manifest)
            if not manifest["kind"].startswith("Role") or refusal.status not in (403, 404):
                raise
            notice(
                "You may not give the driver a role, so it can start no pods, and will not be "
                "requeued. Set `service_account` to one that has the rights that Roving's manual "
                "lists for Kubernetes, or use --workers-on local."
            )
            return False
        return True

    def status(self, job: str) -> JobStatus | None:
        if not (found := self._cluster.api.get(f"jobs/{job}")):
            return None
        return states.of_driver(found, self._pods(job), self._cluster.warnings)

    def _pods(self, job: str, index: str = "") -> list[Object]:
        pods = self._cluster.api.items("pods", labelSelector=f"{manifests.JOB}={job}")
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
                except EngineError as refusal:
                    if refusal.status in (401, 403):
                        notice(f"The run's output cannot be shown. {refusal}")

    def _log(self, pod: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        seen = cursor.get(pod, b"")
        query = {"container": states.CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if seen:
            query["sinceTime"] = seen.decode()
        for line in self._cluster.api.lines(f"pods/{pod}/log", _SECONDS_OF_SILENCE, **query):
            stamp, _, text = line.partition(b" ")
            if stamp[:4].isdigit() and stamp > seen:
                cursor[pod] = max(stamp, cursor.get(pod, b""))
                yield 1, text

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        name, _, index = job_name(worker.id).rpartition("-") if worker else (job, "", "")
        pods = list(filter(states.container_to_enter, self._pods(name, index)))
        if not pods:
            raise RovingError(f"The job {worker.id if worker else job} has no running pod.")
        pod, command = pods[-1]["metadata"]["name"], containers.in_project(command)
        try:
            return execute(
                self._cluster.api, pod, states.container_to_enter(pods[-1]), command, streams
            )
        except BrokenPipeError:
            raise
        except (ConnectionError, TimeoutError) as error:
            raise EngineError(f"The connection to the pod {pod} broke: {error}") from None

    def stop(self, job: str) -> None:
        """Suspend the Job, so that the driver keeps its account while it saves, and then remove it.

        A pod that holds its run's files must stay, so there only the command is stopped.
        """
        is_held = any(map(states.has_started_with_holder, self._pods(job)))
        if is_held:
            with open(os.devnull, "w") as nowhere, contextlib.suppress(RovingError):
                streams = Streams(None, nowhere.fileno(), nowhere.fileno())
                self.execute(job, ["sh", "-c", _STOP_RUNNER], streams)
        else:
            self._cluster.api.patch(f"jobs/{job}", {"spec": {"suspend": True}})
        deadline = time.monotonic() + SECONDS_TO_STOP + 15
        while time.monotonic() < deadline and any(map(states.is_live, self._pods(job))):
            time.sleep(0.25)
        if not is_held:
            self.remove(job)

    def remove(self, job: str) -> None:
        self._cluster.api.delete(f"jobs/{job}")

    def annotations(self) -> dict[str, str]:
        api, drivers = self._cluster.api, f"{manifests.ROLE}=driver"
        found = api.items("jobs", labelSelector=drivers)
        with contextlib.suppress(EngineError):  # A run's claim may have outlasted its Job.
            found += api.items("persistentvolumeclaims", labelSelector=drivers)
        live = (each["metadata"] for each in found if "deletionTimestamp" not in each["metadata"])
        return {each["name"]: each["annotations"][manifests.ANNOTATION] for each in live}

    def remove_leftovers(self) -> list[str]:
        """Remove workers' and helpers' Jobs that have ended. A live driver may await the rest."""
        jobs = self._cluster.api.items(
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
