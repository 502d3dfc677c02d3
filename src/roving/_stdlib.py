"""Every use of the standard library's private names, so that a new Python can break only this."""

import abc
import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing import context, process, spawn, util
from typing import Any

_context: Any = context
_process: Any = process
_util: Any = util


def interpreter_flags() -> list[str]:
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined,no-any-return]


def chosen_executable() -> str | None:
    """What `set_executable` was given, if it was called."""
    executable = os.fsdecode(spawn.get_executable())
    return None if executable == sys.executable else executable


def preparation(name: str) -> dict[str, Any]:
    """What `spawn.prepare` needs to make a worker like this process, `__main__` apart."""
    data = {
        "name": name,
        "sys_path": [_process.ORIGINAL_DIR if entry == "" else entry for entry in sys.path],
        "sys_argv": sys.argv,
        "orig_dir": _process.ORIGINAL_DIR,
        "authkey": bytes(process.current_process().authkey),
        "log_to_stderr": _util._log_to_stderr,
    }
    if _util._logger is not None:
        data["log_level"] = _util._logger.getEffectiveLevel()
    if method := _context._default_context.get_start_method(allow_none=True):
        data["start_method"] = method
    return data


@contextlib.contextmanager
def spawning(popen: object) -> Iterator[None]:
    """While this lasts, a process's `authkey` lets itself be pickled."""
    _context.set_spawning_popen(popen)
    try:
        yield
    finally:
        _context.set_spawning_popen(None)


@contextlib.contextmanager
def bootstrapping() -> Iterator[None]:
    """While this lasts, neither Roving nor the standard library will start a process."""
    current = _process.current_process()
    current._inheriting = True
    try:
        yield
    finally:
        del current._inheriting


def is_bootstrapping() -> bool:
    return hasattr(process.current_process(), "_inheriting")


def finalize(owner: object, callback: Callable[[], object], priority: int) -> Callable[[], object]:
    """Call `callback` once: when `owner` is collected, at exit, or when the result is called.

    At exit, priorities from 0 up run before children are joined and the others after, highest
    first. A forked child runs none.
    """
    return util.Finalize(owner, callback, exitpriority=priority)


def is_exiting() -> bool:
    return util.is_exiting()


class Process(process.BaseProcess):
    """`BaseProcess`, started by `_launch`, and free to have children even as a daemon."""

    _start_method = None
    _popen: Any
    _target: Any

    @abc.abstractmethod
    def _launch(self) -> Any:
        """Return what the standard library calls a Popen."""

    def _choose_signals(self) -> None:
        """Called in the worker, just before Ctrl-C can reach it."""

    def start(self) -> None:
        """Start the process, without waiting for it to be scheduled."""
        this: Any = self
        this._check_closed()
        if self._popen is not None:
            raise AssertionError("cannot start a process twice")
        if this._parent_pid != os.getpid():
            raise AssertionError("can only start a process object created by current process")
        _process._cleanup()
        self._popen = self._launch()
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
        """Nothing was inherited, so there is nothing to reset."""

    def _run_as_child(self, parent_sentinel: int) -> int:
        return int(self._bootstrap(parent_sentinel))  # type: ignore[attr-defined]
