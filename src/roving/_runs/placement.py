"""What a run is called, and where its folder is, for its driver and for this machine."""

import os
from collections.abc import Sequence
from pathlib import Path

from roving._backends.launcher import Launcher
from roving._backends.storage import Storage
from roving._errors import UsageError
from roving._runs.index import Entry
from roving._runs.paths import RUNS, refuse_as_name, safe_name
from roving._settings import Settings, Volume


def choose_name(settings: Settings, launcher: Launcher, default: str) -> str:
    if not (name := settings.name):
        wanted = Path(settings.out).absolute().name if settings.out else default
        return launcher.valid_name(safe_name(wanted))
    if (valid := launcher.valid_name(name)) != name:
        raise UsageError(
            f"{name!r} cannot name a run on {settings.target}: {launcher.name_rule}. "
            f"Try --name {safe_name(valid)}."
        )
    refuse_as_name(name)
    return name


def place(entry: Entry, storage: Storage, wanted: Path, volumes: Sequence[Volume]) -> Entry:
    """Say in the entry where its files go, and where a fetch would put its run folder."""
    chosen = storage.place(entry.name, entry.id, wanted, volumes)
    return entry.with_place(chosen, os.path.abspath(RUNS / entry.name if chosen.volume else wanted))


def what_survives(entry: Entry, storage: Storage, settings: Settings) -> str:
    """Tell the user where a new run's files will be."""
    if not entry.folder:
        return "It runs its image's own command, and has no run folder."
    when = f"with `roving fetch {entry.name}`" if settings.detach else "when it ends"
    if entry.is_only_in_job and settings.discard:
        return "Its files will not be kept."
    if entry.is_only_in_job:
        return f"Its files are kept {storage.waits_for_fetch()}, and come here {when}."
    others = f" Other files that it writes come here {when}." if entry.has_changes_away else ""
    return f"Its run folder is {entry.shown_folder}.{others}"
