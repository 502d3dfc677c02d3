"""The runs and sweeps that a run is to follow: how they stand, and the files that it gets of them.

On one machine a follower finds whatever its predecessors wrote. A job that works in a copy is given
the same: its code is frozen when it is submitted, and its data is packed when its turn comes.
"""

import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from roving._bundle import bundle, freezing, merging
from roving._bundle.snapshot import PAST_THE_LIMIT, Snapshot
from roving._errors import RovingError, UsageError
from roving._messages import counted, describe_size, first_few, inform, notice
from roving._runner import changes
from roving._runner.paths import is_run_folder, size_and_time
from roving._runner.predecessors import why_cancelled
from roving._runs import index, lookup, outputs, sweep_controllers, sweep_record
from roving._runs.checkpoints import is_segment
from roving._runs.files import RUNS
from roving._runs.index import Ending, Entry
from roving._runs.lease import live_holder
from roving._runs.record import read_record
from roving._runs.status import LIVE
from roving._runs.tracker import Tracker, pause
from roving._variables import home
from roving.backends import Backend, DriverSpec


class Predecessor:
    """A run that another is to follow."""

    def __init__(self, entry: Entry) -> None:
        self.name, self.key = entry.name, entry.id or entry.local
        self.reference: Entry | str = entry
        self._run = Tracker(entry)

    def runs(self) -> list[Tracker]:
        return [self._run]

    def state(self) -> str:
        return self._run.summary(thorough=True).state

    def is_queued(self) -> bool:
        """Whether its job, or in a sweep the job of each point, is with an engine."""
        return bool(self._run.entry.job)

    def on_engine(self) -> Entry | None:
        """Return the entry by which a job on its cluster could follow it, if there is one."""
        entry = index.load(self.key) or self._run.entry
        return entry if entry.job or entry.controller else None

    def wait(self) -> Ending:
        """Wait for its end, and fetch its files."""
        if not self._run.entry.id:  # It has no job to watch.
            _until_ended([self])
        return self._run.wait()


class SweepPredecessor:
    """A sweep that a run is to follow. It has finished when each of its points has."""

    def __init__(self, folder: Path) -> None:
        self.name, self.key, self._folder = folder.name, str(folder), folder
        self.reference: Entry | str = self.key

    def _points(self) -> dict[Path, Entry | None]:
        known = {entry.local: entry for entry in index.entries()}
        folders = (self._folder / name for name in sweep_record.read(self._folder).get("runs", ()))
        return {folder: known.get(str(folder)) for folder in folders}

    def _has_starter(self) -> bool:
        """Whether a process or a recurring job is there to start its runs."""
        return sweep_controllers.has_recurring_job(self._folder) or bool(live_holder(self._folder))

    def runs(self) -> list[Tracker]:
        return [
            Tracker(entry or lookup.of_folder(str(folder)))
            for folder, entry in self._points().items()
            if entry or read_record(folder)
        ]

    def state(self) -> str:
        if self._has_starter() or sweep_controllers.settle(self._folder):
            return "running"
        states = {run.summary().state for run in self.runs()}
        if states.intersection(LIVE):
            return "running"
        if state := sweep_record.read(self._folder).get("state"):
            return str(state)
        if unwell := states & {"failed", "cancelled"}:
            return max(unwell)
        return "finished" if states == {"finished"} and self.is_queued() else "stopped"

    def is_queued(self) -> bool:
        if self._has_starter() or sweep_controllers.controllers_of(self._folder):
            return False
        if sweep_record.read(self._folder).get("search"):
            return False
        return all(entry or read_record(folder) for folder, entry in self._points().items())

    def on_engine(self) -> Entry | None:
        controllers = sweep_controllers.controllers_of(self._folder)
        return controllers[-1].entry if controllers else None

    def wait(self) -> Ending:
        """Wait for its end, and fetch its runs' files."""
        _until_ended([self])
        unfinished = [run.name for run in self.runs() if run.conclude().state != "finished"]
        if (state := self.state()) != "finished" and (why := self._why_abandoned()):
            return Ending(state, why)
        if state == "finished" or not unfinished:
            return Ending(state, sweep_record.read(self._folder).get("reason", ""))
        return Ending(state, f"These did not finish: {first_few(unfinished)}")

    def _why_abandoned(self) -> str:
        """Say why its last controller failed, if nothing has seen the sweep through."""
        entries = [entry for entry in index.of_sweep(self._folder) if entry.is_controller]
        if not entries or sweep_record.read(self._folder).get("state"):
            return ""
        if (status := (last := Tracker(entries[-1])).summary()).state != "failed":
            return ""
        words, advice = sweep_controllers.last_words(last), f"See `roving logs {last.name}`."
        parts = "Its controller failed.", status.reason, words, advice
        return " ".join(filter(None, parts))


AnyPredecessor = Predecessor | SweepPredecessor


