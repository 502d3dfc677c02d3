"""Removing what ended runs have left on their engines."""

import contextlib
from collections.abc import Iterator

from roving import _backends
from roving._errors import RovingError
from roving._notices import notice
from roving._runs import index, lookup
from roving._runs.tracker import Tracker


def clean(on: str | None, forget: bool) -> Iterator[str]:
    """Say what was done. No run folder is deleted, and one that only a job has is fetched first."""
    for entry in index.entries():
        run = Tracker(entry)
        try:
            if on not in (None, entry.target) or run.is_live():
                continue
            if not entry.is_foreign and run.look():
                run.conclude()
                if run.is_stranded:
                    continue
                run.launcher.erase(entry.job)
                yield f"Removed the job of {entry.name}."
        except RovingError as error:
            notice(f"{entry.name} was left as it is. {error}")
            continue
        if forget:
            index.forget(entry)
            yield f"Forgot {entry.name}."
    settings, targets = lookup.settings_of(on)
    with contextlib.suppress(*() if on else (RovingError,)):
        for name in _backends.create(settings, targets).launcher().remove_leftovers():
            yield f"Removed {name}."
