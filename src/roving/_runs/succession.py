"""What a new run takes over from the runs before it, whose jobs worked in copies of the folder.

On one machine, a run finds the files that the last one wrote, and a run of the same name goes on
in the same run folder. Here those files are first brought home, and then sent with the new job.
"""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from roving._errors import RovingError, UsageError
from roving._messages import notice
from roving._runs import index, lookup
from roving._runs.index import Entry
from roving._runs.record import read_record
from roving._runs.tracker import Tracker

# Each costs a request, and a loop may submit hundreds of runs.
_LATEST_ASKED_ABOUT = 8


def fetch_ended_runs(new: Entry, folder: str) -> None:
    """Bring home the files of the runs from this working folder that ended with no one attached."""
    waiting = [entry for entry in index.entries() if entry.needs_fetch and not entry.sweep]
    latest = [entry for entry in waiting if entry.home == folder][-_LATEST_ASKED_ABOUT:]
    unreachable = set()
    for earlier in waiting:
        if (earlier in latest or earlier.local == new.local) and earlier.target not in unreachable:
            try:
                if not (run := Tracker(earlier)).is_live():
                    run.conclude()
            except RovingError as error:
                unreachable.add(earlier.target)
                notice(f"This run will not see the files that {earlier.name} has written. {error}")


def goes_on_here(new: Entry) -> bool:
    """Whether a job with no volume is to be given the run folder that is here under its name."""
    if not new.is_only_in_job:
        return False
    for earlier in index.sharing_folder_with(new):
        if earlier.is_only_in_job and earlier.needs_fetch and not Tracker(earlier).is_live():
            raise UsageError(
                f"The files of the last {earlier.name} are not here yet. Get them with `roving "
                f"fetch {earlier.id}`, or give them up with `roving clean --discard {earlier.id}`."
            )
    return read_record(Path(new.local)) is not None or bool(index.sharing_folder_with(new))


def with_folder_here(new: Entry) -> Entry:
    """Choose where a new run's folder is fetched to: where its predecessor's was, or a free one."""
    earlier = [entry for entry in index.sharing_folder_with(new) if entry.is_on_volume]
    if earlier and not lookup.is_used_here(earlier[-1]):
        return replace(new, local=earlier[-1].local)
    return replace(new, local=lookup.free_folder(Path(new.local), new.id))


def known_submissions(new: Entry) -> list[str]:
    """List this machine's runs that may have a folder on a volume. The job runner checks it."""
    if new.sweep or not new.is_on_remote_volume:
        return []
    return [new.id, *(entry.id for entry in index.sharing_folder_with(new))]


def retire(predecessors: Sequence[Entry]) -> None:
    """Drop runs from the index, but for those that have files to be fetched."""
    for earlier in filter(None, (index.load(entry.id) for entry in predecessors)):
        if not earlier.needs_fetch:
            index.forget(earlier)
        elif earlier.is_only_in_job or earlier.sweep:  # Its folder here is now another's.
            aside = f"{earlier.local}-{earlier.id}"
            home = aside if earlier.home == earlier.local else earlier.home
            index.save(replace(earlier, local=aside, home=home))
