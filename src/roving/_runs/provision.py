"""The commands that act on a target, and not on one run: `up`, `down`, `clean` and `cp`."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence

from roving import backends
from roving._config.sources import restore
from roving._errors import RovingError, UsageError
from roving._messages import notice
from roving._runs import index, lookup
from roving._runs.tracker import Tracker
from roving.backends import Backend

_ON_CLAIM = re.compile(r"([^/:.~][^/:]*):(.*)", re.DOTALL)
_DEFAULT_TARGET = "kubernetes"
"""What CLAIM:PATH means when nothing names a target, as it did in Fiber."""


def up(target: str, options: dict[str, str]) -> None:
    """Provision a target, and build or pull what its jobs will need."""
    backend = _backend(target, options, "up")
    backend.drivers.up()
    backend.prepare(())


def down(target: str, options: dict[str, str]) -> list[str]:
    """Undo `up`, and name what was removed."""
    return _backend(target, options, "down").drivers.down()


def _backend(target: str, options: dict[str, str], verb: str) -> Backend:
    backend = backends.create(*lookup.settings_of(target, options))
    if reason := backend.drivers.refuses.get(verb):
        raise UsageError(f"There is nothing for `{verb}` to do on {target}: {reason}.")
    return backend


def clean(
    on: str | None, forget: bool, discard: bool = False, runs: Sequence[str] = ()
) -> Iterator[str]:
    """Remove ended runs' jobs, once their files are fetched or discarded, and say what was done."""
    for entry in [each for run in runs for each in lookup.find_all(run, on)] or index.entries():
        run = Tracker(entry)
        try:
            if on not in (None, entry.target) or run.is_live() or run.is_held():
                continue
            if discard and (runs or (entry.has_files_away and not entry.is_foreign)):
                run.discard()  # Another machine's run must be named.
            if not run.entry.is_foreign and (entry.needs_fetch or run.job_status()):
                run.conclude()
                if run.entry.needs_fetch:
                    continue
                run.drivers.erase(entry.job)
                yield f"Removed the job of {entry.name}."
            is_free = not (run.entry.is_foreign or run.entry.has_files_away)
            if entry.job and entry.works_in_copy and is_free:
                run.backend.storage.release(entry.job)  # It may have outlasted its job.
        except RovingError as error:
            notice(f"{entry.name} was left as it is. {error}")
            continue
        if forget and not run.is_awaited():
            index.forget(entry)
            yield f"Forgot {entry.name}."
    if runs:
        return
    settings, targets = lookup.settings_of(on)
    try:
        for name in backends.create(settings, targets).drivers.remove_leftovers():
            yield f"Removed {name}."
    except RovingError:
        if on:  # The default target need not be reachable.
            raise


def copy(source: str, destination: str, on: str | None, image: str | None) -> None:
    """Copy as `cp -r` does. One side is CLAIM:/persistent/path, or HOST:PATH."""
    sides = [_ON_CLAIM.fullmatch(side) for side in (source, destination)]
    if not (remote := sides[0] or sides[1]) or all(sides) or not (source and destination):
        raise UsageError(
            "Exactly one side must be on a claim, as in `roving cp results:/persistent/runs .`. "
            "Begin a local path that holds ':' with './'."
        )
    name, is_upload = remote[1], remote is sides[1]
    storage = _backend_for(name, on, image).storage
    missing = UsageError(f"Cannot copy {source}: there is no such file or folder.")
    if is_upload and not os.path.exists(source):
        raise missing
    is_contents = source == "." or source.endswith("/.")
    with storage.open_volume(name, remote[2], read_only=not is_upload) as (files, path):
        if is_upload:
            files.upload(source, f"{path}/" if remote[2].endswith("/") else path, is_contents)
            return
        try:
            files.download(path, destination, is_contents)
        except FileNotFoundError:
            raise missing from None


def _backend_for(claim: str, on: str | None, image: str | None) -> Backend:
    """Choose a backend. The claim's last run knows its cluster, and an image that works there."""
    settings, targets = lookup.settings_of(on)
    users = [
        entry
        for entry in index.entries()
        if entry.volume_source == claim and on in (None, entry.target)
    ]
    last = restore(users[-1].settings, backends.option_types) if users else None
    if not on and not backends.create(settings, targets).storage.opens_volumes:
        settings = last or lookup.settings_of(_DEFAULT_TARGET)[0]
    settings = settings._replace(
        image=image or settings.image or ((last.image or last.base_image) if last else "")
    )
    return backends.create(settings, targets)


def main(settings: str) -> None:
    """Take a target down from a job runner, as a run with `--down` ends."""
    try:
        backends.create(restore(json.loads(settings), backends.option_types)).drivers.down()
    except RovingError as error:
        sys.exit(f"--down is not complete. {error}")


if __name__ == "__main__":
    main(sys.argv[1])
