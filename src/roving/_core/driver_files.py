"""What the driver knows of its own files, which is the same for all of its jobs.

One thread moves every job's files, so a slow disk stalls no link. `file_sync` has what differs from
job to job.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from roving._bundle import credentials, user_files
from roving._bundle.chooser import Chooser
from roving._bundle.merging import Authors
from roving._bundle.snapshot import Snapshot
from roving._core import reporting
from roving._core.journal import Journal
from roving._errors import UsageError
from roving._messages import notice
from roving._runner import changes, transfer
from roving._runner.paths import below
from roving._runner.transfer import CODE, Given

if TYPE_CHECKING:
    from roving._bundle.bundle import Bundle
    from roving._core.worker_handle import GroupOfWorker

_MOST_WARNINGS = 10
_TRIES_TO_LIST = 3
_MOST_ENTRIES_LEFT_OUT = 1000
MAY_HOLD_OUTPUTS = "ignore", "exclude", "run folder", "run folders"


class Plan(NamedTuple):
    """What a job is to be told, by name."""

    removed: list[str]
    sent: list[str]
    withheld: list[str]
    left_out: list[str]
    """Folders whose files are not sent, but in which it may write."""


class Transfers:
    """The thread that moves all jobs' files, and what it knows of them together."""

    def __init__(self) -> None:
        self.authors: Authors = {}
        self.projects: weakref.WeakKeyDictionary[Bundle, Project] = weakref.WeakKeyDictionary()
        self.journal = Journal(self._is_shipped)
        self.jobs_folders: set[str] = set()
        """The folders that jobs have made or written in."""
        self.appended: set[str] = set()
        """The files whose last change by a job was an append."""
        self._warnings: set[str] = set()
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="roving-files", daemon=True).start()

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        self._work.put(functools.partial(function, *arguments))

    def warn(self, text: str) -> None:
        """Tell of files that are kept twice, which a loop can make without end."""
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(text)
            notice(text)
        elif text not in self._warnings:
            notice(f"Further files that are kept twice are in {reporting.run_dir()}.")

    def _is_shipped(self, path: str) -> bool:
        names = ((project, below(project.root, path)) for project in self.projects.values())
        return any(n is not None and project.reason_to_skip(n) is None for project, n in names)

    def _run(self) -> None:
        while True:
            try:
                self._work.get()()
            except Exception as error:  # Other jobs' files must still arrive.
                notice(f"A job's files could not be handled: {error!r}")


@functools.cache
def the_transfers() -> Transfers:
    """Return this process's `Transfers`, and start its thread the first time."""
    return Transfers()


os.register_at_fork(after_in_child=the_transfers.cache_clear)


class Project:
    """The working folder that a bundle was packed from."""

    def __init__(self, worker_group: GroupOfWorker, bundle: Bundle, root: str) -> None:
        self.root = root
        self.packed: dict[str, Given | None] = dict(transfer.contents(io.BytesIO(bundle.data)))
        self._include, self._volumes = (
            worker_group.backend.settings.include,
            worker_group.backend.host_folders(),
        )
        self._chooser = Chooser(root, self._include, self._volumes)
        self._names: list[str] = []
        self.left_out: list[str] = []
        """Folders that are not shipped, but in which a program may write."""
        self._listed_at, self.changes_listed = 0.0, 0
        self.first_plans: dict[bool, Plan] = {}
        """What a new job is sent, by whether it is a replica's. It lasts as long as the listing."""
        self._digests: dict[str, tuple[tuple[int, ...], str]] = {}

    def names(self, since: float) -> list[str]:
        """Return what would be shipped, as of `since` or later. A pool's jobs share one listing."""
        for tries_left in reversed(range(_TRIES_TO_LIST)):
            if self._listed_at > since:
                break
            began, journal = time.time(), the_transfers().journal
            journal.read()
            journal.follow_all_in(self.root)
            self.changes_listed = journal.count
            include = [p for p in self._include if os.path.exists(os.path.join(self.root, p))]
            # An earlier run's result was shipped though it is ignored, and must not go stale.
            packed = (name.partition("/")[2] for name in self.packed)
            results = [name for name in packed if os.path.isfile(os.path.join(self.root, name))]
            try:
                snapshot = Snapshot(self.root, include, None, self._volumes, results)
            except UsageError as error:  # The program may just have removed a file.
                if not tries_left:
                    notice(f"Jobs have the files as they were first shipped. {error}")
                continue
            names, self.left_out = [*snapshot.paths, *snapshot.links], []
            for top, reason in snapshot.skipped.items():
                if reason.endswith(MAY_HOLD_OUTPUTS):
                    folders, is_empty = folders_in(self.root, top)
                    (names if is_empty else self.left_out).extend(folders)
            self._names = [name for name in names if name not in snapshot.rewritten]
            for name in self._names:
                journal.follow(os.path.join(self.root, name))
            self._listed_at, self.first_plans = began, {}
        return self._names

    def reason_to_skip(self, name: str) -> str | None:
        """Return why a path would not be shipped now, or None."""
        try:
            reason = self._chooser.reason_to_skip(name) if name else None
        except (OSError, UsageError) as error:
            return str(error)
        if reason and reason.endswith(MAY_HOLD_OUTPUTS) and f"{CODE}/{name}" in self.packed:
            path = os.path.join(self.root, name)  # It is an earlier run's result.
            is_plain = os.path.isfile(path) and path == os.path.realpath(path)
            return None if is_plain and not credentials.holds(path, name.split("/")) else reason
        return reason

    def digest(self, path: str, facts: os.stat_result) -> str:
        # Two writes within a tick of the clock may leave the same signature.
        signature = *changes.signature(facts), the_transfers().journal.numbers.get(path, 0)
        if path not in self._digests or self._digests[path][0] != signature:
            self._digests[path] = signature, user_files.digest(path)
        return self._digests[path][1]


def folders_in(root: str, top: str) -> tuple[list[str], bool]:
    """Return a folder and the first of those below it, and whether they hold no file."""
    path = os.path.join(root, top)
    if os.path.islink(path) or not os.path.isdir(path):
        return [], False
    folders, count = [top], 0
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(os.path.join(root, folder)) as entries:
            for entry in itertools.islice(entries, _MOST_ENTRIES_LEFT_OUT - count):
                count += 1
                if entry.is_dir(follow_symlinks=False):
                    folders.append(os.path.join(folder, entry.name))
    return folders, count < min(len(folders), _MOST_ENTRIES_LEFT_OUT)
