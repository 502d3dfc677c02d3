"""One watch on all of a driver's pods."""

import json
import threading
import time
from collections.abc import Callable

from roving._backends.base import Refusal
from roving._backends.kubernetes.api import Api, Object
from roving._notices import notice

_WATCH_SECONDS = 300


class Watcher:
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
            self._note("DELETED", self._pods[uid])
        for pod in found.values():
            self._note("MODIFIED", pod)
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
            except Refusal as refusal:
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
                self._note(event["type"], event["object"])

    def _note(self, kind: str, pod: Object) -> None:
        self._pods[pod["metadata"]["uid"]] = pod
        if kind == "DELETED":
            del self._pods[pod["metadata"]["uid"]]
            pod["metadata"].setdefault("deletionTimestamp", "")
        self._on_pod(pod)
