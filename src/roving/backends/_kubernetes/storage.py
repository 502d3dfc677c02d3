"""A run's files on Kubernetes, where a pod's own files end with it.

They go on the user's claim, or else on a claim of the run's own. That one has no owner, so it
outlasts its Job, and is deleted once it has been fetched. Where the cluster gives no claim, a
second container keeps the pod alive until then.

Code that is too large for Secrets goes on a claim that is named by its content, and that the Jobs
of all runs with that code own. That needs a class whose claims several nodes can mount: sharing a
disk would tie all those runs to one node, and serving it would take a pod that outlives the client.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import posixpath
import tempfile
import time
from collections.abc import Callable, Iterator

from roving._bundle.recipe import base_image
from roving._config.schema import PERSISTENT
from roving._errors import RovingError, UsageError
from roving._messages import inform, notice
from roving._runner.disk import write_all
from roving.backends import (
    DriverJobs,
    EngineError,
    Files,
    Gone,
    JobStatus,
    NotThere,
    Place,
    RemoteStorage,
    Settings,
    Volume,
    once_per_session,
    storage_session,
)
from roving.backends import _containers as containers
from roving.backends._kubernetes import manifests, states
from roving.backends._kubernetes.api import Object, is_deleted, is_over_quota
from roving.backends._kubernetes.cluster import Cluster
from roving.backends._kubernetes.manifests import job_name

_FILLED = "roving/filled"
_Mounted = contextlib.AbstractContextManager[Files]


class CannotShare(RovingError):
    """The cluster gives no claim for code that runs on several nodes could mount."""


def own_claim(settings: Settings, name: str, annotation: str) -> Object:
    """Describe the claim of a run that has no volume. It has no owner, and so outlasts the Job."""
    claim = _claim(settings, name, "ReadWriteOnce", settings.options.claim_size)
    claim["metadata"]["labels"] |= {manifests.ROLE: "driver", manifests.JOB: name}
    claim["metadata"]["annotations"] = {manifests.ANNOTATION: annotation}
    return claim


def code_claim(settings: Settings, name: str, size: int) -> Object:
    """Describe the claim for code of `size` bytes. Drivers on any node mount it."""
    claim = _claim(settings, name, "ReadWriteMany", 1024 + (size >> 20))
    claim["metadata"]["labels"][manifests.ROLE] = "code"
    return claim


def _claim(settings: Settings, name: str, mode: str, megabytes: int) -> Object:
    claim = manifests.head("v1", "PersistentVolumeClaim", name)
    size = {"storage": f"{megabytes}Mi"}
    claim["spec"] = {"accessModes": [mode], "resources": {"requests": size}}
    if settings.options.storage_class:
        claim["spec"]["storageClassName"] = settings.options.storage_class
    return claim


class OnClaim(RemoteStorage):
    """Kubernetes' storage: claims, which are reached through a pod that mounts them."""

    opens_volumes = True

    def __init__(self, cluster: Cluster, drivers: DriverJobs) -> None:
        self._cluster, self._drivers = cluster, drivers
        self._uploaded: set[tuple[Volume, str]] = set()

    def own_place(self, name: str, run_id: str) -> Place:
        return Place(f"{manifests.OWN_FILES}/runs/{name}", stash=f"{manifests.OWN_FILES}/stash")

    @functools.cached_property
    def why_no_claim(self) -> str:
        """Why a run cannot have a claim of its own; empty if it can.

        A trial creation tells, since few users may list a cluster's StorageClasses.
        """
        settings = self._cluster.settings
        if settings.dry_run:
            return ""
        trial = own_claim(settings, f"roving-trial-{os.urandom(4).hex()}", "")
        try:
            made = self._cluster.api.call("POST", "persistentvolumeclaims", trial, dryRun="All")
        except EngineError as refusal:
            if refusal.status == 404 and settings.up:  # Its namespace is yet to be made.
                return ""
            if refusal.status != 403:
                raise
            return str(refusal).partition(" Ask the")[0]
        return "" if made["spec"].get("storageClassName") else "It has no default StorageClass."

    def check(self, settings: Settings) -> None:
        has_volume = any(not volume.read_only for volume in settings.volumes)
        if settings.detach and not (has_volume or settings.discard) and self.why_no_claim:
            step = "Set `storage_class`"
            if "exceeded quota" in self.why_no_claim:
                step = "Free ended runs' claims with `roving clean`, lower `claim_size`"
            raise UsageError(
                f"{settings.target} gives this run no claim, so its files would be lost. "
                f"{self.why_no_claim} {step}, add -v CLAIM, stay attached, or give --discard if "
                "the files need not be kept."
            )

    def waits_for_fetch(self) -> str:
        return "in its pod" if self.why_no_claim else "on a claim of its own"

    def release(self, job: str) -> None:
        if self._has_claim(job):
            self._cluster.api.delete(f"persistentvolumeclaims/{job}")

    def _has_claim(self, job: str) -> bool:
        """Whether a claim was made for this job, and is still there."""
        with EngineError.ignoring(403):  # Whoever may not see claims has been given none.
            claim = self._cluster.api.get(f"persistentvolumeclaims/{job}")
            if claim and not is_deleted(claim):
                return bool(claim["metadata"].get("labels", {}).get(manifests.JOB) == job)
        return False

    def upload_code(self, bundle: bytes, volume: Volume, path: str) -> None:
        """Put code on a claim that outlasts its run, unless an earlier run has."""
        if (volume, path) not in self._uploaded:
            self._upload(bundle, volume, path)
            self._uploaded.add((volume, path))

    def _upload(self, bundle: bytes, volume: Volume, path: str) -> None:
        with self.mounted(volume) as files, tempfile.NamedTemporaryFile() as copy:
            if not files.exists(path):
                write_all(copy.fileno(), bundle)
                files.upload(copy.name, path)

    def place_for_shared_code(self, bundle: bytes) -> tuple[Volume, str]:
        """Name the claim and the path that runs with this code share. It may not exist yet."""
        settings = self._cluster.settings
        # Only the user who stored the code can read it.
        hashed = hashlib.sha256(repr(containers.user_and_group(settings.options.user)).encode())
        hashed.update(bundle)
        names = (
            f"{manifests.SHARED_PREFIX}{hashed.hexdigest()[:32]}-{n}" for n in itertools.count()
        )
        name = next(name for name in names if settings.dry_run or not self._is_going(name))
        return Volume(name, manifests.SHARED_CODE), f"{manifests.SHARED_CODE}/parcel.tar.gz"

    def _is_going(self, name: str) -> bool:
        """Whether a claim has lost its last owner. It keeps its name while a pod still has it."""
        claim = self._cluster.api.get(f"persistentvolumeclaims/{name}")
        return bool(claim and is_deleted(claim))

    def share_code(self, bundle: bytes, volume: Volume, path: str, job: Object) -> bool:
        """Make a Job an owner of the claim for its code, and see that the code is on it.

        Returns False if the claim has just lost its last owner, so that another name is needed.
        """
        api, claim = self._cluster.api, f"persistentvolumeclaims/{volume.source}"
        manifest = code_claim(self._cluster.settings, volume.source, len(bundle))
        manifest = manifests.owned_by(manifest, job)
        try:
            api.create(manifest)
        except EngineError as refusal:
            if refusal.status == 403:
                raise CannotShare(str(refusal).partition(" Ask the")[0]) from None
            if refusal.status != 409:
                raise
            if not api.add_owner(claim, manifest["metadata"]["ownerReferences"][0]):
                return False
        if not (found := api.get(claim)) or is_deleted(found):
            return False
        if _FILLED not in found["metadata"].get("annotations", {}):
            try:
                self._upload(bundle, volume, path)
            except EngineError:  # That says nothing of the class.
                raise
            except RovingError as error:
                raise CannotShare(str(error)) from None
            api.patch(claim, {"metadata": {"annotations": {_FILLED: "true"}}})
        return True

    def _refuse_unless_provided(self, name: str, status: JobStatus) -> None:
        """Give up on a claim for shared code once the cluster says that it has no such volume."""
        api, failures = self._cluster.api, []
        claim = api.get(f"persistentvolumeclaims/{name}")
        if not claim or claim["status"].get("phase") != "Pending":
            return
        with contextlib.suppress(EngineError):
            about = f"involvedObject.uid={claim['metadata']['uid']},reason=ProvisioningFailed"
            failures = [event["message"] for event in api.items("events", fieldSelector=about)]
        if failures or "didn't find available persistent volumes" in status.reason:
            said = (failures[-1] if failures else status.reason).rstrip(".")
            raise CannotShare(f"Its storage class gives no ReadWriteMany claim: {said}.")

    @contextlib.contextmanager
    def open(self, job: str, place: Place) -> Iterator[Files]:
        mount = functools.partial(self._mounted_again, job, place)
        if any(map(states.container_to_enter, self._cluster.pods_of(job))):
            yield _InPod(self._drivers, job, mount)
        else:
            with mount() as files:
                yield files

    def _mounted_again(self, job: str, place: Place) -> _Mounted:
        if place.volume:
            return self.mounted(Volume.parse(place.volume))
        status = self._drivers.status(job)
        if status and status.state == "pending" and not status.restarts:
            raise NotThere(place.folder)
        if not self._has_claim(job):
            raise Gone("Its pod has ended, and it has no claim.")
        return self.mounted(Volume(job, manifests.OWN_FILES))

    @contextlib.contextmanager
    def open_volume(self, name: str, path: str, read_only: bool) -> Iterator[tuple[Files, str]]:
        volume = Volume(name, read_only=read_only)
        whole = posixpath.normpath(posixpath.join(PERSISTENT, path))
        if not volume.holds(whole):
            raise UsageError(
                f"A claim is mounted at {PERSISTENT}, and {path} is not under that. "
                f"If {name} is a host, add --on TARGET."
            )
        with self.mounted(volume) as files:
            yield files, whole

    @contextlib.contextmanager
    def mounted(self, volume: Volume) -> Iterator[Files]:
        """Reach a claim through a pod that does nothing else. It ends by itself when it is idle."""
        with storage_session():
            helpers = once_per_session((self, volume), self._helpers)
            status = self._cluster.status_of(helpers[-1]) if helpers else None
            if not (status and status.state == "running"):
                self._start_helper(volume, self._cluster.settings.image, helpers)
            yield Files(self._drivers, helpers[-1])

    @contextlib.contextmanager
    def _helpers(self) -> Iterator[list[str]]:
        names: list[str] = []
        try:
            yield names
        finally:
            for name in names:
                self._drivers.remove(name)

    def _start_helper(self, volume: Volume, image: str, helpers: list[str]) -> None:
        self._cluster.check_claim(volume)
        settings = self._cluster.settings
        settings = settings._replace(image=image or base_image(settings))
        name = job_name(f"copy-{os.urandom(4).hex()}")
        self._create_when_there_is_room(self._cluster.helper(settings, name, volume))
        helpers.append(name)
        began, said = time.monotonic(), ""
        while True:
            status = self._cluster.status_of(name) or JobStatus("ended", "was deleted")
            if status.state == "running":
                return None
            if status.never_ran and "python3" in status.reason and image:
                return self._start_helper(volume, "", helpers)  # The run's own image has no Python.
            waited = time.monotonic() - began
            if status.state == "ended" or waited > settings.start_timeout:
                raise _cannot_mount(volume, status)
            if volume.destination == manifests.SHARED_CODE:
                self._refuse_unless_provided(volume.source, status)
            if volume.destination == manifests.OWN_FILES and not self._has_claim(volume.source):
                raise Gone("Its claim has been deleted.")  # The pod would wait for it for ever.
            if status.reason not in ("", said):
                inform(f"Waiting for a pod to mount {volume.source}: {(said := status.reason)}")
            time.sleep(min(0.1 + waited / 10, 3))

    def _create_when_there_is_room(self, job: Object) -> None:
        """Create a helper's Job. A sweep's helpers may have to take turns in a quota of Jobs."""
        deadline = time.monotonic() + self._cluster.settings.start_timeout
        while True:
            try:
                self._cluster.api.create(job)
                return
            except EngineError as refusal:
                if not is_over_quota(refusal) or time.monotonic() > deadline:
                    raise
                notice("A pod is needed to reach a claim, and waits for room in the quota of Jobs.")
            time.sleep(2)


def _cannot_mount(volume: Volume, status: JobStatus) -> RovingError:
    fate = status.reason if status.state == "ended" else f"is still pending: {status.reason}"
    advice = " It needs an image with Python (--image)." if "image" in fate else ""
    return RovingError(
        f"Cannot reach the claim {volume.source}: the pod that was to mount it {fate}.{advice}"
    )


class _InPod(Files):
    """The files of a pod that runs, and may end at any moment."""

    def __init__(self, drivers: DriverJobs, job: str, mount: Callable[[], _Mounted]) -> None:
        super().__init__(drivers, job)
        self._mount = mount

    def download(self, path: str, destination: str, exactly: bool = True) -> None:
        try:
            super().download(path, destination, exactly)
        except RovingError as error:
            try:
                with self._mount() as files:
                    files.download(path, destination, exactly)
            except Gone:  # Only the next look at its pod can say so.
                raise error from None
