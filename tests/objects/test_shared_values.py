import ctypes
import multiprocessing
import os

import numpy as np
import pytest
from support import finish, start

import roving
from roving._core.shared import memory
from roving.shared_memory import SharedMemory


def add(counter, times):
    for _ in range(times):
        with counter.get_lock():
            counter.value += 1


def test_a_counter_loses_no_update(pool):
    counter = roving.Value("q", 0)
    process = start(add, counter, 100)
    pool.starmap(add, [(counter, 10)] * 10)
    finish(process)
    assert counter.value == 200


def test_a_process_killed_while_it_polls_a_value_does_not_abandon_it():
    def poll(flag, polling):
        polling.set()
        while not flag.value:
            pass

    flag = roving.Value("b", 0)
    for _ in range(5):
        polling = roving.Event()
        process = start(poll, flag, polling)
        polling.wait()
        assert flag.value == 0
        process.kill()
        process.join()
        assert flag.value == 0


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_double), ("tags", ctypes.c_int * 2), ("name", ctypes.c_char * 4))

    def move(self, distance):
        self.x += distance


def edit(numbers, text, points, flag):
    assert (len(numbers), numbers[-1], numbers[1:3], numbers[::-2]) == (5, 4, [1, 2], [4, 2, 0])
    assert list(numbers) == [0, 1, 2, 3, 4]
    numbers[0] = -1
    numbers[1:5:2] = [10, 30]
    with pytest.raises(IndexError):
        numbers[5] = 0
    assert (text.value, text[:2], text[0]) == (b"hello", b"he", b"h")
    text.value = b"bye"
    points[1].x = 2
    points[1].move(0.5)
    points[1].tags[1] = 9
    points[0].name = b"abc"
    flag.value = not flag.value


@pytest.mark.parametrize("lock", [True, False])
def test_reads_and_writes_reach_the_same_memory_from_anywhere(lock):
    numbers, text = roving.Array("i", range(5), lock=lock), roving.Array("c", b"hello", lock=lock)
    points, flag = roving.Array(Point, 2, lock=lock), roving.Value(ctypes.c_bool, lock=lock)
    finish(start(edit, numbers, text, points, flag))
    assert numbers[:] == [-1, 10, 2, 30, 4]
    assert (text.value, flag.value) == (b"bye", True)
    assert (points[1].x, points[1].tags[:], points[0].name) == (2.5, [0, 9], b"abc")


@pytest.mark.one_pass
@pytest.mark.parametrize("lock", [True, False])
def test_another_job_on_this_machine_reaches_the_memory_too(supervised, monkeypatch, lock):
    monkeypatch.setattr(memory, "VISIBLE_TO_OTHER_JOBS", True)
    test_reads_and_writes_reach_the_same_memory_from_anywhere(lock)
    array = roving.Array("d", 3, lock=lock)
    finish(start(fill_view, array))
    assert array[:] == [7, 7, 7]


def fill_view(array):
    np.frombuffer(array.get_obj() if hasattr(array, "get_obj") else array)[:] = 7


@pytest.mark.one_pass
@pytest.mark.parametrize("lock", [True, False])
def test_numpy_views_an_array_in_place_on_one_host(direct, pool, lock):
    array = roving.Array("d", 3, lock=lock)
    pool.apply(fill_view, (array,))
    assert array[:] == [7, 7, 7]


@pytest.mark.one_pass
def test_a_raw_view_from_another_host_fails_by_name(supervised, pool):
    with pytest.raises(roving.RovingError, match=r"another host.*shared_memory=False"):
        pool.apply(fill_view, (roving.Array("d", 3),))
    for view in (fill_view, np.asarray):
        with pytest.raises((roving.RovingError, TypeError), match=r"another host.*by index"):
            pool.apply(view, (roving.RawArray("d", 3),))


@pytest.mark.one_pass
def test_an_inherited_view_on_another_host_fails_by_name_and_is_never_a_copy(supervised, capfd):
    process = start(lambda view: view.fill(7), np.frombuffer(roving.RawArray("d", 3)))
    process.join()
    assert process.exitcode == 1
    assert "shared memory on another host" in capfd.readouterr().err


def standard_objects():
    context = multiprocessing.get_context("spawn")
    return context.Queue(), context.Value("i", 1)


@pytest.mark.one_pass
def test_the_standard_librarys_objects_work_on_one_host(direct):
    items, value = standard_objects()
    finish(start(lambda: (items.put("hello"), setattr(value, "value", 2))))
    assert (items.get(), value.value) == ("hello", 2)


@pytest.mark.one_pass
def test_the_standard_librarys_objects_are_refused_on_another(supervised, capfd):
    for shared in standard_objects():
        start(print, shared).join()
        assert "belongs to one host, and cannot be used on another" in capfd.readouterr().err


@pytest.mark.one_pass
def test_named_shared_memory_outlives_the_workers_that_use_it(direct, scripts):
    source = """
        import roving
        from roving.shared_memory import SharedMemory
        def write(block): block.buf[0] += 1
        with roving.Pool(1, maxtasksperchild=1) as pool:
            block = SharedMemory(create=True, size=1)
            pool.map(write, [block] * 3, chunksize=1)
        print(block.buf[0])
        block.unlink()
    """
    assert scripts.output(source) == "3"


@pytest.mark.one_pass
def test_named_shared_memory_is_refused_on_another_host(supervised, pool):
    block = SharedMemory(create=True, size=1)
    try:
        with pytest.raises(roving.RovingError, match=r"SharedMemory belongs to one host.*share"):
            pool.apply(repr, (block,))
    finally:
        block.close()
        block.unlink()


def report(counter, items, connection):
    add(counter, 5)
    for index in range(3000):
        items.put(index)
    connection.send(os.getpid())


@pytest.mark.one_pass
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_standard_librarys_children_can_use_rovings_objects(method):
    """As PyTorch's loaders do with a dataset's counter."""
    counter, items = roving.Value("i", 0), roving.Queue()
    here, there = roving.Pipe()
    add(counter, 1)
    child = multiprocessing.get_context(method).Process(target=report, args=(counter, items, there))
    child.start()
    finish(child)
    assert (counter.value, here.recv()) == (6, child.pid)
    assert [items.get_nowait() for _ in range(3000)] == list(range(3000))


def test_a_scripts_global_objects_are_shared_as_after_fork(scripts):
    source = """
        import roving as mp
        results, counter = mp.Queue(), mp.Value("i")
        def work():
            with counter.get_lock():
                counter.value += 1
            results.put("done")
        if __name__ == "__main__":
            with mp.Manager() as manager:
                leftover = manager.Lock()  # It has ended, and must not be sent along.
            counter.value = 41
            mp.Process(target=work).start()
            print(results.get(), counter.value)
    """
    assert scripts.output(source) == "done 42"
