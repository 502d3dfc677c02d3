"""Putting the files that come back from a job in the user's folder, and losing none of either.

`Merge` takes an ended run's files, and `LiveMerge` those of jobs that are still running.

A record under `ROVING_HOME` lists the files that runs have brought to each folder. It lets a second
fetch replace what the first one wrote, and nothing else. It also tells which ignored files are
results, which the next job should be given.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypedDict

from roving._bundle.user_files import are_equal, digest, has_writer, opened
from roving._messages import counted
from roving._runner import disk
from roving._runner.paths import (
    discard,
    free_name,
    is_plain_folder,
    is_plain_name,
    is_within,
    json_of,
    partial_in,
)
from roving._variables import home

CONFLICTS, REPLACED = "conflicts", "replaced"
_NAMED = 5
_OLD_SECONDS = 24 * 3600
"""An older file may have been deleted by its host's clean-up, and not by its job."""
_LONGEST_HEADER = 64 << 10
_NUMBER_IN_A_ROW = re.compile(rb"(^|[,;\t]) *[-+]?(\.?\d[-+.\deE]*|nan|inf) *($|[,;\t\r\n])")

Receipts = dict[str, list[int]]
"""The size and time of each file that the job may overwrite: it wrote it, or was given it."""


class Merge:
    """Moves one run's files into `folder`.

    A file here is overwritten only if the job saw that very content. One that is older than the
    run, but was not shipped, gives way and is kept in `replaced/`. One that has changed since
    stays, and the job's goes to `conflicts/`. Those two are made in the folder that `aside` gives.
    A shipped file that the job has deleted moves to `replaced/` too, unless it has changed here.
    """

    def __init__(
        self, folder: str, since: float, aside: Callable[[], str], receipts: Receipts | None = None
    ) -> None:
        self.folder = os.path.realpath(folder)
        self.receipts = {} if receipts is None else receipts
        self.arrived: list[str] = []
        self._since, self._aside = since, aside
        self._kept: dict[str, list[str]] = {CONFLICTS: [], REPLACED: []}
        self._spared: list[str] = []
        """What the job has deleted, but must stay here."""

    def add(self, source: str, name: str, shipped: str = "") -> None:
        """Move the file or link at `source` to `name`; for a folder, only make one.

        `shipped` is the digest of what the job was given under that name.
        """
        if is_plain_folder(source):
            self.add_folder(name)
        else:
            self._add_file(source, name, shipped)

    def add_folder(self, name: str) -> None:
        """Make a folder, unless something has its name."""
        path = self._path(name)
        if self._has_room_for(path) and not os.path.lexists(path):
            os.makedirs(path, exist_ok=True)

    def _path(self, name: str) -> str:
        if not is_plain_name(name):
            raise ValueError(f"{name!r} is not a plain relative path.")
        above, base = os.path.split(os.path.join(self.folder, name))
        return os.path.join(os.path.realpath(above), base)  # A link may lead to a folder to come.

    def _add_file(self, source: str, name: str, shipped: str) -> None:
        path = self._path(name)
        if os.path.islink(path) and not os.path.islink(source):
            path = os.path.realpath(path)  # As `open` would follow it.
        if not self._has_room_for(path) or is_plain_folder(path):
            self._set_aside(source, CONFLICTS, name)
            return
        is_here = os.path.lexists(path)
        if is_here and not os.path.islink(source) and os.path.isfile(path):
            _share_mode(source, path)
        if is_here and _are_same(source, path):
            if os.lstat(source).st_mode != os.lstat(path).st_mode and not os.path.islink(path):
                with contextlib.suppress(OSError):
                    shutil.copymode(source, path)
            self.receipts[name] = signature(path)
            return
        if is_here and not (self.is_unchanged(name) or (shipped and digest(path) == shipped)):
            if shipped or os.lstat(path).st_ctime >= self._since:
                self._set_aside(source, CONFLICTS, name)
                return
            self._set_aside(path, REPLACED, name)
        _move(source, path)
        self.receipts[name] = signature(path)
        self.arrived.append(name)

    def is_unchanged(self, name: str) -> bool:
        """Whether the file here is the one that its receipt describes."""
        with contextlib.suppress(OSError):
            return self.receipts.get(name) == signature(os.path.join(self.folder, name))
        return False

    def remove(self, name: str) -> None:
        """Delete a file that the job wrote, unless it has been changed here, or an empty folder."""
        if self._has_room_for(path := self._path(name)):
            if self.is_unchanged(name) and time.time() - os.lstat(path).st_mtime > _OLD_SECONDS:
                _move(path, self._place_aside(path, REPLACED, name))
            elif self.is_unchanged(name):
                os.unlink(path)
            elif is_plain_folder(path):
                with contextlib.suppress(OSError):  # It holds files that are not this job's.
                    os.rmdir(path)
        self.receipts.pop(name, None)

    def remove_shipped(self, name: str, shipped: str) -> bool:
        """Repeat the job's deletion of what it was given, and say whether a file was moved aside.

        `shipped` is its digest, if that is known. A folder comes after what it held.
        """
        path = self._path(name)
        # Behind a link is another file than the one that the job had.
        is_within_reach = path == os.path.join(self.folder, name) and self._has_room_for(path)
        is_moved = is_within_reach and self._is_as_job_had_it(name, shipped)
        if is_moved:
            _move(path, self._place_aside(path, REPLACED, name))
        elif is_within_reach:
            with contextlib.suppress(OSError):
                os.rmdir(path)
        self.receipts.pop(name, None)
        is_told = is_plain_folder(path) and any(n.startswith(f"{name}/") for n in self._spared)
        if os.path.lexists(path) and not is_told:
            self._spared.append(name)
        return is_moved

    def _is_as_job_had_it(self, name: str, shipped: str) -> bool:
        path = self._path(name)
        if not (os.path.isfile(path) or os.path.islink(path)):
            return False
        if self.is_unchanged(name):
            return True
        return digest(path) == shipped if shipped else os.lstat(path).st_ctime < self._since

    def warnings(self) -> list[str]:
        """Return the warnings about files that are not as the job left them."""
        causes = {
            CONFLICTS: "has changed here or cannot be written in place, so the job's is",
            REPLACED: "was not shipped and the job wrote it anew, so the earlier one is",
        }
        warnings = [
            f"{listed(names)} {causes[kind]} in {os.path.join(self._aside(), kind)}."
            for kind, names in self._kept.items()
            if names
        ]
        if self._spared:
            warnings.append(
                f"{listed(self._spared)} was deleted by the job, but stays here: it has changed, "
                "holds files that were not shipped, or cannot be removed in place."
            )
        return warnings

    def _has_room_for(self, path: str) -> bool:
        """Whether its parent is, or can be made, a writable folder inside ours."""
        parent = os.path.realpath(os.path.dirname(path))
        if not is_within(self.folder, parent):
            return False
        while not os.path.lexists(parent):
            parent = os.path.dirname(parent)
        return os.path.isdir(parent) and os.access(parent, os.W_OK)

    def _set_aside(self, source: str, kind: str, name: str) -> None:
        _move(source, self._place_aside(source, kind, name))
        self._kept[kind].append(name)

    def _place_aside(self, source: str, kind: str, name: str) -> str:
        """Return a path under `kind` that is free, or has the same content as `source`."""
        *folders, base = kind, *name.split("/")
        path = self._aside()
        for folder in folders:
            path = os.path.join(path, free_name(path, folder, is_plain_folder))
        return os.path.join(path, free_name(path, base, lambda taken: _are_same(source, taken)))


