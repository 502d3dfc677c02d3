import multiprocessing
import os
import signal
import sys
import threading

import pytest
from support import announce_and_block, announced_pid, block, die, finish, start, wait_until

import roving
from roving._core.shared import locks, memory, server
from roving.synchronize import LockAbandoned

KINDS = ["Lock", "RLock", "Semaphore", "BoundedSemaphore"]
needs_shared_semaphores = pytest.mark.skipif(
    not locks.semaphore_format(), reason="every holder calls the maker on this system"
)


def count_up(lock, path, times):
    for _ in range(times):
        with lock:
            path.write_text(str(int(path.read_text()) + 1))


@pytest.mark.parametrize("kind", [*KINDS, "Condition"])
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


@pytest.mark.parametrize("kind", KINDS)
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


def waiters(lock):
    state = server._objects[lock._key]
    blocked = sum(account.own[locks.WAITING] for account in list(state._accounts.values()))
    return blocked + len(state.waiting)


def wait_for_parting(lock):
    wait_until(lambda: lock._call("count_holders") == 1)


def test_a_waiter_that_dies_is_not_given_the_lock():
    lock = roving.Lock()
    lock.acquire()
    waiter = start(lock.acquire)
    wait_until(lambda: waiters(lock))
    waiter.kill()
    wait_for_parting(lock)
    assert not lock.acquire(False)
    lock.release()
    assert lock.acquire(False)


def produce(slots, status=0):
    slots.acquire()
    sys.exit(status)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_producer_that_ends_well_leaves_its_permits_to_the_consumer():
    slots = roving.BoundedSemaphore(1)

    def in_a_pool():
        with roving.Pool(1, lambda kept: globals().update(slots=kept), (slots,)) as pool:
            pool.apply(slots.acquire)

    def in_a_fork():
        child = multiprocessing.get_context("fork").Process(target=produce, args=(slots,))
        child.start()
        finish(child)

    for producer in (lambda: finish(start(produce, slots)), in_a_pool, in_a_fork):
        producer()
        wait_for_parting(slots)
        assert not slots.acquire(timeout=0.01)
        slots.release()
    start(produce, slots, 1).join()
    with pytest.raises(LockAbandoned):
        slots.acquire()


@pytest.mark.parametrize("kind", ["Semaphore", "BoundedSemaphore"])
def test_a_semaphore_is_abandoned_only_when_the_dead_have_every_permit(kind):
    slots = getattr(roving, kind)(2)

    def die_with_one():
        start(lambda: (slots.__enter__(), die())).join()
        wait_for_parting(slots)

    die_with_one()
    with slots:
        assert not slots.acquire(timeout=0.01)
    die_with_one()
    with pytest.raises(LockAbandoned):
        slots.acquire()
    slots.release()
    with slots:
        assert not slots.acquire(False)


def die_before_recording(lock):
    """As if SIGKILL came between two bytecodes of `acquire`."""
    lock._own[locks.BUSY] = 1
    assert next(lock._attempts)
    die()


@needs_shared_semaphores
@pytest.mark.one_pass
@pytest.mark.parametrize("kind", ["Lock", "Semaphore"])
def test_a_permit_that_a_process_died_while_taking_is_put_back_once(direct, kind):
    lock = getattr(roving, kind)()
    with lock:
        victim = start(die_before_recording, lock)  # It fails its assertion, so it takes none.
        victim.join()
        wait_for_parting(lock)
        assert (victim.exitcode, lock.acquire(False)) == (1, False)
    victim = start(die_before_recording, lock)
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert lock.acquire(timeout=60)
    assert not lock.acquire(False)


@needs_shared_semaphores
def test_locks_and_values_work_on_the_makers_machine_while_the_maker_is_stopped(scripts):
    source = f"""
        import os, signal, threading, roving

        def count(lock, total):
            for _ in range(200):
                with lock:
                    before = total[0]
                    os.sched_yield()
                    total[0] = before + 1

        def count_alone(maker, *groups):
            threads = [threading.Thread(target=count, args=group) for group in groups * 2]
            os.kill(maker, signal.SIGSTOP)
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(5)
            os.kill(maker, signal.SIGCONT)
            assert not any(thread.is_alive() for thread in threads)

        groups = [(getattr(roving, kind)(), roving.Array("i", 1)) for kind in {KINDS}]
        worker = roving.Process(target=count_alone, args=(os.getpid(), *groups))
        worker.start()
        worker.join()
        print(worker.exitcode, *(total[0] for _, total in groups))
    """
    assert scripts.output(source) == "0 400 400 400 400"


