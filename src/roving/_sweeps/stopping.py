"""Stopping all of a sweep's runs."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from roving._errors import RovingError
from roving._runs import index
from roving._runs.files import RUNS
from roving._runs.lease import live_holder
from roving._runs.tracker import Tracker
from roving._sweeps import record

_AT_ONCE = 16


def stop_by_name(name: str, on: str | None) -> int | None:
    """Stop a sweep. Returns how many runs were live, or None if there is no such sweep."""

    def members() -> list[index.Entry]:
        known = [e for e in index.entries() if on in (None, e.target)]
        found = [e for e in known if e.sweep == name]
        # A name is often used in several projects, and this one's is meant.
        here = [e for e in found if Path(e.local).parents[1] == RUNS.absolute()]
        is_a_run = any(e.name == name and Path(e.local).parent == RUNS.absolute() for e in known)
        return here if here or is_a_run else found

    folders = {Path(entry.local).parent for entry in members()}
    if (RUNS / name / record.FILE).exists():
        folders.add(RUNS / name)
    if not folders:
        return None
    for folder in folders:
        _stop_starting(folder)
    return stop_all([Tracker(entry) for entry in members() if not entry.ending])


def _stop_starting(folder: Path) -> None:
    if holder := live_holder(folder):
        if not holder.is_here():
            raise RovingError(
                f"Process {holder.pid} on {holder.host} has the sweep. Stop it there."
            )
        with contextlib.suppress(ProcessLookupError):
            os.kill(holder.pid, signal.SIGTERM)
        while live_holder(folder):
            time.sleep(0.05)


def stop_all(runs: Sequence[Tracker]) -> int:
    """Stop these runs, and count the live ones. Pending runs go first, or they would start."""
    states = {run: run.summary().state for run in runs}
    pending = [run for run in runs if states[run] == "pending"]
    for run in pending:
        run.update(was_asked_to_stop=True)
        if run.entry.has_files_away and (status := run.job_status()) and status.state == "pending":
            run.expect_no_files(status)
    for target in {run.entry.target for run in pending}:
        alike = [run for run in pending if run.entry.target == target]
        alike[0].drivers.cancel_pending([run.entry.job for run in alike])
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(Tracker.stop, [run for run in runs if states[run] == "running"]))
        list(threads.map(Tracker.conclude, pending))
    return sum(state in ("pending", "running") for state in states.values())
