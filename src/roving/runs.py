"""Run folders, for a training library that writes them, and for any program that reads them.

`roving.rl` keeps its runs through these names alone. A library that does the same gets resuming,
and its runs are understood by `roving plot` and the dashboard. To launch a run or to follow one,
use `roving.submit` and `roving.Run` instead.

The interface is provisional: a minor release may change it, and the changelog will say how.

Example:
    A loop that goes on from its last checkpoint when it is run again::

        record = runs.Record(name="count", algorithm="count", command=sys.orig_argv,
                             code_hash="", packages={})
        path = runs.folder_for(record.name, out=None)
        with runs.DeferredSignals() as signals, runs.RunFolder(path, record) as folder:
            done = folder.resumed.facts["iteration"] if folder.resumed else 0
            for iteration in range(done + 1, 101):
                signals.check()
                folder.append_metrics({"iteration": iteration, "loss": 1 / iteration})
                folder.save_checkpoint(iteration, runs.Checkpoint({}, {}), keep=3)
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from roving._errors import RovingError, UsageError, unknown
from roving._messages import notice, notice_logger
from roving._runner import disk, paths
from roving._runs.checkpoints import Checkpoint, Damaged, newest_good
from roving._runs.checkpoints import paths as checkpoint_paths
from roving._runs.checkpoints import read as read_checkpoint
from roving._runs.files import RUNS, as_path, find, folder_for, matching, notices, safe_name
from roving._runs.folder import BEST, RunFolder
from roving._runs.record import Record, read_metrics, read_record
from roving._runs.signals import DeferredSignals, Interrupted

__all__ = [
    "Checkpoint",
    "DeferredSignals",
    "Interrupted",
    "Record",
    "RunFolder",
    "as_path",
    "best_checkpoint",
    "checkpoint_paths",
    "find_run",
    "find_runs",
    "folder_for",
    "newest_checkpoint",
    "notice",
    "read_checkpoint",
    "read_metrics",
    "read_record",
    "replacing",
    "safe_name",
]

_METRICS = "metrics.jsonl"
_VISIBLE = re.compile(r"[^.].*")


def find_run(run: str | os.PathLike[str]) -> Path:
    """Find the folder or the checkpoint file that a run's name or a path stands for.

    A run that was launched elsewhere is fetched first.

    Raises:
        UsageError: There is no such run. The message suggests the nearest name.
    """
    # These import the backends, which training does not need.
    from roving._runs import index
    from roving._runs.run import up_to_date

    path = up_to_date(run)
    try:
        return find(path)
    except UsageError:  # A sweep's run has a folder that is named after its parameters.
        named = [entry for entry in index.entries() if entry.sweep and entry.name == str(run)]
        if here := [e for e in named if Path(e.local).parent.parent == RUNS.absolute()] or named:
            return find(up_to_date(here[-1].local))
        raise


def find_runs(name: str) -> list[Path]:
    """Find the folders with metrics that a name stands for: a run, a sweep or a folder of runs.

    A run that was launched elsewhere is fetched first.

    Raises:
        UsageError: There is no such run, or it has no metrics on this machine.
    """
    # These import the backends, which training does not need.
    from roving._runs import index
    from roving._runs.run import up_to_date

    given = as_path("run", up_to_date(name))
    for path in (given, RUNS / given):
        if found := _runs_in(path):
            return found
    entries = index.entries()
    named = [entry for entry in entries if name in (entry.name, entry.id)][-1:]
    named = named or [entry for entry in entries if entry.sweep == name]
    if found := [folder for entry in named for folder in _runs_in(Path(entry.local))]:
        return found
    if elsewhere := [e.sweep if e.request else e.name for e in named if not e.has_folder_here]:
        raise UsageError(f"{name} has no metrics here. Run `roving fetch {elsewhere[0]}` first.")
    if named or os.path.exists(given) or os.path.exists(RUNS / given):
        raise UsageError(
            f"{name} holds no {_METRICS}. Name a run that has logged some, or a folder of runs."
        )
    nearby = [path.name for path in matching(RUNS, _VISIBLE) if _runs_in(path)]
    nearby += [str(path) for path in matching(given.parent, _VISIBLE) if _runs_in(path)]
    if nearby:
        raise unknown("run", name, nearby)
    raise UsageError(f"There is no run at {name}. Make one with `roving train`.")


def _runs_in(folder: Path) -> list[Path]:
    if os.path.exists(folder / _METRICS):
        return [folder]
    inside = matching(folder, _VISIBLE) if os.access(folder, os.R_OK) else []
    return [path for path in inside if os.path.exists(path / _METRICS)]


def best_checkpoint(folder: Path) -> Checkpoint | None:
    """Read what `RunFolder.save_best` wrote, or failing that the newest undamaged checkpoint.

    Returns None if the run has neither.

    Raises:
        UsageError: All of them are damaged, or they are from a newer release.
    """
    if os.path.exists(folder / BEST):
        try:
            return read_checkpoint(folder / BEST)
        except Damaged as damaged:
            notices.warning("%s Falling back to the last good checkpoint.", damaged.evidence)
    return newest_checkpoint(folder)


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """Read a run's newest undamaged checkpoint, or return None if it has none.

    Raises:
        UsageError: All of them are damaged, or they are from a newer release.
    """
    newest = newest_good(folder)
    return newest[1] if newest else None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a hidden file to write, which takes the place of `path` if the block ends well.

    A plot, a video or a model that is written so is either whole or not there.

    Raises:
        UsageError: No file can be made beside `path`.
        RovingError: Writing or renaming failed. If only the rename did, the hidden file is kept.
    """
    partial = path.absolute().with_name(f".{os.urandom(4).hex()}.roving-partial{path.suffix}")
    target = path.absolute()  # An environment may change the working folder.
    is_only_copy = False
    try:
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
        except OSError as error:
            raise UsageError(_refusal(path, error, "Choose another place.")) from error
        try:
            yield partial
            disk.rename(str(partial), str(target))
        except disk.RenameFailed as error:
            is_only_copy = True
            raise RovingError(_refusal(path, error, "Close whatever has it open.")) from error
        except OSError as error:
            advice = "Make room, or choose another place."
            raise RovingError(_refusal(path, error, advice)) from error
    finally:
        if not is_only_copy:
            paths.discard(str(partial))


def _refusal(path: Path, error: OSError, advice: str) -> str:
    return f"Could not write {path}: {error.strerror or error}. {advice}"


# The loggers of this module and of trainings, which are built on it.
notice_logger(__name__)
notice_logger("roving.rl")
