"""Copy the files that a run needs for resuming to an fsspec store.

The job runner runs this module as a program now and then, and each time it makes one pass. The copy
may be all that is left of a run, so it can be resumed from at every moment, and another run of the
same name never overwrites it.
"""

import functools
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from roving._errors import MissingExtra, UsageError, require_extra
from roving._messages import say
from roving._runner import disk
from roving._runner.paths import size_and_time
from roving._runs import checkpoints
from roving._runs.checkpoints import is_segment
from roving._runs.files import write_whole
from roving._runs.lease import LeaseHolder, attempts
from roving._runs.record import Record, differences, read_record
from roving._variables import RUN_DIR, WORK_DIR

# Files are copied in this order, so that the metrics are never behind a checkpoint for long.
_MIRRORED = (
    "checkpoints/**/*",
    "best.safetensors",
    "metrics.jsonl",
    "run.json",
    "logs/table.log",
    "snapshots/*",
)
_SECONDS_BETWEEN_CHECKPOINTS = 30.0
_EXTRAS = {"s3": "s3", "s3a": "s3"}


class MirrorState(msgspec.Struct):
    """What one pass tells the next, through a file."""

    copied: dict[str, list[int]] | None = None
    """The size and time of each file that is in the store. None until the store has been seen."""
    failure: str = ""
    set_aside: str = ""
    """Where the run that was in the store has gone."""


def check(url: str) -> str | None:
    """Check that fsspec knows the URL's protocol. Returns its path if it is a plain folder."""
    require_extra("mirror", "fsspec")
    import fsspec

    protocol = _protocol(url)
    if protocol and protocol not in fsspec.available_protocols():
        raise UsageError(f"Cannot mirror to {url}: fsspec knows no {protocol}://.")
    return url.removeprefix("file://") if protocol in (None, "file") else None


def extras(url: str) -> set[str]:
    """Return the extras of Roving that an image needs in order to reach the store."""
    return {_EXTRAS.get(_protocol(url) or "", "mirror")}


def refuse_missing_package(url: str) -> None:
    import fsspec

    protocol = _protocol(url) or "file"
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        if protocol in _EXTRAS:
            raise MissingExtra("s3fs", _EXTRAS[protocol]) from None
        raise UsageError(f"Cannot mirror to {protocol}://. {str(error).rstrip('.')}.") from None


def _protocol(url: str) -> str | None:
    import fsspec

    protocol: str | None = fsspec.core.split_protocol(url.rpartition("::")[2])[0]
    return protocol


