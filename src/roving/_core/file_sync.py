"""The driver's side of a job that has folders of its own: what it writes, and what it lacks.

What a job writes is merged into the driver's working folder and run folder. Before a job's first
worker starts, and before each attempt of a replica, the job is sent the files that have changed
since its bundle was packed. After that a workers' job is told of each change before the next
message.

The driver knows which version of a file each job has: the bundle's, one that it has stored, or one
that it wrote. It overwrites only that version, and sends only the files that differ.

Sending every job's output to every other would swamp the driver. So a running job is sent what it
has asked for before unless that grows, the driver's small files that it already has, and others
while its allowances last. The rest are *withheld*: the job gives up its old copy, and asks when
Python needs the file. Before it starts another program it asks for all of them, and is sent as much
as `ship_limit` allows.
"""

from __future__ import annotations

import functools
import hashlib
import os
import stat
import sys
import time
from collections import ChainMap
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from roving._bundle import user_files
from roving._bundle.merging import LiveMerge, listed
from roving._core import loop, reporting
from roving._core.driver_files import MAY_HOLD_OUTPUTS, Plan, Project, folders_in, the_transfers
from roving._messages import notice
from roving._runner import changes, transfer
from roving._runner.packets import Kind
from roving._runner.paths import PARTIAL, below, folders_above, is_plain_folder, is_plain_name
from roving._runner.transfer import CODE, RUN, Given, packet
from roving._variables import RUN_DIR

if TYPE_CHECKING:
    from roving._core.link import Link
    from roving._core.worker_handle import GroupOfWorker

_THE_RUNS_OWN = "run.json", "events.jsonl"
_SECONDS_BETWEEN_SCANS = 5.0
_ALLOWANCE = 16 << 20
"""What a running job is sent unasked of the driver's files, and again of other jobs'."""
_SMALL = 64 << 10
"""The least that a file takes from an allowance."""
_ALL_THAT_IS_LACKING = 3
"""The depth of a request that comes before a child program starts."""


@functools.cache
def _program_began() -> float:
    """Return when this process started. What was written here since is its own, or the user's."""
    import psutil

    began: float = psutil.Process().create_time()
    if sys.platform == "linux":  # psutil counts from a boot time in whole seconds.
        began += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return began


