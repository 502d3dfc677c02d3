"""The runs that were started from this machine: a small file each, under `ROVING_HOME`."""

import contextlib
import fcntl
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from roving import backends
from roving._config import Settings
from roving._errors import RovingError
from roving._messages import notice
from roving._runs.files import write_whole
from roving._variables import home
from roving.backends import Place

_LOCKS = 256


class Ending(msgspec.Struct, frozen=True):
    """How a run ended."""

    state: str
    reason: str = ""
    exit_status: int | None = None


class SweepRequest(msgspec.Struct, frozen=True):
    """Digests of a `roving sweep` command, by which a later one knows its controller."""

    key: str
    """Of the user, the project, the sweep's name and its runs' command."""
    points: str
    options: str
    is_static: bool = True
    """Whether a run that has finished is never started again, as it is in PBT."""


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """One run, as the index stores it.

    Other modules learn where its files are from the properties, and never from `volume`,
    `is_local`, `is_fetched` or `stash`. A reader ignores keys that it does not know, so a key added
    later needs a default.
    """

    name: str
    id: str
    created: float
    command: list[str]
    target: str = "local"
    settings: dict[str, Any] = {}
    """The settings that were not at their defaults, which are enough to reach its engine again."""
    job: str = ""
    folder: str = ""
    """The run folder, as the driver sees it. The image's own command has none."""
    volume: str = ""
    """The volume that holds that folder."""
    local: str = ""
    """Where the folder is on this machine, or is to be fetched to."""
    is_local: bool = False
    """Whether `local` has all that there is."""
    is_fetched: bool = False
    """Whether a folder that is on a volume has been fetched since the run ended."""
    home: str = ""
    """The user's working folder, if the job has a copy of it."""
    packed: float = 0
    """When that copy was made."""
    stash: str = ""
    """Where the job keeps its changes to that copy, until all of them have come home."""
    is_lost: bool = False
    """Whether the engine was last found not to have its files."""
    has_no_files: bool = False
    """Whether its job was withdrawn before it had started."""
    is_foreign: bool = False
    """Whether it was found on an engine. Only `stop` may then remove its job."""
    was_asked_to_stop: bool = False
    """Whether `stop` was called. Without this, other watchers would see a failure."""
    ending: Ending | None = None
    hours: dict[str, float] | None = None
    """An ended run's `core_hours` and `gpu_hours`, once they have been read from far away."""
    facts: dict[str, Any] | None = None
    """An ended run's result and settings, once the dashboard has read them from far away."""
    earlier_logs: int = 0
    """How many starts its folder had seen before it was submitted."""
    is_training: bool = False
    """Whether `train` or `serve` began it."""
    sweep: str = ""
    array: str = ""
    """The name of the array that `submit_all` made it a part of."""
    is_controller: bool = False
    """Whether it submits other runs. That of a sweep is not one of its points."""
    request: SweepRequest | None = None
    """What a sweep's controller was asked for, until the sweep is taken back from it."""
    slot: int | None = None
    images_of_roles: list[str] = []
    """The images in which a group's replicas run."""
    after: dict[str, str] = {}
    """The names of those that it follows, by a run's id or a sweep's folder."""
    waiter: str = ""
    """The process that is to submit its job, if it has none yet."""
    waiting: str = ""
    """Why that has not."""
    controller: str = ""
    """The job that does the waiter's work, if that is done on the cluster."""
    holds: list[str] = []
    """The runs whose files that job is to read, oldest first."""
    is_held: bool = False
    """Whether its job was kept when its files came home, since such a job is to read them."""
    held_stash: str = ""
    """The stash that was left on its volume for the same reason."""

    @property
    def is_waiting(self) -> bool:
        """Whether it is with a waiter, and not yet with its engine."""
        return bool(self.waiter) and not self.ending

    @property
    def backend_class(self) -> type[backends.Backend]:
        return backends.find(self.settings.get("backend", Settings().backend))

    @property
    def place(self) -> Place:
        """Where its files are, as its backend's `Storage` needs to be told."""
        return Place(self.folder, self.volume, self.local if self.is_local else "", self.stash)

    @property
    def has_folder_here(self) -> bool:
        """Whether its run folder is written on this machine, or has come here for good."""
        return self.is_local

    @property
    def is_on_volume(self) -> bool:
        """Whether its run folder is on a volume of the user's, and so outlasts its job."""
        return bool(self.volume)

    @property
    def is_on_remote_volume(self) -> bool:
        """Whether its run folder stays on a volume, so that `local` is at most a copy."""
        return self.is_on_volume and not self.has_folder_here

    @property
    def is_only_in_job(self) -> bool:
        """Whether it has a run folder, which is neither here nor on a volume."""
        return bool(self.folder) and not (self.has_folder_here or self.is_on_volume)

    @property
    def is_discarded(self) -> bool:
        """Whether the user has said that its files need not be fetched."""
        return bool(self.settings.get("discard"))

    @property
    def keeps_folder(self) -> bool:
        """Whether it has a run folder that is meant to be read after its job has gone."""
        return bool(self.folder) and (self.is_on_volume or not self.is_discarded)

    @property
    def works_in_copy(self) -> bool:
        """Whether its job has a copy of the user's working folder, and not the folder itself."""
        return bool(self.home)

    @property
    def has_changes_away(self) -> bool:
        """Whether what it changes in that copy has yet to come home."""
        return bool(self.stash)

    @property
    def has_everything_here(self) -> bool:
        """Whether a fetch would have nothing to bring."""
        return self.has_folder_here and not self.has_changes_away

    @property
    def has_files_away(self) -> bool:
        """Whether its storage has files that are to be kept, and of which no copy is here."""
        return self.has_changes_away or (self.is_only_in_job and self.keeps_folder)

    @property
    def needs_fetch(self) -> bool:
        """Whether such files can still be had."""
        return self.has_files_away and not self.is_lost

    @property
    def is_copy_behind(self) -> bool:
        """Whether a fetch could bring a newer run folder than the one in `local`."""
        return not (self.has_folder_here or self.is_fetched or self.is_lost or self.is_discarded)

    @property
    def has_lost_its_home(self) -> bool:
        """Whether the folder that it was submitted from has been moved or deleted."""
        is_users = self.works_in_copy and not Path(self.home).is_relative_to(self.local)
        return is_users and not os.path.isdir(self.home)

    @property
    def volume_source(self) -> str:
        """The claim or the folder that is its volume, if it has one."""
        return self.volume.partition(":")[0]

    @property
    def shown_folder(self) -> str:
        """Its run folder, as a user would name it."""
        if self.has_folder_here:
            return self.local
        is_claim = self.is_on_volume and not self.volume_source.startswith("/")
        return f"{self.volume_source}:{self.folder}" if is_claim else self.folder

    def shares_cluster(self, settings: Mapping[str, Any]) -> bool:
        """Whether these settings, less those at their defaults, lead to its cluster."""
        keys = "backend", *self.backend_class.cluster_options
        # As JSON, since a stored tuple has become a list.
        return all(json.dumps(self.settings.get(k)) == json.dumps(settings.get(k)) for k in keys)

    def with_place(self, place: Place, fetch_to: str) -> Self:
        """Return the entry with its files in `place`. `fetch_to` is for a folder elsewhere."""
        return replace(
            self,
            folder=place.folder,
            volume=place.volume,
            local=place.here or fetch_to,
            is_local=bool(place.here),
            home=os.getcwd() if place.stash else "",
            stash=place.stash,
        )

    def with_folder_fetched(self, destination: str) -> Self:
        """Return the entry of an ended run whose folder has been copied to `destination`."""
        if self.is_only_in_job:
            return replace(self, local=destination, is_local=True)
        return replace(self, is_fetched=True) if destination == self.local else self

    def without_changes_away(self) -> Self:
        """Return the entry once its changed files have come home or been given up."""
        return replace(self, stash="")

    def without_files_away(self) -> Self:
        """Return the entry once it is known that its job holds nothing to fetch."""
        is_local = self.has_folder_here or self.is_only_in_job
        return replace(self, stash="", is_local=is_local, has_no_files=True)

    @property
    def control(self) -> str:
        """The name of its driver's control socket."""
        return f"roving-{self.name[:40]}-{self.id}"