class Author(NamedTuple):
    """The job that last wrote a file, all of whose content came from jobs."""

    merge: LiveMerge
    signature: list[int]
    size: int
    """Of what was written whole, before any job appended."""
    was_here: bool
    """Whether the user already had that very file, and no job was given it."""

    def is_current(self, path: str) -> bool:
        """Whether nothing here has changed the file since."""
        with contextlib.suppress(OSError):
            return signature(path) == self.signature
        return False


Authors = dict[str, Author]


class LiveMerge(Merge):
    """Merges the files of one of several jobs, again and again while they run.

    Appends are joined. Where two jobs write a file whole the later has its place, as on one disk,
    and the earlier is kept in `replaced/`. A job's newer version supersedes its own older one
    there, so that a loop cannot fill the disk. The jobs share `authors`, which is keyed by path.

    A file that a job deletes goes here too if that job wrote it. One that the job was given, or
    that is old, moves to `replaced/`. If the job then begins it anew, even by appending, it counts
    as written whole.
    """

    def __init__(
        self, folder: str, since: float, aside: Callable[[], str], authors: Authors
    ) -> None:
        super().__init__(folder, since, aside)
        self._authors = authors
        self._places: dict[tuple[str, str], str] = {}
        self._known: set[str] = set()
        self._in_conflict: set[str] = set()
        self._overtaken: list[str] = []
        self._removed: dict[str, tuple[str, list[int]]] = {}
        """The shipped digest and the signature of each file that the job deleted, but is here."""

    def apply(self, operation: str, source: str, name: str, shipped: str) -> None:
        """Carry out one operation of a transfer. `source` is a file, or a link's target."""
        if operation == "file":
            self.add(source, name, shipped)
        elif operation == "append":
            self.append(source, name, shipped)
        elif operation == "link":
            self.add_link(source, name, shipped)
        elif operation == "folder":
            self.add_folder(name)
        elif operation == "remove":
            self.remove(name, shipped)

    def add_link(self, target: str, name: str, shipped: str = "") -> None:
        """Make a link, unless it would lead out of the folder."""
        parent = os.path.realpath(os.path.dirname(self._path(name)))
        if not is_within(self.folder, goal := os.path.realpath(os.path.join(parent, target))):
            raise ValueError("it is a link that leads out of the folder")
        source = partial_in(self.folder)
        os.symlink(os.path.relpath(goal, parent), source)
        try:
            self._add_file(source, name, shipped)
        finally:
            discard(source)

    def target_of(self, link: str) -> str | None:
        """The relative target of a link here, or None if it leads out of the folder."""
        if not is_within(self.folder, goal := os.path.realpath(link)):
            return None
        return os.path.relpath(goal, os.path.dirname(link))

    def append(self, source: str, name: str, shipped: str = "") -> None:
        """Add the content of `source` to the end of `name`."""
        path = os.path.realpath(self._path(name))
        author, is_untouched = self._author_of(path), name not in self._known
        if removed := self._removed.get(name):
            if not author or author.signature == removed[1]:  # No other job has begun it anew.
                return self._add_file(source, name, shipped)
            del self._removed[name]
        is_first, was_unchanged = self._is_first(name, shipped), self.is_unchanged(name)
        if name in self._in_conflict:
            self._kept[CONFLICTS].append(name)
            return _append(source, self._places[CONFLICTS, name], 0)
        if self._has_room_for(path) and not os.path.lexists(path):
            # To move the file in would replace one that a process here has just begun.
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with contextlib.suppress(FileExistsError):
                facts = os.stat(source)
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, facts.st_mode & 0o777))
                author, was_unchanged = Author(self, [], facts.st_size, False), True
        if not self._has_room_for(path) or not os.path.isfile(path):
            return self._add_file(source, name, shipped)
        if is_untouched and shipped and not was_unchanged:
            was_unchanged = digest(path) == shipped
        _append(source, path, _repeated_header(source, path) if is_first else 0)
        if author:
            self._authors[path] = author._replace(signature=signature(path))
        if was_unchanged:
            self.receipts[name] = signature(path)
        return None

    def remove(self, name: str, shipped: str = "") -> None:
        if self._is_open_database(path := self._path(name)):
            self.receipts.pop(name, None)
            return
        if (author := self._author_of(path)) and author.was_here:
            self.receipts.pop(name, None)
        # What another job has made of it since stays, and is no cause for a warning.
        if shipped and (not author or self._is_as_job_had_it(name, shipped)):
            self.remove_shipped(name, shipped)
        else:
            super().remove(name)
        self._known.discard(name)
        self._in_conflict.discard(name)
        if not os.path.lexists(path):
            self._authors.pop(path, None)
        elif not is_plain_folder(path):
            self._removed[name] = shipped, signature(path)

    def make_way(self, name: str) -> None:
        """Set aside a file of the driver's that the job has written anew without fetching it."""
        path = self._path(name)
        is_drivers = os.path.isfile(path) and self._has_room_for(path) and not self._author_of(path)
        if is_drivers and not (has_writer(path, False) or self._is_open_database(path)):
            self._set_aside(path, REPLACED, name)

    def is_in_conflict(self, name: str) -> bool:
        """Whether the job's last version went to `conflicts/`."""
        return name in self._in_conflict

    def note_as_given(self, name: str) -> None:
        """Record that the job's own version has been replaced by the one here."""
        self.receipts.pop(name, None)
        self._removed.pop(name, None)
        self._known.discard(name)
        self._in_conflict.discard(name)
        self._places.pop((CONFLICTS, name), None)
        self._places.pop((REPLACED, name), None)

    def new_warnings(self) -> list[str]:
        """Return the warnings that have arisen since the last call."""
        warnings = self.warnings()
        if self._overtaken:
            warnings.append(
                f"{listed(self._overtaken)} was written by more than one job. The last version "
                f"has its place, and the others are in {os.path.join(self._aside(), REPLACED)}. "
                "If each is meant to build on the last, read and write the file under a lock."
            )
        for names in (self.arrived, self._overtaken, self._spared, *self._kept.values()):
            names.clear()
        return warnings

    def _add_file(self, source: str, name: str, shipped: str) -> None:
        path, is_first = self._path(name), self._is_first(name, shipped)
        if self._is_open_database(path):
            self.receipts.pop(name, None)
            self._set_aside(source, CONFLICTS, name)
            return
        if name in self._removed:
            shipped = self._removed.pop(name)[0]
        author, is_link = self._author_of(path), os.path.islink(source)
        if os.path.islink(path) and not is_link:
            author = self._author_of(path := os.path.realpath(path))
        if author and not self.is_unchanged(name) and not _are_same(source, path):
            if is_first and not is_link and _is_header(source, path, author.size):
                return
            if not shipped or digest(path) != shipped:
                author.merge._give_way(path, name)
                self._overtaken.append(name)
        was_here = (author.was_here if author else not shipped) and _are_same(source, path)
        self._in_conflict.discard(name)
        if not is_link:  # A later write here, in the same tick of the clock, gets another time.
            with contextlib.suppress(OSError):
                os.utime(source, ns=(now := time.time_ns(), now))
        super()._add_file(source, name, shipped)
        if name not in self._in_conflict:
            self._authors[path] = Author(self, signature(path), os.lstat(path).st_size, was_here)

    def _is_open_database(self, path: str) -> bool:
        """Whether it is part of an SQLite database whose log is open here.

        Even a job that only reads its copy folds the log into the database and deletes it. If that
        were repeated here, later commits would go to files that have no name.
        """
        database = re.sub(r"-(wal|shm|journal)$", "", path)
        logs = filter(os.path.isfile, (f"{database}-wal", f"{database}-journal"))
        return any(has_writer(log, not self._author_of(log)) for log in logs)

    def _is_first(self, name: str, shipped: str) -> bool:
        """Whether the job found no such file. It has one from now on."""
        is_first = not shipped and name not in self._known
        self._known.add(name)
        return is_first

    def _author_of(self, path: str) -> Author | None:
        author = self._authors.get(path)
        return author if author and author.is_current(path) and self._has_room_for(path) else None

    def _give_way(self, path: str, name: str) -> None:
        """Keep a copy of this job's file, and leave the name free for another's."""
        is_own = self.is_unchanged(name)  # Otherwise it has other jobs' lines too.
        place = self._places.get((REPLACED, name)) if is_own else None
        if not place:
            place = self._place_aside(path, REPLACED, name)
            if is_own and not os.path.lexists(place):
                self._places[REPLACED, name] = place
        _move(path, place)

    def _set_aside(self, source: str, kind: str, name: str) -> None:
        if kind != CONFLICTS:
            return super()._set_aside(source, kind, name)
        if (kind, name) not in self._places:  # Its own, since it may go on to append to it.
            self._places[kind, name] = self._place_aside("", kind, name)
        if os.lstat(source).st_size:  # Importing a module often makes an empty log.
            self._kept[kind].append(name)
        self._in_conflict.add(name)
        return _move(source, self._places[kind, name])


