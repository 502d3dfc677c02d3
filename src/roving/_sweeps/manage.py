"""Looking after a sweep by its name: listing its points, fetching it and stopping it."""

import contextlib
import os
import signal
import time
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from roving._errors import RovingError
from roving._messages import notice
from roving._runs import index, lookup, sweep_controllers, sweep_record
from roving._runs.files import RUNS
from roving._runs.index import Ending, Entry
from roving._runs.lease import live_holder
from roving._runs.run import Run
from roving._runs.status import judge
from roving._runs.tracker import Tracker, stop_all
from roving._sweeps import backlog, handover, progress
from roving._sweeps.progress import PointStatus
from roving.backends import NotThere, storage_session


def find(name: str, on: str | None) -> list[Path]:
    """Find the folders of the sweeps of this name or folder. With `on`, ask that target too."""
    known = [e for e in index.entries() if on in (None, e.target)]
    # One that was found on its engine by its own name is not in its sweep's folder.
    found = [e for e in known if e.sweep == name and Path(e.local).parent != RUNS.absolute()]
    # A name is often used in several projects, and this one's is meant.
    here = [e for e in found if Path(e.local).parents[1] == RUNS.absolute()]
    is_a_run = any(e.name == name and Path(e.local).parent == RUNS.absolute() for e in known)
    folders = {Path(entry.local).parent: None for entry in (here if here or is_a_run else found)}
    for path in (Path(os.path.abspath(RUNS / name)), Path(os.path.abspath(name))):
        if sweep_record.read(path):
            folders[path] = None
            break
    if on and not any(name in (entry.name, entry.id) for entry in known):
        return _with_those_on(on, name, list(folders))
    return list(folders)


def _with_those_on(on: str, name: str, folders: list[Path]) -> list[Path]:
    """Add to the index the controllers that a target has for the sweep of this name."""
    listed = [entry for entry in lookup.on_engine(on) if entry.request and entry.sweep == name]
    if not listed:
        return folders
    folder = folders[-1] if folders else Path(os.path.abspath(RUNS / name))
    if listed[-1].has_folder_here and not folders:
        folder = Path(listed[-1].local).parent
    # Several people may have used the name. Take the command that is here, or else the latest.
    if command := sweep_record.read(folder).get("command"):
        listed = [entry for entry in listed if entry.command == command]
    keys = [e.request.key for e in (*listed, *index.of_sweep(folder)) if e.request]
    sweep_controllers.adopt([e for e in listed if e.request and e.request.key == keys[-1]], folder)
    return folders or [folder]


def points_of(folder: Path) -> list[PointStatus]:
    """List every point of a sweep, as its controller or else this machine and its engine know it.

    Raises:
        RovingError: The engine cannot be reached.
    """
    controllers = sweep_controllers.controllers_of(folder)
    if controllers and (listed := points_under(controllers[-1])) is not None:
        return listed
    return progress.read(folder, None if is_being_started(folder) else (), _ask)


def is_being_started(folder: Path) -> bool:
    """Whether a process, a recurring job or a controller is there to start a sweep's runs."""
    if live_holder(folder) or backlog.Backlog.of(folder).has_job:
        return True
    return any(run.is_live() for run in sweep_controllers.controllers_of(folder))


def points_under(controller: Tracker) -> list[PointStatus] | None:
    """List a controller's points, or return None if it has not begun."""
    if (listed := handover.points_in(controller)) is None:
        return None
    is_live = controller.is_live()

    def as_it_stands(point: PointStatus) -> PointStatus:
        if point.state == progress.WAITING and not is_live:
            return replace(point, state=progress.NOT_STARTED)
        if point.state != progress.SUBMITTED:
            return point
        if (status := controller.drivers.status(point.job)) and status.state != "ended":
            return replace(point, state=status.state, reason=status.reason)
        ending = judge(status, None)
        return replace(point, state=ending.state, reason=ending.reason)

    return list(map(as_it_stands, listed))


def _ask(entry: Entry) -> Ending:
    status = Tracker(entry).summary()
    return Ending(status.state, status.reason)


