"""What a live run writes to its folder, and how it learns that it is to stop.

`run_dir`, `log` and `should_stop` are for a user's own script, under `roving run` or not.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from roving._core.routing import here, job_of
from roving._errors import RovingError, UsageError
from roving._runner import disk
from roving._variables import BUNDLE, RUN_DIR, RUN_ID, START, WORK_DIR

_default: Path | None = None
_was_signalled = False
# While a training's callback runs: that training's folder, and what takes the metrics.
_training: ContextVar[tuple[Path, Callable[[dict[str, Any]], None]] | None]
_training = ContextVar("training", default=None)


def run_dir() -> Path:
    """Return the run's folder, where outputs survive, and make it if need be.

    Under `roving run` it is that run's folder. Otherwise it is a new one under `runs/`, named for
    the script.

    Raises:
        RovingError: The folder cannot be made.

    Example:
        >>> checkpoint = roving.run_dir() / "checkpoint.txt"
        >>> checkpoint.write_text("step 100")
        8
    """
    global _default
    if given := os.environ.get(RUN_DIR):
        folder = Path(given)
    else:
        # Each of the run's processes comes to the same name by itself.
        script = re.sub(r"\W+", "-", Path(sys.argv[0]).stem).strip("-") or "run"
        folder = _default = _default or Path("runs", f"{script}-{_driver()}").absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RovingError(f"Cannot make the run folder {folder}: {error.strerror}.") from None
    return folder


def known_run_dir() -> str:
    """Return the run's folder, or "" if this process has none yet."""
    return os.environ.get(RUN_DIR) or str(_default or "")


def adopt_run_dir(folder: str) -> None:
    """In a worker: use the parent's run folder, which may date from another working folder."""
    global _default
    if os.path.isdir(folder):
        _default = Path(folder)


def log(**metrics: object) -> None:
    """Add a line to the run's `metrics.jsonl`, from the driver or any worker.

    In a training's callback, the line goes to that training's metrics. Under Hydra's
    `--multirun`, it also has its point's `hydra_job` and `hydra_overrides`.

    Args:
        **metrics: Numbers, text, None, or lists, dictionaries and arrays of them. NaN and the
            infinities are written as null.

    Raises:
        UsageError: A value is of another type.
        RovingError: The file cannot be written. In a workers' job only the first call waits for
            the write, so it may be a later call that raises. If the last lines are still unwritten
            when the program ends, it exits with status 120. A replica's lines wait for room instead
            until its group ends.

    Example:
        >>> roving.log(step=100, loss=0.25)
    """
    row = {key: _plain(key, value) for key, value in metrics.items()}
    if training := _training.get():
        folder, take = training
        take(row)
        # A launched run keeps its own copy, which is what its sweep compares.
        launched = os.environ.get(RUN_DIR)
        if not launched or Path(launched).resolve() == folder.resolve():
            return None
    line = json.dumps(_point_of_multirun() | row).encode() + b"\n"
    if not job_of(here.address):
        return append_metrics(bytearray(line))
    from roving._core.shared import metrics as remote  # Few workers log, and all would pay for it.

    return remote.send(here.address.partition("/j")[0], line)


def _point_of_multirun() -> dict[str, object]:
    """Return what tells apart the points of Hydra's `--multirun`, which share a run."""
    hydra = sys.modules.get("hydra.core.hydra_config")
    if not (hydra and hydra.HydraConfig.initialized()):
        return {}
    config = hydra.HydraConfig.get()
    if (number := config.job.get("num", None)) is None:
        return {}
    overrides = sys.modules["omegaconf"].OmegaConf.to_container(
        config.overrides.task, resolve=False
    )
    return {"hydra_job": number, "hydra_overrides": " ".join(overrides)}


@contextlib.contextmanager
def logging_to(folder: Path, take: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Give what this thread logs to `take`, which writes it in `folder`."""
    before = _training.set((folder, take))
    try:
        yield
    finally:
        _training.reset(before)


def should_stop() -> bool:
    """Return whether a time limit, an eviction or `roving stop` has been announced.

    A program that has called this is left to end by itself, and does not get SIGTERM. In a program
    that Roving did not start, this is always False.

    Example:
        >>> for step in range(3):
        ...     if roving.should_stop():
        ...         break  # Save a checkpoint, and exit.
    """
    if not (work := os.environ.get(WORK_DIR)):
        return False
    with contextlib.suppress(OSError):
        Path(work, "listening").touch(exist_ok=False)
    if not here.uplink and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _take_sigterm_as_a_request()
    return _was_signalled or os.path.exists(os.path.join(work, "stop"))


def _take_sigterm_as_a_request() -> None:
    """Catch SIGTERM, which Slurm and Ray send to every process of a job, not only its runner."""
    own = os.getpid()

    def note(number: int, frame: object) -> None:
        global _was_signalled
        _was_signalled = True
        if os.getpid() != own:  # A forked child has made no promise to ask.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    with contextlib.suppress(ValueError):  # It is not the main thread.
        signal.signal(signal.SIGTERM, note)


def serve() -> None:
    """Take the lines of workers that cannot see the folder."""
    from roving._core.shared import metrics

    metrics.serve(append_metrics)


def keep_output(job: str, data: bytes) -> None:
    """Append what a job printed to its log in the run's folder."""
    if folder := os.environ.get(RUN_DIR):
        with contextlib.suppress(OSError), open(f"{folder}/logs/job-{job}.log", "ab") as file:
            file.write(data)


def keep_event(level: str, text: str) -> None:
    """Append one of the driver's messages, with its time, to the run's `events.jsonl`."""
    if folder := os.environ.get(RUN_DIR):
        line = json.dumps({"time": round(time.time(), 3), "level": level, "text": text})
        with contextlib.suppress(OSError), open(f"{folder}/events.jsonl", "ab") as file:
            disk.append_lines(file.fileno(), bytearray(f"{line}\n", "ascii"))


def _driver() -> str:
    return here.address.partition("/")[0]


def submitted_file(name: str) -> Path:
    """Return the path of a file that was submitted with this driver's job."""
    paths = (Path(os.environ.get(key, ""), name) for key in (WORK_DIR, BUNDLE))
    return next(filter(Path.exists, paths))


def append_metrics(lines: bytearray) -> None:
    """Append lines to the metrics. If this raises, `lines` keeps those that were not written."""
    from roving._runner import run_record  # Few workers log, and all would pay for it.

    path = Path(os.environ.get(WORK_DIR) or os.devnull, "metrics.jsonl")  # A replica has one.
    if not os.path.exists(path):
        path = run_dir() / "metrics.jsonl"
        if START in os.environ and run_record.is_taken(
            str(path.parent), os.environ.get(RUN_ID, "")
        ):
            raise RovingError(run_record.TAKEN.format(path.parent))
    try:
        with path.open("ab", buffering=0) as file:
            disk.append_lines(file.fileno(), lines)
    except OSError as error:
        raise RovingError(f"Could not write {path}: {error.strerror}.") from None


def _plain(key: str, value: Any) -> object:
    """Convert a metric to what JSON can hold."""
    if hasattr(value, "tolist"):  # NumPy, PyTorch or JAX
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(key, item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _plain(key, item) for name, item in value.items()}
    if value is None or isinstance(value, int | str):
        return value
    raise UsageError(f"{key} is a {type(value).__name__}. Log numbers, text, or lists of them.")
