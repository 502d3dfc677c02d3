"""One measurement of one pool, in a fresh interpreter: `python -m benchmarks.pool_probe WHAT PEER`.

Nothing heavy is imported at the top, because each worker imports this module too.
"""

import importlib
import sys
import time

WORKERS = 2
MEGABYTES = 64


def nothing():
    pass


def spin(seconds):
    """Uses the CPU for `seconds`, however long it is kept off it."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def total(array):
    return array.sum()


def new_pool(peer):
    module = importlib.import_module(peer)
    return (module.get_context("spawn") if peer == "multiprocessing" else module).Pool(WORKERS)


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def run_all(pool, function, argument_lists):
    return [result.get() for result in [pool.apply_async(function, a) for a in argument_lists]]


def warm_pool(peer):
    pool = new_pool(peer)
    run_all(pool, time.sleep, [(0.5,)] * WORKERS)
    run_all(pool, nothing, [()] * 500)
    return pool


def throughput(peer, tasks=50_000):
    with warm_pool(peer) as pool:
        return tasks / timed(lambda: run_all(pool, nothing, [()] * tasks))


def round_trip(peer, calls=5_000):
    with warm_pool(peer) as pool:
        return timed(lambda: [pool.apply(nothing) for _ in range(calls)]) / calls * 1e6


def efficiency(peer, tasks=4_000, seconds=0.001):
    with warm_pool(peer) as pool:
        return tasks * seconds / WORKERS / timed(lambda: run_all(pool, spin, [(seconds,)] * tasks))


def large_arguments(peer):
    if peer == "ray":
        import ray

        ray.init(num_cpus=WORKERS, include_dashboard=False, log_to_driver=False)
        task = ray.remote(total)
        return megabytes_a_second(lambda arrays: ray.get([task.remote(a) for a in arrays]))
    with warm_pool(peer) as pool:
        return megabytes_a_second(lambda arrays: run_all(pool, total, [(a,) for a in arrays]))


def megabytes_a_second(sum_each, count=16):
    """The second of two rounds, so that each peer has imported NumPy and touched its memory."""
    import numpy

    length = MEGABYTES * 10**6 // 8
    for first in (0, count):
        values = range(first, first + count)
        arrays = [numpy.full(length, float(value)) for value in values]
        began = time.perf_counter()
        sums = sum_each(arrays)
        seconds = time.perf_counter() - began
        assert sums == [value * length for value in values]
    return count * MEGABYTES / seconds


def first_result(peer):
    """From before the library is imported, so that lazy imports hide nothing."""
    began = time.perf_counter()
    with new_pool(peer) as pool:
        pool.apply(nothing)
        return (time.perf_counter() - began) * 1e3


def idle_memory(peer):
    import psutil

    with warm_pool(peer):
        workers = importlib.import_module(peer).active_children()
        return max(psutil.Process(worker.pid).memory_info().rss for worker in workers) / 1e6


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.argv[2]))
