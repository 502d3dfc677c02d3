"""The loop of every run: iterate, save now and then, and save however it ends.

`rl.train` and `rl.maximize` share it, and with it how a run is recorded and refused a resume.
"""

import hashlib
import os
import platform
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar

import numpy as np

import roving
from roving import RovingError, UsageError
from roving.runs import Interrupted, Record, RunFolder

Row = dict[str, Any]
Callback = Callable[[Row], object]
P = TypeVar("P")

_TOTALS = "iteration", "steps", "episodes", "seconds"


class RunKeywords(TypedDict, total=False):
    """The keywords that `rl.train` and `rl.maximize` both take, for type checkers."""

    workers: int | str | None
    seed: int
    seconds: float | None
    until: float | None
    out: str | os.PathLike[str] | None
    fresh: bool


class Loop(ABC, Generic[P]):
    """The base of the loops of `rl.train` and `rl.maximize`.

    After each iteration, all of a run's progress is one immutable value, `_now`. Whatever
    interrupts the next iteration, that value is saved, so a checkpoint never holds part of an
    iteration.
    """

    _now: P
    _saved: P | None = None
    _folder: RunFolder | None

    @abstractmethod
    def _is_done(self) -> bool: ...

    @abstractmethod
    def _advance(self, clock: Callable[[], float]) -> Row:
        """Make an iteration, and record it. `clock` gives the run's seconds so far."""

    @abstractmethod
    def _write_checkpoint(self) -> None: ...

    @abstractmethod
    def _add_metrics(self, line: Row) -> None:
        """Record more about the latest iteration."""

    def _save(self) -> None:
        if self._saved is not self._now:
            self._write_checkpoint()
            self._saved = self._now

    def _run_loop(
        self,
        seconds_so_far: float,
        checkpoint_seconds: float,
        callback: Callback | None,
        check_stop: Callable[[], None],
    ) -> None:
        last_save = time.monotonic()
        origin = last_save - seconds_so_far
        try:
            while not self._is_done():
                check_stop()
                row = self._advance(lambda: round(time.monotonic() - origin, 6))
                if is_due := time.monotonic() - last_save >= checkpoint_seconds:
                    self._save()
                    last_save = time.monotonic()
                if callback and _says_stop(self._call(callback, row)):
                    break
                if is_due:  # Again, if the callback has changed the run.
                    self._save()
        except Interrupted:
            self._save()
            raise
        except BaseException:
            with suppress(RovingError):  # The first error is the one to report.
                self._save()
            raise
        self._save()

    def _call(self, callback: Callback, row: Row) -> object:
        take = partial(self._take_log, row)
        with self._folder.taking_logs(take) if self._folder else nullcontext():
            return callback(dict(row))

    def _take_log(self, row: Row, logged: Row) -> None:
        """Record what the callback logged, as a further line of the latest iteration.

        The totals place the line on every axis, and the run's own metrics keep their names.
        """
        line = {key: row[key] for key in _TOTALS if key in row}
        for key, value in logged.items():
            if key not in row and key not in _TOTALS and key != "eval_return_mean":
                line[key] = value
            elif key not in row or value != row[key]:
                line[f"logged_{key}"] = value
        self._add_metrics(line)


def _says_stop(returned: object) -> bool:
    """Whether a callback returned True itself. `file.write` returns a true value by accident."""
    return returned is True or returned is np.True_


def record_of(users_code: str, *further_packages: str, **facts: Any) -> Record:
    """Describe a run: `facts`, the command, a hash of the code, and the packages' versions."""
    code = hashlib.sha256(users_code.encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        code.update(file.read_bytes())
    packages = {"python": platform.python_version(), "roving": roving.__version__}
    for package in ("gymnasium", "mujoco", "numpy", *further_packages):
        with suppress(metadata.PackageNotFoundError):
            packages[package] = metadata.version(package)
    return Record(command=sys.orig_argv, code_hash=code.hexdigest(), packages=packages, **facts)


def refuse_to_resume(folder: RunFolder, kind: str, changes: list[str]) -> UsageError:
    """The error for a run that cannot resume. The folder stays as the last attempt left it."""
    folder.withdraw()
    return UsageError(
        f"{folder.path} holds a run on another {kind}: {'; '.join(changes)}. Choose another folder "
        "(--out or --name) to keep it, or add --fresh to replace it. If the change does not "
        "matter, set resume_anyway=true."
    )