_DECODER = msgspec.json.Decoder(Entry)


def entries() -> list[Entry]:
    """List the runs in the index, oldest first."""
    try:
        with os.scandir(_folder()) as files:
            found = [_read(file.path) for file in files if file.name.endswith(".json")]
    except OSError:
        return []
    return sorted(filter(None, found), key=lambda entry: entry.created)


def of_sweep(folder: Path) -> list[Entry]:
    """List the runs and controllers of the sweep in `folder`, oldest first."""
    return [e for e in entries() if e.sweep and Path(e.local).parent == folder]


def load(run_id: str) -> Entry | None:
    """Read a run's entry, or return None if it is missing or damaged."""
    return _read(_path(run_id))


def _read(path: str) -> Entry | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return _DECODER.decode(file.read())
    except (OSError, msgspec.DecodeError):
        return None


def save(entry: Entry) -> None:
    """Write a run's entry whole. To keep what other writers have changed in it, use `change`."""
    with _writing(entry.id):
        _write(entry)


def change(run_id: str, edit: Callable[[Entry], Entry]) -> Entry | None:
    """Edit a run's latest entry, with other writers held back. Returns None if it has none."""
    with _writing(run_id):
        if entry := load(run_id):
            if (edited := edit(entry)) != entry:
                _write(edited)
            return edited
    return None


