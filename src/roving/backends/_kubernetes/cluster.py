"""One namespace, as workers, drivers and storage all see it; and the watch on a driver's pods."""

import contextlib
import functools
import json
import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping

from roving._errors import UsageError, unknown
from roving._messages import notice
from roving.backends import EngineError, JobStatus, Settings, Volume
from roving.backends._kubernetes import kueue, limits, manifests, states
from roving.backends._kubernetes.api import Api, Object
from roving.backends._options import OBJECT_NAME

_WATCH_SECONDS = 300
_SECONDS_OF_SAME_WARNINGS = 2.0


class Cluster:
    """The backend's client, which connects at its first use."""

    def __init__(self, settings: Settings, packages: Mapping[str, bytes] = {}) -> None:
        self.settings = settings
        self.packages = packages
        """What each pod installs as it starts, where no image has it."""
        self._warnings: tuple[float, dict[str, JobStatus]] = -math.inf, {}

    @functools.cached_property
    def api(self) -> Api:
        return Api(self.settings.options)

    @functools.cached_property
    def own_pod(self) -> Object | None:
        """The pod that this process is in, if it is in one of this namespace."""
        if manifests.POD_UID in os.environ:
            names = {"name": os.environ[manifests.POD_NAME], "uid": os.environ[manifests.POD_UID]}
            found = [{"metadata": names, "status": {"podIP": os.environ[manifests.POD_IP]}}]
        elif self.api.in_cluster:
            found = self.api.items("pods", fieldSelector=f"metadata.name={socket.gethostname()}")
        else:
            return None
        return {"apiVersion": "v1", "kind": "Pod", **found[0]} if found else None

    @property
    def is_checked(self) -> bool:
        """Whether nothing is to be looked up: in a dry run, or where the submitter has done so."""
        return self.settings.dry_run or manifests.POD_UID in os.environ

    @functools.cached_property
    def rules(self) -> manifests.Rules:
        """What the namespace demands of pods. A driver may not look, and has been told."""
        if self.is_checked:
            return manifests.Rules.parse(os.environ.get(manifests.POD_RULES, "[{}, []]"))
        ranges, quotas, claims = (
            self.api.visible(kind) or ()
            for kind in ("limitranges", "resourcequotas", "persistentvolumeclaims")
        )
        disks = [
            claim["metadata"]["name"]
            for claim in claims
            if all("Once" in mode for mode in claim["spec"]["accessModes"])
        ]
        return manifests.Rules(limits.bounds_of(ranges, quotas), disks)

    def forget_rules(self) -> None:
        """Have `rules` looked up again, since a driver may outlive them."""
        vars(self).pop("rules", None)

    @functools.cached_property
    def queue_policy(self) -> kueue.Policy:
        return kueue.Policy() if self.is_checked else kueue.policy(self.api)

    def helper(self, settings: Settings, name: str, volume: Volume | None) -> Object:
        """Describe a helper's Job. It joins a queue only if it must, since someone is waiting."""
        is_unknown = manifests.POD_UID in os.environ  # A controller may not look.
        must_queue = is_unknown or self.queue_policy.holds or self.queue_policy.refuses
        queue = kueue.queue_of(settings) if must_queue else ""
        return manifests.helper(settings, name, volume, queue, self.rules)

    def check_claim(self, volume: Volume) -> None:
        """Refuse a volume that is not an existing claim."""
        if not re.fullmatch(OBJECT_NAME, volume.source):
            raise UsageError(
                f"{volume.source!r} cannot name a claim, and pods cannot mount a folder of this "
                "machine. Copy it to a claim with `roving cp`, or ship it with --include."
            )
        # If we may not look, the scheduler will tell.
        if self.is_checked or (found := self.api.visible("persistentvolumeclaims")) is None:
            return
        claims = [each["metadata"]["name"] for each in found]
        missing = f'persistentvolumeclaim "{volume.source}" not found in {self.api.namespace}.'
        if not claims:
            raise UsageError(f"{missing} Create it, with the access mode ReadWriteMany.")
        if volume.source not in claims:
            raise UsageError(f"{missing} {unknown('claim', volume.source, claims)}")

    def check_secret(self, wanted: str) -> None:
        """Refuse a `secret_from` whose Secret or key does not exist."""
        name, _, key = wanted.partition(":")
        only = f"metadata.name={name}"
        # If we may not look, the kubelet will tell.
        if self.is_checked or (found := self.api.visible("secrets", fieldSelector=only)) is None:
            return
        if not found:
            raise UsageError(
                f'secret "{name}" not found in {self.api.namespace}. Create it with '
                f"`kubectl create secret generic {name} --from-literal={key or 'KEY'}=VALUE`."
            )
        if not (keys := list(found[0].get("data", ()))):
            raise UsageError(f"The Secret {name} is empty, so it would give no variable.")
        if key and key not in keys:
            raise UsageError(f"The Secret {name} has no such key. {unknown('key', key, keys)}")

    def pods_of(self, *jobs: str) -> list[Object]:
        """List the pods of these Jobs, oldest first."""
        pods = self.api.items("pods", labelSelector=manifests.selector(*jobs))
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def status_of(self, job: str) -> JobStatus | None:
        """Ask about a driver's or a helper's Job. Returns None if there is none of that name."""
        found = self.api.get(f"jobs/{job}")
        return states.of_driver(found, self.pods_of(job), self.warnings) if found else None

    def warnings(self) -> dict[str, JobStatus]:
        """Return the latest warning about each pod or Job, by its name. A sweep's runs share it."""
        if time.monotonic() - self._warnings[0] > _SECONDS_OF_SAME_WARNINGS:
            events = []
            with contextlib.suppress(EngineError):
                # A pod's own status says why it is not scheduled.
                wanted = "type=Warning,reason!=FailedScheduling,reason!=Unhealthy,reason!=BackOff"
                events = sorted(self.api.items("events", fieldSelector=wanted), key=_last_seen)
            latest = {kueue.subject_of(each): states.of_warning(each) for each in events}
            self._warnings = time.monotonic(), latest
        return self._warnings[1]


