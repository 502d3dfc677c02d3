"""Counts the CPUs and GPUs that this process's workers hold, for its run's core-hours.

Each job or local worker is a `Holding`. A `Meter` copies their sum to an account in a run folder.
A launched run has one meter from its first worker on, and a training in another folder has its
own. A plain script has none.
"""

from __future__ import annotations

import os
import threading
import time

from roving import _stdlib
from roving._core.routing import here, job_of
from roving._runner import usage
from roving._variables import DRIVER_SIZE, IS_LEADER, RUN_DIR, RUN_ID, START, parse_size

_AFTER_JOBS_ARE_STOPPED = -20
_SECONDS_BETWEEN_WRITES = 0.2

_lock = threading.RLock()
_holdings: set[Holding] = set()
_meters: set[Meter] = set()
_run_meter: Meter | None = None
_core_seconds = _gpu_seconds = 0.0  # of the holdings that have ended


def _start_afresh() -> None:
    global _lock, _run_meter
    _lock, _run_meter = threading.RLock(), None
    _holdings.clear()
    _meters.clear()


os.register_at_fork(after_in_child=_start_afresh)


def _own_size() -> tuple[float, float]:
    return parse_size(os.environ.get(DRIVER_SIZE, ""))


def is_counted_as_a_whole() -> bool:
    """Whether this process is in a job with CPUs of its own, which pay for all that runs in it."""
    return bool(_own_size()[0] or job_of(here.address) or IS_LEADER in os.environ)


def _launched_folder() -> str:
    """Return the run folder in which a job runner counts this process's own job, if one does."""
    return os.environ.get(RUN_DIR, "") if START in os.environ else ""


class Holding:
    """CPUs and GPUs that are held from now until `release`."""

    def __init__(self, cpus: float, gpus: float) -> None:
        global _run_meter
        with _lock:
            if not _run_meter and os.path.isdir(folder := _launched_folder()):
                _run_meter = Meter(folder, counts_driver=False)
                _stdlib.finalize(None, _run_meter.close, _AFTER_JOBS_ARE_STOPPED)
            self.cpus, self.gpus, self.began = cpus, gpus, time.monotonic()
            _holdings.add(self)
            _announce()

    def correct(self, cpus: float, gpus: float, began: float) -> None:
        """Say what has really been held all along, and since when by `time.monotonic`."""
        with _lock:
            self.cpus, self.gpus, self.began = cpus, gpus, min(began, self.began)
            _announce()

    def release(self) -> None:
        global _core_seconds, _gpu_seconds
        with _lock:
            if self in _holdings:
                _holdings.remove(self)
                seconds = time.monotonic() - self.began
                _core_seconds += seconds * self.cpus
                _gpu_seconds += seconds * self.gpus
                _announce()


def _announce() -> None:
    for meter in _meters:
        meter.changed.set()


def _totals() -> tuple[float, float, float, float]:
    """Return the core-seconds and GPU-seconds so far, and the CPUs and GPUs that are held."""
    with _lock:
        now = time.monotonic()
        return (
            _core_seconds + sum((now - each.began) * each.cpus for each in _holdings),
            _gpu_seconds + sum((now - each.began) * each.gpus for each in _holdings),
            sum(each.cpus for each in _holdings),
            sum(each.gpus for each in _holdings),
        )


class Meter:
    """Keeps an account of what is held from now until `close`, on a thread of its own."""

    def __init__(self, folder: str, counts_driver: bool) -> None:
        self._account = usage.Account(folder, os.environ.get(RUN_ID, ""))
        self._counts_driver, self._began, self._before = counts_driver, time.monotonic(), _totals()
        self._closed, self._writing = threading.Event(), threading.Lock()
        self.changed = threading.Event()
        with _lock:
            _meters.add(self)
        self._thread = threading.Thread(target=self._run, name="roving-usage", daemon=True)
        self._thread.start()

    @classmethod
    def of_training(cls, folder: str) -> Meter | None:
        """Return a meter for a training's folder, unless that is the launched run's own."""
        launched = _launched_folder()
        if launched and os.path.realpath(launched) == os.path.realpath(folder):
            return None
        return cls(folder, counts_driver=True)

    def write(self) -> None:
        with self._writing:
            cores, gpu_seconds, cpus, gpus = _totals()
            cores, gpu_seconds = cores - self._before[0], gpu_seconds - self._before[1]
            if self._counts_driver:
                own_cpus, own_gpus = _own_size()
                own_cpus, seconds = own_cpus or 1, time.monotonic() - self._began
                cores, gpu_seconds = cores + seconds * own_cpus, gpu_seconds + seconds * own_gpus
                cpus, gpus = cpus + own_cpus, gpus + own_gpus
            held = (0, 0) if self._closed.is_set() else (cpus, gpus)
            self._account.write(cores, gpu_seconds, *held)

    def close(self) -> None:
        with _lock:
            _meters.discard(self)
        self._closed.set()
        self.changed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.is_set():
            self.changed.clear()
            self.write()
            if not self._closed.wait(_SECONDS_BETWEEN_WRITES):
                self.changed.wait(self._account.due - time.monotonic())
        self.write()
