"""Reading a run's files wherever its storage has them, and bringing them to this machine.

Nothing here knows which `Storage` a backend has. The run's entry records where the files were put,
and answers every question about that.
"""

import contextlib
import io
import math
import os
import posixpath
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from copy import copy as copy_of
from pathlib import Path

from roving._bundle import credentials, merging
from roving._bundle.merging import CONFLICTS, REPLACED, Merge, signature
from roving._errors import RovingError, UsageError
from roving._messages import counted, describe_size, first_few, inform, notice
from roving._runner import changes, collecting, run_record
from roving._runs.checkpoints import is_segment, unneeded_segments
from roving._runs.files import writing
from roving._runs.index import Entry
from roving._runs.record import read_record
from roving.backends import Files, Gone, NotThere, Storage

OUTPUT = "output-*.log"
_SCRATCH = ".fetching-"


class TooLarge(RovingError):
    """A run's changed files are more than come home unasked."""


@contextlib.contextmanager
def reading(entry: Entry, storage: Storage, name: str) -> Iterator[Path]:
    """Give a temporary copy of a file or folder of the run. It may not exist."""
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        with contextlib.suppress(NotThere):
            download(entry, storage, name, f"{scratch}/{name}")
        yield Path(scratch, name)


def download(
    entry: Entry, storage: Storage, name: str, destination: str, unwanted: Sequence[str] = ()
) -> None:
    """Copy one file or folder of a run folder that is not here; with no name, all of it.

    The `unwanted` paths in it are left out, if the storage can do that.
    """
    with opened(entry, storage) as shared:
        files = copy_of(shared)  # A storage may give the same one again.
        files.unwanted = unwanted
        files.download(posixpath.join(entry.folder, name).rstrip("/"), destination)


@contextlib.contextmanager
def opened(entry: Entry, storage: Storage) -> Iterator[Files]:
    """Reach a run's files. Raises `Gone`, with the run's name, if they are lost."""
    if not entry.folder:
        raise RovingError(f"{entry.name} ran its image's own command, and has no run folder.")
    try:
        with storage.open(entry.job, entry.place) as files:
            yield files
    except Gone as error:
        cause = "It was given --discard." if entry.is_discarded else error
        raise Gone(f"The files of {entry.name} are gone. {cause}") from None


def fetch_folder(entry: Entry, storage: Storage, destination: str) -> None:
    """Make `destination` a copy of the run folder, or bring an earlier copy up to date."""
    with _scratch_in(destination) as copy, _delivering_folder(entry, destination) as known:
        # A segment never changes, so one that is here need not come again.
        earlier = Merge(destination, math.inf, lambda: destination, known["files"])
        held = [name for name in known["files"] if is_segment(name) and earlier.is_unchanged(name)]
        download(entry, storage, "", copy, held)
        if _holds_another_run(destination, copy):
            if held:  # It may have taken them over from the run that is here.
                download(entry, storage, "", copy)
            _set_aside_all(entry, destination, but=Path(copy).parent.name)
            known["files"].clear()
        # With no receipts, nothing says that a file here is newer than the run's own.
        since = entry.created if known["files"] else math.inf
        merge = Merge(destination, since, lambda: destination, known["files"])
        names = _everything_in(copy)
        # The owner of a foreign run may be deleting it just now.
        gone = set() if entry.is_foreign else set(merge.receipts).difference(names)
        for name in gone:
            if not is_segment(name):
                merge.remove(name)
        for name in names:
            merge.add(os.path.join(copy, name), name)
        # Old segments are too large to set aside, and of no use without their checkpoints.
        for path in unneeded_segments(Path(destination)):
            if (name := os.path.relpath(path, destination)) in gone and merge.is_unchanged(name):
                path.unlink()
                del merge.receipts[name]
    for warning in merge.warnings():
        notice(warning)


def _delivering_folder(
    entry: Entry, destination: str
) -> contextlib.AbstractContextManager[merging.Delivery]:
    """Open the receipts for a run folder. One on a volume keeps them through all of its runs."""
    sender = "volume" if entry.is_on_volume else f"folder of {entry.id}"
    return merging.delivering(destination, sender)


def _set_aside_all(entry: Entry, folder: str, but: str) -> None:
    """Make room in the folder that goes by a run's name. Any other is the user's to arrange."""
    if folder != entry.local or Path.cwd().is_relative_to(folder):
        raise UsageError(f"{folder} holds another run. Fetch {entry.name} to another folder.")
    run_record.set_aside(folder, sorted(set(os.listdir(folder)) - {run_record.EARLIER, but}))
    notice(f"{folder} held another run, which is now in its {run_record.EARLIER}/.")


def _holds_another_run(folder: str, copy: str) -> bool:
    """Whether a run's folder is here, and the copy has not grown from it."""
    here, there = read_record(Path(folder)), read_record(Path(copy))
    if not here or (there and there.created == here.created):
        return False
    return not os.path.exists(run_record.mark_of(copy, here.submission))


def fetch_changes(entry: Entry, storage: Storage, megabytes: float, is_final: bool = False) -> None:
    """Put what the run has changed under its working folder in the user's.

    Raises `TooLarge` past `megabytes`.
    """
    with (
        contextlib.suppress(NotThere),
        opened(entry, storage) as files,
        _scratch_in(entry.local) as copy,
    ):
        files.download(f"{entry.place.stash}/{changes.MANIFEST}", path := f"{copy}.json")
        manifest = changes.read_manifest(path)
        if (size := sum(change.size for change in manifest.changed.values())) > megabytes * 2**20:
            raise TooLarge(
                f"{entry.name} wrote {describe_size(size)} in its working folder, and "
                f"`fetch_limit` is {megabytes:,.0f} MB."
            )
        with merging.delivering(entry.home, entry.id) as known:
            with contextlib.suppress(NotThere):  # It has deleted all that it wrote.
                files.download(f"{entry.place.stash}/{changes.FILES}", copy)
            _merge_changes(entry, copy, manifest, known)
            if is_final:  # No later fetch could repeat them, so the record need not last.
                known["deleted"] = []


