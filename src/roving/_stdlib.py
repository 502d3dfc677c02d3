"""Every use of the standard library's private names, so that a new Python breaks only this file."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from multiprocessing import context, process
from typing import Any

_context: Any = context
_process: Any = process

CONNECTION = "multiprocessing.connection._ConnectionBase"
CTYPES_OBJECT = "_ctypes._CData"
REGISTERED_REDUCERS: dict[type, Any] = _context.reduction.ForkingPickler._extra_reducers


def _util() -> Any:
    """Import `multiprocessing.util` late, since `import roving` comes here and must stay quick."""
    from multiprocessing import util

    return util


def register_start_method(new: context.BaseContext) -> None:
    _context._concrete_contexts[new.get_start_method()] = new


def first_folder() -> str:
    """Return the working folder as it was when `multiprocessing`, or so Roving, was imported."""
    return _process.ORIGINAL_DIR or ""


def interpreter_flags() -> list[str]:
    import subprocess

    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined,no-any-return]


def chosen_executable() -> str | None:
    """Return what `set_executable` was given, or None if it was not called."""
    from multiprocessing import spawn

    executable = os.fsdecode(spawn.get_executable())
    return None if executable == sys.executable else executable


def preparation(name: str) -> dict[str, Any]:
    """Return what `spawn.prepare` needs to make a worker like this process, except `__main__`."""
    util = _util()
    data = {
        "name": name,
        "sys_path": [_process.ORIGINAL_DIR if entry == "" else entry for entry in sys.path],
        "sys_argv": sys.argv,
        "orig_dir": _process.ORIGINAL_DIR,
        "authkey": bytes(process.current_process().authkey),
        "log_to_stderr": util._log_to_stderr,
    }
    if util._logger is not None:
        data["log_level"] = util._logger.getEffectiveLevel()
    if method := _context._default_context.get_start_method(allow_none=True):
        data["start_method"] = method
    return data


class _Spawner:
    """Stands for the `Popen` through which the standard library's objects send descriptors."""

    def __init__(self, wrap_descriptor: Callable[[int], object]) -> None:
        self.DupFd = wrap_descriptor

    def duplicate_for_child(self, fd: int) -> int:
        return fd


@contextlib.contextmanager
def spawning(wrap_descriptor: Callable[[int], object]) -> Iterator[None]:
    """Act as if starting a process, so that objects that may only be inherited can be pickled."""
    outer = _context.get_spawning_popen()
    _context.set_spawning_popen(_Spawner(wrap_descriptor))
    try:
        yield
    finally:
        _context.set_spawning_popen(outer)


def is_shared_ctypes(value: object) -> bool:
    return hasattr(value, "_wrapper")


def is_starting_standard_process() -> bool:
    """Whether what is being pickled is for a child of `multiprocessing` itself."""
    return not isinstance(_context.get_spawning_popen(), _Spawner | None)


def resource_tracker_fd() -> int:
    from multiprocessing import resource_tracker

    return resource_tracker.getfd()  # type: ignore[return-value]


def borrow_resource_tracker(fetch_fd: Callable[[], int]) -> None:
    """Use the parent's resource tracker, if one is ever needed.

    A tracker of this process's own would destroy, at its exit, all shared memory that it had used.
    """
    from multiprocessing import resource_tracker

    tracker: Any = resource_tracker._resource_tracker

    class Borrowing(type(tracker)):  # type: ignore[misc]
        @functools.cached_property
        def _fd(self) -> int:
            return fetch_fd()

    if tracker._fd is None:
        tracker.__class__ = Borrowing
        del tracker._fd


def virtual_subclasses(kind: type) -> Any:
    """Return weak references to the classes that have been registered with an abstract one."""
    import abc

    return abc._get_dump(kind)[0]  # type: ignore[attr-defined]


def target_of(child: process.BaseProcess) -> object:
    return child._target or child.run  # type: ignore[attr-defined]


def forget_child(child: process.BaseProcess | None) -> None:
    """Remove a process that has ended from the standard library's set of children."""
    _process._children.discard(child)


def let_daemon_have_children(child: process.BaseProcess) -> None:
    """Clear the flag that keeps a daemon from starting processes, as PyTorch's loaders do."""
    if isinstance(child, ProcessBase):
        child._is_daemon, child._config["daemon"] = child.daemon, False  # type: ignore[attr-defined]