def signature(path: str) -> list[int]:
    """A file's size and time, as a receipt holds them."""
    facts = os.stat(path) if os.path.isfile(path) else os.lstat(path)
    return [facts.st_size, facts.st_mtime_ns]


def listed(names: list[str]) -> str:
    """Name the first few files, as the singular subject of a sentence."""
    if len(names) == 1:
        return names[0]
    more = f" and {counted(len(names) - _NAMED, 'other file')}" if len(names) > _NAMED else ""
    return f"Each of {', '.join(names[:_NAMED])}{more}"


def _share_mode(source: str, path: str) -> None:
    """Give `source` the permissions of the file that it replaces, which a bundle does not carry."""
    with contextlib.suppress(OSError):  # A network share may have no modes.
        os.chmod(source, os.stat(path).st_mode & 0o777 | os.stat(source).st_mode & 0o111)


def _append(source: str, path: str, start: int) -> None:
    """Append all of it or nothing. It is done in place, since a program may have the file open."""
    with open(source, "rb") as added, opened(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT) as file:
        size = file.tell()
        added.seek(start)
        try:
            while data := added.read(1 << 20):
                disk.write_all(file.fileno(), data)
        except OSError:
            file.truncate(size)
            raise


def _is_header(source: str, path: str, size: int) -> bool:
    """Whether a job has begun a file just as another did, which has since been appended to."""
    if os.path.islink(path) or not os.path.getsize(source) == size <= _LONGEST_HEADER:
        return False
    with open(source, "rb") as new, opened(path) as old:
        return new.read() == old.read(size)