@pytest.mark.one_pass
@pytest.mark.parametrize("kind", ["Lock", "Semaphore"])
def test_a_holder_on_another_host_gets_its_turn_among_busy_ones_here(supervised, kind, tmp_path):
    lock, stop, turns = getattr(roving, kind)(), threading.Event(), []
    (path := tmp_path / "count").write_text("0")

    def count_until_stopped():
        while not stop.is_set():
            count_up(lock, path, 1)
            turns.append(1)

    threads = [threading.Thread(target=count_until_stopped) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        finish(start(count_up, lock, path, 50))
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert int(path.read_text()) == len(turns) + 50


@pytest.mark.one_pass
@pytest.mark.parametrize("kind", ["RLock", "BoundedSemaphore"])
def test_locks_work_where_no_semaphore_can_be_shared(direct, monkeypatch, kind, tmp_path):
    """As on macOS."""
    monkeypatch.setattr(locks, "semaphore_format", lambda: "")
    test_a_dead_holder_raises_in_waiters_until_the_lock_is_released(kind, tmp_path)


@needs_shared_semaphores
@pytest.mark.no_workers
def test_another_machines_file_is_not_taken_for_the_makers():
    other = memory.SharedFile(8)
    path = f"/proc/{os.getpid()}/fd/{other._fd}"
    assert memory.map_offered((f"roving-{'0' * 32}", path), []) is None
    assert memory._map_path(other._name, path)[:] == bytes(8)
    assert memory.map_offered((f"roving-{'0' * 32}", "/proc/0/fd/0"), []) is None


@needs_shared_semaphores
@pytest.mark.no_workers
def test_locks_cost_no_descriptors_and_their_memory_is_used_again():
    def slots_of(count):
        locks = [roving.Lock() for _ in range(count)]
        assert all(lock.acquire(False) for lock in locks)
        assert len(os.listdir("/proc/self/fd")) < descriptors + 10
        for lock in locks:
            lock.release()
        made = [server._objects[lock._key] for lock in locks]
        accounts = [account for state in made for account in state._accounts.values()]
        return {state._offset for state in made} | {account.offset for account in accounts}

    roving.Lock()
    descriptors, objects = len(os.listdir("/proc/self/fd")), set(server._objects)
    first = slots_of(400)
    wait_until(lambda: set(server._objects) <= objects)
    assert len(first) == 800
    assert first & slots_of(400)


def test_a_wait_for_a_lock_ends_when_its_maker_does():
    def make_and_hold(connection):
        with (lock := roving.Lock()):
            connection.send(lock)
            block()

    here, there = roving.Pipe()
    maker = start(make_and_hold, there)
    lock = here.recv()
    threading.Timer(0.05, maker.kill).start()
    with pytest.raises(roving.RovingError, match=f"lives in {maker.name}"):
        lock.acquire()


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


@needs_shared_semaphores
@pytest.mark.no_workers
def test_ctrl_c_at_any_moment_leaves_a_value_unlocked_and_a_lock_known(scripts):
    source = """
        import roving, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        value, lock = roving.Value("i"), roving.RLock()
        for index in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, (20 + index % 50) / 1e6)
                while True:
                    value.value += 1
                    lock.acquire()
                    lock.release()
            except KeyboardInterrupt:
                assert not value.get_lock().locked()
                if lock.locked():
                    lock.release()
                assert not lock.locked()
        print(value.value > 0)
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
    waiters = []
    for _ in range(2):
        waiters.append(start(sleep_on, condition, asleep, woken))
        asleep.acquire()
    with condition:
        waiters[0].kill()
        wait_until(lambda: repr(condition).endswith(", 1)>"))
        condition.notify()
    assert woken.acquire(timeout=60)
    finish(waiters[1])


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
