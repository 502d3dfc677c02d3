"""Copying between this machine and a volume claim, or a host."""

import os
import posixpath
import re

from roving import _backends
from roving._backends import errands
from roving._backends.launcher import Launcher
from roving._errors import UsageError
from roving._notices import notice
from roving._runs import index, lookup, outputs
from roving._settings import Volume
from roving._settings.keys import PERSISTENT
from roving._settings.sources import restore

_ON_CLAIM = re.compile(r"([^/:.~][^/:]*):(.*)", re.DOTALL)


def copy(source: str, destination: str, on: str | None, image: str | None) -> None:
    """As `cp -r` does. One side is CLAIM:/persistent/path, or HOST:PATH."""
    sides = [_ON_CLAIM.fullmatch(side) for side in (source, destination)]
    if not (remote := sides[0] or sides[1]) or all(sides) or not (source and destination):
        raise UsageError(
            "Exactly one side must be on a claim, as in `roving cp results:/persistent/runs .`. "
            "Begin a local path that holds ':' with './'."
        )
    volume = Volume(remote[1], read_only=remote is sides[0])
    launcher = _launcher(volume.source, on, image)
    path = posixpath.normpath(posixpath.join(PERSISTENT if launcher.mounts else "", remote[2]))
    if launcher.mounts and not volume.holds(path):
        raise UsageError(
            f"A claim is mounted at {PERSISTENT}, and {remote[2]} is not under that. "
            f"If {remote[1]} is a host, add --on TARGET."
        )
    if remote is sides[1] and not os.path.exists(source):
        raise UsageError(f"Cannot copy {source}: there is no such file or folder.")
    is_contents = source == "." or source.endswith("/.")
    with launcher.mounted(volume) as helper:
        if remote is sides[1]:
            into = path + "/" * remote[2].endswith("/")
            for line in errands.upload(launcher, helper, source, into, is_contents):
                notice(line)
            return
        try:
            outputs.receive(
                outputs.sender(launcher, helper, "send", path), destination, is_contents
            )
        except FileNotFoundError:
            raise UsageError(f"Cannot copy {source}: there is no such file or folder.") from None


def _launcher(claim: str, on: str | None, image: str | None) -> Launcher:
    """The last run that used the claim knows its cluster, and an image that can be pulled there."""
    settings, targets = lookup.settings_of(on)
    users = [
        entry
        for entry in index.entries()
        if entry.volume.partition(":")[0] == claim and on in (None, entry.target)
    ]
    last = restore(users[-1].settings, _backends.option_types) if users else None
    if not on and settings.backend not in _backends.WITH_FILES:
        settings = last or lookup.settings_of(_backends.WITH_FILES[0])[0]
    settings = settings._replace(image=image or settings.image or (last.image if last else ""))
    return _backends.create(settings, targets).launcher()