def _repeated_header(source: str, path: str) -> int:
    """The length of a table's header, if a job that found no table has written it again."""
    if not path.endswith((".csv", ".tsv")):
        return 0
    with open(source, "rb") as new, opened(path) as old:
        header = new.readline(_LONGEST_HEADER)
        if header != old.readline(_LONGEST_HEADER) or _NUMBER_IN_A_ROW.search(header):
            return 0
        row = new.readline(_LONGEST_HEADER) or old.readline(_LONGEST_HEADER)
    return len(header) if _NUMBER_IN_A_ROW.search(row) else 0


def _are_same(first: str, second: str) -> bool:
    if not (os.path.lexists(first) and os.path.lexists(second)):
        return False
    if os.path.islink(first) or os.path.islink(second):
        return not is_plain_folder(second) and digest(first) == digest(second)
    return are_equal(first, second)


def _move(source: str, target: str) -> None:
    """Replace `target` in one step, from another disk too."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    partial = partial_in(os.path.dirname(target))
    try:
        shutil.move(source, partial)
    except BaseException:
        if os.path.lexists(source):  # Otherwise this is the only copy.
            discard(partial)
        raise
    disk.rename(partial, target)


class Delivery(TypedDict):
    """What one sender has put in a folder."""

    files: Receipts
    new: list[str]
    """Those of them that the folder did not have before."""
    deleted: list[str]
    """The shipped files whose deletion has been repeated, so that one that is put back stays."""


@contextlib.contextmanager
def delivering(folder: str, sender: str) -> Iterator[Delivery]:
    """Hold back other deliveries to the folder, and save this one's receipts at the end."""
    path = _path(folder)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Without a home, files must still arrive.
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            fcntl.flock(held.enter_context(open(f"{path}.lock", "a")), fcntl.LOCK_EX)
        deliveries = _read(path)
        own = deliveries.pop(sender, None) or Delivery(files={}, new=[], deleted=[])
        try:
            yield own
        finally:
            kept = {
                key: each
                for key, each in deliveries.items()
                if each.get("deleted") or any(_standing(folder, each))
            }
            with contextlib.suppress(OSError):
                disk.write_json(path, {**kept, sender: own})


def delivered(folder: str, senders: Collection[str] | None = None) -> list[str]:
    """Return the files that runs have brought to a folder and that are unchanged, latest first."""
    deliveries = reversed(_read(_path(folder)).items())
    latest_first = (each for key, each in deliveries if senders is None or key in senders)
    return [*dict.fromkeys(name for each in latest_first for name in _standing(folder, each))]


def _standing(folder: str, delivery: Delivery) -> Iterator[str]:
    for name, receipt in delivery["files"].items():
        with contextlib.suppress(OSError):
            if signature(os.path.join(folder, name)) == receipt:
                yield name


def _read(path: str) -> dict[str, Delivery]:
    try:
        return dict(json_of(path, {}))
    except (OSError, ValueError):
        return {}


def _path(folder: str) -> str:
    digest = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()
    return os.path.join(home(), "receipts", f"{digest[:32]}.json")
