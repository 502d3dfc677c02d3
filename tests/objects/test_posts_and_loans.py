"""Queues and `roving.log` wait for no answer on another host, and give the same answers."""

import contextlib
import ctypes
import gc
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from interrupting import is_interrupted
from support import (
    PATIENCE,
    announce_and_block,
    announced_pid,
    die,
    finish,
    start,
    wait_for_file,
    wait_until,
)

import roving
from roving._core import loans, loop
from roving._core.shared import server
from roving._core.shared.queue_state import QueueState

COUNT = 200


def lend_all(request, available, users):
    return max(available, 0)


@pytest.fixture
def generous(monkeypatch):
    """The maker lends all that it can, however quick the borrower is."""
    monkeypatch.setattr(loans, "size_for", lend_all)


def filled(items, count=COUNT):
    for index in range(count):
        items.put(index)
    return items


def get_until_lent(items):
    """Get items until the rest are on loan to this process, where it needs loans at all."""
    loans.size_for = lend_all
    got = [items.get()]
    while not (items._direct or items._lent_items._things):
        got.append(items.get_nowait())
    return got


def put_until_lent(items):
    loans.size_for = lend_all
    count = 0
    while not count or not (items._direct or items._lent_room._things):
        items.put_nowait(count)
        count += 1
    return count


@contextlib.contextmanager
def no_answers():
    """Hold up the thread that answers calls and serves the links."""
    stopped, go_on = threading.Event(), threading.Event()
    loop.call(lambda: (stopped.set(), go_on.wait(PATIENCE)))
    stopped.wait(PATIENCE)
    try:
        yield
    finally:
        go_on.set()


@pytest.fixture
def metrics(tmp_path, monkeypatch):
    monkeypatch.setenv("ROVING_RUN_DIR", str(tmp_path))
    return tmp_path / "metrics.jsonl"


def logged(metrics):
    return [json.loads(line)["n"] for line in metrics.read_text().splitlines()]


@pytest.mark.parametrize("end", [lambda: None, die], ids=["returns", "is killed"])
def test_puts_and_lines_wait_for_no_answer_and_are_there_at_the_end(metrics, tmp_path, end):
    def work(tasks, results, simple):
        for _ in range(3):
            tasks.get()
        roving.log(n=-1)
        (tmp_path / "ready").touch()
        wait_for_file(tmp_path / "go")
        for index in range(COUNT):
            results.put(index)
            roving.log(n=index)
        simple.put(np.asfortranarray(np.eye(100)))
        for _ in range(3):
            tasks.task_done()
        (tmp_path / "done").touch()
        end()

    tasks, results, simple = filled(roving.JoinableQueue(), 3), roving.Queue(), roving.SimpleQueue()
    process = start(work, tasks, results, simple)
    wait_for_file(tmp_path / "ready")
    with no_answers():
        (tmp_path / "go").touch()
        wait_for_file(tmp_path / "done")
    process.join()
    assert (results.qsize(), logged(metrics)) == (COUNT, list(range(-1, COUNT)))
    assert [results.get_nowait() for _ in range(COUNT)] == list(range(COUNT))
    array = simple.get()
    assert np.array_equal(array, np.eye(100))
    assert array.flags.writeable
    tasks.join()


def test_a_quick_reader_and_writer_make_few_calls(monkeypatch):
    def move(source, sink):
        for item in iter(source.get, None):
            sink.put(item)

    def slowly(self, *args):
        calls.append(time.sleep(0.06))  # One queue's call must not keep the other from lending.
        answer(self, *args)

    calls, answer = [], server._CallStream._answer
    source, sink = filled(roving.Queue()), roving.Queue(COUNT)
    source.put(None)
    monkeypatch.setattr(server._CallStream, "_answer", slowly)
    finish(start(move, source, sink))
    assert len(calls) < COUNT
    assert [sink.get_nowait() for _ in range(COUNT)] == list(range(COUNT))


@pytest.mark.pure
def test_a_loan_is_made_only_where_it_beats_a_round_trip_for_each_user():
    def size(pace, round_trip, users):
        return loans.size_for((b"", pace, round_trip), 1000, users)

    assert size(1e-5, 0.02, users=8) == 1000
    assert size(0.001, 0.02, users=4) == 60
    assert size(0.001, 0.02, users=100) == size(0.001, 0.0002, users=1) == 0
    assert size(0.1, 0.02, users=1) == 0


