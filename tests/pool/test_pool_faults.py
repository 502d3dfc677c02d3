"""Whatever goes wrong, each task ends in its result or in an error that names the cause."""

import ctypes
import os
import signal
import socket
import sys
import threading

import pytest
from support import (
    Unloadable,
    Unpicklable,
    announce_and_block,
    announced_pid,
    block,
    die,
    first_time,
    identity,
    is_gone,
    square,
    wait_for_file,
    wait_until,
)

import roving
from roving.pool import MaybeEncodingError


def raise_it(make):
    raise make()


def test_an_exception_keeps_its_type_and_remote_traceback(pool):
    with pytest.raises(FileNotFoundError) as caught:
        pool.apply(os.stat, ("/no/such/file",))
    assert caught.value.filename == "/no/such/file"
    with pytest.raises(KeyError) as caught:
        pool.map(raise_it, [KeyError])
    assert "in raise_it\n    raise make()" in str(caught.value.__cause__)
    assert "PoolWorker" in str(caught.value.__cause__)


class Awkward(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.lock = code, threading.Lock()


class Prefixed(Exception):
    def __init__(self, code):
        super().__init__(f"error {code}")


def test_an_exception_that_pickle_cannot_rebuild_still_arrives_as_itself(pool):
    with pytest.raises(Awkward, match=r"^404: gone$") as caught:
        pool.apply(raise_it, (lambda: Awkward(404, "gone"),))
    assert caught.value.code == 404
    with pytest.raises(Prefixed, match=r"^error 7$"):
        pool.apply(raise_it, (lambda: Prefixed(7),))


def test_an_exception_whose_class_cannot_travel_is_described(pool):
    def make():
        return type("Local", (Exception,), {"__module__": Unpicklable()})("the reason")

    with pytest.raises(roving.RovingError, match=r"Local: the reason.*cannot be pickled"):
        pool.apply(raise_it, (make,))


def test_a_map_raises_only_once_all_of_its_chunks_have_ended(pool, tmp_path):
    result = pool.starmap_async(identity, [(), (1,)], chunksize=1)
    with pytest.raises(TypeError, match="missing 1 required"):
        result.get()
    result = pool.map_async(wait_for_file, [None, tmp_path / "go"], chunksize=1)
    pool.apply(square, (1,))
    assert not result.ready()
    (tmp_path / "go").touch()
    with pytest.raises(TypeError):
        result.get()


@pytest.mark.parametrize(
    ("function", "argument", "error", "note"),
    [
        (identity, Unpicklable(), TypeError, r"Task identity\(.*could not be pickled"),
        (identity, Unloadable(), ImportError, "could not unpickle the task"),
        (Unpicklable.__call__, None, MaybeEncodingError, "refuses to be pickled"),
        (Unloadable.__call__, None, ImportError, "result of .* could not be unpickled"),
    ],
)
def test_a_failure_to_pickle_or_unpickle_fails_that_task_alone(
    pool, function, argument, error, note
):
    args = () if argument is None else (argument,)
    function = identity if args else function.__self__
    before = [pool.apply_async(square, (x,)) for x in range(300)]
    failing = pool.apply_async(function, args)
    after = [pool.apply_async(square, (x,)) for x in range(300)]
    with pytest.raises(error, match=note):
        failing.get()
    with pytest.raises(error, match=note):
        pool.apply(function, args)
    with pytest.raises(error):
        pool.starmap(function, [args] * 20)
    assert [result.get() for result in before + after] == [x * x for x in range(300)] * 2


def test_a_function_that_cannot_be_pickled_fails_each_kind_of_call(pool):
    lock = threading.Lock()
    for call in (pool.apply, pool.map, lambda *args: list(pool.imap(*args))):
        with pytest.raises(TypeError, match="cannot pickle"):
            call(lambda x: lock, (1,))


def die_once(folder, x):
    if x % 400 == 7 and first_time(folder / str(x)):
        die()
    return x


def test_lost_tasks_are_run_again_and_delivered_once(pool, tmp_path):
    delivered = []
    results = [
        pool.apply_async(die_once, (tmp_path, x), callback=delivered.append) for x in range(2000)
    ]
    assert [result.get() for result in results] == list(range(2000))
    assert sorted(delivered) == list(range(2000))
    pool.wait_until_workers_up()
    assert len(roving.active_children()) == 2


def test_tasks_that_run_again_are_told_of_once(scripts):
    source = """
        import os, roving
        def work(name):
            if not os.path.exists(name):
                os.mkdir(name)
                os._exit(3)
        with roving.Pool(1) as pool:
            pool.map(work, "ab")
    """
    (said,) = scripts.run(source).stderr.splitlines()
    assert said == "A pool's worker exited with status 3. Its unfinished tasks are run again."


def die_at(x, poison, log):
    if x == poison:
        with open(log, "a") as file:
            file.write("x")
        die()
    return x


def test_a_task_that_keeps_killing_is_named_and_its_batch_mates_succeed(tmp_path):
    with roving.Pool(2, retries=1) as pool:
        results = pool.imap(lambda x: die_at(x, 150, tmp_path / "log"), range(300), chunksize=100)
        assert [next(results) for _ in range(150)] == list(range(150))
        with pytest.raises(roving.WorkerLost, match=r"<lambda>\(150\) lost its worker 2 times"):
            next(results)
        assert list(results) == list(range(151, 300))
    # Twice alone; and once before that, uncharged, unless its batch-mates had been handed back.
    assert (tmp_path / "log").read_text() in ("xxx", "xx")


def segfault():
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (lambda: os._exit(9), "exited with status 9"),
        (lambda: sys.exit(4), "exited with status 4"),
        (segfault, "SIGSEGV .a segmentation fault"),
        (die, "SIGKILL .as when memory runs out"),
        (lambda: (os.closerange(3, 200), block()), "was killed by SIGKILL"),
    ],
)
def test_each_kind_of_death_is_named(task, cause):
    with roving.Pool(1, retries=0) as pool:
        with pytest.raises(roving.WorkerLost, match=rf"\(pid \d+ on .+\) .*{cause}"):
            pool.apply(task)
        assert pool.apply(square, (3,)) == 9


