"""The socket on which a live driver answers `status`, `scale` and `invite`, for its own user.

The last `scale` is kept in the run folder, for the driver's next start.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from roving._core import loop
from roving._core.routing import here
from roving._core.worker_handle import WorkerHandle
from roving._errors import RovingError
from roving._messages import event_listeners, inform
from roving._variables import CONTROL, RUN_DIR, RUN_ID, START

_SECONDS_TO_ASK = 5


class _Inviter(Protocol):
    def invite(self, find_pool: Callable[[], Any]) -> bytes: ...


class Scalable(Protocol):
    """What the control socket needs of a pool."""

    _running: bool
    _first_size: int
    _size: int
    _min_workers: int | None

    @property
    def _worker_group(self) -> _Inviter: ...
    @property
    def _processes(self) -> int: ...
    @property
    def _is_live(self) -> bool: ...
    def _scale(self, processes: int, min_workers: int | None = None) -> None: ...
    def _report(self) -> dict[str, object]: ...


pools: weakref.WeakSet[Scalable] = weakref.WeakSet()
_workers: dict[WorkerHandle, None] = {}
_join_script = b""
_opened = ""
_has_resumed = False


def enlist(worker: WorkerHandle) -> None:
    """List a worker in `status` until it ends."""
    _workers[worker] = None
    worker.when_ended(lambda: _workers.pop(worker, None))


def add_pool(pool: Scalable) -> None:
    """Let a new pool be scaled, and repeat the last `scale` that it had before a restart.

    It is known again as the first pool of its size in the same program.
    """
    global _has_resumed
    pools.add(pool)
    if _has_resumed or here.uplink or not (path := _scale_file()):
        return
    try:
        with open(path, "rb") as file:
            kept = json.load(file)
    except (OSError, ValueError):
        return
    if kept["start"] != os.environ[START] and kept["pool"] == [sys.argv[:1], pool._first_size]:
        _has_resumed = True
        inform("The pool has the size that `roving scale` gave it before the restart.")
        pool._scale(kept["size"], kept["min_workers"])
        if kept["paused"]:
            pool._scale(0)


def _scale_file() -> str:
    folder, run, start = map(os.environ.get, (RUN_DIR, RUN_ID, START))
    return f"{folder}/logs/.scale-{run}.json" if folder and run and start else ""


def _keep_scale(pool: Scalable, is_paused: bool) -> None:
    from roving._runner import disk

    if not (path := _scale_file()):
        return
    least = None if pool._min_workers is None else min(pool._min_workers, pool._size)
    kept = {"start": os.environ[START], "pool": [sys.argv[:1], pool._first_size]}
    try:
        disk.write_json(
            path, {**kept, "size": pool._size, "min_workers": least, "paused": is_paused}
        )
    except OSError as error:
        raise RovingError(
            f"The pool is scaled, but a restart would undo that, since {path} could not be "
            f"written: {error.strerror}."
        ) from None


def open_socket() -> None:
    """Open the socket if this is a run's driver. Of several programs in a run, the first has it."""
    global _opened
    name = os.environ.get(CONTROL, "")
    if name == _opened or not name or here.uplink:
        return
    from roving._core import reporting
    from roving._runner import exec_helper

    _opened, server = name, loop.private(socket.socket(socket.AF_UNIX))
    address = exec_helper.address_of(name)
    try:
        if not address.startswith("\0"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
        server.bind(address)
    except OSError:
        server.close()
        return
    event_listeners.append(reporting.keep_event)
    server.settimeout(None)
    server.listen()
    threading.Thread(target=_serve, args=(server,), name="roving-control", daemon=True).start()


def _serve(server: socket.socket) -> None:
    from roving._runner import exec_helper

    while True:
        with contextlib.suppress(OSError, ValueError), server.accept()[0] as caller:
            caller.settimeout(_SECONDS_TO_ASK)
            if exec_helper.is_trusted(caller):
                with caller.makefile("rb") as file:
                    request = json.loads(file.readline())
                caller.sendall(json.dumps(_answer(request)).encode() + b"\n")


def _answer(request: list[Any]) -> dict[str, Any]:
    global _join_script
    if request == ["status"]:
        pool, workers = _main_pool(), [worker.report() for worker in list(_workers)]
        return {"workers": workers, "pool": pool._report() if pool else None}
    try:
        if not (pool := _main_pool()):
            is_group = any(worker.worker_group.role for worker in list(_workers))
            detail = ": it is a group, which keeps its size" if is_group else " just now"
            raise RovingError(f"The run has no pool{detail}.")
        if request == ["invite"]:
            _join_script = _join_script or pool._worker_group.invite(_main_pool)
            return {"invitation": _join_script.decode()}
        pool._scale(*request[1:])
        _keep_scale(pool, is_paused=not request[1])
        return pool._report()
    except Exception as error:
        return {"error": str(error)}


def _main_pool() -> Scalable | None:
    """Return the largest pool that is open or, failing that, is still finishing its tasks."""
    live = (pool for pool in list(pools) if pool._is_live)
    return max(live, key=lambda pool: (pool._running, pool._processes), default=None)