def run_as_child(child: process.BaseProcess, parent_sentinel: int) -> int:
    return int(child._bootstrap(parent_sentinel))  # type: ignore[attr-defined]


@contextlib.contextmanager
def bootstrapping() -> Iterator[None]:
    """Forbid starting processes, through Roving or the standard library, within the block."""
    current = _process.current_process()
    was_bootstrapping, current._inheriting = is_bootstrapping(), True
    try:
        yield
    finally:
        if not was_bootstrapping:
            del current._inheriting


def is_bootstrapping() -> bool:
    return hasattr(process.current_process(), "_inheriting")


def finalize(owner: object, callback: Callable[[], object], priority: int) -> Callable[[], object]:
    """Call `callback` once: when `owner` is collected, at exit, or when the result is called.

    At exit, priorities from 0 up run before children are joined and the others after, highest
    first. A forked child runs none.
    """
    return _util().Finalize(owner, callback, exitpriority=priority)  # type: ignore[no-any-return]


def is_exiting() -> bool:
    return bool(_util().is_exiting())


def register_manager_transport(serializer: str, listener: object, client: object) -> None:
    from multiprocessing import managers

    managers.listener_client[serializer] = listener, client  # type: ignore[attr-defined]


def server_recipe(manager: Any) -> tuple[Callable[[], Any], list[object]]:
    """Return a callable that makes the manager's server anywhere, and the classes it serves."""
    from multiprocessing.managers import State  # type: ignore[attr-defined]

    if manager._state.value != State.INITIAL:
        started = manager._state.value == State.STARTED
        raise context.ProcessError("Already started server" if started else "Manager has shut down")
    arguments = manager._registry, manager._address, manager._authkey, manager._serializer
    classes = [entry[0] for entry in manager._registry.values()]
    return functools.partial(manager._Server, *arguments), classes


def mark_manager_started(manager: Any, server: process.BaseProcess, address: object) -> None:
    from multiprocessing.managers import State  # type: ignore[attr-defined]

    manager._process, manager._address, manager._state.value = server, address, State.STARTED
    details = manager._authkey, manager._state, manager._Client, manager._shutdown_timeout
    stop = functools.partial(manager._finalize_manager, server, address, *details)
    manager.shutdown = finalize(manager, stop, 0)


def proxy_uses(proxy: Any, serializer: str) -> bool:
    return bool(proxy._serializer == serializer)


def hold_proxy(proxy: Any) -> None:
    """Count a reference to a proxy that was unpickled at start-up, which the library omits."""
    if "_close" not in vars(proxy):
        proxy._incref()


def has_semaphores() -> bool:
    import _multiprocessing  # type: ignore[import-not-found]

    return hasattr(_multiprocessing, "SemLock")


def semaphore_at(address: int, limit: int) -> Any:
    """Wrap a `sem_t` that is already in memory in the C class behind `multiprocessing`'s locks."""
    import _multiprocessing

    not_recursive, no_name = 1, None
    return _multiprocessing.SemLock._rebuild(address, not_recursive, limit, no_name)


class ProcessBase(process.BaseProcess):
    """`BaseProcess`, free to have children even as a daemon, and with a sentinel made on demand."""

    _start_method = None
    _popen: Any
    _is_daemon = False
    """True in a daemon itself, where the standard library's own flag is cleared."""

    @property
    def daemon(self) -> bool:
        """Whether the process is terminated when its parent exits. Set it before `start`."""
        return self._is_daemon or super().daemon

    @daemon.setter
    def daemon(self, daemonic: bool) -> None:
        self._is_daemon = False
        vars(process.BaseProcess)["daemon"].__set__(self, daemonic)

    def _start_with(self, popen: Callable[[Any], object]) -> None:
        """Do as the standard `start` does, but poll no other child: see `forget_child`."""
        this: Any = self
        this._check_closed()
        if self._popen is not None:
            raise AssertionError("cannot start a process twice")
        if this._parent_pid != os.getpid():
            raise AssertionError("can only start a process object created by current process")
        self._popen = popen(self)
        this._sentinel = None
        del this._target, this._args, this._kwargs
        _process._children.add(self)

    @property
    def sentinel(self) -> int:
        """A descriptor that becomes readable when the process ends."""
        super().sentinel  # noqa: B018  (raises if the process is not started, or is closed)
        return int(self._popen.sentinel)

    @staticmethod
    def _after_fork() -> None:
        """Do nothing: a worker is not a fork, so it has nothing to reset."""
