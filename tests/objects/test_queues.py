import contextlib
import gc
import itertools
import os
import queue
import signal
import threading
import time

import numpy as np
import pytest
from interrupting import is_interrupted
from support import (
    PATIENCE,
    Unloadable,
    Unpicklable,
    announce_and_block,
    announced_pid,
    die,
    finish,
    start,
    wait_until,
)

import roving
from roving._core.in_flight import PATIENCE_SECONDS
from roving._core.shared import queue as transport

MANY = 5000  # more than a socket's buffer holds


def put_all(items, source, count):
    for index in range(count):
        items.put((source, index))


def move(source, sink):
    for item in iter(source.get, None):
        sink.put(item)


@pytest.mark.parametrize("make", [roving.Queue, roving.SimpleQueue, lambda: roving.Queue(3)])
def test_each_item_reaches_exactly_one_reader(make):
    work, done = make(), roving.Queue()
    writers = [start(put_all, work, source, 400) for source in "ab"]
    readers = [start(move, work, done) for _ in range(2)]
    received = [done.get() for _ in range(800)]
    for _ in readers:
        work.put(None)
    finish(*writers, *readers)
    assert sorted(received) == [(source, index) for source in "ab" for index in range(400)]
    assert work.empty()


def test_a_writer_can_be_joined_before_its_items_are_read():
    items = roving.Queue()
    finish(start(put_all, items, "a", MANY))
    assert items.qsize() == MANY
    assert [items.get_nowait()[1] for _ in range(MANY)] == list(range(MANY))
    with pytest.raises(queue.Empty):
        items.get_nowait()


