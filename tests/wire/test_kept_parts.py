"""An array that is kept holds its own bytes in memory, and not the message that it came in."""

import mmap

import numpy as np
import pytest
from support import finish, start

import roving
from roving._core.wire import frames

SMALL, MIDDLING, BIG = 40_000, 400_000, 2_000_000
SHAPES = [
    [SMALL, BIG],
    [SMALL, SMALL, SMALL],
    [MIDDLING] * 10,
    [BIG, SMALL, BIG],
    [BIG] * 12,  # more than get a file each
]


def arrays(sizes):
    return [np.full(size, index, "u1") for index, size in enumerate(sizes)]


def owner(array):
    """The object whose memory the array views, and so keeps alive."""
    base = array
    while (
        inner := base.obj if type(base) is memoryview else getattr(base, "base", None)
    ) is not None:
        base = inner
    return base


def check(received, sizes):
    assert [len(array) for array in received] == sizes
    for index, array in enumerate(received):
        assert array.min() == array.max() == index
        assert array.flags.writeable
        assert len(owner(array)) < 1.34 * len(array)


def test_a_pools_results_and_arguments(pool):
    for sizes in SHAPES:
        check(pool.apply(arrays, (sizes,)), sizes)
        pool.apply(check, (arrays(sizes), sizes))


def test_the_results_of_one_batch(pool):
    results = pool.map(lambda index: np.full(SMALL, index, "u1"), range(200), chunksize=50)
    check(results, [SMALL] * 200)


def echo(receive, send):
    for sizes in SHAPES:
        check(received := receive(), sizes)
        send(received)


@pytest.mark.parametrize("kind", ["queue", "pipe"])
def test_queues_and_pipes(kind):
    if kind == "queue":
        there, back = roving.Queue(), roving.Queue()
        process, send, receive = start(echo, there.get, back.put), there.put, back.get
    else:
        near, far = roving.Pipe()
        process, send, receive = start(echo, far.recv, far.send), near.send, near.recv
    for sizes in SHAPES:
        send(arrays(sizes))
        check(receive(), sizes)
    finish(process)


def test_a_managers_values():
    with roving.Manager() as manager:
        values = manager.list(map(arrays, SHAPES))
        for index, sizes in enumerate(SHAPES):
            check(values[index], sizes)


@pytest.mark.one_pass
@pytest.mark.skipif(not frames.RECYCLES, reason="only Linux has memory files")
def test_big_arrays_and_shared_values_are_not_copied_on_one_host(direct, pool):
    def are_mapped(received):
        return [type(owner(array)) is mmap.mmap for array in received]

    assert pool.apply(are_mapped, (arrays([BIG, SMALL, BIG, BIG]),)) == [True, False, True, True]
    assert pool.apply(are_mapped, (arrays([MIDDLING]),)) == [True]
    assert all(pool.apply(are_mapped, (pool.share(arrays([MIDDLING] * 10)),)))