@pytest.mark.parametrize("through", ["its link", "a second link"])
def test_a_put_is_there_for_whoever_learns_of_it(through):
    def tell(items, pipe, event, lock, other):
        def put(then):
            filled(items, 20)
            then()
            pipe.recv()

        with lock:
            put(lambda: pipe.send(None))
            put(event.set)
            put(lambda: other.put(None))
            filled(items, 20)

    def check():
        items, other, event, lock = roving.Queue(), roving.Queue(), roving.Event(), roving.Lock()
        near, far = roving.Pipe()
        yield items, far, event, lock, other
        for wait in (near.recv, event.wait, other.get, lock.acquire):
            wait()
            assert items.qsize() == 20
            assert [items.get_nowait() for _ in range(20)] == list(range(20))
            near.send(None)

    def check_in_worker(pipe):
        for shared in check():
            pipe.send(shared)

    if through == "its link":
        for shared in check():
            teller = start(tell, *shared)
        finish(teller)
    else:
        near, far = roving.Pipe()
        maker = start(check_in_worker, far)
        teller = start(tell, *near.recv())
        finish(maker)
        teller.join()


def test_what_a_task_put_and_logged_is_there_with_its_result(metrics, monkeypatch):
    def task(items, number):
        filled(items, 20)
        for _ in range(20):
            roving.log(n=number)

    def slowly(self, call):
        time.sleep(0.001)
        add(self, call)

    items, add = roving.Queue(), QueueState.do_add
    monkeypatch.setattr(QueueState, "do_add", slowly)
    with roving.Pool(1) as pool:
        for number in range(1, 4):
            pool.apply(task, (items, number))
            assert (items.qsize(), len(logged(metrics))) == (20 * number, 20 * number)


def test_a_process_that_ends_has_put_its_items_in_a_queue_of_another_worker():
    def make(pipe):
        pipe.send(items := roving.Queue())
        pipe.recv()
        assert [items.get_nowait() for _ in range(COUNT)] == list(range(COUNT))

    near, far = roving.Pipe()
    maker = start(make, far)
    finish(start(filled, near.recv()))
    near.send(None)
    finish(maker)


def test_lines_that_cannot_be_written_raise_and_are_not_lost(metrics, tmp_path):
    accepted = []

    def log_another():
        roving.log(n=len(accepted))
        accepted.append(len(accepted))

    def work():
        log_another()
        metrics.rename(tmp_path / "aside")
        metrics.mkdir()
        with pytest.raises(roving.RovingError, match=r"Could not write .*metrics\.jsonl"):
            wait_until(log_another, "an error")
        metrics.rmdir()
        (tmp_path / "aside").rename(metrics)
        roving.log(n=-1)
        assert logged(metrics) == [*accepted, -1]

    finish(start(work))


@pytest.mark.slow
@pytest.mark.parametrize("has_room_at_last", [True, False])
def test_the_last_lines_are_written_at_exit_or_the_program_fails(tmp_path, has_room_at_last):
    program = f"""if True:
        import atexit
        atexit.register(print, "handled")
        import os, roving
        path = roving.run_dir() / "metrics.jsonl"
        with roving.Pool(1) as pool:
            pool.apply(roving.log, kwds=dict(n=0))
            path.unlink()
            path.mkdir()
            pool.apply(roving.log, kwds=dict(n=1))
        if {has_room_at_last}:
            path.rmdir()
    """
    variables = {**os.environ, "ROVING_RUN_DIR": str(tmp_path), "ROVING_SUPERVISED": "1"}
    words = sys.executable, "-c", program
    done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0 if has_room_at_last else 120, "handled\n"), done
    if has_room_at_last:
        assert logged(tmp_path / "metrics.jsonl") == [1]
    else:
        assert "Is a directory. It lacks 1 line that workers logged." in done.stderr


