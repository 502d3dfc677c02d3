"""What a submission is refused for."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roving import _init
from roving._backends.base import Backend
from roving._backends.launcher import Launcher
from roving._errors import UsageError
from roving._runs import index, mirror
from roving._runs.targets import OF_THE_DRIVER, Targets
from roving._runs.tracker import Tracker
from roving._settings import Settings

_OF_EITHER = "up", "down"


def refuse_what_cannot_be(options: Mapping[str, Any], targets: Targets) -> None:
    backend, launcher, workers = targets.driver, targets.launcher, targets.workers
    settings = backend.settings
    for key in options.keys() & settings.changed().keys() & launcher.refuses.keys():
        if key in _OF_EITHER and key not in workers.launcher().refuses:
            continue
        if key in OF_THE_DRIVER or workers is backend or not workers.isolated:
            raise UsageError(f"{key} cannot be set on {settings.target}: {launcher.refuses[key]}.")
    own = [*Settings._fields, *backend.Options._fields, *workers.Options._fields]
    for key in _init.translate(options).keys() - set(own):
        raise UsageError(f"{key} is another backend's setting, and not one of {settings.target}.")
    if not (launcher.shares_files or workers.is_here) and _cluster(backend) != _cluster(workers):
        raise UsageError(
            f"A driver on {settings.target} cannot start workers on {settings.workers_on}. "
            "Use --on local, or --workers-on local."
        )


def refuse_what_would_do_nothing(
    options: Mapping[str, Any], settings: Settings, launcher: Launcher
) -> None:
    writable = [volume for volume in settings.volumes if not volume.read_only]
    folder = mirror.check(settings.mirror) if settings.mirror else None
    if (
        folder
        and launcher.mounts
        and not (launcher.shares_files or any(v.holds(folder) for v in writable))
    ):
        raise UsageError(f"mirror is {folder}, which would end with the job. Give a store's URL.")
    if settings.detach and settings.down and launcher.mounts and not (writable or settings.mirror):
        raise UsageError("With --detach and --down, only a volume would keep outputs. Add -v.")
    can_come_back = settings.time or launcher.restarts_of_training
    if "requeue" in options and settings.requeue > 0 and not can_come_back:
        raise UsageError(f"--requeue needs --time on {settings.target}, where no job is evicted.")
    has_own_code = launcher.mounts and os.path.exists("Dockerfile")
    if "include" in options and not settings.ship and not has_own_code:
        raise UsageError("--include adds to what is shipped, and with --no-ship nothing is.")


def refuse_without_a_command(settings: Settings, launcher: Launcher) -> None:
    if launcher.shares_files or not launcher.mounts:
        raise UsageError("Give a command, as in `roving run -- python train.py`.")
    for key in settings.changed().keys() & {"mirror", "time", "include", "out", "requeue"}:
        raise UsageError(f"{key} needs a command. With none, the image runs as it is.")
    if not settings.image and not os.path.exists("Dockerfile"):
        raise UsageError("Give a command, or an --image or a Dockerfile that has its own.")


def refuse_odd_text(*words: str) -> None:
    if any(re.search("[\0\ud800-\udfff]", word) for word in words):
        raise UsageError("Arguments and variables must be UTF-8 text, with no null in it.")


def refuse_folder_of_training(new: index.Entry) -> None:
    """The command's lines would be mixed into the training's metrics."""
    if new.is_training or not (new.is_local and Path(new.local, "checkpoints").exists()):
        return
    if any(earlier.is_training for earlier in index.sharing_folder_with(new)):
        raise UsageError(f"{new.local} holds a training. Choose another --name or --out.")


def refuse_if_running(new: index.Entry) -> None:
    """A live run has its name and folder to itself. An ended one's job is removed to make way."""
    sharing = index.sharing_folder_with(new)
    place = new.name, new.target, Path(new.local).parent
    namesakes = [e for e in index.entries() if (e.name, e.target, Path(e.local).parent) == place]
    for earlier in (*sharing, *namesakes):
        if earlier.ending:
            continue
        run = Tracker(earlier)
        if (status := run.look()) and status.state != "ended":
            raise UsageError(
                f"{earlier.name} is still {status.state} in {earlier.folder}. End it with "
                f"`roving stop {earlier.name}`, or choose another --name or --out."
            )
        if status and earlier in sharing:
            run.launcher.remove(earlier.job)


def refuse_unwritable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"Cannot write the run folder {folder}: {nearest} is not a folder that you can write. "
            "Choose another with --out."
        )


def _cluster(backend: Backend) -> list[object]:
    own = (
        getattr(backend.settings.options, key, None) for key in ("context", "namespace", "address")
    )
    return [backend.settings.backend, *own]
