"""What a run is called, and where its folder is, for its driver and for this machine."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from roving._backends.launcher import Launcher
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


def place(entry: Entry, launcher: Launcher, wanted: Path, volumes: Sequence[Volume]) -> Entry:
    """Unless it `is_local`, `local` is only where a fetch would like to go."""
    writable = [volume for volume in volumes if not volume.read_only]
    if launcher.shares_files:
        base = launcher.host_path(writable[0]) if writable else ""
        folder = os.path.abspath(os.path.join(base or "", wanted))
        return replace(entry, folder=folder, local=folder, is_local=True)
    if not writable:
        folder = launcher.own_folder(entry.name, entry.id)
        return replace(entry, folder=folder, local=os.path.abspath(wanted))
    folder = posixpath.normpath(posixpath.join(writable[0].destination, wanted))
    if not (volume := next((v for v in writable if v.holds(folder)), None)):
        raise UsageError(
            f"out is {folder}, which is on no volume, so it would not survive. "
            f"Give a path under {writable[0].destination}, or a relative one."
        )
    entry = replace(entry, folder=folder, volume=str(volume))
    if base := launcher.host_path(volume):
        return replace(entry, local=base + folder[len(volume.destination) :], is_local=True)
    return replace(entry, local=os.path.abspath(RUNS / entry.name))


def what_survives(entry: Entry, launcher: Launcher, is_detached: bool) -> str:
    if not entry.folder:
        return "It runs its image's own command, and has no run folder."
    if entry.is_local or entry.volume:
        return f"Its outputs survive in {entry.shown_folder}."
    lost = "It has no volume (-v), so files outside its run folder will not survive"
    if launcher.keeps_files:
        when = "by `roving fetch`" if is_detached else "when it ends"
        return f"{lost}. That folder is copied to {entry.local} {when}."
    if is_detached:
        return f"{lost}, nor will that folder, unless `roving logs -f` is attached at its end."
    return f"{lost}. That folder is copied to {entry.local} if you are attached when it ends."