def test_a_worker_killed_while_idle_costs_no_task_a_retry():
    with roving.Pool(1, retries=0) as pool:
        pid = pool.apply(os.getpid)
        (worker,) = roving.active_children()
        os.kill(pid, signal.SIGKILL)
        worker.join()
        assert pool.apply(os.getpid) != pid


def die_halfway_through_sending(path):
    from roving._core.wire import frames
    from roving.pool import _worker_main

    def write_half(sock, parts, same_host):
        sock.sendall(frames.HEADER.pack(10**6, 1, False, b"") + bytes(1000))
        die()

    if first_time(path):
        _worker_main.send = write_half
    return "whole"


def test_a_worker_killed_halfway_through_sending_is_replaced(pool, tmp_path):
    assert pool.apply(die_halfway_through_sending, (tmp_path / "once",)) == "whole"


def block_once(folder):
    if first_time(folder / "once"):
        announce_and_block(folder / "pid")
    return "second try"


def test_a_stopped_worker_is_replaced(tmp_path):
    roving.init(lost_after=1)
    with roving.Pool(1) as pool:
        result = pool.apply_async(block_once, (tmp_path,))
        os.kill(pid := announced_pid(tmp_path / "pid"), signal.SIGSTOP)
        assert result.get() == "second try"
        assert is_gone(pid)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return os.getpid()


@pytest.mark.slow
def test_a_long_call_that_holds_the_gil_is_not_death():
    roving.init(lost_after=1)
    with roving.Pool(1, retries=0) as pool:
        pid = pool.apply(os.getpid)
        assert pool.apply(hold_the_gil, (3,)) == pid


@pytest.mark.one_pass
def test_a_socket_given_to_a_task_survives_a_retry(direct, pool, tmp_path):
    here, there = socket.socketpair()
    with here, there:
        pool.apply(lambda: die() if first_time(tmp_path / "once") else there.send(b"again"))
        assert here.recv(5) == b"again"


