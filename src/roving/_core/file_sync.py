"""The driver's side of a job that has folders of its own: what it writes, and what it lacks.

What a job writes is merged into the driver's working folder and run folder. Before a job's first
worker starts, and before each attempt of a replica, the job is sent the files that have changed
since its bundle was packed. One thread does this for all jobs, so a slow disk stalls no link.

The driver knows which version of a file each job has: the bundle's, one that it sent, or one that
the job wrote. It overwrites only that version, and sends a new job only the files that differ.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import itertools
import os
import queue
import stat
import sys
import threading
import time
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from roving._bundle.merging import Authors, LiveMerge, listed
from roving._bundle.snapshot import Snapshot
from roving._core import loop, reporting
from roving._errors import UsageError
from roving._messages import notice
from roving._runner import changes, transfer
from roving._runner.packets import Kind
from roving._runner.paths import PARTIAL
from roving._runner.transfer import CODE, RUN, Given, packet
from roving._variables import RUN_DIR

if TYPE_CHECKING:
    from roving._bundle.bundle import Bundle
    from roving._core.link import Link
    from roving._core.worker_handle import GroupOfWorker

_THE_RUNS_OWN = "run.json", "events.jsonl"
_MOST_WARNINGS = 10
_TRIES_TO_LIST = 3
_MOST_ENTRIES_LEFT_OUT = 1000
_MAY_HOLD_OUTPUTS = "ignore", "exclude", "run folder", "run folders"


class _Plan(NamedTuple):
    """What a job is to be told, by name."""

    removed: list[str]
    sent: list[str]
    left_out: list[str]
    """Folders whose files are not sent, but in which it may write."""


class _Transfers:
    """The thread that moves all jobs' files, and what it knows of them together."""

    def __init__(self) -> None:
        self.authors: Authors = {}
        self.projects: weakref.WeakKeyDictionary[Bundle, _Project] = weakref.WeakKeyDictionary()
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

    def _run(self) -> None:
        while True:
            try:
                self._work.get()()
            except Exception as error:  # Other jobs' files must still arrive.
                notice(f"A job's files could not be handled: {error!r}")


@functools.cache
def _transfers() -> _Transfers:
    return _Transfers()


os.register_at_fork(after_in_child=_transfers.cache_clear)


def start() -> None:
    """Start the thread now, since a program that is ending can start none."""
    _transfers()


@functools.cache
def _program_began() -> float:
    """Return when this process started. What was written here since is its own, or the user's."""
    import psutil

    began: float = psutil.Process().create_time()
    if sys.platform == "linux":  # psutil counts from a boot time in whole seconds.
        began += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return began


class _Project:
    """The working folder that a bundle was packed from."""

    def __init__(self, worker_group: GroupOfWorker, bundle: Bundle, root: str) -> None:
        self.root = root
        self.packed: dict[str, Given | None] = dict(transfer.contents(io.BytesIO(bundle.data)))
        self._include, self._volumes = (
            worker_group.backend.settings.include,
            worker_group.backend.host_folders(),
        )
        self._names: list[str] = []
        self.left_out: list[str] = []
        """Folders that are not shipped, but in which a program may write."""
        self._listed_at = 0.0
        self.first_plans: dict[bool, _Plan] = {}
        """What a new job is sent, by whether it is a replica's. It lasts as long as the listing."""
        self._digests: dict[str, tuple[tuple[int, ...], str]] = {}

    def names(self, since: float) -> list[str]:
        """Return what would be shipped, as of `since` or later. A pool's jobs share one listing."""
        for tries_left in reversed(range(_TRIES_TO_LIST)):
            if self._listed_at > since:
                break
            began = time.time()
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
                if reason.endswith(_MAY_HOLD_OUTPUTS):
                    folders, is_empty = _folders_in(self.root, top)
                    (names if is_empty else self.left_out).extend(folders)
            self._names = [name for name in names if name not in snapshot.rewritten]
            self._listed_at, self.first_plans = began, {}
        return self._names

    def digest(self, path: str, facts: os.stat_result) -> str:
        signature = changes.signature(facts)
        if path not in self._digests or self._digests[path][0] != signature:
            self._digests[path] = signature, changes.digest(path)
        return self._digests[path][1]


def _folders_in(root: str, top: str) -> tuple[list[str], bool]:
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


