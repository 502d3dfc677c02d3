import os
import signal
import threading

import pytest
from support import announce_and_block, announced_pid, die, finish, start, wait_until

import roving
from roving.synchronize import LockAbandoned


def count_up(lock, path, times):
    for _ in range(times):
        with lock:
            path.write_text(str(int(path.read_text()) + 1))


@pytest.mark.parametrize("kind", ["Lock", "RLock", "Semaphore", "BoundedSemaphore", "Condition"])
def test_processes_and_tasks_exclude_each_other(kind, pool, tmp_path):
    lock = getattr(roving, kind)()
    (path := tmp_path / "count").write_text("0")
    process = start(count_up, lock, path, 100)
    tasks = pool.starmap_async(count_up, [(lock, path, 10)] * 10)
    count_up(lock, path, 100)
    tasks.get()
    finish(process)
    assert path.read_text() == "300"


def hold_and_block(lock, path):
    with lock:
        announce_and_block(path)


@pytest.mark.parametrize("kind", ["Lock", "RLock", "Semaphore", "BoundedSemaphore"])
def test_a_dead_holder_raises_in_waiters_until_the_lock_is_released(kind, tmp_path):
    lock = getattr(roving, kind)()
    holder = start(hold_and_block, lock, tmp_path / "pid")
    announced_pid(tmp_path / "pid")
    assert not lock.acquire(timeout=0.01)
    threading.Timer(0.05, holder.kill).start()
    for _ in range(2):
        with pytest.raises(LockAbandoned, match=rf"{holder.name} \(pid.* held this {kind}"):
            lock.acquire()
    lock.release()
    assert lock.acquire(False)


def test_a_semaphore_used_as_a_signal_is_not_abandoned():
    ready = roving.Semaphore(1)
    finish(start(ready.acquire))
    assert not ready.acquire(timeout=0.01)


def test_a_waiter_that_dies_is_not_given_the_lock():
    lock = roving.Lock()
    lock.acquire()
    waiter = start(lock.acquire)
    hosted = roving._hosted.server._objects[lock._key]
    wait_until(lambda: hosted.waiting)
    waiter.kill()
    wait_until(lambda: not hosted.waiting)
    lock.release()
    assert lock.acquire(False)


def test_one_task_may_acquire_for_a_later_one_to_release():
    lock = roving.RLock()
    with roving.Pool(1) as pool:
        assert pool.apply(lock.acquire)
        assert not lock.acquire(False)
        pool.apply(lock.release)
    assert lock.acquire(False)


def test_ctrl_c_in_a_wait_leaves_the_lock_usable(scripts):
    source = """
        import roving, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        lock = roving.Lock()
        lock.acquire()
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            lock.acquire()
        except KeyboardInterrupt:
            lock.release()
        print(lock.acquire(timeout=60))
    """
    assert scripts.output(source) == "True"


def test_an_event_can_be_set_by_a_signal_handler_of_the_thread_that_waits(scripts):
    source = """
        import roving, signal
        stop = roving.Event()
        signal.signal(signal.SIGALRM, lambda *_: stop.set())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        print(stop.wait())
    """
    assert scripts.output(source) == "True"


def sleep_on(condition, asleep, woken):
    with condition:
        asleep.release()
        condition.wait()
    woken.release()


def test_a_dead_sleeper_does_not_use_up_a_notification():
    condition, asleep, woken = roving.Condition(), roving.Semaphore(0), roving.Semaphore(0)
    sleepers = []
    for _ in range(2):
        sleepers.append(start(sleep_on, condition, asleep, woken))
        asleep.acquire()
    with condition:
        sleepers[0].kill()
        wait_until(lambda: repr(condition).endswith(", 1)>"))
        condition.notify()
    assert woken.acquire(timeout=60)
    finish(sleepers[1])


def test_an_event_is_seen_set_and_cleared_from_afar():
    go, seen = roving.Event(), roving.Event()
    process = start(lambda: (go.wait(), go.is_set() and go.clear(), go.is_set() or seen.set()))
    assert not seen.wait(0.01)
    go.set()
    assert seen.wait()
    assert not go.is_set()
    finish(process)


def test_a_barrier_runs_its_action_once_a_round_before_anyone_passes():
    rounds = roving.Value("i", 0)

    def count():
        rounds.value += 1

    def meet():
        for expected in (1, 2, 3):
            barrier.wait()
            assert rounds.value == expected

    barrier = roving.Barrier(3, count)
    processes = start(meet), start(meet)
    meet()
    finish(*processes)
    assert not barrier.broken


@pytest.mark.parametrize("failure", [die, lambda: 1 / 0])
def test_a_party_that_fails_before_arriving_breaks_the_barrier(failure):
    barrier = roving.Barrier(2)
    process = start(lambda _: failure(), barrier)
    with pytest.raises(threading.BrokenBarrierError, match=f"{process.name} .* failed"):
        barrier.wait()
    barrier.reset()
    process = start(barrier.wait)
    barrier.wait()
    finish(process)


def test_a_barrier_serves_one_pool_after_another():
    barrier = roving.Barrier(2)
    for _ in range(3):
        with roving.Pool(2, barrier.wait) as pool:
            pool.wait_until_workers_up()
        wait_until(lambda: barrier._call("count_holders") == 1)


def test_a_stopped_holder_is_killed_and_so_named(tmp_path):
    roving.init(lost_after=1)
    lock = roving.Lock()
    start(hold_and_block, lock, tmp_path / "pid")
    os.kill(announced_pid(tmp_path / "pid"), signal.SIGSTOP)
    with pytest.raises(LockAbandoned):
        lock.acquire()
