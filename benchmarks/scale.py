"""`es` on thousands of workers, and with one slow worker. Episodes sleep, so cores are few.

The crowd is 2,048 workers in 64 jobs, each a real supervisor with a TLS link on loopback, under
the real `rl.train`. The workers' episodes are simulated, the policy's part included, and they are
forked or are threads, since this one machine must hold them all: see `scale_nursery`. The driver
shares its cores with every supervisor and worker, which on a cluster it would not.

The slow worker is one of 8 ordinary ones that play real policies. It slows down without warning
once timing has begun, and the figure is of the mean iteration, so that first surprise counts.
"""

import functools
import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import Figure, in_turn, medians, number
from benchmarks.scale_crowd import EPISODE_SECONDS, THREADS
from benchmarks.scale_env import SLOWNESS, Sleeper
from roving import rl
from roving._core import control

WORKERS, JOBS, EPISODES = 2048, 64, 10_000
STEADY_ITERATIONS = 3
GIGABYTES_NEEDED = {"threads": 6, "processes": 17}

FEW_WORKERS, FEW_DIRECTIONS, FEW_SECONDS = 8, 80, 0.02
WARM_UP, TIMED = 3, 20


def figures() -> Iterator[Figure]:
    for kind, gigabytes in GIGABYTES_NEEDED.items():
        if psutil.virtual_memory().available > gigabytes * 1e9:
            yield from crowd(kind)
        else:
            print(f"{WORKERS:,} {kind} need {gigabytes} GB, so they are left out.", file=sys.stderr)
    yield from one_slow_worker()


def crowd(kind: str) -> Iterator[Figure]:
    def typical(*keys: str) -> str:
        return ", ".join(f"{key} {number(median(row[key] for row in rows))}" for key in keys)

    counts = map(str, (WORKERS, JOBS, EPISODES, STEADY_ITERATIONS))
    command = [sys.executable, "-m", "benchmarks.scale_crowd", *counts, kind]
    rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    for row in rows:
        if (row["workers at work"], row["jobs"], row["failed"]) != (WORKERS, JOBS, 0):
            raise RuntimeError(f"Not every worker played, or episodes failed: {row}")
        row["between rounds of episodes"] = row["seconds"] - row["playing"]
    ideal = EPISODES * EPISODE_SECONDS / WORKERS
    yield Figure(
        f"es throughput, {WORKERS:,} workers ({kind}) in {JOBS} jobs",
        [ideal / row["seconds"] for row in rows],
        "x the ideal speed",
        at_least=0.75,
        detail=f"an iteration: {typical('seconds', 'between rounds of episodes', 'reissued')}; "
        f"its CPU seconds: {typical('driver', 'supervisors', 'workers')}",
    )
    yield Figure(
        "the driver's CPU time for an iteration",
        [row["driver"] for row in rows],
        "s",
        detail=typical(*THREADS.values()),
    )
    yield Figure(
        "parameters sent to each job in an iteration",
        [row["shared bytes"] / JOBS for row in rows],
        "bytes",
    )


def one_slow_worker() -> Iterator[Figure]:
    def timed(is_slow: bool) -> float:
        seconds, digest = train_on_few(is_slow)
        digests.append(digest)
        return seconds

    digests: list[str] = []
    samples = in_turn({"one slow": lambda: timed(True), "none": lambda: timed(False)}, rounds=2)
    yield Figure(
        f"an iteration with one worker of {FEW_WORKERS} made {SLOWNESS} times slower",
        [slow / usual for slow, usual in zip(*samples.values(), strict=True)],
        "x the time with none slow",
        at_most=1.3,
        detail=medians(samples, "s"),
    )
    yield Figure(
        f"distinct sets of parameters, bit for bit, from those {len(digests)} runs",
        [len(set(digests))],
        at_most=1,
    )


def train_on_few(is_slow: bool) -> tuple[float, str]:
    """The mean seconds of an iteration, and a digest of the parameters at the end."""

    def on_iteration(row: dict) -> bool:
        if row["iteration"] == 1:
            for pool in list(control.pools):
                if pool._running:
                    pool.wait_until_workers_up()
        if row["iteration"] == WARM_UP and is_slow:
            baton.touch()
        return row["iteration"] == WARM_UP + TIMED

    with tempfile.TemporaryDirectory() as folder:
        baton = Path(folder, "baton")
        result = rl.train(
            "es",
            functools.partial(Sleeper, FEW_SECONDS, baton),
            workers=FEW_WORKERS,
            directions=FEW_DIRECTIONS,
            hidden=(256, 256),
            eval_every=1000,
            out=Path(folder, "run"),
            callback=on_iteration,
        )
        if baton.exists():
            raise RuntimeError("No worker became slow.")
    if not all(row["update_norm"] for row in result.metrics):
        raise RuntimeError("An iteration learnt nothing, so equal parameters would show nothing.")
    seconds = result.metrics[-1]["seconds"] - result.metrics[WARM_UP - 1]["seconds"]
    return seconds / TIMED, hashlib.sha256(result.policy.parameters.tobytes()).hexdigest()