def find(name: str, on: str | None = None, fallback: str | None = None) -> list[AnyPredecessor]:
    """Find a sweep by its name or folder, or else runs as `lookup.find_all` does."""
    if name.isalnum() and (
        entry := index.load(name)
    ):  # An id, of which `after` may have thousands.
        return [Predecessor(entry)]
    if folder := next(filter(_is_sweep, (Path(name), RUNS / name)), None):
        return [SweepPredecessor(Path(os.path.abspath(folder)))]
    try:
        return [*map(Predecessor, lookup.find_all(name, on, fallback))]
    except UsageError:
        if members := [entry for entry in index.entries() if entry.sweep == name]:
            return [SweepPredecessor(Path(members[-1].local).parent)]
        raise


def restore(reference: Entry | str) -> AnyPredecessor:
    """Return the predecessor that has this `reference`, in another process."""
    if isinstance(reference, str):
        return SweepPredecessor(Path(reference))
    return Predecessor(reference)


def _is_sweep(folder: Path) -> bool:
    return bool(sweep_record.read(folder)) and not read_record(folder)


def survey(predecessors: Iterable[AnyPredecessor]) -> tuple[list[AnyPredecessor], str]:
    """Return those that are still going, and why their followers are cancelled, if they are."""
    going = []
    for predecessor in predecessors:
        if (state := predecessor.state()) in LIVE:
            going.append(predecessor)
        elif state != "finished":
            return [], why_cancelled(predecessor.name, state)
    return going, ""


def _until_ended(predecessors: Sequence[AnyPredecessor]) -> str:
    began = time.monotonic()
    while (outcome := survey(predecessors))[0]:
        pause(since=began)
    return outcome[1]


def wait_for(predecessors: Sequence[AnyPredecessor]) -> str:
    """Wait in this process for their end. Returns why their follower is cancelled, if it is."""
    if going := survey(predecessors)[0]:
        inform(f"Waiting for {first_few([each.name for each in going])}.")
    return _until_ended(predecessors)


def for_engine(going: Sequence[AnyPredecessor], backend: Backend) -> list[Entry] | None:
    """List the runs that the engine is to wait for, or return None if it cannot."""
    if going and not (backend.drivers.queues and all(each.is_queued() for each in going)):
        return None
    # One that has failed just now is listed too, or nothing would hold its follower back.
    entries = [run.entry for run in runs_of(going) if run.summary().state != "finished"]
    settings = backend.settings.changed()
    return entries if all(e.job and e.shares_cluster(settings) for e in entries) else None


def following(awaited: Sequence[Entry], entry: Entry, spec: DriverSpec) -> tuple[Entry, DriverSpec]:
    """Return a run's entry and spec, for an engine that is to wait for these runs."""
    runner = spec.runner.copy()
    runner["after"] = [(each.name, each.id, each.folder) for each in awaited]
    spec = spec._replace(after=[each.job for each in awaited], runner=runner)
    return replace(entry, after=entry.after | {each.id: each.name for each in awaited}), spec


def runs_of(predecessors: Iterable[AnyPredecessor]) -> list[Tracker]:
    return [run for each in predecessors for run in each.runs()]


def before(predecessors: Sequence[AnyPredecessor]) -> list[AnyPredecessor]:
    """List those that these have followed, and so on to their chains' starts, nearest first."""
    found, seen = [*predecessors], {each.key for each in predecessors}
    for each in found:
        for key in (key for run in each.runs() for key in run.entry.after if key not in seen):
            seen.add(key)
            if reference := key if os.path.isabs(key) else index.load(key):
                found.append(restore(reference))
    return found[len(predecessors) :]


def bring_home(runs: Sequence[Tracker], backend: Backend) -> list[Entry]:
    """Fetch the files of runs that have finished. Returns those whose folder a follower lacks."""
    # In order, since a later run may have changed an earlier one's files.
    for run in sorted(runs, key=lambda run: run.entry.created):
        if run.entry.has_files_away or run.entry.is_held:
            run.conclude()
    lacked = []
    for run in runs:
        if run.entry.has_files_away:
            raise RovingError(
                f"The files of {run.name} could not be brought to its follower. "
                f"See `roving fetch {run.entry.id}`."
            )
        if run.entry.is_on_volume and _mounts_volume_of(run.entry, backend):
            continue
        if run.entry.folder and run.entry.is_copy_behind:
            run.fetch(run.entry.local)
        lacked.append(run.entry)
    return lacked


def _mounts_volume_of(entry: Entry, backend: Backend) -> bool:
    is_near = entry.shares_cluster(backend.settings.changed())
    return is_near and entry.volume_source in {each.source for each in backend.settings.volumes}


