"""The pool at ten times its usual size, with workers as children and through supervisors."""

import os
import time
import zlib

import psutil
import pytest
from gauges import Gauges
from support import identity, wait_until

import roving

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True, params=["direct", "supervised"])
def both_ways(request):
    request.getfixturevalue(request.param)
    with roving.Pool(1) as pool:  # The driver's own thread and port stay once they are made.
        pool.apply(int)


def pid_after_a_while(index):
    time.sleep(0.05)
    return index, os.getpid()


def reverse_the_ends(data):
    data[0], data[-1] = data[-1], data[0]
    return data


def test_256_workers_all_work_and_leave_nothing():
    driver = psutil.Process()
    descriptors, threads = driver.num_fds(), driver.num_threads()
    roving.init(workers_per_job=16)
    with Gauges(seconds=5) as gauges, roving.Pool(256) as pool:
        pool.wait_until_workers_up()
        indices, pids = zip(*pool.map(pid_after_a_while, range(100_000)), strict=True)
    print(f"\n{gauges.most_megabytes:.0f} MB at most")
    assert indices == tuple(range(100_000))
    assert len(set(pids)) == 256
    assert gauges.most_megabytes < 256 * 30  # The target for an idle worker.
    wait_until(lambda: not driver.children(recursive=True), "every worker to end")
    # Other settings have a backend of their own, with a thread and a port.
    wait_until(lambda: driver.num_fds() <= descriptors + 4, "descriptors to close")
    wait_until(lambda: driver.num_threads() <= threads + 1, "threads to end")


def test_ten_million_tasks_each_come_once():
    times_seen = bytearray(b"\1") * 10_000_000  # Written now, so that its pages are not growth.
    with roving.Pool(4) as pool, Gauges() as gauges:
        for index in pool.imap_unordered(identity, range(len(times_seen))):
            times_seen[index] += 1
    assert times_seen.count(2) == len(times_seen)
    gauges.assert_flat(megabytes=10)


def test_three_gigabytes_go_and_come_back():
    data = bytearray(os.urandom(2**20 + 1)) * 3072
    size, expected = len(data), zlib.crc32(reverse_the_ends(data))
    with roving.Pool(1) as pool, Gauges(seconds=0.2) as gauges:
        result = pool.apply(reverse_the_ends, (reverse_the_ends(data),))
    print(f"\n{gauges.most_megabytes:.0f} MB at most")
    assert (len(result), zlib.crc32(result)) == (size, expected)
    assert gauges.most_megabytes < 5.5 * size / 2**20
