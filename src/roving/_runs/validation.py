"""The checks that refuse a submission, each of which raises `UsageError`."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roving import _init
from roving._config import Settings
from roving._config.fields import fields_of
from roving._config.schema import DRIVER_KEYS
from roving._errors import UsageError
from roving._runner import run_record
from roving._runs import index, mirror
from roving._runs.files import RUNS
from roving._runs.lease import LEASE_SECONDS
from roving._runs.record import read_record
from roving._runs.sweep_record import refuse_folder_of_sweep
from roving._runs.targets import Targets
from roving._runs.tracker import Tracker
from roving.backends import Backend

_OF_EITHER = "up", "down"
_NEED_A_COMMAND = {"mirror", "time", "include", "out", "requeue", "signal"}


def refuse_what_cannot_be(options: Mapping[str, Any], targets: Targets) -> None:
    """Refuse launch options that the chosen backends cannot honour."""
    backend, workers = targets.driver, targets.workers
    settings, refused = backend.settings, backend.drivers.refuses
    for key in options.keys() & settings.changed().keys() & refused.keys():
        if key in _OF_EITHER and key not in workers.drivers.refuses:
            continue
        if key in DRIVER_KEYS or workers is backend or not workers.isolated:
            raise UsageError(f"{key} cannot be set on {settings.target}: {refused[key]}.")
    own = {*Settings._fields, *fields_of(backend.Options), *fields_of(workers.Options)}
    if foreign := _init.translate(options).keys() - own:
        raise UsageError(
            f"{min(foreign)} is another backend's setting, and not one of {settings.target}."
        )
    if not backend.can_start_workers_on(workers):
        raise UsageError(
            f"A driver on {settings.target} cannot start workers on {settings.workers_on}. "
            "Use --on local, or --workers-on local."
        )


def refuse_what_would_do_nothing(options: Mapping[str, Any], backend: Backend) -> None:
    """Refuse launch options that would be accepted, but have no effect."""
    settings = backend.settings
    folder = mirror.check(settings.mirror) if settings.mirror else None
    if folder and not backend.storage.keeps(folder, settings.volumes):
        raise UsageError(f"mirror is {folder}, which would end with the job. Give a store's URL.")
    can_come_back = settings.time or backend.drivers.default_requeue
    if "requeue" in options and settings.requeue > 0 and not can_come_back:
        raise UsageError(f"--requeue needs --time on {settings.target}, where no job is evicted.")
    has_own_code = backend.has_images and os.path.exists("Dockerfile")
    if "include" in options and not settings.ship and not has_own_code:
        raise UsageError("--include adds to what is shipped, and with --no-ship nothing is.")


def refuse_without_a_command(backend: Backend) -> None:
    """Refuse a run that has no command, unless an image can run its own."""
    settings = backend.settings
    if backend.storage.is_shared or not backend.has_images:
        raise UsageError("Give a command, as in `roving run -- python train.py`.")
    if idle := settings.changed().keys() & _NEED_A_COMMAND:
        raise UsageError(f"{min(idle)} needs a command. With none, the image runs as it is.")
    if not settings.image and not os.path.exists("Dockerfile"):
        raise UsageError("Give a command, or an --image or a Dockerfile that has its own.")


def refuse_odd_text(*words: str) -> None:
    """Refuse arguments and variables that an engine could not carry."""
    if any(re.search("[\0\ud800-\udfff]", word) for word in words):
        raise UsageError("Arguments and variables must be UTF-8 text, with no null in it.")


def refuse_odd_path(*paths: str) -> None:
    """Refuse a run folder whose path could not be stored as text."""
    for path in paths:
        if re.search("[\ud800-\udfff]", path):
            raise UsageError(
                f"The path {os.fsencode(path)!r} is not UTF-8 text, as a run folder's must be. "
                "Rename that folder, or choose another with --out."
            )


def refuse_name_of_sweep(new: index.Entry) -> None:
    """Refuse a sweep's name, since `roving stop NAME` would mean both and their files would mix."""
    refuse_folder_of_sweep(Path(new.local))
    if read_record(Path(new.local)) and new.is_training:
        return  # It has the name already, and is resuming.
    refuse_folder_of_sweep(RUNS / new.name)
    projects = RUNS.absolute(), Path.cwd(), Path(new.local).parent
    for sweep in (Path(e.local).parent for e in index.entries() if e.sweep == new.name):
        if sweep.parent in projects and sweep.exists():
            raise UsageError(f"{new.name} is the name of the sweep in {sweep}. Choose another.")


def refuse_folder_of_another(folder: Path) -> None:
    """Refuse a folder of another program's, or of a live run that the index does not have."""
    record = read_record(folder)
    if run_record.holds_foreign_record(str(folder)):
        raise UsageError(
            f"{folder} holds another program's run.json. Choose another folder with --out."
        )
    if not record or record.state != "running" or record.algorithm or index.load(record.submission):
        return
    try:
        silence = time.time() - os.path.getmtime(run_record.mark_of(str(folder), record.submission))
    except OSError:
        return
    if silence < LEASE_SECONDS:
        raise UsageError(
            f"{record.name} is still running in {folder}, and was started from elsewhere. Choose "
            f"another --name or --out. If it has died, wait {LEASE_SECONDS - silence:.0f} s."
        )


def refuse_folder_of_training(new: index.Entry) -> None:
    """Refuse a training's folder for a command, whose lines would mix into the metrics."""
    if new.is_training or new.is_on_remote_volume or not Path(new.local, "checkpoints").exists():
        return
    if any(earlier.is_training for earlier in index.sharing_folder_with(new)):
        raise UsageError(f"{new.local} holds a training. Choose another --name or --out.")


def refuse_if_running(new: index.Entry) -> None:
    """Refuse the name or folder of a live run. An ended run's job is removed to make way."""
    sharing = index.sharing_folder_with(new)
    place = new.target, Path(new.local).parent
    namesakes = [
        e
        for e in index.entries()
        if (e.name == new.name and (e.target, Path(e.local).parent) == place)
        or (e.array and os.path.dirname(e.local) == new.local)
    ]
    for earlier in (*sharing, *namesakes):
        run = Tracker(earlier)
        if earlier in sharing and run.is_awaited() and not run.is_live():
            raise UsageError(
                f"A run that follows {earlier.name} has yet to start, and to read its files. Wait "
                "for that or stop it, or choose another --name or --out."
            )
        if earlier.ending:
            continue
        if (status := run.job_status()) and status.state != "ended":
            raise UsageError(
                f"{earlier.name} is still {status.state} in {earlier.folder}. End it with "
                f"`roving stop {earlier.name}`, or choose another --name or --out."
            )
        if status and earlier.job and earlier in sharing and not earlier.has_files_away:
            run.drivers.remove(earlier.job)


def refuse_unwritable(folder: Path) -> None:
    """Refuse a run folder that cannot be made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"Cannot write the run folder {folder}: {nearest} is not a folder that you can write. "
            "Choose another with --out."
        )