def _merge_changes(
    entry: Entry, copy: str, manifest: changes.Manifest, known: merging.Delivery
) -> None:
    merge = Merge(entry.home, entry.packed, lambda: entry.local, known["files"])
    names, new, changed = _everything_in(copy), set(known["new"]), manifest.changed
    for name in sorted(new.difference(names, changed), reverse=True):
        merge.remove(name)
    if not entry.sweep:  # Its runs leave the project as it is.
        _repeat_deletions(entry, merge, manifest.deleted, known)
    new.update(name for name in names if not os.path.lexists(os.path.join(entry.home, name)))
    known["new"] = sorted(new.intersection([*names, *changed]))
    for name in names:
        merge.add(os.path.join(copy, name), name, changed[name].shipped if name in changed else "")
    if merge.arrived and not entry.sweep:
        count = counted(len(merge.arrived), "file")
        inform(f"Fetched {count} to {entry.home}: {first_few(merge.arrived)}")
    for warning in merge.warnings():
        notice(warning)


def _repeat_deletions(
    entry: Entry, merge: Merge, deleted: dict[str, str], known: merging.Delivery
) -> None:
    """Set aside the shipped files that the run has deleted in its copy."""
    fresh = sorted(deleted.keys() - known["deleted"], reverse=True)
    moved = [name for name in fresh if merge.remove_shipped(name, deleted[name])]
    known["deleted"] = sorted(deleted)
    if moved:
        inform(
            f"Moved {counted(len(moved), 'file')} that {entry.name} deleted or renamed to "
            f"{os.path.join(entry.local, REPLACED)}: {first_few(sorted(moved))}"
        )


def delete(entry: Entry, storage: Storage, path: str) -> None:
    """Delete a folder of a run's from its storage, if it is there."""
    with contextlib.suppress(NotThere), opened(entry, storage) as files:
        files.delete(path)


def collect_workspace(entry: Entry) -> None:
    """Bring home what a run wrote in a copy of the user's folder, if its job runner was killed."""
    if collecting.snapshot_of(entry.local).endswith(entry.id):
        with writing(Path(entry.local)):
            for text in collecting.collect(entry.local):
                notice(f"{entry.name}: {text}")


def keep_log(entry: Entry, output: bytes) -> None:
    """Save what a job printed before it had a run folder, which says why it got no further."""
    if output:
        path = Path(entry.local, "logs", run_record.LOG_NAME.format(count_logs(entry.local) + 1))
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(output)


def pack_folder(entry: Entry, megabytes: int) -> bytes:
    """Archive the run folder that is here, for a job that is to go on in it."""
    folder = entry.local
    names = names_to_send(folder)
    files = {n: signature(f"{folder}/{n}") for n in names if not os.path.isdir(f"{folder}/{n}")}
    segments = sum(size for name, (size, _) in files.items() if is_segment(name))
    if (size := sum(size for size, _ in files.values()) - segments) > megabytes << 20:
        raise UsageError(
            f"The run would go on in {folder}, which has {describe_size(size)}, and `ship_limit` "
            f"is {megabytes:,} MB. Raise that, keep the run on a volume, or choose another --name."
        )
    if size + segments > megabytes << 20:
        names = [name for name in names if not is_segment(name)]
        notice(
            f"The run goes on without its replay buffer of {describe_size(segments)}, since "
            f"`ship_limit` is {megabytes:,} MB. To send it, raise that, or keep runs on a volume."
        )
    data = io.BytesIO()
    with (
        _delivering_folder(entry, folder) as known,
        tarfile.open(fileobj=data, mode="w") as archive,
    ):
        known["files"] = files
        for name in names:
            archive.add(os.path.join(folder, name), f"run/{name}", recursive=False)
    return data.getvalue()


def names_to_send(folder: str) -> list[str]:
    """List the parts of a run folder that a job may be given."""
    return [name for name in _everything_in(folder) if _is_sent_back(folder, name)]


def _is_sent_back(folder: str, name: str) -> bool:
    """Whether a job is given this part of its run folder. The user's own versions stay here."""
    parts, path = name.split("/"), os.path.join(folder, name)
    if parts[0] in (CONFLICTS, REPLACED) or parts[0].startswith(_SCRATCH):
        return False
    if os.path.islink(path) and not Path(path).resolve().is_relative_to(Path(folder).resolve()):
        return False
    return not credentials.holds(path, parts)


def _everything_in(folder: str) -> list[str]:
    """List every path under a folder, relative to it, with each folder before its contents."""
    return [
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, folders, files in os.walk(folder)
        for name in sorted((*folders, *files))
    ]


@contextlib.contextmanager
def _scratch_in(folder: str) -> Iterator[str]:
    """Give an unused path on the folder's disk, from which files arrive by being renamed."""
    missing = [path for path in (Path(folder), *Path(folder).parents) if not path.exists()]
    with writing(Path(folder)):
        os.makedirs(folder, exist_ok=True)
        scratch = tempfile.mkdtemp(prefix=_SCRATCH, dir=folder)
    try:
        yield os.path.join(scratch, "copy")
    except NotThere:
        raise
    except OSError as error:
        raise RovingError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            for path in missing:
                path.rmdir()  # Only if nothing has arrived in it.


def count_logs(folder: str) -> int:
    """Count the starts that a run folder has seen."""
    return len(list(Path(folder, "logs").glob(OUTPUT)))