def _write(entry: Entry) -> None:
    """Write an entry's file. A home that cannot be written costs only a notice."""
    try:
        _make_folder()
        write_whole(Path(_path(entry.id)), msgspec.json.format(msgspec.json.encode(entry)))
    except (OSError, RovingError):
        notice(f"Cannot write in {_folder()}, so `roving ls` will miss this run. Set ROVING_HOME.")


def forget(entry: Entry) -> None:
    """Drop a run from the index."""
    with _writing(entry.id):
        for kind in ("json", "lock", "followers"):
            Path(_path(entry.id, kind)).unlink(missing_ok=True)


def retire(replaced: Sequence[Entry]) -> None:
    """Drop runs from the index, but for those that have files to be fetched."""
    for earlier in filter(None, (load(entry.id) for entry in replaced)):
        if not earlier.needs_fetch:
            forget(earlier)
        elif earlier.is_only_in_job or earlier.sweep:  # Its folder here is now another's.
            change(earlier.id, _with_folder_aside)


def _with_folder_aside(entry: Entry) -> Entry:
    aside = f"{entry.local}-{entry.id}"
    return replace(entry, local=aside, home=aside if entry.home == entry.local else entry.home)


def add_followers(new: Iterable[Entry]) -> None:
    """Note whom these runs wait for, in files apart, so that no writer of entries loses it."""
    lines = defaultdict(list)
    for entry in new:
        for run_id in {*entry.after, *entry.holds}:
            lines[run_id].append(f"{entry.id}\n")
    for run_id in filter(load, lines):
        with contextlib.suppress(OSError), open(_path(run_id, "followers"), "a") as file:
            file.write("".join(lines[run_id]))


def followers(entry: Entry) -> list[Entry]:
    """List the runs that were left to wait for this one."""
    try:
        with open(_path(entry.id, "followers")) as file:
            return [*filter(None, map(load, file.read().split()))]
    except OSError:
        return []


@contextlib.contextmanager
def holding_waiter(name: str) -> Iterator[int]:
    """Give a descriptor for a waiter's errors. The waiter lives for as long as that is open."""
    path = _path(name, "waiter")
    with contextlib.ExitStack() as held:
        try:
            _make_folder()
            fcntl.flock(file := held.enter_context(open(path, "ab")), fcntl.LOCK_EX)
        except OSError as error:
            raise RovingError(
                f"A run can wait for its turn only if it is recorded, and {path} cannot be written "
                f"and locked: {error.strerror}. Set ROVING_HOME."
            ) from None
        yield file.fileno()


def last_words_of_waiter(name: str) -> str | None:
    """Return the last line that a waiter printed, or None if it lives."""
    try:
        with open(_path(name, "waiter"), errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return file.read().strip().rpartition("\n")[2]
    except BlockingIOError:
        return None
    except OSError:
        return ""


def forget_waiter(name: str) -> None:
    Path(_path(name, "waiter")).unlink(missing_ok=True)


def fetching(entry: Entry) -> contextlib.AbstractContextManager[None]:
    """Hold back other terminals from fetching this run's files, or making or removing its job."""
    return _locking([_path(entry.id, "lock")])


def reserving(entry: Entry) -> contextlib.AbstractContextManager[None]:
    """Hold back other submissions of this name or folder, until this one is in the index."""
    return _locking(_shared_locks("lock", entry.name, entry.local, entry.folder))


def _writing(run_id: str) -> contextlib.AbstractContextManager[None]:
    return _locking(_shared_locks("write", run_id))


def _shared_locks(kind: str, *keys: str) -> list[str]:
    """Choose lock files from a fixed set, which never has to be deleted, in a fixed order."""
    numbers = sorted({zlib.crc32(os.fsencode(key)) % _LOCKS for key in keys})
    return [f"{_folder()}/.{kind}-{number}" for number in numbers]


@contextlib.contextmanager
def _locking(paths: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        # Without a home, or without locks in it, a run must still start and be fetched.
        with contextlib.suppress(OSError):
            _make_folder()
            for path in paths:
                fcntl.flock(file := held.enter_context(open(path, "a")), fcntl.LOCK_EX)
                held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A fork may have it open too.
        yield


def sharing_folder_with(new: Entry) -> list[Entry]:
    """List the other runs that have the same run folder, here or on a cluster's volume."""
    is_remote = new.is_on_remote_volume
    others = [e for e in entries() if e.id != new.id and e.is_on_remote_volume == is_remote]
    if not is_remote:
        return [entry for entry in others if entry.local and entry.local == new.local]
    alike = (e for e in others if (e.volume, e.folder) == (new.volume, new.folder))
    return [entry for entry in alike if new.shares_cluster(entry.settings)]


def _folder() -> str:
    return os.path.join(home(), "runs")


def _make_folder() -> None:
    os.makedirs(_folder(), 0o700, exist_ok=True)


def _path(name: str, kind: str = "json") -> str:
    return os.path.join(_folder(), f"{name}.{kind}")