class JobFiles(transfer.Peer):
    """One job's files. Its public methods are for the I/O thread."""

    def __init__(self, worker_group: GroupOfWorker, link: Link, job: str) -> None:
        super().__init__(lambda payload: loop.call(link.write, Kind.FILES, 0, payload))
        self._worker_group, self._job, self._transfers = worker_group, job, the_transfers()
        self._project: Project | None = None
        self._given: ChainMap[str, Given | None] = ChainMap()
        self._merges: dict[str, LiveMerge] = {}
        self._written: set[str] = set()
        self._offered: dict[str, Given | None] = {}
        """What has been sent or taken away. It counts only once the job has stored it."""
        self._outdated: set[str] = set()
        self._asked_for: set[str] = set()
        self._left_alone: set[str] = set()
        """What the job did that could not be repeated here, and must not be undone there."""
        self._lacks_files = False
        self._allowances = {True: _ALLOWANCE, False: _ALLOWANCE}
        """What is left, by whether a job wrote the file."""
        self._left_for_programs = worker_group.backend.settings.ship_limit << 20
        self._withheld_at_start: list[str] = []
        self._changes_told = self._changes_given_to_programs = 0
        self._needed_since = 0.0
        self._waiting: list[Callable[[], object]] = []

    def take(self, payload: bytes) -> None:
        """Take a packet from the job."""
        self._transfers.call(self._receive, payload)

    def update(self, since: float, then: Callable[[], object]) -> None:
        """Give the job the files that the driver had at `since`, and then call `then`."""
        self._transfers.call(self._send, self._updates(since), functools.partial(loop.call, then))

    def is_behind(self, is_for_tasks: bool) -> bool:
        """Whether something may have changed that the job has not been told of."""
        return self._transfers.journal.has_more_than(self._changes_told, is_for_tasks)

    def send_changes(self, then: Callable[[], object]) -> None:
        """Call `then`, on another thread, once the job knows of all that has changed so far."""
        self._transfers.call(self._catch_up, time.monotonic(), then)

    def refresh(self) -> None:
        """Tell the job of changes though no message is due, since a worker may wait for a file."""
        self._transfers.call(
            self._catch_up, time.monotonic() - _SECONDS_BETWEEN_SCANS, lambda: None
        )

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
        if operation == "file" and self._was_withheld(name):
            merge.make_way(path)
        merge.apply(operation, source, path, given.digest if given else "")
        if operation in ("remove", "folder"):
            self._given[name] = Given(0, "") if operation == "folder" else None
            self._written.discard(name)
        else:
            self._written.add(name)
        transfers, whole = self._transfers, os.path.join(merge.folder, path)
        folders = [os.path.join(merge.folder, above) for above in folders_above(path)]
        transfers.jobs_folders.update([*folders, whole] if operation == "folder" else folders)
        (transfers.appended.add if operation == "append" else transfers.appended.discard)(whole)
        for each in (*folders, whole):
            transfers.journal.follow(each)
        transfers.journal.note(whole)
        if operation == "remove":
            is_left_alone = is_plain_folder(whole)  # It holds files that the job never had.
        else:
            is_unsure = operation == "folder" or merge.is_in_conflict(path)
            is_left_alone = is_unsure and not (os.path.lexists(whole) and self._may_send(name))
        (self._left_alone.add if is_left_alone else self._left_alone.discard)(name)

    def _was_withheld(self, name: str) -> bool:
        """Whether the job lacks a file here, and not merely because the file is too new."""
        path, journal = self._path(name), self._transfers.journal
        if not self._lacks_files or self._has(name) or not os.path.isfile(path):
            return False
        journal.read()
        return journal.numbers.get(path, 0) <= self._changes_told and self._may_send(name)

    def _hear(self, remark: str, arguments: list[Any]) -> None:
        if remark == "wants":
            self._send(self._answer(*arguments), lambda: None)
            return
        (name,) = arguments
        self._given[name] = self._offered.pop(name, None)
        self._written.discard(name)
        self._outdated.discard(name)
        self._merge(name.partition("/")[0]).note_as_given(name.partition("/")[2])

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

    def _send(self, packets: Iterator[bytes], then: Callable[[], object]) -> None:
        """Send a round, which must end whatever happens, since workers are waiting."""

        def guarded() -> Iterator[bytes]:
            self._offered.clear()
            try:
                yield from packets
            except Exception as error:
                notice(f"The files of the job {self._job} could not be updated: {error}")

        def finish(failed: list[str]) -> None:
            if names := [name.partition("/")[2] for name in failed]:
                notice(f"{listed(names)} could not be written in the job {self._job}.")
                unstored = [each for name in list(self._offered) for each in self._withhold(name)]
                self._transfers.call(self._send_round, iter(unstored), lambda _: then())
            else:
                then()

        self._send_round(guarded(), finish)

    def _updates(self, since: float) -> Iterator[bytes]:
        """Yield the packets of all that the job lacks."""
        plan = self._plan(since)
        self._changes_told = self._project.changes_listed if self._project else 0
        self._changes_given_to_programs, self._withheld_at_start = self._changes_told, plan.withheld
        for name in plan.removed:
            self._offered[name] = None
            yield packet("remove", name)
        for name in plan.withheld:
            yield from self._withhold(name)
        for name in plan.left_out:
            yield packet("left out", name)
        for name in plan.sent:
            yield from self._packets(name)

    def _catch_up(self, since: float, then: Callable[[], object]) -> None:
        """Queue a round of the journal's news. Requests that come during one share the next."""
        journal, count = self._transfers.journal, 0
        self._needed_since = max(since, self._needed_since)
        if self._waiting:
            self._waiting.append(then)
            return
        waiting = self._waiting = [then]

        def news() -> Iterator[bytes]:
            nonlocal count
            self._waiting = []
            journal.read(self._needed_since)
            count, names = journal.count, self._changed_after(self._changes_told)
            yield from self._changes(filter(self._is_news, names), self._is_affordable)

        def finish() -> None:
            self._changes_told = max(count, self._changes_told)
            for each in waiting:
                each()

        self._send(news(), finish)

    def _changed_after(self, count: int) -> Iterator[str]:
        """Yield the names that have changed since the journal had so many changes."""
        roots = self._roots().items()
        for path in self._transfers.journal.after(count):
            yield from (f"{root}/{rest}" for root, top in roots if (rest := below(top, path)))

    def _is_news(self, name: str) -> bool:
        """Rule out most of a flood of files without a system call."""
        if not self._lacks_files or self._has(name) or name in self._asked_for:
            return True
        return self._allowances[self._is_by_job(name)] >= _SMALL

    def _answer(self, name: str, depth: int) -> Iterator[bytes]:
        """Yield a path that the job wants, with its entries at `depth` 1 and all below it at 2."""
        try:
            if depth == _ALL_THAT_IS_LACKING:
                yield from self._lacking()
            elif is_plain_name(name) and name.partition("/")[0] in self._roots():
                names = [*folders_above(name), name][1:]
                if depth and is_plain_folder(path := self._path(name)):
                    entries = os.listdir(path) if depth == 1 else dict(changes.walk(path))
                    inside = (f"{name}/{entry}" for entry in entries)
                    names += (each for each in inside if depth > 1 or not self._has(each))
                yield from self._changes(names, lambda name, size: True)
                if self._offered.get(name):
                    self._asked_for.add(name)
                elif name not in self._offered:
                    self._outdated.discard(name)
                    if "/" in name:
                        yield packet("current", name)
        except Exception as error:
            notice(f"{name.partition('/')[2]} could not be sent to the job {self._job}: {error}")
        self._write(packet("answered"))

    def _lacking(self) -> Iterator[bytes]:
        """Yield the files of which the job has no copy. It asks by name for the outdated ones."""

        def may_go(name: str, size: int) -> bool:
            if (left := self._left_for_programs - max(size, _SMALL)) < 0:
                notice(
                    "A job has started a program without all of the new files, since they are past "
                    "`ship_limit`. If it needs one, open that in Python first, or raise the limit."
                )
                return False
            self._left_for_programs = left
            return True

        names = [*self._withheld_at_start, *self._changed_after(self._changes_given_to_programs)]
        self._withheld_at_start, self._changes_given_to_programs = [], self._transfers.journal.count
        yield from self._changes((name for name in names if not self._has(name)), may_go)

    def _changes(self, names: Iterable[str], may_go: Callable[[str, int], bool]) -> Iterator[bytes]:
        """Yield what the job must be told of these paths. Its code stays as it was packed.

        `may_go` is given a file's name and size, and says whether to send it or to withhold it.
        """
        data = {name for name in names if not name.endswith((".py", PARTIAL))} - self._left_alone
        stale = {name: facts for name in data if (facts := self._if_stale(name))}
        for name in sorted(data - stale.keys(), reverse=True):
            if self._has(name) and not os.path.lexists(self._path(name)):
                self._offered[name] = None
                yield packet("remove", name)
        for name in transfer.oldest_first(stale):
            if not self._may_send(name):
                if self._has(name):
                    yield from self._withhold(name)
                elif stat.S_ISDIR(stale[name].st_mode):
                    yield from (packet("left out", each) for each in self._left_out(name))
            elif may_go(name, stale[name].st_size):
                yield from self._packets(name)
            else:
                yield from self._withhold(name)

    def _withhold(self, name: str) -> Iterator[bytes]:
        """Have the job give up its copy, if it has one, and ask for what it lacks."""
        self._offered[name] = None
        if not self._lacks_files or (self._has(name) and name not in self._outdated):
            self._lacks_files = True
            self._outdated.add(name)
            is_log = self._has(name) and self._path(name) in self._transfers.appended
            yield packet("outdated" if is_log else "withhold", name)

    def _is_affordable(self, name: str, size: int) -> bool:
        """Whether to send a file that has not just been asked for. If so, it is charged."""
        # A log would be sent whole for each of its lines.
        has_grown = size > max(given.size if (given := self._given.get(name)) else 0, _SMALL)
        is_log = has_grown or self._path(name) in self._transfers.appended
        if name in self._asked_for and not is_log:
            return True
        is_by_job = self._is_by_job(name)
        if size <= _SMALL and not is_by_job and self._has(name):
            return True
        if (left := self._allowances[is_by_job] - max(size, _SMALL)) >= 0:
            self._allowances[is_by_job] = left
        return left >= 0

    def _has(self, name: str) -> bool:
        return name in self._written or bool(self._given.get(name))

    def _is_by_job(self, name: str) -> bool:
        path, transfers = self._path(name), self._transfers
        known = transfers.authors, transfers.appended, transfers.jobs_folders
        return any(path in each for each in known)

    def _may_send(self, name: str) -> bool:
        """Whether a path would be shipped, or is what jobs have written."""
        (root, _, rest), path = name.partition("/"), self._path(name)
        if (author := self._transfers.authors.get(path)) and author.is_current(path):
            return author.merge.folder == self._merge(root).folder
        if path in self._transfers.jobs_folders and is_plain_folder(path):
            return True
        project = self._project
        return bool(project and root == CODE and project.reason_to_skip(rest) is None)

    def _left_out(self, name: str) -> list[str]:
        """Return the folders of an ignored one, since the job may write in them."""
        root, _, rest = name.partition("/")
        reason = self._project.reason_to_skip(rest) if self._project and root == CODE else None
        if not (reason and reason.endswith(MAY_HOLD_OUTPUTS)):
            return []
        return [f"{root}/{each}" for each in folders_in(self._merge(root).folder, rest)[0]]

    def _plan(self, since: float) -> Plan:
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
        plan = Plan(self._removed(), sent, sorted(stale.keys() - sent), left_out)
        if project and is_new:
            project.first_plans[is_replica] = plan
        return plan

    def _find_project(self) -> Project | None:
        bundle, projects = self._worker_group.bundle, self._transfers.projects
        if not bundle or not bundle.root:
            return None
        if bundle not in projects:
            projects[bundle] = Project(self._worker_group, bundle, bundle.root)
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
                names = map(os.path.normpath, folders_in(folder, top)[0])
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
            digest = self._project.digest if self._project else lambda p, _: user_files.digest(p)
            return None if digest(self._path(name), facts) == given.digest else facts
        except OSError:
            return None

    def _target(self, name: str) -> str | None:
        """The digest of a link as it would be shipped, or None if it leads out of its folder."""
        target = self._merge(name.partition("/")[0]).target_of(self._path(name))
        return target and changes.digest_of_link(target)

    def _within_limit(self, stale: dict[str, os.stat_result]) -> list[str]:
        """Withhold the largest files. A replica has no limit, since it needs its checkpoint."""
        megabytes, left_out = self._worker_group.backend.settings.ship_limit, set()
        excess = sum(facts.st_size for facts in stale.values()) - (megabytes << 20)
        for name, facts in sorted(stale.items(), key=lambda pair: -pair[1].st_size):
            if excess <= 0 or self._worker_group.role:
                break
            excess -= facts.st_size
            left_out.add(name)
        return [name for name in transfer.oldest_first(stale) if name not in left_out]

    def _packets(self, name: str) -> Iterator[bytes]:
        try:
            self._offered[name] = yield from self._content(name)
        except OSError:  # It has just been removed or replaced.
            yield packet("cancel", name)
            yield from self._withhold(name)

    def _content(self, name: str) -> Generator[bytes, None, Given]:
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

            with user_files.opened(os.path.realpath(path), transfer.TO_READ) as file:
                facts = os.fstat(file.fileno())
                yield from transfer.file_packets("file", name, facts.st_mode, pieces())
            given = Given(facts.st_size, hashed.hexdigest())
        return given

    def _path(self, name: str) -> str:
        root, _, path = name.partition("/")
        return os.path.join(self._merge(root).folder, path)


def _run_folder() -> str:
    return str(reporting.run_dir())
