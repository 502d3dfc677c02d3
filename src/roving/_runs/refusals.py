"""Launch options that cannot be honoured, or that would do nothing."""

import os
from collections.abc import Mapping
from typing import Any

from roving import _init
from roving._backends.base import Backend
from roving._backends.launcher import Launcher
from roving._errors import UsageError
from roving._runs import mirror
from roving._settings import Settings

OF_THE_DRIVER = Settings._fields[Settings._fields.index("workers_on") :]
_OF_EITHER = "up", "down"


def refuse_what_cannot_be(
    options: Mapping[str, Any], backend: Backend, launcher: Launcher, workers: Backend
) -> None:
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


def _cluster(backend: Backend) -> list[object]:
    own = (
        getattr(backend.settings.options, key, None) for key in ("context", "namespace", "address")
    )
    return [backend.settings.backend, *own]