def test_a_stopped_worker_with_a_large_task_stalls_no_other(pool):
    os.kill(stopped := pool.apply(os.getpid), signal.SIGSTOP)
    stuck = pool.apply_async(len, (["x" * 1000 + str(i) for i in range(10_000)],))
    assert pool.map(square, range(1000))[-1] == 999**2
    assert not stuck.ready()
    os.kill(stopped, signal.SIGCONT)
    assert stuck.get() == 10_000


@pytest.mark.parametrize(
    ("initializer", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda: sys.exit(3), "exited with status 3"),
        (segfault, "SIGSEGV"),
        (die, "SIGKILL"),
    ],
)
def test_workers_that_cannot_start_fail_every_task(initializer, cause):
    with roving.Pool(2, initializer) as pool:
        for call in (pool.apply, pool.map, lambda *args: list(pool.imap(*args))):
            with pytest.raises(roving.RovingError, match=f"(?s)workers cannot start.*{cause}"):
                call(square, (1,))
        with pytest.raises(roving.RovingError, match="cannot start"):
            pool.wait_until_workers_up()


def test_a_worker_killed_while_it_starts_is_only_replaced(tmp_path):
    with roving.Pool(1, lambda: first_time(tmp_path / "once") and die()) as pool:
        assert pool.apply(square, (5,)) == 25


def test_an_initializer_that_cannot_be_pickled_raises_at_once():
    with pytest.raises(TypeError, match="refuses to be pickled"):
        roving.Pool(1, identity, (Unpicklable(),)).wait_until_workers_up()


def ignore_sigterm_and_block(path):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    announce_and_block(path)


def test_terminate_ends_a_worker_that_ignores_it(pool, tmp_path):
    pool.apply_async(ignore_sigterm_and_block, (tmp_path / "pid",))
    pid = announced_pid(tmp_path / "pid")
    pool.terminate()
    assert is_gone(pid)


def test_a_worker_lost_after_close_is_still_replaced(tmp_path):
    pool = roving.Pool(1)
    result = pool.apply_async(block_once, (tmp_path,))
    pool.close()
    os.kill(announced_pid(tmp_path / "pid"), signal.SIGKILL)
    pool.join()
    assert result.get(0) == "second try"


def test_descriptors_and_threads_are_given_back():
    import psutil

    def use_a_pool():
        with roving.Pool(2, retries=0) as pool:
            assert list(pool.imap(square, range(3))) == [0, 1, 4]
            pool.apply_async(die).wait()

    def usage():
        return psutil.Process().num_fds(), threading.active_count()

    use_a_pool()
    fds, threads = usage()
    for _ in range(3):
        use_a_pool()
    wait_until(lambda: usage()[0] <= fds and usage()[1] <= threads, "resources to be freed")


def test_a_worker_that_is_ready_after_its_pool_has_ended_leaves_no_socket():
    from roving.pool._scheduler import Wakeup

    wakeup, (before, after) = Wakeup(), socket.socketpair()
    wakeup.call_soon(print, before)
    wakeup.close()
    wakeup.call_soon(print, after)
    assert (before.fileno(), after.fileno()) == (-1, -1)


@pytest.mark.parametrize("method", ["apply", "map", "starmap", "map_batches"])
def test_ctrl_c_drops_the_unstarted_tasks_of_a_call_that_waits(method, monkeypatch, tmp_path):
    def interrupt(result, timeout=None):
        raise KeyboardInterrupt

    def run(*args):
        (tmp_path / "ran").touch()

    with roving.Pool(1) as pool:
        busy = pool.apply_async(wait_for_file, (tmp_path / "go",))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(roving.pool.AsyncResult, "wait", interrupt)
            getattr(pool, method)(run, [(1,)] * 9)
        later = pool.map_async(square, range(3))
        (tmp_path / "go").touch()
        pool.close()
        pool.join()
    assert (busy.successful(), later.get(0)) == (True, [0, 1, 4])
    assert not (tmp_path / "ran").exists()
