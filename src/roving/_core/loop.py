"""The I/O thread. It owns all TLS, routing and reaping, and never runs or unpickles user code.

It starts on first use, so a worker that only runs tasks has none and never imports asyncio.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from roving._errors import RovingError

if TYPE_CHECKING:
    import asyncio


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)

_loop: asyncio.AbstractEventLoop | None = None
_thread: int | None = None
_starting = threading.Lock()
_tasks: set[asyncio.Task[None]] = set()  # asyncio itself holds tasks only weakly
_private: weakref.WeakSet[_Closable] = weakref.WeakSet()
_inherited: list[object] = []


def get() -> asyncio.AbstractEventLoop:
    """Return the I/O thread's event loop, and start that thread if need be."""
    global _loop, _thread
    if _loop is None:
        with _starting:
            if _loop is None:
                import asyncio

                raise_descriptor_limit()
                loop = asyncio.SelectorEventLoop()
                thread = threading.Thread(target=loop.run_forever, name="roving-io", daemon=True)
                thread.start()
                _loop, _thread = loop, thread.ident
    return _loop


def raise_descriptor_limit() -> None:
    """Raise `ulimit -n`: each worker or queue needs a handful, and macOS starts with 256."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)  # macOS's own limit
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def is_current() -> bool:
    """Whether this is the I/O thread, on which the garbage collector may run finalizers too."""
    return threading.get_ident() == _thread


def refuse_to_wait() -> NoReturn:
    raise RovingError(
        "A finalizer used one of Roving's objects on the thread that serves them, and would have "
        "waited for ever. Clean up with `with` or a `close` method, not in `__del__`."
    )


def call(function: Callable[..., object], *args: object) -> None:
    """From any thread: run `function` on the I/O thread, after all that was asked before it."""
    get().call_soon_threadsafe(function, *args)


def spawn(coroutine: Coroutine[Any, Any, None]) -> None:
    """On the I/O thread: run `coroutine` to its end."""
    task = get().create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


def private(handle: _C) -> _C:
    """Close `handle` in a forked child, where it would hide this process's death from its peer."""
    _private.add(handle)
    return handle


def _start_afresh() -> None:
    global _loop, _thread, _starting, _tasks
    # Kept for ever: cleaning them up would change the parent's epoll, which the child shares.
    _inherited.append((_loop, _tasks))
    _loop, _thread, _starting, _tasks = None, None, threading.Lock(), set()
    for handle in list(_private):
        handle.close()


os.register_at_fork(after_in_child=_start_afresh)
