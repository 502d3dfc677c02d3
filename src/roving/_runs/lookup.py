"""Finding the run that a user means: in the index, in a folder, or on an engine."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from roving import _init, backends
from roving._config import Settings
from roving._config.sources import restore
from roving._errors import UsageError, unknown
from roving._runs import index
from roving._runs.files import RUNS, as_path
from roving._runs.index import Entry
from roving.backends import Backend


def find_all(run: str, on: str | None = None, fallback: str | None = None) -> list[Entry]:
    """Find the runs of the array that has this name or folder, or else one run as `find` does."""
    return array(run, on) or [find(run, on, fallback)]


def array(name: str, on: str | None) -> list[Entry]:
    """List the runs of the array that has this name or folder, unless a run is meant."""
    known = _submitted_to(on)
    if not any(entry.array for entry in known):
        return []
    folders = {e.id: os.path.dirname(e.local) if e.array else e.local for e in known}
    wholes = [replace(e, name=e.array or e.name, id="", local=folders[e.id]) for e in known]
    meant = _meant(name, wholes)
    return [e for e in known if meant and meant.array and e.array and folders[e.id] == meant.local]


def _submitted_to(on: str | None) -> list[Entry]:
    return [entry for entry in index.entries() if on in (None, entry.target)]


def _folders_for(run: str | os.PathLike[str]) -> list[str]:
    given = as_path("run", run)
    return [os.path.abspath(path) for path in (given, RUNS / given)]


def _meant(run: str | os.PathLike[str], known: Sequence[Entry]) -> Entry | None:
    """Choose the latest entry that has this name or id, or else this folder."""
    folders = _folders_for(run)
    named = [entry for entry in known if str(run) in (entry.name, entry.id)]
    # A name is often used in several projects, and this one's is meant.
    here = [entry for entry in named if Path(entry.local).parent == RUNS.absolute()]
    found = here or named or [entry for entry in known if entry.local in folders]
    return found[-1] if found else None


def find(run: str | os.PathLike[str], on: str | None = None, fallback: str | None = None) -> Entry:
    """Find a run by its name, id or folder: in the index, then on disk, then on the engine.

    With no target `on`, the engine is that of `fallback`.
    """
    known = _submitted_to(on)
    if meant := _meant(run, known):
        return meant
    if member := next((entry for entry in known if str(run) in (entry.sweep, entry.array)), None):
        kind = "a sweep" if member.sweep else "an array"
        raise UsageError(
            f"{run} is {kind}. Name one of its runs, such as {member.name}: see `roving ls`."
        )
    for folder in _folders_for(run):
        files = f"{folder}/run.json", f"{folder}/metrics.jsonl"
        if not on and any(map(os.path.exists, files)):
            return of_folder(folder)
    elsewhere = on_engine(on or fallback)
    if found := [entry for entry in elsewhere if str(run) in (entry.name, entry.id)]:
        index.save(found[-1])
        return found[-1]
    if names := {entry.name for entry in (*known, *elsewhere)}:
        raise UsageError(f"{unknown('run', str(run), names)} If it began elsewhere, add --on.")
    raise UsageError(f"There is no run {run}. If it began on another machine, add --on TARGET.")


def of_folder(folder: str) -> Entry:
    """Return the entry of a run that is known only by its folder."""
    name = os.path.basename(folder)
    return Entry(name=name, id="", created=0, command=[], local=folder, is_local=True)


def launched_elsewhere(run: str | os.PathLike[str]) -> Entry | None:
    """Find this project's latest run of that name or folder, if its job worked in a copy."""
    path, project = os.path.abspath(as_path("run", run)), RUNS.absolute()
    is_path = os.path.isfile(path) or os.path.exists(os.path.join(path, "run.json"))
    found = [
        entry
        for entry in index.entries()
        if entry.local == path
        or (entry.name == str(run) and Path(entry.local).parent == project and not is_path)
    ]
    return found[-1] if found and found[-1].works_in_copy else None


def is_used_here(entry: Entry) -> bool:
    """Whether a later run has gone on in the folder that this one is fetched to."""
    later = (other for other in index.entries() if other.created > entry.created)
    return any(other.local == entry.local and not other.is_on_volume for other in later)


def on_engine(on: str | None) -> list[Entry]:
    """List the runs that a target's engine knows, whoever submitted them, oldest first."""
    return known_to(backends.create(*settings_of(on)), on)


def known_to(backend: Backend, target: str | None) -> list[Entry]:
    """List the runs that a backend's engine knows, as those of `target` if one is named."""
    found = []
    for job, annotation in backend.drivers.annotations().items():
        try:
            entry = msgspec.json.decode(annotation, type=Entry)
        except msgspec.DecodeError:
            continue
        settings = reached_through(backend, entry.settings)
        local = entry.local if entry.has_folder_here else free_folder(RUNS / entry.name, entry.id)
        changes = {"job": job, "is_foreign": True, "local": local, "settings": settings}
        if entry.has_changes_away:  # Its submitter's working folder is not ours to write in.
            changes |= {"home": os.path.join(local, "files"), "packed": time.time()}
        found.append(replace(entry, **changes, target=target or entry.target))
    return sorted(found, key=lambda entry: entry.created)


def job_of(entry: Entry, backend: Backend) -> str:
    """Find the job that a controller has submitted for a run, or return ""."""
    return next((each.job for each in known_to(backend, None) if each.id == entry.id), "")


def reached_through(backend: Backend, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Give a run's settings this backend's way to the cluster, for its submitter's may not work."""
    of_client = backend.client_options
    reach = {key: value for key, value in backend.settings.changed().items() if key in of_client}
    return {key: value for key, value in settings.items() if key not in of_client} | reach


def arguments(on: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Lay these options over those of `roving.init`."""
    return {**_init.arguments, **options, **({"backend": on} if on else {})}


def settings_of(on: str | None, options: Mapping[str, Any] = {}) -> tuple[Settings, list[str]]:
    """Return a target's settings with these options, and the names of all targets."""
    return _init.load(arguments(on, options), "the options")


def backend_of(entry: Entry) -> Backend:
    """Make the backend that a run was submitted to, from the settings in its entry."""
    settings = restore(entry.settings, backends.option_types)
    return backends.create(settings._replace(target=entry.target))


def free_folder(wanted: Path, run_id: str) -> str:
    """Choose a folder to fetch a run to, in which its files will not mix with another's."""
    is_taken = wanted.exists() and (not wanted.is_dir() or any(wanted.iterdir()))
    path = os.path.abspath(wanted)
    is_taken |= any(entry.local == path and entry.id != run_id for entry in index.entries())
    return f"{path}-{run_id}" if is_taken else path