class Mirror:
    """A run folder and its copy in a store."""

    def __init__(self, folder: Path, url: str) -> None:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        self._folder = folder
        self._store, self._root = fsspec.core.url_to_fs(url)
        self._is_folder = isinstance(self._store, LocalFileSystem)
        if self._is_folder and os.path.realpath(self._root) == os.path.realpath(folder):
            raise UsageError(f"{self._root} is the run's own folder")

    def update(self, state: MirrorState) -> None:
        """Copy what has changed since the last pass, and record that in `state`."""
        if state.copied is None:
            state.copied = self._take_over(state)
        copied = state.copied
        self._copy_attempt(copied)
        # Segments come last, since a run can resume without some of them.
        self._copy(copied, segments=False)
        self._copy(copied, segments=True)
        # Delete old checkpoints last, and never all, so that the store always has one.
        kept = [name for name in copied if name.startswith("checkpoints/")]
        gone = [name for name in kept if not (self._folder / name).exists()]
        if all(map(is_segment, set(kept) - set(gone))):
            return
        for name in sorted(gone, key=is_segment):
            with suppress(FileNotFoundError):
                self._store.rm_file(f"{self._root}/{name}")
            del copied[name]

    def _copy(self, copied: dict[str, list[int]], *, segments: bool) -> None:
        """Copy either the segments or the other files, as far as they have changed."""
        since = time.monotonic()
        for name, version in self._files():
            if is_segment(name) == segments and copied.get(name) != version and self._put(name):
                copied[name] = version
            if segments and time.monotonic() - since > _SECONDS_BETWEEN_CHECKPOINTS:
                # Gigabytes of segments must not hold back the checkpoints written meanwhile.
                self._copy(copied, segments=False)
                since = time.monotonic()

    def _take_over(self, state: MirrorState) -> dict[str, list[int]]:
        """Return the checkpoints that earlier starts of this run left in the store, as `copied`.

        If the store holds another run, or a longer one, that is moved aside.
        """
        try:
            theirs = msgspec.json.decode(
                self._store.cat_file(f"{self._root}/run.json"), type=Record
            )
        except msgspec.ValidationError:
            raise UsageError(f"{self._root} holds another program's run.json") from None
        except (FileNotFoundError, msgspec.DecodeError):
            return {}
        names = [path[len(self._root) + 1 :] for path in self._store.find(self._root)]
        ours = read_record(self._folder)
        if ours is None:
            raise UsageError(f"{self._folder} has no run.json to compare with the store's")
        here = dict(self._files())
        is_ahead = _last_iteration(names) > _last_iteration(list(here))
        is_another = theirs.created != ours.created or differences(
            theirs.identity(), ours.identity()
        )
        if not (is_another or is_ahead):
            # A training never changes a segment, so only the other files are copied again.
            whole = {name: here[name] for name in here if ours.algorithm and is_segment(name)}
            return {name: whole.get(name, []) for name in names if name.startswith("checkpoints/")}
        state.set_aside = self._set_aside(names, theirs)
        return {}

    def _set_aside(self, names: list[str], theirs: Record) -> str:
        aside = f"{self._root}.{re.sub('[^0-9T]', '', theirs.updated[:19])}"
        for name in names:
            if self._is_folder:
                self._make_parent_of(f"{aside}/{name}")
            self._store.cp_file(f"{self._root}/{name}", f"{aside}/{name}")
        # run.json goes last, so that a pass which is cut off is taken up by the next.
        for name in sorted(names, key=lambda name: name == "run.json"):
            self._store.rm_file(f"{self._root}/{name}")
        return aside

    def _copy_attempt(self, copied: dict[str, list[int]]) -> None:
        """Copy the attempt's number, or a restored run's new checkpoints would sort as oldest."""
        files = attempts(self._folder)
        if files and (name := f"attempts/{files[-1].name}") not in copied:
            # Write it as a lease that has run out, so that the copy can be resumed at once.
            nobody = LeaseHolder(host="", pid=0, pid_namespace="", process_started=0, expires=0)
            self._write(name, msgspec.json.encode(nobody))
            copied[name] = []

    def _files(self) -> Iterator[tuple[str, list[int]]]:
        for path in (path for pattern in _MIRRORED for path in sorted(self._folder.glob(pattern))):
            version = size_and_time(str(path))
            if version and path.is_file() and not path.name.startswith("."):
                yield path.relative_to(self._folder).as_posix(), version

    def _put(self, name: str) -> bool:
        """Copy one file. Returns False if the run has deleted it meanwhile."""
        try:
            self._write(name, self._folder / name)
        except FileNotFoundError:
            if (self._folder / name).exists():
                raise
            return False
        return True

    def _write(self, name: str, source: Path | bytes) -> None:
        target = f"{self._root}/{name}"
        # An object store shows a file only once it is whole. A folder does not.
        partial = f"{self._root}/.roving-partial" if self._is_folder else target
        if isinstance(source, Path):
            send = functools.partial(self._store.put_file, str(source), partial)
        else:
            send = functools.partial(self._store.pipe_file, partial, source)
        # Asking S3 for a folder asks about the bucket, which a key for one prefix may not do.
        if not self._store.async_impl:
            self._make_parent_of(target)
        try:
            send()
        except FileNotFoundError:
            self._make_parent_of(target)
            send()
        if self._is_folder:
            disk.rename(partial, target)

    def _make_parent_of(self, target: str) -> None:
        self._store.makedirs(target.rpartition("/")[0], exist_ok=True)


def _last_iteration(names: list[str]) -> int:
    found = (checkpoints.NAME.fullmatch(name.removeprefix("checkpoints/")) for name in names)
    return max((int(re.split("[-.]", each[0])[1]) for each in found if each), default=0)


def _changes_to_report(
    before: MirrorState, now: MirrorState, folder: Path, has_ended: bool
) -> Iterator[str]:
    if now.set_aside and (has_ended or not before.set_aside):
        yield f"The mirror held another run of this name, or a longer one: see {now.set_aside}."
    if now.failure and has_ended:
        yield (
            f"The run has ended, and its mirror is not up to date: {now.failure}. Copy {folder} "
            "by hand; for training, the same command brings the mirror up to date."
        )
    elif now.failure and not before.failure:
        yield f"Could not mirror the run, which goes on: {now.failure}. It will be tried again."
    elif before.failure and not now.failure:
        yield "The mirror is up to date again."


def _say(line: str, logs: Path, has_ended: bool) -> None:
    """Print a line and log it too, since on some backends the job runner's output is lost."""
    say(line)
    # Until the command has ended, the job runner would write over an addition to its log.
    outputs = sorted(logs.glob("output-*.log"))[-1:] if has_ended else []
    for path in (logs / "mirror.log", *outputs):
        with suppress(OSError), path.open("a", errors="backslashreplace") as log:
            print(line, file=log)


def main(url: str) -> None:
    # Ctrl-C is for the run. The job runner makes a last pass afterwards.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    folder, state_file = Path(os.environ[RUN_DIR]), Path(os.environ[WORK_DIR], "mirrored.json")
    before = (
        msgspec.json.decode(state_file.read_bytes(), type=MirrorState)
        if state_file.exists()
        else MirrorState()
    )
    has_ended = getattr(read_record(folder), "exit_status", None) is not None
    now = msgspec.structs.replace(before, failure="")
    try:
        Mirror(folder, url).update(now)
    except Exception as error:
        now.failure = str(error).rstrip(".") or repr(error)
    write_whole(state_file, msgspec.json.encode(now))
    for line in _changes_to_report(before, now, folder, has_ended):
        _say(line, folder / "logs", has_ended)
    sys.exit(bool(now.failure))


if __name__ == "__main__":
    main(sys.argv[1])
