"""Finding a sweep's controllers, and taking the sweep back from them.

A sweep's folder has one owner at a time. A controller works in a run folder of its own:

    sweep/        the sweep's folder, into which it fetches each run as that ends
    home/         its `ROVING_HOME`, with its index of those runs
    points.json   how each point stands, for `roving status`

Taking the sweep back moves those files and entries to ours, and only then removes the controller's
job. On a shared disk nothing moves, since a controller there has the user's own folder and home.
"""

import contextlib
import csv
import io
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from roving._bundle.merging import Merge
from roving._errors import RovingError
from roving._messages import inform, notice
from roving._runner import run_record
from roving._runs import index, lookup, outputs, sweep_record
from roving._runs.files import write_whole, writing
from roving._runs.index import Entry
from roving._runs.lease import Lease
from roving._runs.record import Record, read_record
from roving._runs.run import Run
from roving._runs.tracker import Tracker
from roving._variables import home
from roving.backends import Backend, Gone, NotThere, Settings, storage_session

FOLDER = "controller"
"""Within a sweep's folder, that of its controller's logs."""
_LOG_LINES = 3
SWEEP, HOME = "sweep", "home"


def controllers_of(folder: Path) -> list[Tracker]:
    """List the index's controllers of a sweep that have not been taken back, oldest first."""
    return [Tracker(entry) for entry in index.of_sweep(folder) if has_sweep(entry)]


def has_sweep(entry: Entry) -> bool:
    """Whether it is a sweep's controller, from which the sweep has not been taken back."""
    return bool(entry.request) and not _mark(entry, "fetched").exists()


def _mark(entry: Entry, fact: str) -> Path:
    """Name a file that records a fact about a controller. It outlasts `ROVING_HOME`."""
    return Path(entry.local, f".{fact}-{entry.id}")


def set_mark(entry: Entry, fact: str) -> None:
    with writing(path := _mark(entry, fact)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def adopt(found: Sequence[Entry], folder: Path) -> None:
    """Add to the index controllers that an engine has listed, as those of the sweep in `folder`."""
    for listed in found:
        known = index.load(listed.id)
        if known and (not has_sweep(known) or Path(known.local).parent.exists()):
            continue  # It is this folder's already, or that of another copy of the project.
        entry = known or listed
        if not entry.has_folder_here:
            entry = replace(entry, local=str(folder / FOLDER))
        if Path(entry.local).parent == folder and has_sweep(entry):
            is_ours = not entry.is_foreign or _mark(entry, "submitted").exists()
            index.save(replace(entry, is_foreign=not is_ours))


def settle(folder: Path) -> Tracker | None:
    """Take back what a sweep's ended controllers have, and return the live one, if any."""
    found = controllers_of(folder)
    for run in found:
        if run.is_live():
            return run
        places = [(each.entry.volume, each.entry.folder) for each in found[found.index(run) :]]
        take_back(run, is_superseded=places[0] in places[1:])
    return None


def last_words(controller: Tracker) -> str:
    """Return the end of what a controller printed, or "" if that cannot be read."""
    with contextlib.suppress(RovingError):
        printed = controller.engines_log(controller.entry.job)
        text = printed.decode(errors="replace") or Run._of(controller).logs()
        lines = text.strip().splitlines()
        return lines[-1] if "Traceback" in text else " ".join(lines[-_LOG_LINES:])
    return ""


def disown(entries: Sequence[Entry], is_foreign: bool) -> None:
    """Say whether these runs are a controller's, so that nothing here may remove their jobs."""
    for entry in entries:
        if entry.is_foreign != is_foreign and not entry.is_controller:
            Tracker(entry).update(is_foreign=is_foreign)


def moved(entry: Entry, folder: Path, backend: Backend) -> Entry:
    """Return a run's entry for a machine that has the sweep in `folder`, and this backend."""
    local = str(folder / Path(entry.local).name)
    settings = entry.settings
    if settings.get("backend") == backend.settings.backend:
        settings = lookup.reached_through(backend, settings)
    return replace(entry, local=local, home=entry.home and local, settings=settings)


def take_back(run: Tracker, is_superseded: bool = False) -> None:
    """Bring home the runs that a controller has fetched. If it has ended, bring all that it has.

    One that `is_superseded` had its folder on a volume, where a later one has gone on.
    """
    is_final = not run.is_live()
    if not (run.backend.storage.is_shared or is_superseded):
        with index.fetching(run.entry), storage_session():
            if not _mark(run.entry, "fetched").exists():  # Another terminal may have been first.
                _fetch(run, is_final)
    if not is_final:
        return
    set_mark(run.entry, "fetched")
    disown(index.of_sweep(Path(run.entry.local).parent), is_foreign=False)
    is_local = run.entry.has_folder_here or run.entry.is_only_in_job
    run.update(is_local=is_local, is_fetched=True, request=None)
    run.conclude()
    if run.entry.is_foreign and not run.backend.storage.is_shared:
        inform(
            f"{run.name} was started from another folder, so {run.entry.target} keeps its copy of "
            f"the results for that one. `roving clean --discard {run.entry.id}` removes it."
        )


def _fetch(run: Tracker, is_final: bool) -> None:
    entry = run.entry = index.load(run.entry.id) or run.entry
    here = Path(entry.local)
    if entry.has_folder_here or entry.is_fetched:  # It has been fetched as any run is.
        if (here / SWEEP).exists():
            _take_from(here, run, is_final)
            for name in (SWEEP, HOME):
                shutil.rmtree(here / name, ignore_errors=True)
        return
    with writing(here):
        here.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".fetching-", dir=here)
    with scratch:
        try:
            copy = Path(scratch.name, "copy")
            outputs.download(entry, run.backend.storage, "", str(copy), _already_here(entry))
        except NotThere:
            return
        except Gone as error:
            notice(f"{error} The runs that it had fetched count as not done.")
            return
        _take_from(copy, run, is_final)
        with writing(here):
            for name in (SWEEP, HOME):
                shutil.rmtree(copy / name, ignore_errors=True)
            shutil.copytree(copy, here, dirs_exist_ok=True)


