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
    folder: Path, to_start: Collection[str] | None, ask: Callable[[Entry], Ending] | None = None
) -> list[PointStatus]:
    """List every point that the sweep has had, in the order of their numbers.

    Args:
        folder: The sweep's folder.
        to_start: The folders of the points that something is going to start. None means all.
        ask: Says how a run stands that has not ended. Without it, such a run is `SUBMITTED`.
    """
    latest = {entry.local: entry for entry in index.of_sweep(folder)}

    def outcome_of(path: Path) -> results.Outcome:
        if entry := latest.get(str(path)):
            ending = entry.ending or (ask(entry) if ask else Ending(SUBMITTED))
        elif record := read_record(path):
            has_failed = record.state == "finished" and record.exit_status
            ending = Ending("failed" if has_failed else record.state, record.error or "")
        else:
            ending = Ending(WAITING)
        return results.Outcome(ending.state, ending.reason, {}, entry.name if entry else "")

    found = {}
    for row in results.table(folder, outcome_of).rows:
        entry, name = latest.get(row.folder), Path(row.folder).name
        run = (entry.id, entry.job) if entry else ()
        is_left = row.state == WAITING and to_start is not None and name not in to_start
        state = NOT_STARTED if is_left else row.state
        found[name] = PointStatus(row.run, state, row.reason, row.parameters, name, *run)
    return [found[name] for name in sweep_record.read(folder).get("runs", ()) if name in found]


def table(folder: Path, only: Collection[str] | None = None) -> results.Table:
    """Rank a sweep that a controller has run. The index knows of runs that left no record."""
    latest = {entry.local: entry for entry in index.of_sweep(folder)}

    def outcome_of(path: Path) -> results.Outcome:
        if not (entry := latest.get(str(path))):
            return results.read_outcome(path)
        ending = entry.ending or Ending("running")
        is_own = Tracker(entry).owns_metrics(read_record(path))
        metrics = results.last_metrics(str(path)) if is_own else {}
        return results.Outcome(ending.state, ending.reason, metrics, entry.name)

    return results.table(folder, outcome_of, only)
