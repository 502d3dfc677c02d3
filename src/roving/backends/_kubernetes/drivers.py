"""Drivers in pods. A run is one Job, which owns its code, its secrets and its account."""

import contextlib
import functools
import hashlib
import json
import math
import os
import posixpath
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from roving._bundle import credentials, programs
from roving._errors import QueueFull, RovingError, UsageError
from roving._messages import notice
from roving._runner.job_runner import SECONDS_TO_STOP, is_clean_stop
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
from roving.backends._kubernetes import first_pull, kueue, limits, manifests, no_restarts, states
from roving.backends._kubernetes.access import Access
from roving.backends._kubernetes.api import Object, execute, is_deleted, quota_as_full_queue
from roving.backends._kubernetes.cluster import Cluster
from roving.backends._kubernetes.manifests import job_name
from roving.backends._kubernetes.storage import CannotShare, OnClaim, code_claim, own_claim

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
_SECONDS_TO_END = SECONDS_TO_STOP + 15
_SECONDS_OF_SAME_LISTING = 1.0
_MOST_JOBS_IN_LISTING = 100


class KubernetesDrivers(DriverJobs):
    """Drivers in pods. A job is its Job's name."""

    keeps_output = False  # A node keeps only the last 10 MB of a pod's log.
    default_requeue = 10
    name_rule = f"use up to {LONGEST_NAME} lower-case letters, digits and '-', with a letter first"

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster.settings)
        self._cluster = cluster
        self._access = Access(cluster)
        self._listing = _Listing(cluster)
        self.claims = OnClaim(cluster, self)

    def valid_name(self, name: str) -> str:
        if len(name) <= LONGEST_NAME and re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
            return name
        words = "-".join(re.findall("[a-z0-9]+", name.lower()))
        words = (words if words[:1].isalpha() else f"run-{words}").strip("-")
        # The end often holds what tells runs apart, such as a seed.
        return words if len(words) <= LONGEST_NAME else words[: LONGEST_NAME - 16] + words[-16:]

    def check(self) -> None:
        self._access.check()

    def check_controller(self) -> None:
        self._access.check_controller()

    def up(self) -> None:
        api = self._cluster.api
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": api.namespace}}
        with EngineError.ignoring(403, 409):  # If we may not make one, it may still be there.
            api.create(namespace)

    def render(self, spec: DriverSpec) -> str:
        import yaml

        settings, shared = self.settings, self._shared_place(spec)
        objects = self._manifests(spec, shared)
        if self._has_own_claim(spec, shared):
            objects.append(own_claim(settings, spec.job_name, spec.annotation))
        if shared:
            objects.append(code_claim(settings, shared[0].source, len(spec.bundle)))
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
        """Return the Job, and then the account and the Secrets that it owns.

        Its own files come last. Its pod waits for them, even if Kueue admits the Job at once.
        """
        name, place = spec.job_name, shared or self._place_beside_folder(spec)
        account, access = self._access.account_for(spec)
        hook, first = None, {}
        if account and self.settings.requeue > 0:
            _, *hook = programs.command(self.python, no_restarts.__name__, name)
            reason = JobStatus.exited(no_restarts.KILLED, out_of_memory=True).reason
            facts = name, spec.runner["folder"], spec.id, f"Its job {reason.rstrip('.')}."
            first = {containers.FIRST: programs.script(no_restarts.__name__, *facts).encode()}
        files = containers.inbox(spec, place[1] if place else "", no_more_restarts=hook) | first
        inbox = self._in_secrets(name, files, "parcel-")
        packages = self._in_secrets(f"{name}-packages", self._cluster.packages, "archive-")
        job = manifests.driver(
            self.settings,
            spec,
            self._cluster.rules,
            account=account,
            inbox=inbox,
            packages=packages,
            has_claim=self._has_own_claim(spec, shared),
            bundle=place,
        )
        values = {f"{name}-secrets": {k: os.fsencode(v) for k, v in spec.secrets.items()}}
        secrets = (values | packages | inbox).items()
        return [job, *access, *(manifests.secret(*secret) for secret in secrets if secret[1])]

    def _in_secrets(
        self, name: str, files: Mapping[str, bytes], parts: str
    ) -> dict[str, dict[str, bytes]]:
        """Divide files among Secrets. Runs share an archive's `parts` if those are large."""
        size = sum(len(data) for key, data in files.items() if key.startswith(parts))
        is_shared = size > _MOST_BYTES_FOR_EACH_RUN and self._may_share_secrets
        return manifests.in_secrets(name, files, parts if is_shared else "")

    @functools.cached_property
    def _may_share_secrets(self) -> bool:
        return self._access.may("patch", "", "secrets")

    @functools.cached_property
    def _shares_claims(self) -> bool:
        """Whether to try a shared claim for code. A sweep stops trying at its first refusal."""
        if self._access.may("patch", "", "persistentvolumeclaims"):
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

    @quota_as_full_queue()
    def submit(self, spec: DriverSpec) -> str:
        api, name, shared = self._cluster.api, spec.job_name, self._shared_place(spec)
        if any(map(limits.has_one_job_left, api.visible("resourcequotas") or ())):
            raise QueueFull(
                f"The quota of {api.namespace} has room for just one more Job, and a run needs "
                "another for its workers or to fetch its files. `roving clean` removes ended runs."
            )
        manifest, *belongings = self._manifests(spec, shared)
        # It is suspended, and comes first so that the claim for its code always has an owner.
        job = api.create(manifest)
        try:
            if not shared or self._join(spec, shared, job):
                self._start(spec, shared, job, belongings)
                if self.settings.detach:
                    first_pull.check(self._cluster, job)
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
            api.create(own_claim(self.settings, name, spec.annotation))
        if not shared and (place := self._place_beside_folder(spec)):
            self.claims.upload_code(spec.bundle, *place)
        for belonging in belongings:
            self._create_belonging(manifests.owned_by(belonging, job))
        if not kueue.queue_of_job(job):
            api.patch(f"jobs/{name}", {"spec": {"suspend": False}})

    def _create_belonging(self, manifest: Object) -> None:
        """Create what a Job owns, or give it a share in a Secret that another run has made."""
        api, name = self._cluster.api, manifest["metadata"]["name"]
        (owner,) = manifest["metadata"]["ownerReferences"]
        if not name.startswith(manifests.SHARED_PREFIX):
            api.create(manifest)
            return
        while not api.add_owner(f"secrets/{name}", owner):
            with EngineError.ignoring(409):
                api.create(manifest)
                return

    def status(self, job: str) -> JobStatus | None:
        found = self._listing.take(job)
        status = states.of_driver(*found, self._cluster.warnings) if found else None
        if not status or status.state == "ended":  # A listing may be out of date.
            status = self._cluster.status_of(job)
        if status and status.state != "ended":
            self._listing.follow(job)
        return status

    def _pods(self, job: str, number: str = "") -> list[Object]:
        pods = self._cluster.pods_of(job)
        return [pod for pod in pods if not number or manifests.number_of(pod) == number]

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
        query = {
            "container": no_restarts.CONTAINER,
            "timestamps": "true",
            "follow": str(follow).lower(),
        }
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
        name, _, number = job_name(worker.id).rpartition("-") if worker else (job, "", "")
        pods = list(filter(states.container_to_enter, self._pods(name, number)))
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

    def stop(self, job: str) -> int | None:
        """End the Job's pod, so that the driver keeps its account while it saves, and then the Job.

        It is left with room for no pod, since Kueue would undo a suspension. A pod that holds its
        run's files must stay, so there only the command is stopped.
        """
        self._listing.forget(job)
        listing = self._cluster.api.call("GET", "pods", labelSelector=manifests.selector(job))
        is_held = any(map(states.has_started_with_holder, listing["items"]))
        if is_held:
            with open(os.devnull, "w") as nowhere, contextlib.suppress(RovingError):
                streams = Streams(None, nowhere.fileno(), nowhere.fileno())
                self.execute(job, ["sh", "-c", _STOP_RUNNER], streams)
        else:
            self._cluster.api.patch(f"jobs/{job}", {"spec": {"parallelism": 0}})
        deadline, exit_status = time.monotonic() + _SECONDS_TO_END, None
        if self.settings.discard and any(map(states.is_live, listing["items"])):
            exit_status = self._await_exit(job, listing["metadata"]["resourceVersion"])
        while time.monotonic() < deadline and any(map(states.is_live, self._pods(job))):
            time.sleep(0.25)
        if not is_held:
            self.remove(job)
        return exit_status

    def _await_exit(self, job: str, version: str) -> int | None:
        """Watch a pod end, since it is deleted too soon after that for a poll to see how."""
        query = {"labelSelector": manifests.selector(job), "resourceVersion": version}
        watch = self._cluster.api.lines("pods", _SECONDS_TO_END, watch="true", **query)
        with contextlib.suppress(ConnectionError, EngineError, ValueError):
            for event in map(json.loads, watch):
                if event["type"] == "ERROR":
                    break
                if ending := states.container_state(event["object"]).get("terminated"):
                    # In place of 0, a job runner that may be restarted asks for that.
                    status = 0 if ending["exitCode"] == os.EX_TEMPFAIL else ending["exitCode"]
                    return 0 if is_clean_stop(status, self.settings.signal) else status
                if not states.is_live(event["object"]):
                    break
        return None

    def remove(self, job: str) -> None:
        self._listing.forget(job)
        self._cluster.api.delete(f"jobs/{job}")

    def annotations(self) -> dict[str, str]:
        api, drivers = self._cluster.api, f"{manifests.ROLE}=driver"
        found = api.items("jobs", labelSelector=drivers)
        with contextlib.suppress(EngineError):  # A run's claim may have outlasted its Job.
            found += api.items("persistentvolumeclaims", labelSelector=drivers)
        live = (each["metadata"] for each in found if not is_deleted(each))
        return {each["name"]: each["annotations"][manifests.ANNOTATION] for each in live}

    def remove_leftovers(self) -> list[str]:
        """Remove workers' and helpers' Jobs that have ended. A live driver may await the rest."""
        jobs = self._cluster.api.items(
            "jobs", labelSelector=f"{manifests.ROLE} in (workers,helper)"
        )
        names = [
            job["metadata"]["name"]
            for job in jobs
            if {"Complete", "Failed"} & states.conditions_of(job).keys()
        ]
        for name in names:
            self.remove(name)
        return names


