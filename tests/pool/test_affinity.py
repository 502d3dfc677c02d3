"""`apply_async(affinity=)`: tasks return to their worker, and find another when it is gone."""

import os

import pytest
from support import PATIENCE, Unpicklable, block, die, first_time, wait_for_file, wait_until

import roving

seen = []


def remember(value):
    seen.append(value)
    return list(seen)


def pid_once_there_is(path):
    wait_for_file(path)
    return os.getpid()


def die_once(path):
    return die() if first_time(path) else os.getpid()


def wait_unless_first(folder):
    if not first_time(folder / "first"):
        wait_for_file(folder / "late")


def pids(pool, slots, gate):
    """No task ends before all have been submitted."""
    results = [pool.apply_async(pid_once_there_is, (gate,), affinity=n) for n in range(slots)]
    gate.touch()
    found = [result.get(PATIENCE) for result in results]
    gate.unlink()
    return found


def test_each_affinity_keeps_a_worker_of_its_own_and_its_order():
    with roving.Pool(3) as pool:
        pool.wait_until_workers_up()
        results = [pool.apply_async(remember, (n,), affinity=n) for n in range(30)]
        pool.close()
        pool.join()
    assert [result.get(0) for result in results[-3:]] == [list(range(n, 30, 3)) for n in range(3)]


def test_a_busy_slot_holds_up_neither_other_slots_nor_other_tasks(pool, tmp_path):
    pool.wait_until_workers_up()
    first, second = (
        pool.apply_async(pid_once_there_is, (tmp_path / "go",), affinity=0) for _ in range(2)
    )
    other = pool.apply_async(os.getpid, affinity=1).get(PATIENCE)
    assert pool.apply(os.getpid) == other
    (tmp_path / "go").touch()
    assert first.get(PATIENCE) == second.get(PATIENCE) != other


def test_slots_spread_out_again_after_a_loss_and_a_resize(tmp_path):
    gate = tmp_path / "go"
    with roving.Pool(2) as pool:
        pool.wait_until_workers_up()
        lost, _ = pids(pool, 2, gate)
        assert pool.apply_async(die_once, (tmp_path / "died",), affinity=0).get(PATIENCE) != lost
        for size in (2, 3, 2):
            pool.resize(size)
            wait_until(lambda size=size: len(set(pids(pool, size, gate))) == size, "a worker each")


def test_a_late_worker_gets_its_slot_at_once_even_from_an_idle_one(tmp_path):
    with roving.Pool(2, wait_unless_first, (tmp_path,)) as pool:

        def one_by_one():
            return [pool.apply_async(os.getpid, affinity=n).get(PATIENCE) for n in range(2)]

        assert len(set(one_by_one())) == 1
        (tmp_path / "late").touch()
        pool.wait_until_workers_up()
        assert len(set(spread := one_by_one())) == 2
        assert pids(pool, 2, tmp_path / "go") == spread


def test_waiting_tasks_end_with_their_pool():
    with roving.Pool(1) as pool:
        with pytest.raises(roving.RovingError, match="affinity must be at least 0"):
            pool.apply_async(os.getpid, affinity=-1)
        with pytest.raises(Exception, match="pickle"):
            pool.apply_async(remember, (Unpicklable(),), affinity=0).get(PATIENCE)
        _, waiting = (pool.apply_async(block, affinity=0) for _ in range(2))
    with pytest.raises(roving.RovingError, match="terminated"):
        waiting.get(PATIENCE)
