"""Copying between this machine and a volume claim, or a host."""

import os
import re

from roving import backends
from roving._config.sources import restore
from roving._errors import UsageError
from roving._runs import index, lookup
from roving.backends import Backend

_ON_CLAIM = re.compile(r"([^/:.~][^/:]*):(.*)", re.DOTALL)
_DEFAULT_TARGET = "kubernetes"
"""What CLAIM:PATH means when nothing names a target, as it did in Fiber."""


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