def with_results(
    code: bytes,
    predecessors: Sequence[AnyPredecessor],
    backend: Backend,
    shipped: Sequence[str] = (),
    without: Collection[str] = (),
) -> bytes:
    """Fetch the files of a chain's runs, and return the code bundle that its follower needs.

    That has the working folder's data as it is now, and their run folders. The files that were
    `shipped` stay in it even if they are ignored. Runs whose ids are in `without` are left out.
    """

    def ended(found: Sequence[AnyPredecessor]) -> list[Tracker]:
        return [run for run in runs_of(found) if not (run.entry.id in without or run.is_live())]

    settings, root = backend.settings, os.path.realpath(".")
    runs, further = ended(predecessors), ended(before(predecessors))
    earlier = bring_home(further, backend)
    nearest = bring_home(runs, backend)
    if backend.storage.is_shared or not ((runs or further) and settings.ship and code):
        return code
    results, volumes = merging.delivered(root), backend.host_folders()
    # The runs that are left out may be the ones to write what is to be included.
    wanted = filter(os.path.exists, settings.include) if without else settings.include
    include = [*filter(os.path.exists, shipped), *wanted]
    in_place = [*_written_in_place(root, [*runs, *further])]
    snapshot = Snapshot(root, include, settings.ship_limit, volumes, [*in_place, *results])
    written = in_place + merging.delivered(root, {run.entry.id for run in (*runs, *further)})
    if left := [name for name in written if snapshot.skipped.get(name) == PAST_THE_LIMIT]:
        advice = " Name those that the follower does not need in .rovingignore."
        raise _too_large(first_few(left), settings.ship_limit, advice)
    room = (settings.ship_limit << 20) - snapshot.size
    folders = _folders_that_fit(nearest, earlier, room, settings.ship_limit)
    return bundle.with_data(code, snapshot, [*results, *snapshot.results], folders)


def _written_in_place(root: str, runs: Sequence[Tracker]) -> Iterator[str]:
    """Yield the files that were written while one of these runs worked in the folder itself."""
    spans, private = [], [home()]
    for run in (run for run in runs if run.backend.storage.is_shared and not run.entry.sweep):
        if (record := read_record(folder := Path(run.entry.local))) and record.created:
            began = max(datetime.fromisoformat(record.created).timestamp(), run.entry.created)
            spans.append((began, (folder / "run.json").stat().st_mtime))
            private.append(run.entry.settings.get("job_folder") or home())
    private = [os.path.realpath(os.path.expanduser(path)) for path in private]

    def is_users(path: str, facts: os.stat_result) -> bool:
        is_rovings = stat.S_ISDIR(facts.st_mode) and (
            path in private or is_run_folder(path) or freezing.is_snapshot(path)
        )
        return not is_rovings and changes.is_wanted(path, facts)

    folders = {"": os.stat(root).st_ctime}
    for name, facts in changes.walk(root, is_users) if spans else ():
        if stat.S_ISDIR(facts.st_mode):
            folders[name] = facts.st_ctime
            continue
        # What is unpacked or downloaded has an old mtime. A hard link to a file also gives it a
        # new ctime, but does not change its folder.
        arrived = min(facts.st_ctime, folders[os.path.dirname(name)])
        if any(began <= at <= ended for began, ended in spans for at in (facts.st_mtime, arrived)):
            yield name


def _folders_that_fit(
    nearest: Sequence[Entry], earlier: Sequence[Entry], room: int, megabytes: int
) -> dict[str, str]:
    """Map the files of run folders from their names in a job's working folder to their paths.

    A chain may be long and a replay buffer large, so those go only as far as there is room.
    """
    files = {name: path for each in nearest for name, path in _files_of(each, False).items()}
    if (room := room - _size_of(files.values())) < 0:
        raise _too_large(counted(len(nearest), "run folder"), megabytes)
    wishes = {f"the replay buffer of {each.name}": _files_of(each, True) for each in nearest}
    wishes |= {f"the run folder of {each.name}": _files_of(each, False) for each in earlier}
    for what, wish in wishes.items():
        if (size := _size_of(wish.values())) <= room:
            files, room = wish | files, room - size
        else:
            notice(
                f"The follower is not sent {what}, which has {describe_size(size)}, since "
                f"`ship_limit` is {megabytes:,} MB. Raise that, or keep runs on a volume."
            )
    return files


def place_in_copy(folder: str, name: str) -> str:
    """Return where a job's copy of the working folder has a run folder of this machine."""
    place = os.path.relpath(folder)
    return str(RUNS / name) if place.partition("/")[0] == ".." else os.path.join(".", place)


def _files_of(entry: Entry, of_replay: bool) -> dict[str, str]:
    folder, place = entry.local, place_in_copy(entry.local, entry.name)
    names = [name for name in outputs.names_to_send(folder) if is_segment(name) == of_replay]
    if entry.sweep and not of_replay:  # Its sweep's record and table.
        names += (f"../{path.name}" for path in Path(folder).parent.glob("*.*"))
    paths = {os.path.normpath(f"{place}/{name}"): f"{folder}/{name}" for name in names}
    return {name: path for name, path in paths.items() if os.path.isfile(path)}


def _size_of(paths: Iterable[str]) -> int:
    return sum(facts[0] for facts in map(size_and_time, paths) if facts)


def _too_large(what: str, megabytes: int, advice: str = "") -> UsageError:
    return UsageError(
        f"Its predecessors' files ({what}) are past `ship_limit`, which is {megabytes:,} MB. "
        f"Raise that, or have the runs keep their files on a volume.{advice}"
    )
