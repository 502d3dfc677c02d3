"""`RunFolder`: how a training driver opens, resumes and writes its run folder.

Every write checks the lease first, so a driver that has been replaced changes nothing.
"""

import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from roving._core.reporting import logging_to
from roving._core.usage import Meter
from roving._errors import RovingError, UsageError
from roving._runner import disk, run_record, trainings, usage
from roving._runs import checkpoints
from roving._runs.checkpoints import Checkpoint
from roving._runs.files import PARTIAL, matching, notices, write_whole, writing
from roving._runs.lease import Lease, attempts
from roving._runs.record import (
    MetricsWriter,
    Record,
    differences,
    read_metrics,
    read_record,
    trim_metrics,
)
from roving._runs.signals import Interrupted
from roving._runs.sweep_record import refuse_folder_of_sweep
from roving._variables import RUN_ID, START

BEST = "best.safetensors"

_METRICS = "metrics.jsonl"
_TABLE = "logs/table.log"
_SECONDS_BETWEEN_COUNTS = 10.0
_SNAPSHOT = re.compile(r"(\d{9,})\.safetensors")
# Everything that a driver writes and --fresh deletes, by subfolder.
_OWN_FILES = {
    "checkpoints": re.compile(rf"{checkpoints.NAME.pattern}(\.damaged)?"),
    checkpoints.SEGMENTS: checkpoints.SEGMENT_NAME,
    "logs": re.compile(r"driver-\d{6}\.log|table\.log"),
    "snapshots": _SNAPSHOT,
    ".": re.compile(r"run\.json|metrics\.jsonl|best\.safetensors"),
}