class _Listing:
    """The live Jobs that one process follows, so that a sweep's round costs two requests in all."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._lock = cluster, threading.Lock()
        self._followed: dict[str, None] = {}  # In the order in which they will be asked about.
        self._found: dict[str, tuple[Object, list[Object]]] = {}
        self._made = -math.inf

    def follow(self, job: str) -> None:
        with self._lock:
            self._followed[job] = None

    def forget(self, job: str) -> None:
        with self._lock:
            self._followed.pop(job, None)

    def take(self, job: str) -> tuple[Object, list[Object]] | None:
        """Return a followed Job and its pods, if others are followed too, and follow it no more."""
        with self._lock:
            if job not in self._followed:
                return None
            del self._followed[job]
            is_old = time.monotonic() - self._made > _SECONDS_OF_SAME_LISTING
            if is_old or job not in self._found:
                self._found = self._list(job) if self._followed else {}
                self._made = time.monotonic()
            return self._found.pop(job, None)

    def _list(self, job: str) -> dict[str, tuple[Object, list[Object]]]:
        names = [job, *self._followed][:_MOST_JOBS_IN_LISTING]
        jobs = self._cluster.api.visible("jobs", labelSelector=manifests.selector(*names)) or ()
        found = {each["metadata"]["name"]: (each, list[Object]()) for each in jobs}
        for pod in self._cluster.pods_of(*names):
            if (name := pod["metadata"]["labels"][manifests.JOB]) in found:
                found[name][1].append(pod)
        return found