def _last_seen(event: Object) -> str:
    repeated = (event.get("series") or {}).get("lastObservedTime")
    return str(repeated or event.get("lastTimestamp") or event.get("eventTime") or "")


class PodWatcher:
    """Tells `on_pod` of each change, and of a pod's last state with a `deletionTimestamp`."""

    def __init__(self, api: Api, selector: str, on_pod: Callable[[Object], None]) -> None:
        self._api, self._selector, self._on_pod = api, selector, on_pod
        self._pods: dict[str, Object] = {}
        self._version = ""
        self._list()  # Here, so that a forbidden verb is the caller's error.
        threading.Thread(target=self._run, name="roving-pods", daemon=True).start()

    def _list(self) -> None:
        listing = self._api.call("GET", "pods", labelSelector=self._selector)
        found = {pod["metadata"]["uid"]: pod for pod in listing["items"]}
        for uid in self._pods.keys() - found.keys():
            self._on_event("DELETED", self._pods[uid])
        for pod in found.values():
            self._on_event("MODIFIED", pod)
        self._version = listing["metadata"]["resourceVersion"]

    def _run(self) -> None:
        pause = 0.0
        while True:
            began = time.monotonic()
            try:
                if not self._version:
                    self._list()
                self._watch()
            except (ConnectionError, ValueError):
                pass  # It broke off, perhaps in mid-line, and goes on from the last whole one.
            except EngineError as refusal:
                if refusal.status in (401, 403):
                    notice(str(refusal))
                if refusal.status != 429:
                    self._version = ""
            pause = 0.0 if time.monotonic() - began > 10 else min(2 * pause + 0.1, 5)
            time.sleep(pause)

    def _watch(self) -> None:
        for line in self._api.lines(
            "pods",
            _WATCH_SECONDS + 30,
            watch="true",
            labelSelector=self._selector,
            resourceVersion=self._version,
            allowWatchBookmarks="true",
            timeoutSeconds=_WATCH_SECONDS,
        ):
            event = json.loads(line)
            if event["type"] == "ERROR":  # 410, as a rule: the version is too old.
                self._version = ""
                return
            self._version = event["object"]["metadata"]["resourceVersion"]
            if event["type"] != "BOOKMARK":
                self._on_event(event["type"], event["object"])

    def _on_event(self, kind: str, pod: Object) -> None:
        self._pods[pod["metadata"]["uid"]] = pod
        if kind == "DELETED":
            del self._pods[pod["metadata"]["uid"]]
            pod["metadata"].setdefault("deletionTimestamp", "")
        self._on_pod(pod)