class JobFiles(transfer.Peer):
    """One job's files. Its public methods are for the I/O thread."""

    def __init__(self, worker_group: GroupOfWorker, link: Link, job: str) -> None:
        super().__init__(lambda payload: loop.call(link.write, Kind.FILES, 0, payload))
        self._worker_group, self._job, self._transfers = worker_group, job, _transfers()
        self._project: _Project | None = None
        self._given: ChainMap[str, Given | None] = ChainMap()
        self._merges: dict[str, LiveMerge] = {}
        self._written: set[str] = set()

    def take(self, payload: bytes) -> None:
        """Take a packet from the job."""
        self._transfers.call(self._receive, payload)

    def update(self, since: float, then: Callable[[], object]) -> None:
        """Give the job the files that the driver had at `since`, and then call `then`."""

        def finish(failed: list[str]) -> None:
            if names := [name.partition("/")[2] for name in failed]:
                notice(f"{listed(names)} could not be written in the job {self._job}.")
            loop.call(then)

        self._transfers.call(self._send_round, self._updates(since), finish)

    def close(self) -> None:
        """Drop the half of a file that a lost job has left."""
        self._transfers.call(self._discard_partial)

    # From the job.

    def _folder_for_partial(self, name: str) -> str:
        folder = self._merge(name.partition("/")[0]).folder
        return folder if os.access(folder, os.W_OK) else str(reporting.run_dir())

    def _store(self, operation: str, name: str, source: str) -> None:
        root, _, path = name.partition("/")
        merge, given = self._merge(root), self._given.get(name)
        folder, base = os.path.split(os.path.realpath(os.path.join(merge.folder, path)))
        if base in _THE_RUNS_OWN and folder == os.path.realpath(os.environ.get(RUN_DIR, "/")):
            path = os.path.join(os.path.dirname(path), f"{self._job}-{base}")
        merge.apply(operation, source, path, given.digest if given else "")
        if operation == "remove":
            self._given[name] = None
        self._written.add(name)

    def _report(self, problems: list[str]) -> None:
        if problems:
            notice(f"{listed(problems)} could not be brought from the job {self._job}.")
        for merge in self._merges.values():
            for warning in merge.new_warnings():
                self._transfers.warn(warning)

    def _merge(self, root: str) -> LiveMerge:
        if root not in self._merges:
            if root == CODE and not self._project:
                raise ValueError("the job was given no working folder")
            folder = self._project.root if self._project and root == CODE else _run_folder()
            self._merges[root] = LiveMerge(
                folder, _program_began(), _run_folder, self._transfers.authors
            )
        return self._merges[root]

    # To the job.

    def _updates(self, since: float) -> Iterator[bytes]:
        """Yield the packets of all that the job lacks."""
        try:
            plan = self._plan(since)
        except Exception as error:  # The job's workers are waiting to start.
            notice(f"Jobs have the files as they were first shipped: {error}")
            return
        for name in plan.removed:
            self._given[name] = None
            self._merge(name.partition("/")[0]).note_as_given(name.partition("/")[2])
            yield packet("remove", name)
        for name in plan.left_out:
            yield packet("left out", name)
        for name in plan.sent:
            try:
                yield from self._packets(name)
            except OSError:  # It has just been removed or replaced.
                yield packet("cancel", name)

    def _plan(self, since: float) -> _Plan:
        """Compare the job's files with what would be shipped now, and with what jobs have written.

        Its code stays as it was packed.
        """
        is_new, is_replica = not self._project, bool(self._worker_group.role)
        project = self._project = self._project or self._find_project()
        shipped = project.names(since) if project else []
        if project and is_new and is_replica in project.first_plans:
            return project.first_plans[is_replica]
        names = {
            *(f"{CODE}/{name}" for name in shipped),
            *self._written_by_jobs(),
            *self._run_folders(),
        }
        data = sorted(name for name in names if not name.endswith((".py", PARTIAL)))
        stale = {name: facts for name in data if (facts := self._if_stale(name))}
        left_out = [f"{CODE}/{name}" for name in project.left_out] if project else []
        sent = self._within_limit(stale)
        # A file that is missing raises an error, where an old one would give a wrong answer.
        outdated = [name for name in stale.keys() - sent if self._given.get(name)]
        plan = _Plan([*outdated, *self._removed()], sent, left_out)
        if project and is_new:
            project.first_plans[is_replica] = plan
        return plan

    def _find_project(self) -> _Project | None:
        bundle, projects = self._worker_group.bundle, self._transfers.projects
        if not bundle or not bundle.root:
            return None
        if bundle not in projects:
            projects[bundle] = _Project(self._worker_group, bundle, bundle.root)
        self._given.maps.append(projects[bundle].packed)
        return projects[bundle]

    def _written_by_jobs(self) -> Iterator[str]:
        """Yield the files that jobs wrote. They are sent even if they are ignored."""
        roots = {folder: root for root, folder in self._roots().items()}
        for path, author in self._transfers.authors.items():
            if (root := roots.get(author.merge.folder)) and author.is_current(path):
                yield f"{root}/{os.path.relpath(path, author.merge.folder)}"

    def _run_folders(self) -> Iterator[str]:
        """Yield the run folder's folders, which a job may reach by the working folder too."""
        if not (known := reporting.known_run_dir()):
            return
        for root, folder in self._roots().items():
            if not (top := os.path.relpath(os.path.realpath(known), folder)).startswith(".."):
                names = map(os.path.normpath, _folders_in(folder, top)[0])
                yield from (f"{root}/{name}" for name in names if name != ".")

    def _roots(self) -> dict[str, str]:
        """Return the folders here that the job's stand for. A script's run folder is in `code`."""
        roots = {CODE: self._project.root} if self._project else {}
        if (known := reporting.known_run_dir()) and (RUN_DIR in os.environ or not self._project):
            roots[RUN] = os.path.realpath(known)
        return roots

    def _removed(self) -> list[str]:
        """Return what the job has that is gone here, but for code and the folders that hold it."""
        names = {name for name, given in self._given.items() if given}
        for root, merge in self._merges.items():
            names.update(f"{root}/{path}" for path in merge.receipts)
        gone = {name for name in names if not os.path.lexists(self._path(name))}
        for name in [name for name in gone if name.endswith(".py")]:
            while name:
                gone.discard(name)
                name = os.path.dirname(name)
        return sorted(gone, reverse=True)

    def _if_stale(self, name: str) -> os.stat_result | None:
        """Return the facts of a file here, if the job has another version or none."""
        root, _, path = name.partition("/")
        given = None if name in self._written else self._given.get(name)
        try:
            facts = os.lstat(self._path(name))
            if self._merge(root).is_unchanged(path):
                return None
            if stat.S_ISDIR(facts.st_mode):
                return None if given and not given.digest else facts
            if not given or (stat.S_ISREG(facts.st_mode) and given.size != facts.st_size):
                return facts
            if stat.S_ISLNK(facts.st_mode):  # It may have been shipped as what it leads to.
                return None if self._target(name) in (None, given.digest) else facts
            digest = self._project.digest if self._project else lambda p, _: changes.digest(p)
            return None if digest(self._path(name), facts) == given.digest else facts
        except OSError:
            return None

    def _target(self, name: str) -> str | None:
        """The digest of a link as it would be shipped, or None if it leads out of its folder."""
        target = self._merge(name.partition("/")[0]).target_of(self._path(name))
        return target and changes.digest_of_link(target)

    def _within_limit(self, stale: dict[str, os.stat_result]) -> list[str]:
        """Leave out the largest files. A replica has no limit, since it needs its checkpoint."""
        megabytes, left_out = self._worker_group.backend.settings.ship_limit, set()
        excess = sum(facts.st_size for facts in stale.values()) - (megabytes << 20)
        for name, facts in sorted(stale.items(), key=lambda pair: -pair[1].st_size):
            if excess <= 0 or self._worker_group.role:
                break
            excess -= facts.st_size
            left_out.add(name)
        if left_out:
            names = sorted(name.partition("/")[2] for name in left_out)
            self._transfers.warn(
                f"{listed(names)} is not sent to new workers, since the files that have changed "
                f"exceed `ship_limit` ({megabytes:,} MB). Raise it, or put data on a volume."
            )
        return [name for name in transfer.oldest_first(stale) if name not in left_out]

    def _packets(self, name: str) -> Iterator[bytes]:
        path, merge = self._path(name), self._merge(name.partition("/")[0])
        if os.path.islink(path) and (target := merge.target_of(path)):
            yield packet("link", name, target)
            given = Given(0, changes.digest_of_link(target))
        elif os.path.isdir(path):
            yield packet("folder", name)
            given = Given(0, "")
        else:
            hashed = hashlib.sha256()

            def pieces() -> Iterator[bytes]:
                for piece in transfer.read_pieces(file, 0, facts.st_size):
                    hashed.update(piece)
                    yield piece

            with transfer.open_to_read(os.path.realpath(path)) as file:
                facts = os.fstat(file.fileno())
                yield from transfer.file_packets("file", name, facts.st_mode, pieces())
            given = Given(facts.st_size, hashed.hexdigest())
        self._given[name] = given
        self._written.discard(name)
        merge.note_as_given(name.partition("/")[2])

    def _path(self, name: str) -> str:
        root, _, path = name.partition("/")
        return os.path.join(self._merge(root).folder, path)


def _run_folder() -> str:
    return str(reporting.run_dir())
