"""Over a slow link, work waits in each worker, and all that a pool promises still holds."""

import ctypes
import functools
import os
import time

import pytest
from support import PATIENCE, block, die, first_time, identity, wait_for_file, wait_until

import roving
from roving._core import listener, worker_group
from roving.pool import TaskTimeout
from roving.pool._workers import WorkerState

pytestmark = pytest.mark.one_pass


@pytest.fixture(autouse=True)
def sent(supervised, monkeypatch):
    """Delays the link, and lists each batch's number of tasks and whether it went ahead."""
    from benchmarks import delay

    def note(worker, batch):
        send(worker, batch)
        batches.append((sum(len(chunk.items) for chunk in batch.chunks), batch.was_queued))

    batches, send = [], WorkerState.send
    monkeypatch.setattr(WorkerState, "send", note)
    monkeypatch.setattr(worker_group, "_connected", {})
    monkeypatch.setattr(listener, "listen", listener.listen)
    delay.install(20)
    yield batches
    with delay._proxies.pop() as proxy:
        proxy.stdin.close()


def run(action, *args):
    """All of a test's tasks are this function, so that the pool takes them to be quick."""
    return action(*args)


def warm_up(pool):
    """Have the pool learn how far away each worker is, and that `run` is quick."""
    pool.wait_until_workers_up()
    for slot in [*range(pool._processes)] * 3:
        pool.apply_async(run, (time.sleep, 0.015), affinity=slot).get(PATIENCE)


def note(path, text):
    with open(path, "a") as file:
        file.write(text)


@pytest.mark.slow
def test_each_kind_of_call_keeps_work_in_flight(sent):
    def naps(items):
        return [time.sleep(0.002) or item for item in items]

    def nap(item):
        return naps([item])[0]

    def in_turn(**options):
        return [each.get() for each in [pool.apply_async(nap, (n,), **options) for n in items]]

    items = list(range(60))
    with roving.Executor(1) as executor:
        pool = executor._pool
        for call in (
            lambda: pool.map(nap, items),
            lambda: pool.map(nap, items, timeout=PATIENCE),
            lambda: list(pool.imap(nap, items)),
            lambda: pool.map_batches(naps, items, batch_size=5),
            lambda: list(executor.map(nap, items)),
            lambda: in_turn(affinity=0, timeout=PATIENCE),
        ):
            sent.clear()
            assert call() == items
            assert any(was_queued for _, was_queued in sent)
        sent.clear()
        assert pool.map(identity, range(5000), timeout=PATIENCE) == list(range(5000))
        assert len(sent) < 500
        large = [bytes([n]) * (3 << 20) for n in range(8)]  # More than a stream holds, both ways.
        assert pool.map(identity, large) == large


def test_tasks_behind_a_long_one_go_to_another_worker_and_run_once(tmp_path):
    runs = tmp_path / "runs"
    runs.touch()

    def wait_for_the_rest():
        wait_until(lambda: len(runs.read_text()) == 40)

    with roving.Pool(2) as pool:
        warm_up(pool)
        pool.starmap(run, [(wait_for_the_rest,), *[(note, runs, "x")] * 40], chunksize=1)
        pool.close()
        pool.join()
    assert len(runs.read_text()) == 40


@pytest.mark.slow
@pytest.mark.parametrize(
    "hang", [block, lambda: ctypes.PyDLL(None).sleep(600)], ids=["in Python", "in C"]
)
def test_only_the_task_that_overran_fails_and_each_has_its_whole_timeout(hang):
    quick, slow = (identity, None), (time.sleep, 0.25)
    with roving.Pool(1, run, (identity, 1)) as pool:
        warm_up(pool)
        pool.starmap(run, [quick] * 2000)  # Batches are now large.
        tasks = [quick, *[slow] * 8, quick, (hang,), quick]
        results = [pool.apply_async(run, task, timeout=1.9) for task in tasks]
        with pytest.raises(TaskTimeout):
            results.pop(-2).get(PATIENCE)
        assert [result.get(PATIENCE) for result in results] == [None] * 11


def test_a_death_is_charged_to_no_task_that_waited_behind_it(tmp_path):
    seen = tmp_path / "seen"

    def die_once(name):
        return die() if first_time(tmp_path / name) else note(seen, name)

    with roving.Pool(1, retries=1) as pool:
        warm_up(pool)
        results = [pool.apply_async(run, (die_once, name), affinity=0) for name in "abc"]
        assert [result.get(PATIENCE) for result in results] == [None] * 3
    assert seen.read_text() == "abc"


def test_with_no_retries_a_lost_job_costs_only_the_task_that_it_ran(sent):
    with roving.Pool(1, retries=0) as pool:
        warm_up(pool)
        lost = pool.apply_async(run, (lambda: (os.kill(os.getppid(), 9), block()),))
        others = [pool.apply_async(run, (identity, n)) for n in range(5)]
        assert [other.get(PATIENCE) for other in others] == list(range(5))
        assert not lost.successful()
        sent.clear()
        pool.starmap(run, [(time.sleep, 0.015)] * 40)
    assert max(count for count, _ in sent) > 1  # Batches are sized by the link instead.


def test_a_future_that_comes_back_from_behind_a_long_task_can_be_cancelled(tmp_path):
    with roving.Executor(1) as executor:
        warm_up(executor._pool)
        submit = functools.partial(executor.submit, run)
        submit(wait_for_file, tmp_path / "go")
        behind = submit((tmp_path / "ran").touch)
        scheduler = executor._pool._scheduler
        wait_until(lambda: not scheduler.worker_set.roomy and scheduler.waiting)
        wait_until(behind.cancel)  # It may only now be going to the worker.
        (tmp_path / "go").touch()
    assert not (tmp_path / "ran").exists()


def test_futures_that_come_back_after_shutdown_count_as_cancelled(tmp_path):
    with roving.Executor(1) as executor:
        warm_up(executor._pool)
        executor.submit(run, wait_for_file, tmp_path / "go")
        behind = executor.submit(run, identity, 1)
        wait_until(lambda: behind.running() or not executor._pool._scheduler.worker_set.roomy)
        executor.shutdown(wait=False, cancel_futures=True)
        wait_until(lambda: not behind.running())
        (tmp_path / "go").touch()
    assert behind.cancelled()
