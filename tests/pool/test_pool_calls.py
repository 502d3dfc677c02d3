"""The standard library's meanings."""

import functools
import gc
import math
import multiprocessing
import operator
import os
import threading
import time

import numpy as np
import pytest
from support import block, identity, is_gone, square, wait_for_file, wait_until

import roving


def test_every_kind_of_call_gives_its_results(pool):
    squares = [x * x for x in range(1000)]
    assert pool.apply(divmod, (7, 2)) == (3, 1)
    assert pool.apply(int, ["ff"], {"base": 16}) == 255
    assert pool.apply_async(square, (4,)).get() == 16
    assert pool.map(square, range(1000)) == squares
    assert pool.map(square, iter(range(1000)), chunksize=7) == squares
    assert pool.map_async(square, []).get() == []
    assert pool.starmap(operator.sub, [(5, 1), [9, 2]]) == [4, 7]
    assert list(pool.imap(square, range(1000))) == squares
    assert list(pool.imap(square, range(1000), chunksize=33)) == squares
    assert sorted(pool.imap_unordered(square, range(1000))) == squares


@pytest.mark.parametrize("value", [None, False, 0, -0.0, math.inf, 10**40, "", b"", (), [None]])
def test_any_value_is_a_result(pool, value):
    results = [pool.apply(identity, (value,)), *pool.map(identity, [value] * 3)]
    results += pool.imap(identity, [value] * 3)
    assert list(map(repr, results)) == [repr(value)] * 7


def test_lambdas_closures_and_local_classes_travel(pool):
    class Point:
        def __init__(self, x):
            self.x = x

    offset = 10
    assert pool.map(lambda x: x + offset, [1, 2]) == [11, 12]
    point = pool.apply(Point, (3,))
    assert type(point) is Point
    assert pool.apply(lambda: lambda y: y * point.x)(2) == 6


def test_callbacks_come_before_the_result_is_ready(pool):
    seen = []
    pool.apply_async(square, (3,), callback=seen.append).wait()
    pool.map_async(square, [1, 2], callback=seen.append).wait()
    failed = pool.apply_async(square, ("x",), callback=seen.append, error_callback=seen.append)
    failed.wait()
    assert seen[:2] == [9, [1, 4]]
    assert [type(error) for error in seen[2:]] == [TypeError]
    assert not failed.successful()


def test_a_failing_callback_is_shown_and_harms_nothing(pool, capfd):
    assert pool.apply_async(square, (3,), callback=lambda _: 1 / 0).get() == 9
    assert pool.apply(square, (4,)) == 16
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_callback_may_submit_but_not_wait(pool, capfd, tmp_path):
    later = []
    pool.apply_async(
        square, (2,), callback=lambda x: later.append(pool.apply_async(square, (x,)))
    ).wait()
    assert later[0].get() == 16
    pool.apply_async(square, (2,), callback=lambda _: pool.apply(block)).wait()
    assert "A callback waited for a result of its own pool" in capfd.readouterr().err


def test_tasks_go_on_while_a_callback_runs(tmp_path):
    with roving.Pool(1) as pool:
        first = pool.apply_async(square, (1,), callback=lambda _: wait_for_file(tmp_path / "last"))
        for name in ("second", "last"):
            pool.apply_async((tmp_path / name).touch)
        assert first.get() == 1
        assert (tmp_path / "last").exists()


def test_a_callback_may_terminate_the_pool(pool):
    stuck = pool.apply_async(block)
    pool.apply_async(square, ("x",), error_callback=lambda _: pool.terminate())
    with pytest.raises(roving.RovingError, match="terminated"):
        stuck.get()


def test_waiting_can_time_out_and_be_taken_up_again(pool, tmp_path):
    result = pool.apply_async(wait_for_file, (tmp_path / "go",))
    with pytest.raises(multiprocessing.TimeoutError):
        result.get(0.01)
    with pytest.raises(ValueError, match="not ready"):
        result.successful()
    (tmp_path / "go").touch()
    assert result.get() is None


def append_one(items):
    items.append(1)
    return items


def test_batched_tasks_each_get_their_own_copy_as_it_was_when_submitted(pool):
    items, results = [], []
    for index in range(500):
        items[:] = [index]
        results.append(pool.apply_async(append_one, (items,)))
    assert [result.get() for result in results] == [[index, 1] for index in range(500)]


BUFFER = np.zeros(5000)


