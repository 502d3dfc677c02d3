"""How each point of a sweep stands, from the sweep's folder and the index of this machine."""

from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from roving._runs import index, sweep_record
from roving._runs.index import Ending, Entry
from roving._runs.record import read_record
from roving._runs.tracker import Tracker
from roving._sweeps import results
from roving._sweeps.points import Point

WAITING, NOT_STARTED, SUBMITTED = "waiting", "not started", "submitted"
"""The states of a point that is to be started, of one that nothing is going to start, and of one
whose engine has not been asked."""


class PointStatus(msgspec.Struct, frozen=True):
    """One point of a sweep, with its run if it has one."""

    name: str
    state: str
    reason: str
    parameters: Point
    folder: str
    """The name of its folder, within the sweep's."""
    id: str = ""
    job: str = ""


def read(
    folder: Path,
    to_start: Collection[str] | None,
    ask: Callable[[Entry], Ending] = lambda entry: Ending(SUBMITTED),
) -> list[PointStatus]:
    """List every point that the sweep has had, in the order of their numbers.

    Args:
        folder: The sweep's folder.
        to_start: The folders of the points that something is going to start. None means all.
        ask: Says how a run stands that has not ended.
    """
    latest, found = _latest_runs(folder), {}
    for row in results.table(folder, lambda path: _outcome(path, latest.get(path), ask)).rows:
        entry, name = latest.get(Path(row.folder)), Path(row.folder).name
        run = (entry.id, entry.job) if entry else ()
        is_left = row.state == WAITING and to_start is not None and name not in to_start
        state = NOT_STARTED if is_left else row.state
        found[name] = PointStatus(row.run, state, row.reason, row.parameters, name, *run)
    return [found[name] for name in sweep_record.read(folder).get("runs", ()) if name in found]


def table(folder: Path, only: Collection[str] | None = None) -> results.Table:
    """Rank a sweep that another process has run. The index knows of runs that left no record."""
    latest = _latest_runs(folder)

    def outcome_of(path: Path) -> results.Outcome:
        outcome = _outcome(path, entry := latest.get(path), lambda entry: Ending("running"))
        is_own = Tracker(entry).owns_metrics(read_record(path)) if entry else read_record(path)
        return outcome._replace(metrics=results.last_metrics(path)) if is_own else outcome

    return results.table(folder, outcome_of, only)


def _latest_runs(folder: Path) -> dict[Path, Entry]:
    return {Path(entry.local): entry for entry in index.of_sweep(folder)}


def _outcome(folder: Path, entry: Entry | None, ask: Callable[[Entry], Ending]) -> results.Outcome:
    """Say how a run stands, without its metrics."""
    if entry:
        ending = entry.ending or ask(entry)
        return results.Outcome(ending.state, ending.reason, {}, entry.name)
    if not (record := read_record(folder)):
        return results.Outcome(WAITING, "", {})
    state = "failed" if record.state == "finished" and record.exit_status else record.state
    return results.Outcome(state, record.error or "", {})
