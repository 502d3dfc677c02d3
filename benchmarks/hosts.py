"""Roving on Ray against Ray's own pool, and in an allocation against bare `srun`.

Run it with `make bench-hosts`. Each measurement is a fresh interpreter, which runs this module.
"""

import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.harness import OURS, Figure, apart, compare, in_turn, medians

WORKERS = 4
RAYS = "ray.util.multiprocessing"
BARE = "bare srun"


def figures() -> Iterator[Figure]:
    def pools(measure: str) -> dict[str, object]:
        return {name: apart(__name__, measure, name) for name in (OURS, RAYS)}

    yield from compare("small tasks on Ray", "a second", pools("small"), at_least={RAYS: 10})
    yield from compare("16 tasks of 1 s on Ray", "s", pools("long"), at_most={RAYS: 1})
    yield from compare("on Ray, a new pool to its first result", "s", pools("start"))
    first = f"import roving; print(roving.Pool({WORKERS}).apply(abs, (-1,)), flush=True)"
    commands = {
        OURS: ["env", "ROVING_BACKEND=slurm", sys.executable, "-c", first],
        BARE: ["srun", "--ntasks", str(WORKERS), sys.executable, "-c", "print(1)"],
    }
    samples = in_turn({name: lambda c=c: first_line(c) for name, c in commands.items()}, 5)
    later = [ours - bare for ours, bare in zip(samples[OURS], samples[BARE], strict=True)]
    name = f"in an allocation, first result after {BARE}'s"
    yield Figure(name, later, "s", at_most=2, detail=medians(samples, "s"))


def first_line(command: list[str]) -> float:
    """Timed from when the allocation has been granted."""
    allocate = "salloc", "--quiet", "--nodes=2", "--exclusive", "sh", "-c", 'echo; exec "$@"', "sh"
    with subprocess.Popen([*allocate, *command], stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        began = time.perf_counter()
        line = process.stdout.readline()
        seconds = time.perf_counter() - began
        process.stdout.read()
    if line != "1\n":
        raise RuntimeError(f"{command} printed {line!r}")
    return seconds


def make_pool(name: str):
    if name == OURS:
        import roving

        roving.init("ray")
        return roving.Pool(WORKERS)
    from ray.util.multiprocessing import Pool

    return Pool(WORKERS, ray_remote_args={"num_cpus": 1, "scheduling_strategy": "SPREAD"})


def measure(what: str, name: str) -> float:
    began = time.perf_counter()
    with make_pool(name) as pool:
        pool.apply(abs, (1,))
        if what == "start":
            return time.perf_counter() - began
        if name == OURS:
            pool.wait_until_workers_up()
        pool.map(time.sleep, [0.5] * WORKERS, chunksize=1)
        began = time.perf_counter()
        if what == "long":
            pool.map(time.sleep, [1] * 16, chunksize=1)
            return time.perf_counter() - began
        count = 0
        while time.perf_counter() - began < 3:
            for result in [pool.apply_async(abs, (n,)) for n in range(2000)]:
                result.get()
            count += 2000
        return count / (time.perf_counter() - began)


if __name__ == "__main__":
    print(measure(*sys.argv[1:]))
