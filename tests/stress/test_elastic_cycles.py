"""Elastic pools at ten times their usual size, and through ten times the usual changes of size."""

import itertools
import os
import random
import threading
import time
from collections import Counter

import psutil
import pytest
from gauges import Gauges, read
from support import wait_until

import roving

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True, params=["direct", "supervised"])
def both_ways(request):
    request.getfixturevalue(request.param)
    roving.init(workers_per_job=4)


def note(path, index, seconds):
    time.sleep(seconds)
    with open(path, "a") as file:
        file.write(f"{index}\n")
    return index


def assert_each_ran_once(path, count):
    assert Counter(map(int, path.read_text().split())) == Counter(range(count))


def at_rest():
    """What the driver holds once it has no workers and no jobs."""
    driver = psutil.Process()
    wait_until(lambda: not driver.children(recursive=True), "every worker to end")
    return read(driver)


def assert_no_growth(before, gauges):
    after = at_rest()
    print(f"\nThe driver from {before} to {after}; {gauges.most_megabytes:.0f} MB at most in all")
    assert gauges.most_megabytes < 5000
    assert after.megabytes - before.megabytes < 10
    wait_until(lambda: at_rest().descriptors <= before.descriptors + 2, "descriptors to close")
    wait_until(lambda: at_rest().threads <= before.threads, "threads to end")


def test_it_grows_to_80_workers_and_gives_all_back():
    barrier = roving.Barrier(80)
    with Gauges(seconds=2) as gauges, roving.Pool(80, idle_timeout=0.5) as pool:
        for cycle in range(2):
            pids = pool.map(lambda _: (barrier.wait(), os.getpid())[1], range(80))
            assert len(set(pids)) == 80
            if not cycle:
                before = at_rest()
        assert_no_growth(before, gauges)


def test_forty_cycles_from_no_workers_and_back(tmp_path):
    path, tasks = tmp_path / "ran", 50
    with Gauges() as gauges, roving.Pool(4, idle_timeout=0.05) as pool:
        for cycle in range(40):
            indices = range(cycle * tasks, (cycle + 1) * tasks)
            shared = pool.share(bytes(1 << 20))
            kept = pool.apply_async(len, (shared,), affinity=cycle)
            assert pool.starmap(note, [(path, n, 0.005) for n in indices]) == list(indices)
            assert kept.get() == 1 << 20
            reading = at_rest()
            if cycle == 5:
                before = reading
        assert_no_growth(before, gauges)
    assert_each_ran_once(path, 40 * tasks)


def test_a_hundred_resizes_and_pauses_under_load(tmp_path):
    path, rng, enough = tmp_path / "ran", random.Random(0), threading.Event()
    indices = itertools.takewhile(lambda _: not enough.is_set(), itertools.count())
    results, in_order = [], []
    with Gauges() as gauges, roving.Pool(4) as pool:
        stream = pool.imap_unordered(lambda n: note(path, n, 0.001), indices)
        consumer = threading.Thread(target=results.extend, args=(stream,))
        consumer.start()
        for cycle in range(100):
            size = rng.randint(1, 8)
            pool.resize(size, min_workers=rng.choice([0, size]))
            in_order.append(pool.apply_async(abs, (cycle,), affinity=cycle))
            if cycle % 4 == 0:
                in_order[-1].wait()
                pool.resize(0)
            if cycle == 20:
                before = at_rest()
        enough.set()
        pool.resize(8)
        consumer.join()
        pool.resize(0)
        assert [result.get() for result in in_order] == list(range(100))
        assert_no_growth(before, gauges)
    assert sorted(results) == list(range(len(results)))
    assert_each_ran_once(path, len(results))