class RunFolder:
    """One attempt at a run. Opening it takes the lease and rewinds to the last good checkpoint.

    `resumed` is that checkpoint, or None for a new run. Leaving the `with` block records how the
    attempt ended.

    Args:
        path: The run folder. It is made if need be.
        record: What the run is. To resume, its `identity` must be that of the folder's run.
        fresh: Delete the record, metrics, checkpoints, snapshots, best policy, table and driver's
            logs that the folder has, and start again. Other files stay.
        defaults: The values that an older run is taken to have had, for settings added since.
        advice: A further sentence for the refusal of other settings.

    Raises:
        UsageError: Another driver has the folder, or it holds a run with other settings, a sweep,
            another command's metrics, or files of these names that are not a run's.
    """

    def __init__(
        self,
        path: Path,
        record: Record,
        *,
        fresh: bool = False,
        defaults: Mapping[str, Any] | None = None,
        advice: str = "",
    ) -> None:
        self._advice = advice
        self._defaults = replace(record, settings=dict(defaults or {})).identity()
        # The driver's own code may change directory while the run goes on.
        self.path = path.absolute()
        self._record = replace(record, submission=os.environ.get(RUN_ID, ""))
        self._earlier: Record | None = None
        self._is_withdrawn = False
        self._writes_segments = True
        self._meter: Meter | None = None
        # Refuse before taking the lease, so that a refusal changes nothing.
        refuse_folder_of_sweep(self.path)
        _refuse_other_files(self.path)
        if not fresh and (earlier := read_record(self.path)):
            if earlier.algorithm:
                self._refuse_other_run(earlier.identity())
            else:
                _refuse_other_metrics(self.path)
        self._lease = Lease(self.path)
        try:
            self._finish_renames()
            self._clear(everything=fresh and not self._lease.is_restart)
            self.resumed = self._rewind()
            self._begin_attempt()
            self._metrics = MetricsWriter(self.path / _METRICS)
        except BaseException:
            self._stop_counting()
            self._lease.release()
            raise

    @property
    def record(self) -> Record:
        """The record, as `run.json` now has it."""
        return self._record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._stop_counting()
            if self._is_withdrawn:
                return
            if error is None:
                self.update(state="finished")
                return
            # The first error is the one to report.
            with suppress(RovingError):
                if isinstance(error, Interrupted | KeyboardInterrupt):
                    self.update(state="stopped")
                else:
                    self.update(state="failed", error=str(error) or repr(error))
        finally:
            self._metrics.close()
            self._lease.release()

    def withdraw(self) -> None:
        """Put back the record of the last attempt, since this one has been refused."""
        if self._earlier:
            self._lease.check()
            write_whole(self.path / "run.json", self._earlier.encode())
            self._is_withdrawn = True

    def update(self, **changes: Any) -> None:
        """Change fields of the record, and write `run.json`."""
        self._lease.check()
        if self._meter:
            self._meter.write()
        changes = usage.hours_in(str(self.path)) | changes
        self._record = replace(self._record, updated=_now(), **changes)
        write_whole(self.path / "run.json", self._record.encode())
        self._updated = time.monotonic()

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        """Add a line to `metrics.jsonl`. Its `iteration` says whether a resume keeps it."""
        self._lease.check()
        self._metrics.append(row)

    def metrics(self) -> list[dict[str, Any]]:
        """Return a row for each iteration, merged with what a callback logged for it."""
        rows: dict[int, dict[str, Any]] = {}
        for line in read_metrics(self.path / _METRICS):
            if "iteration" in line:
                rows.setdefault(line["iteration"], {}).update(line)
        return list(rows.values())

    def taking_logs(self, take: Callable[[dict[str, Any]], None]) -> AbstractContextManager[None]:
        """Return a context in which `roving.log` belongs to this folder, and calls `take`."""
        return logging_to(self.path, take)

    def save_checkpoint(self, iteration: int, checkpoint: Checkpoint, *, keep: int) -> None:
        """Write a checkpoint and its new segments, and delete all but the newest `keep`.

        If the segments cannot be written, as on a full disk, this attempt warns and writes no more
        of them, since the checkpoints matter more.
        """
        self._lease.check()
        # A checkpoint must never be ahead of the metrics that led to it.
        self._metrics.sync()
        facts = {**checkpoint.facts, "iteration": iteration, "run": self._record.identity()}
        path = self.path / "checkpoints" / checkpoints.file_name(self._lease.attempt, iteration)
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            self._write_checkpoint(path, Checkpoint(checkpoint.tensors, facts, checkpoint.segments))
            # Segments can take long enough for the lease to run out.
            self._lease.check()
            for old in checkpoints.paths(self.path)[:-keep]:
                old.unlink(missing_ok=True)
            for old in checkpoints.unneeded_segments(self.path):
                old.unlink(missing_ok=True)
        if time.monotonic() - self._updated > _SECONDS_BETWEEN_COUNTS:
            self.update()

    def _write_checkpoint(self, path: Path, checkpoint: Checkpoint) -> None:
        """Write the segments that the folder lacks, and then the checkpoint that names them."""
        present = set(matching(self.path / checkpoints.SEGMENTS, checkpoints.SEGMENT_NAME))
        files = {name: checkpoints.segment_path(self.path, name) for name in checkpoint.segments}
        new = {name: file for name, file in files.items() if file not in present}
        if new and self._writes_segments:
            try:
                for name, file in new.items():
                    checkpoints.write(file, checkpoint.segments[name]())
                checkpoints.write(path, checkpoint)
                return
            except (OSError, RovingError) as error:
                self._writes_segments = False
                for file in new.values():
                    with suppress(OSError):
                        file.unlink()
                notices.warning(
                    "Could not add to %s: %s. The run goes on without it, and would lack that "
                    "part of its state if it resumed. Make room, and start it again.",
                    self.path / checkpoints.SEGMENTS,
                    getattr(error.__cause__ or error, "strerror", error),
                )
        kept = {name: read for name, read in checkpoint.segments.items() if name not in new}
        checkpoints.write(path, Checkpoint(checkpoint.tensors, checkpoint.facts, kept))

    def save_best(self, checkpoint: Checkpoint) -> None:
        """Replace `best.safetensors`. Save a checkpoint first, or the run cannot resume."""
        self._lease.check()
        checkpoints.write(self.path / BEST, checkpoint)

    def save_snapshot(self, iteration: int, checkpoint: Checkpoint) -> None:
        """Write a snapshot of the policy. Unlike checkpoints, snapshots are all kept."""
        self._lease.check()
        checkpoints.write(self.path / "snapshots" / f"{iteration:09d}.safetensors", checkpoint)

    def rewrite_table(self, text: str) -> None:
        """Replace the table's log, so that it agrees with metrics that have been rewound."""
        self._lease.check()
        with writing(self.path / _TABLE):
            (self.path / _TABLE).unlink(missing_ok=True)
        if text:
            self.append_table(text)

    def append_table(self, text: str) -> None:
        """Add text to `logs/table.log`."""
        self._append(self.path / _TABLE, text)

    def log(self, text: str) -> Path:
        """Append details that are too long for the terminal to a log, and return its path."""
        path = self.path / "logs" / f"driver-{self._lease.attempt:06d}.log"
        self._append(path, f"{_now()} {text}\n")
        return path

    def _append(self, path: Path, text: str) -> None:
        self._lease.check()
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)

    def _stop_counting(self) -> None:
        if self._meter:
            self._meter.close()

    def _finish_renames(self) -> None:
        """Restore files whose rename failed after deleting its target, leaving a hidden copy."""
        with writing(self.path):
            for partial in sorted(matching(self.path, PARTIAL), key=os.path.getmtime, reverse=True):
                target = self.path / PARTIAL.sub(r"\1", partial.name)
                if target.name in (_METRICS, BEST) and not target.exists():
                    with suppress(checkpoints.Damaged):
                        if target.name == BEST:
                            checkpoints.read(partial)
                        disk.rename(str(partial), str(target))

    def _clear(self, *, everything: bool) -> None:
        unwanted = [path for sub in _OWN_FILES for path in matching(self.path / sub, PARTIAL)]
        if everything:
            unwanted += _own_files(self.path)
            usage.start_afresh(
                str(self.path), self._record.submission if START in os.environ else ""
            )
        with writing(self.path):
            for path in unwanted:
                path.unlink(missing_ok=True)

    def _rewind(self) -> Checkpoint | None:
        """Return the newest good checkpoint, and discard what was written after it."""
        path, checkpoint = checkpoints.newest_good(self.path) or (None, None)
        if path and checkpoint:
            self._refuse_other_run(checkpoint.facts["run"])
            # Rename damaged files, so that they cannot push good ones out when pruning.
            with writing(path.parent):
                for newer in checkpoints.paths(self.path):
                    if newer > path:
                        newer.replace(f"{newer}.damaged")
        elif os.path.exists(self.path / BEST):
            # A checkpoint is written first, so somebody has deleted them.
            raise UsageError(
                f"{self.path} has no checkpoint to resume from, and starting again would overwrite "
                f"{BEST}. Restore checkpoints/ from a copy, choose another folder with --out or "
                "--name, or add --fresh."
            )
        trim_metrics(self.path / _METRICS, checkpoint.facts["iteration"] if checkpoint else 0)
        return checkpoint

    def _begin_attempt(self) -> None:
        self._earlier = earlier = read_record(self.path)
        if earlier and earlier.algorithm and self.resumed:
            changes = differences(earlier.packages, self._record.packages)
            if earlier.code_hash != self._record.code_hash:
                changes.insert(0, "the source differs")
            if changes:
                notices.warning(
                    "The code has changed since %s last ran (%s), so the result may differ "
                    "from an unbroken run's. To start again, add --fresh.",
                    self.path,
                    "; ".join(changes),
                )
        elif self.resumed:
            notices.warning("%s is damaged or missing. Writing it again.", self.path / "run.json")
        with writing(self.path):
            run_record.keep_damaged_record(str(self.path))
        self._meter = Meter.of_training(str(self.path))
        self.update(attempt=self._lease.attempt, created=earlier.created if earlier else _now())
        trainings.add(str(self.path))

    def _refuse_other_run(self, identity: Mapping[str, Any]) -> None:
        if changes := differences({**self._defaults, **identity}, self._record.identity()):
            if identity.get("algorithm") != self._record.algorithm:
                # Every setting differs then, and only the first difference matters.
                del changes[1:]
            raise UsageError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. Use its "
                "settings to resume it, another folder (--out or --name) to keep it, or --fresh "
                f"to replace it. {self._advice}".strip()
            )


def _refuse_other_files(folder: Path) -> None:
    # A driver makes its attempt's file before any other, so they are listed in the other order.
    taken = _own_files(folder)
    if not taken or read_record(folder):
        return
    if run_record.is_other_json(str(folder)):
        taken = [folder / "run.json"]
    elif attempts(folder):
        return
    raise UsageError(
        f"{folder} is not a Roving run, and a run there would overwrite {taken[0].name}. "
        "Choose another folder with --out."
    )


def _refuse_other_metrics(folder: Path) -> None:
    # A driver writes a checkpoint before its first line.
    if not checkpoints.paths(folder) and read_metrics(folder / _METRICS):
        raise UsageError(
            f"{folder} holds metrics that another command logged. Choose another folder (--out or "
            "--name) to keep them, or add --fresh to replace them."
        )


def _own_files(folder: Path) -> list[Path]:
    return [path for sub, names in _OWN_FILES.items() for path in matching(folder / sub, names)]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
