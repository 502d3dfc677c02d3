"""Whether the runs that a job follows have finished, as their run folders say.

A scheduler knows only that their jobs have ended, or at best that they exited with status 0. So
does a command that is asked to stop, and saves its work.
"""

from __future__ import annotations

import os

from roving._runner import run_record
from roving._runner.common import RunnerSpec

_OUTCOMES = {"cancelled": "was cancelled", "stopped": "was stopped", "ended": "is gone"}


def why_cancelled(name: str, state: str) -> str:
    """Say why a run never starts whose predecessor has ended in this state."""
    return f"It was to follow {name}, which {_OUTCOMES.get(state, state)}."


def why_not_to_start(spec: RunnerSpec) -> str:
    """Return why a job must not run its command, or "" if it may."""
    for name, submission, folder in spec.get("after", ()):
        record = run_record.record_in(folder)
        has_started = os.path.exists(run_record.mark_of(folder, submission))
        state = record.get("state") if has_started else "cancelled"
        if state == "stopped":
            return why_cancelled(name, "stopped")
        if not spec.get("follows_success") and (state != "finished" or record.get("exit_status")):
            return why_cancelled(name, "failed" if has_started else "cancelled")
    return ""