def find_run(name: str, on: str | None, to_fetch: bool = False) -> Run:
    """Find a run as `Run` does, or one that only a sweep's controller knows of so far."""
    known = [entry for entry in index.entries() if on in (None, entry.target)]
    for entry in reversed([*filter(sweep_controllers.has_sweep, known)]):
        controller, number = Tracker(entry), name.rpartition("-")[2]
        if not number.isdecimal() or controller.backend.storage.is_shared:
            continue
        if controller.drivers.valid_name(f"{entry.sweep}-{number}") != name:
            continue
        for point in handover.points_in(controller) or ():
            if point.name == name and (run := _run_of(point, controller)):
                if to_fetch:
                    raise RovingError(
                        f"{name} has not ended, and {entry.name} fetches it when it has. "
                        f"`roving fetch {entry.sweep}` brings the runs that have."
                    )
                return run
    return Run(name, on)


def _run_of(point: PointStatus, controller: Tracker) -> Run | None:
    """Return a live point's run. An ended one is fetched, and is then in the index."""
    if point.state in (progress.WAITING, progress.NOT_STARTED):
        raise RovingError(
            f"{point.name} has not started. See `roving status {controller.entry.sweep}`."
        )
    if point.state == progress.SUBMITTED and controller.is_live():
        for entry in lookup.known_to(controller.backend, controller.entry.target):
            if entry.id == point.id:  # Its files are the controller's to fetch.
                unfetched = replace(entry, settings={**entry.settings, "discard": True})
                return Run._of(Tracker(unfetched.without_changes_away(), controller.backend))
    folder = Path(controller.entry.local).parent
    if not index.load(point.id) and (live := sweep_controllers.settle(folder)):
        sweep_controllers.take_back(live)
    return None


def fetch(folder: Path) -> None:
    """Bring home the runs of a sweep that have ended."""
    if live := sweep_controllers.settle(folder):
        return sweep_controllers.take_back(live)
    if not live_holder(folder):  # Or that process is fetching them.
        with storage_session():
            for run in map(Tracker, index.of_sweep(folder)):
                is_away = run.entry.needs_fetch or run.entry.is_copy_behind
                if is_away and not (run.entry.is_controller or run.is_live()):
                    with contextlib.suppress(NotThere):  # It never started.
                        run.fetch(run.entry.local)
    return None


def take_back_ended(on: str | None, names: Collection[str]) -> None:
    """Take sweeps back from their ended controllers: those with these names or ids, or else all."""
    for entry in filter(sweep_controllers.has_sweep, index.entries()):
        if on in (None, entry.target) and (not names or {entry.name, entry.id} & {*names}):
            try:
                sweep_controllers.settle(Path(entry.local).parent)
            except RovingError as error:
                notice(f"{entry.sweep} could not be fetched. {error}")


def stop_by_name(name: str, on: str | None) -> int | None:
    """Stop a sweep. Returns how many runs had not ended, or None if there is no such sweep."""
    if not (folders := find(name, on)):
        return None
    unsent = sum(map(_stop_controller, folders)) + sum(map(backlog.discard, folders))
    for folder in folders:
        _stop_starting(folder)
    entries = [entry for folder in folders for entry in index.of_sweep(folder)]
    runs = [e for e in entries if on in (None, e.target) and not (e.ending or e.is_controller)]
    return unsent + stop_all(list(map(Tracker, runs)))


def _stop_controller(folder: Path) -> int:
    """Stop a sweep's controller and take the sweep back. Count the points that it had not begun."""
    count = 0
    while live := sweep_controllers.settle(folder):
        live.stop()
        count += sum(p.state == progress.WAITING for p in handover.points_in(live) or ())
    return count


def _stop_starting(folder: Path) -> None:
    if holder := live_holder(folder):
        if not holder.is_here():
            raise RovingError(
                f"Process {holder.pid} on {holder.host} has the sweep. Stop it there."
            )
        with contextlib.suppress(ProcessLookupError):
            os.kill(holder.pid, signal.SIGTERM)
        while live_holder(folder):
            time.sleep(0.05)
        backlog.discard(folder)  # That process may have stored it again.
