"""`es` on a crowd of workers in jobs. Prints, as JSON, where each steady iteration's time went."""

import argparse
import functools
import json
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import psutil

import roving
from benchmarks.scale_env import Sleeper
from benchmarks.scale_nursery import KINDS, forked_workers
from roving import rl
from roving._core import control
from roving._core.large_values import Stored
from roving.pool._scheduler import Scheduler

EPISODE_SECONDS = 1.0
WARM_UP = 2  # One iteration while workers arrive, and one in which each builds its environment.
THREADS = {
    "MainThread": "algorithm",
    "roving-pool": "scheduling",
    "roving-io": "TLS links",
    "roving-results": "unpickling",
}


class Meter:
    """Keeps running totals, and their growth in each iteration. Its own time is left out."""

    def __init__(self, nursery: int, iterations: int) -> None:
        self.rows: list[dict[str, float]] = []
        self._nursery, self._iterations = psutil.Process(nursery), iterations
        self._counts: Counter[str] = Counter()
        self._before: dict[str, float] = {}
        self._free = psutil.virtual_memory().available

    @contextmanager
    def attached(self) -> Iterator[None]:
        send, start, end = Stored.send, Scheduler.start_speculation, Scheduler.end_speculation

        def count_bytes(stored, *arguments):
            self._counts["shared bytes"] += stored._size
            return send(stored, *arguments)

        def start_clock(*arguments):
            self._counts["playing"] -= time.perf_counter()
            start(*arguments)

        def stop_clock(scheduler, call):
            self._counts.update(playing=time.perf_counter(), reissued=call.reissued)
            end(scheduler, call)

        with (
            mock.patch.object(Stored, "send", count_bytes),
            mock.patch.multiple(
                Scheduler, start_speculation=start_clock, end_speculation=stop_clock
            ),
        ):
            yield

    def on_iteration(self, row: dict) -> bool:
        (pool,) = control.pools
        after = self._driver()
        if row["iteration"] < WARM_UP:
            pool.wait_until_workers_up()
            return False
        others = self._others()
        if row["iteration"] > WARM_UP:
            handles = [worker.handle for worker in pool._scheduler.worker_set.workers]
            grown = {k: v - self._before.get(k, 0) for k, v in (after | others).items()}
            self.rows.append(
                grown
                | {
                    "workers at work": sum(handle.tasks_done > 0 for handle in handles),
                    "jobs": len({handle.job for handle in handles}),
                    "failed": row["failed_episodes"],
                    "memory used": self._free - psutil.virtual_memory().available,
                }
            )
        self._before = self._driver() | others
        return len(self.rows) == self._iterations

    def _driver(self) -> dict[str, float]:
        threads = {
            THREADS[thread.name]: time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
            for thread in threading.enumerate()
            if thread.name in THREADS
        }
        clocks = {"seconds": time.perf_counter(), "driver": time.process_time()}
        return clocks | threads | dict(self._counts)

    def _others(self) -> dict[str, float]:
        supervisors = set(psutil.Process().children()) - {self._nursery}
        return {
            "supervisors": cpu_seconds(supervisors),
            "workers": cpu_seconds(self._nursery.children()),
        }


def cpu_seconds(processes) -> float:
    """Sum the processes' own CPU clocks. A worker's iteration is under one tick of `times`."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def measure(
    workers: int, jobs: int, episodes: int, iterations: int, kind: str
) -> list[dict[str, float]]:
    # A supervisor answers no ping while it waits its turn at the nursery.
    roving.init(backend="local", supervised=True, workers_per_job=workers // jobs, lost_after=300)
    with forked_workers(kind) as nursery, tempfile.TemporaryDirectory() as out:
        meter = Meter(nursery, iterations)
        with meter.attached():
            rl.train(
                "es",
                functools.partial(Sleeper, EPISODE_SECONDS),
                workers=workers,
                directions=episodes // 2,
                hidden=(256, 256),
                eval_every=1000,
                tuned=False,
                out=out,
                callback=meter.on_iteration,
            )
    return meter.rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for count in ("workers", "jobs", "episodes", "iterations"):
        parser.add_argument(count, type=int)
    parser.add_argument("kind", choices=KINDS)
    print(json.dumps(measure(**vars(parser.parse_args()))))