def _already_here(entry: Entry) -> list[str]:
    """List the folders that an earlier fetch has brought, and that the controller is done with."""
    if not (entry.request and entry.request.is_static):
        return []
    runs = index.of_sweep(Path(entry.local).parent)
    done = [run for run in runs if run.ending and run.ending.state == "finished"]
    folders = [Path(run.local) for run in done if is_concluded(run) and not run.is_controller]
    return [f"{SWEEP}/{folder.name}" for folder in folders if read_record(folder)]


def is_concluded(entry: Entry) -> bool:
    return bool(entry.ending) and not entry.needs_fetch


def _take_from(copy: Path, run: Tracker, is_final: bool) -> None:
    """Move the sweep's files and entries out of a copy of its controller's folder."""
    folder, theirs = Path(run.entry.local).parent, copy / SWEEP
    if not sweep_record.read(theirs):
        return
    entries = [moved(entry, folder, run.backend) for entry in _entries_in(copy / HOME)]
    if not is_final:  # The others are still the controller's to fetch.
        entries = list(filter(is_concluded, entries))
    names = {Path(entry.local).name for entry in entries}
    with writing(folder), contextlib.ExitStack() as stack:
        stack.callback(Lease(folder).release)
        for path in theirs.iterdir():
            if path.is_dir() and (path.name in names or (is_final and path.name != "attempts")):
                _merge_run(path, folder / path.name)
        for path in theirs.glob("*.json"):
            os.replace(path, folder / path.name)
        _register(entries, folder, run.entry.target)
        if is_final:
            _take_tables(theirs, folder)


def _take_tables(theirs: Path, folder: Path) -> None:
    """Copy the tables of results. A last column of folders gets their paths on this machine."""
    for path in theirs.glob("*.csv"):
        with path.open(newline="", encoding="utf-8") as file:
            heads, *rows = csv.reader(file)
        for row in rows if heads[-1] == "folder" else ():
            row[-1] = str(folder / Path(row[-1]).name)
        csv.writer(text := io.StringIO()).writerows([heads, *rows])
        write_whole(folder / path.name, text.getvalue().encode(errors="replace"))


def _entries_in(home: Path) -> Iterator[Entry]:
    for path in home.glob("runs/*.json"):
        with contextlib.suppress(msgspec.DecodeError):
            yield msgspec.json.decode(path.read_bytes(), type=Entry)


def _merge_run(source: Path, destination: Path) -> None:
    """Move a run's files to its folder here. An earlier run's go to `earlier/`, as at a redo."""
    ours, theirs = read_record(destination), read_record(source)
    if ours and not (theirs and _version(theirs) == _version(ours)):
        names = [name for name in os.listdir(destination) if name != run_record.EARLIER]
        run_record.set_aside(str(destination), names)
    destination.mkdir(exist_ok=True)
    merge = Merge(str(destination), math.inf, lambda: str(destination))
    for parent, folders, files in os.walk(source):
        for name in (*folders, *files):
            path = os.path.join(parent, name)
            merge.add(path, os.path.relpath(path, source))
    for warning in merge.warnings():
        notice(warning)


def _version(record: Record) -> object:
    """Tell a run from others in its folder. A training goes on through several submissions."""
    return record.submission, record.algorithm and record.updated


def _register(entries: Sequence[Entry], folder: Path, target: str) -> None:
    known: dict[str, list[Entry]] = {}
    for entry in index.of_sweep(folder):
        known.setdefault(entry.local, []).append(entry)
    for entry in entries:
        ours = index.load(entry.id)
        if not (ours and is_concluded(ours) and ours.local == entry.local):
            index.retire([each for each in known.get(entry.local, ()) if each.id != entry.id])
            index.save(replace(entry, target=ours.target if ours else target))


# Under a limit on queued jobs, a recurring job takes a controller's place, and submits a backlog.


def backlog_file(folder: Path) -> Path:
    """Return where a backlog is stored. Others may be able to write in the sweep's own folder."""
    return Path(home(), "sweeps", f"{sweep_record.digest(str(folder.absolute()))}.pickle")


def note_recurring_job(folder: Path, settings: Settings, job: str) -> None:
    """Record the job that has a sweep's backlog, for the runs that follow the sweep."""
    entry = Entry(name=folder.name, id="", created=0, command=[], settings=settings.changed())
    content = msgspec.json.encode(replace(entry, job=job))
    write_whole(backlog_file(folder).with_suffix(".json"), content)


def has_recurring_job(folder: Path) -> bool:
    """Whether a job is still to submit some of a sweep's runs."""
    try:
        content = backlog_file(folder).with_suffix(".json").read_bytes()
    except FileNotFoundError:
        return False
    status = Tracker(msgspec.json.decode(content, type=Entry)).job_status()
    return bool(status and status.state != "ended")


def forget_backlog(folder: Path) -> None:
    for suffix in (".pickle", ".json"):
        backlog_file(folder).with_suffix(suffix).unlink(missing_ok=True)
