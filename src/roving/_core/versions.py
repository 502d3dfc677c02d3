"""Warns when a job's packages differ from its driver's: the cheap part of `roving doctor`."""

import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Mapping

from roving._core import routing
from roving._core.routing import Endpoint, here
from roving._core.wire import frames
from roving._messages import first_few, notice
from roving._runner import sysinfo
from roving._variables import HOST

_SERVICE = "versions"
# Jobs are sent the first two, and the rest only install.
UNIMPORTANT = {"roving", "cloudpickle", "pip", "setuptools", "wheel"}
_NAMED = 6

is_wanted = True
_seen: list[Mapping[str, str]] = []


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """List the packages, Python among them, that both have in different versions."""
    shared = (ours.keys() & theirs.keys()) - UNIMPORTANT
    return sorted(name for name in shared if ours[name] != theirs[name])


def tell(parent: str) -> None:
    """In a worker: send this Python's versions to the process at the address `parent`."""
    host = os.environ.get(HOST) or socket.gethostname()
    with contextlib.suppress(OSError), Endpoint(parent, _SERVICE).connect() as stream:
        frames.send(stream, [json.dumps([sysinfo.versions(), host]).encode()], False)


def serve() -> None:
    """In the driver: take workers' versions, and warn once of each set that differs."""

    async def take(stream: socket.socket, origin: str) -> None:
        # A program that is ending can start no thread.
        with stream, contextlib.suppress(EOFError, OSError, RuntimeError):
            (report,) = await routing.read(frames.FrameReader(stream))
            theirs, host = json.loads(bytes(report))
            if is_wanted and theirs not in _seen:
                _seen.append(theirs)
                threading.Thread(target=_warn, args=(theirs, host), daemon=False).start()

    here.serve(take, _SERVICE)


def _warn(theirs: Mapping[str, str], host: str) -> None:
    ours = sysinfo.versions()
    if names := [name for name in differences(ours, theirs) if _is_in_use(name)]:
        said = [f"{name} {theirs[name]} (the driver has {ours[name]})" for name in names]
        notice(
            f"Workers on {host} have {first_few(said, _NAMED)}. "
            "`roving doctor --on TARGET` shows every difference."
        )


def _is_in_use(package: str) -> bool:
    from importlib import metadata

    if package == "python":
        return True
    try:
        record = metadata.distribution(package).read_text("RECORD") or ""
    except metadata.PackageNotFoundError:
        return False
    modules = {line.partition("/")[0].partition(".")[0] for line in record.splitlines()}
    return not modules.isdisjoint(sys.modules.copy())