def fill_buffer(value):
    BUFFER[:] = value
    return BUFFER


def test_a_reused_buffer_is_returned_as_each_task_left_it(pool):
    results = [pool.apply_async(fill_buffer, (index,)) for index in range(300)]
    assert [result.get()[-1] for result in results] == list(range(300))


def double_in_place(array):
    array *= 2
    return array


def test_large_arrays_arrive_whole_writable_and_unshared(pool):
    arrays = [np.full((700, 300), index, order="CF"[index % 2]) for index in range(100)]
    results = pool.map(double_in_place, arrays, chunksize=1)
    for index, (array, result) in enumerate(zip(arrays, results, strict=True)):
        assert (array == index).all()
        assert (result == 2 * index).all()
        assert result.flags.writeable
        assert result.flags.aligned


@pytest.mark.parametrize("size", [8, 1 << 20])
def test_a_read_only_array_arrives_writable(pool, size):
    assert pool.apply(double_in_place, (np.frombuffer(b"\1" * size, np.uint8),))[-1] == 2


class Registered:
    pass


def test_a_reducer_registered_with_multiprocessing_is_used(pool):
    roving.reducer.register(Registered, lambda _: (str, ("reduced",)))
    assert pool.apply(identity, (Registered(),)) == "reduced"


def test_large_bytes_and_a_large_function_travel(pool):
    data = os.urandom(5 << 20)
    assert pool.apply(identity, (data,)) == data
    assert pool.map(functools.partial(operator.getitem, data), range(2000)) == list(data[:2000])


def test_many_threads_can_use_one_pool(pool):
    results = {}

    def work(base):
        results[base] = [pool.apply(square, (base + x,)) for x in range(300)]

    threads = [threading.Thread(target=work, args=(base,)) for base in range(0, 1500, 300)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [y for base in sorted(results) for y in results[base]] == [x * x for x in range(1500)]


STATE = None


def set_state(value):
    global STATE
    STATE = value


def test_what_an_initializer_sets_is_seen_by_lambdas_too():
    with roving.Pool(2, set_state, ("ready",)) as pool:
        assert pool.map(lambda _: STATE, range(4)) == ["ready"] * 4


def test_maxtasksperchild_replaces_workers():
    with roving.Pool(1, maxtasksperchild=2) as pool:
        pids = [result.get() for result in [pool.apply_async(os.getpid) for _ in range(6)]]
    assert pids[::2] == pids[1::2]
    assert len(set(pids)) == 3


def test_maxtasksperchild_counts_whole_chunks_however_slow():
    with roving.Pool(1, maxtasksperchild=1) as pool:
        pids = pool.map(lambda _: time.sleep(0.05) or os.getpid(), range(8), chunksize=4)
    assert pids == [pids[0]] * 4 + [pids[4]] * 4


def test_close_lets_tasks_finish_and_workers_exit_cleanly():
    pool = roving.Pool(2)
    pool.wait_until_workers_up()  # Closing withdraws a worker that is still pending.
    result = pool.map_async(square, range(100))
    with pytest.raises(ValueError, match="still running"):
        pool.join()
    workers = roving.active_children()
    pool.close()
    with pytest.raises(ValueError, match="not running"):
        pool.apply(square, (1,))
    pool.join()
    assert result.get(0)[-1] == 99 * 99
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_terminate_ends_every_wait(pool):
    waits = [pool.apply_async(block).get for _ in range(5)]
    waits += pool.map_async(square, range(9)).get, pool.imap(square, range(9)).next
    pool.terminate()
    for wait in waits:
        with pytest.raises(roving.RovingError, match="terminated before this task finished"):
            wait()


def test_a_result_keeps_its_pool_alive_and_a_dropped_pool_ends():
    result = roving.Pool(1).apply_async(os.getpid)
    gc.collect()
    pid = result.get()
    wait_until(lambda: is_gone(pid))


@pytest.mark.no_workers
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"processes": 0}, "processes must be at least 1"),
        ({"processes": 2.5}, "processes must be a whole number"),
        ({"maxtasksperchild": 0}, "maxtasksperchild must be at least 1"),
        ({"retries": -1}, "retries must be at least 0"),
        ({"timeout": 0}, "timeout must be a number of seconds above 0"),
        ({"cpu": "two"}, "cpu must be a number"),
        ({"memory": "lots"}, 'a size such as "4G"'),
    ],
)
def test_a_wrong_argument_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        roving.Pool(**arguments)