ENDINGS = {
    "returns": lambda: None,
    "is killed": die,
    "holds the GIL": lambda: ctypes.PyDLL(None).sleep(10 * PATIENCE),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_reader_keeps_no_item_that_it_has_not_got(generous, tmp_path, ending):
    def read(items):
        got = [*get_until_lent(items), items.get(), items.get()]
        (tmp_path / "new").write_text(str(len(got)))
        (tmp_path / "new").rename(tmp_path / "got")
        ENDINGS[ending]()

    items = filled(roving.Queue())
    process = start(read, items)
    got = announced_pid(tmp_path / "got")
    items.put(COUNT)
    assert items.get_nowait() == got
    assert items.qsize() == COUNT - got
    assert items._reader.poll()
    assert [items.get_nowait() for _ in range(got, COUNT)] == list(range(got + 1, COUNT + 1))
    assert items.empty()
    process.kill()


def test_the_end_of_a_loan_does_not_kill_a_reader_that_heeds_sigpipe(generous):
    def read(items):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        got = get_until_lent(items)
        wait_until(lambda: not items._lent_items.has_any())
        assert items.get() == len(got)

    finish(start(read, filled(roving.Queue())))


@pytest.mark.one_pass
def test_the_items_of_a_job_that_is_lost_come_back(supervised, generous, tmp_path):
    def read(items, got):
        got.put(len([*get_until_lent(items), items.get()]))
        announce_and_block(tmp_path / "pid")

    items, got = filled(roving.Queue()), roving.Queue()
    start(read, items, got)
    count = got.get()
    psutil.Process(announced_pid(tmp_path / "pid")).parent().kill()
    assert [items.get_nowait() for _ in range(count, COUNT)] == list(range(count, COUNT))


def test_a_long_task_holds_up_neither_other_tasks_nor_a_sentinel(generous):
    def work(tasks, results, others_ended):
        loans.size_for = lend_all
        got = []
        for task in iter(tasks.get, None):
            got.append(task)
            if task == 20:
                assert others_ended.wait(PATIENCE)
            tasks.task_done()
        tasks.task_done()
        results.put(got)

    tasks, results, others_ended = filled(roving.JoinableQueue()), roving.Queue(), roving.Event()
    for _ in range(3):
        tasks.put(None)
    workers = [start(work, tasks, results, others_ended) for _ in range(3)]
    shares = [results.get(timeout=PATIENCE) for _ in range(2)]
    assert tasks.qsize() == 1
    others_ended.set()
    shares.append(results.get(timeout=PATIENCE))
    tasks.join()
    finish(*workers)
    assert shares[2][-1] == 20
    assert all(share == sorted(share) for share in shares)
    assert sorted(itertools.chain(*shares)) == list(range(COUNT))


def test_join_counts_only_the_items_that_a_dead_reader_had_got(generous):
    def read(items):
        for _ in get_until_lent(items):
            items.task_done()
        items.get()
        die()

    items = filled(roving.JoinableQueue())
    start(read, items).join()
    while not items.empty():
        items.get()
        items.task_done()
    with pytest.raises(roving.WorkerLost, match="leaves 1 of"):
        items.join()


def test_lent_room_is_neither_kept_nor_exceeded(generous):
    def write(items, pipe):
        pipe.send(put_until_lent(items))
        pipe.recv()
        with pytest.raises(queue.Full):
            items.put_nowait("too many")
        # Items that are on loan still take up room, and those that have been got do not.
        pipe.send(len([*get_until_lent(items), items.get()]))
        pipe.recv()

    def fill(places):
        for _ in range(places):
            items.put_nowait("here")
        with pytest.raises(queue.Full):
            items.put_nowait("too many")
        assert items.qsize() == 50
        near.send(None)

    items, (near, far) = roving.Queue(50), roving.Pipe()
    process = start(write, items, far)
    count = near.recv()
    assert items.qsize() == count
    fill(50 - count)
    fill(near.recv())
    finish(process)


def test_ctrl_c_during_a_loan_loses_no_item_and_no_room(generous):
    def interrupt(items):
        gc.disable()  # Python itself swallows what is raised in a finalizer.
        for point in itertools.count():
            count = put_until_lent(items)
            was_interrupted = is_interrupted(point, items.put, "last")
            got = [items.get() for _ in range(items.qsize())]
            assert got in ([*range(count)], [*range(count), "last"])
            if not was_interrupted:
                break
        for point in itertools.count():
            got = get_until_lent(filled(items, 20))
            was_interrupted = is_interrupted(point, items.get)
            got += [items.get() for _ in range(items.qsize())]
            assert len(set(got)) == len(got) == 19 + was_interrupted
            if not was_interrupted:
                break

    items = roving.Queue(20)
    finish(start(interrupt, items))
    for index in range(20):
        items.put_nowait(index)


def test_threads_and_forked_children_share_no_lent_item(generous):
    def read(items, results):
        def drain():
            with contextlib.suppress(queue.Empty):
                while True:
                    results.put(items.get_nowait())

        for item in get_until_lent(items):
            results.put(item)
        if not (child := os.fork()):
            drain()
            os._exit(0)
        threads = [threading.Thread(target=drain) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert os.waitpid(child, 0)[1] == 0

    items, results = filled(roving.Queue()), roving.Queue()
    finish(start(read, items, results))
    assert sorted(results.get(timeout=PATIENCE) for _ in range(COUNT)) == list(range(COUNT))
    assert results.empty()
