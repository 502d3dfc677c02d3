"""The socket on which a live driver answers `status`, `scale` and `invite`, for its own user."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from roving._core import loop
from roving._core.routing import here
from roving._core.worker_handle import WorkerHandle
from roving._errors import RovingError
from roving._messages import event_listeners
from roving._variables import CONTROL

_SECONDS_TO_ASK = 5


class _Inviter(Protocol):
    def invite(self, find_pool: Callable[[], Any]) -> bytes: ...


class Scalable(Protocol):
    """What the control socket needs of a pool."""

    _running: bool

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


def enlist(worker: WorkerHandle) -> None:
    """List a worker in `status` until it ends."""
    _workers[worker] = None
    worker.when_ended(lambda: _workers.pop(worker, None))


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
        return pool._report()
    except Exception as error:
        return {"error": str(error)}


def _main_pool() -> Scalable | None:
    """Return the largest pool that is open or, failing that, is still finishing its tasks."""
    live = (pool for pool in list(pools) if pool._is_live)
    return max(live, key=lambda pool: (pool._running, pool._processes), default=None)