def test_what_tasks_put_keeps_its_order_and_outlives_their_pool():
    items = roving.Queue()
    with roving.Pool(1) as pool:
        pool.starmap(put_all, [(items, source, MANY // 2) for source in range(3)], chunksize=1)
    expected = [(source, index) for source in range(3) for index in range(MANY // 2)]
    assert [items.get(timeout=60) for _ in expected] == expected


@pytest.mark.slow
def test_large_items_are_copied_by_put():
    def put_arrays(items):
        array = np.zeros(50_000)
        for index in range(1000):
            array[:] = index
            items.put(array)

    items = roving.Queue()
    finish(start(put_arrays, items))
    assert [items.get()[-1] for _ in range(1000)] == list(range(1000))


def try_the_limits(items):
    with pytest.raises(queue.Empty):
        items.get(timeout=0.01)
    items.put(1)
    items.put_nowait(2)
    assert (items.full(), items.empty(), items.qsize()) == (True, False, 2)
    for put in (items.put_nowait, lambda item: items.put(item, timeout=0.01)):
        with pytest.raises(queue.Full):
            put(3)
    assert items.get() == 1
    with pytest.raises(TypeError, match="refuses to be pickled"):
        items.put(Unpicklable())
    items.put(4)
    items.close()
    with pytest.raises(ValueError, match="is closed"):
        items.put(5)


def test_bounds_timeouts_and_closing():
    items = roving.Queue(2)
    finish(start(try_the_limits, items))
    assert [items.get(), items.get()] == [2, 4]


def test_a_reader_that_is_not_asking_is_given_nothing(tmp_path):
    def get_one_then_idle(items):
        items.get()
        announce_and_block(tmp_path / "pid")

    items = roving.Queue()
    put_all(items, "a", 3)
    process = start(get_one_then_idle, items)
    announced_pid(tmp_path / "pid")
    assert [items.get_nowait(), items.get_nowait()] == [("a", 1), ("a", 2)]
    process.kill()


@pytest.mark.slow
def test_killing_readers_and_writers_never_jams_a_bounded_queue():
    items, running = roving.Queue(1), roving.Semaphore(0)

    def write():
        running.release()
        while True:
            items.put(bytes(100_000))

    def read():
        running.release()
        while True:
            assert items.get() == bytes(100_000)

    for _ in range(4):
        processes = start(write), start(read)
        for _ in processes:
            running.acquire()
        for process in processes:
            process.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL
    writer = start(items.put, "last")
    assert set(iter(lambda: items.get(timeout=60), "last")) <= {bytes(100_000)}
    finish(writer)


@pytest.mark.one_pass
def test_a_reader_killed_between_taking_and_counting_frees_its_place(direct):
    items = roving.Queue(1)
    items.put("taken")
    start(lambda: (items._direct.outlet.recv(transport.LARGEST_DATAGRAM), die())).join()
    items.put("next", timeout=60)
    assert items.get() == "next"


def drain(items):
    """Take and finish all items, and check that each count comes back to zero."""
    items.put(None, timeout=PATIENCE)
    taken = list(iter(lambda: items.get(timeout=PATIENCE), None))
    for _ in range(len(taken) + 1):
        items.task_done()
    assert items.qsize() == 0
    with pytest.raises(ValueError, match="too many times"):
        items.task_done()
    return taken


def interrupt_put_everywhere(items, item):
    for point in itertools.count():
        if not is_interrupted(point, items.put, item):
            break
        assert len(drain(items)) <= 1
    assert len(drain(items)) == 1
    assert point > 10


def interrupt_get_everywhere(items, item):
    items.put(item)
    for point in itertools.count():
        if not is_interrupted(point, items.get):
            break
        assert np.array_equal(items.get(timeout=PATIENCE), item)
        items.task_done()
        assert drain(items) == []
        items.put(item)
    items.task_done()
    assert drain(items) == []
    assert point > 4


@pytest.mark.parametrize("interrupt", [interrupt_put_everywhere, interrupt_get_everywhere])
def test_ctrl_c_leaves_the_counts_right_and_loses_no_item(interrupt):
    def try_each(*queues):
        gc.disable()  # Python itself swallows what is raised in a finalizer.
        for items in queues:
            for item in ([1], [np.ones(20_000)]):
                interrupt(items, item)

    finish(start(try_each, roving.JoinableQueue(), roving.JoinableQueue(2)))


@pytest.mark.one_pass
@pytest.mark.parametrize("item", [bytes(30_000), bytes(40_000)], ids=["datagram", "file"])
def test_ctrl_c_in_a_writer_with_a_backlog_neither_loses_nor_repeats_items(direct, item):
    def write(items):
        gc.disable()
        numbers, certain, taken = itertools.count(), [], []
        for point in itertools.count():
            # Make room that the I/O thread cannot fill, so that the interrupted `put` does.
            with (sender := items._direct.sender).lock:
                while len(sender.backlog) != transport._PUTS_BETWEEN_FLUSHES:
                    certain.append(next(numbers))
                    items.put((certain[-1], item))
                taken += (items.get()[0] for _ in range(2) if items._reader.poll())
                if not is_interrupted(point, items.put, (next(numbers), item)):
                    break
            while len(sender.backlog) >= transport._PUTS_BETWEEN_FLUSHES:
                taken.append(items.get()[0])
        for _ in taken:
            items.task_done()
        taken += (number for number, _ in drain(items))
        assert taken == sorted(set(taken))
        assert set(certain) <= set(taken)

    finish(start(write, roving.JoinableQueue()))


def test_real_signals_leave_the_counts_right():
    """They also come during system calls, which `is_interrupted` cannot see."""

    def try_often(items):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for microseconds in range(100, 300, 2):
            finished = 0
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                while True:
                    items.put(1)
                    _ = items.get()
                    finished += 1
            for _ in range(finished):
                items.task_done()
            drain(items)

    finish(start(try_often, roving.JoinableQueue(2)))


def test_an_item_that_cannot_be_unpickled_fails_one_get():
    items = roving.Queue()
    items.put(Unloadable())
    with pytest.raises(ImportError, match="refuses to be unpickled"):
        items.get()
    assert items.qsize() == 0


def consume(work, seen):
    for item in iter(work.get, None):
        seen.put(item)
        work.task_done()


def test_join_returns_when_every_item_is_done():
    work, seen = roving.JoinableQueue(), roving.Queue()
    put_all(work, "a", 50)
    consumers = [start(consume, work, seen) for _ in range(2)]
    work.join()
    assert seen.qsize() == 50
    with pytest.raises(ValueError, match="too many times"):
        work.task_done()
    for _ in consumers:
        work.put(None)
    finish(*consumers)


def test_join_names_a_consumer_that_died_with_an_item():
    work = roving.JoinableQueue()
    work.put(1)
    process = start(lambda: (work.get(), die()))
    with pytest.raises(roving.WorkerLost, match=rf"{process.name} .* without calling `task_done"):
        work.join()


WAITS = {
    "get": ("mp.Queue()", "shared.get()", "write to this queue"),
    "put": ("mp.Queue(1)", "shared.put(1); shared.put(2)", "read this full queue"),
    "join": ("mp.JoinableQueue()", "shared.put(1); shared.join()", "finish this queue's items"),
    "event": ("mp.Event()", "shared.wait()", "set this event"),
    "semaphore": ("mp.Semaphore(0)", "shared.acquire()", "release this semaphore"),
    "condition": ("mp.Condition()", "shared.acquire(); shared.wait()", "notify"),
}


@pytest.mark.parametrize("kind", WAITS)
def test_waiting_for_processes_that_have_ended_names_the_one_that_failed(scripts, kind):
    make, wait, what = WAITS[kind]
    source = f"""
        import roving as mp
        shared = {make}
        mp.Process(target=lambda _: 1 / 0, args=(shared,), name="Faulty").start()
        mp.Process(target=id, args=(shared,)).start()
        try:
            {wait}
        except mp.WorkerLost as error:
            print(error, error.__cause__, repr(error.__context__))
    """
    said = scripts.run(source).stdout
    assert said.startswith(f"No one is left to {what}: Faulty (pid")
    assert said.count("ZeroDivisionError") == 1
    assert "BlockingIOError" not in said


def test_a_wait_goes_on_while_any_writer_is_left():
    items = roving.Queue()
    start(lambda _: die(), items).join()
    slow = start(lambda: (time.sleep(3 * PATIENCE_SECONDS), items.put("late")))
    assert items.get() == "late"
    finish(slow)


def test_objects_travel_through_each_other():
    def unwrap(outer):
        inner, lock, pipe = outer.get()
        with lock:
            inner.get().value = pipe.recv()

    outer, inner, value = roving.Queue(), roving.SimpleQueue(), roving.Value("i")
    here, there = roving.Pipe()
    inner.put(value)
    outer.put((inner, roving.Lock(), there))  # Nothing here holds the lock but its pickle.
    del inner
    here.send(7)
    finish(start(unwrap, outer))
    assert value.value == 7


def test_an_object_that_outlives_its_maker_says_so():
    def make(answers, done):
        answers.put(roving.Lock())
        done.wait()

    answers, done = roving.Queue(), roving.Event()
    maker = start(make, answers, done)
    lock = answers.get()
    assert lock.acquire()
    done.set()
    finish(maker)
    with pytest.raises(roving.RovingError, match=rf"Lock lives in {maker.name} .* has ended"):
        lock.release()


def test_threads_share_a_queue_in_one_process():
    items = roving.Queue(5)
    threads = [threading.Thread(target=put_all, args=(items, s, 500)) for s in range(4)]
    for thread in threads:
        thread.start()
    assert len({items.get() for _ in range(2000)}) == 2000
    for thread in threads:
        thread.join()
    assert items.qsize() == 0


@pytest.mark.no_workers
def test_dropped_objects_give_their_descriptors_back():
    def use():
        roving.Queue().put(roving.Value("i").value)
        roving.Event().set()
        items = roving.Queue()
        put_all(items, "a", 1000)
        assert [items.get()[1] for _ in range(1000)] == list(range(1000))

    use()
    before = len(os.listdir("/dev/fd"))
    for _ in range(20):
        use()
    wait_until(lambda: len(os.listdir("/dev/fd")) <= before, "descriptors to be closed")
