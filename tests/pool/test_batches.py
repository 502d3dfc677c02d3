"""`map_batches`: how items are cut, and that no slow, lost or new worker changes the result."""

import functools
import gc
import os
import random
import signal
import time
import weakref
from unittest import mock

import numpy as np
import pytest
from support import (
    PATIENCE,
    Unpicklable,
    announce_and_block,
    announced_pid,
    block,
    die,
    first_time,
    is_gone,
    wait_for_file,
    wait_until,
)

import roving
from roving._core import large_values
from roving.pool import TaskTimeout
from roving.pool._speculation import Attempt, LatencyEstimate, StragglerDetector


def squares(items):
    return [item * item for item in items]


def sizes(items):
    return [len(items)] * len(items)


def mishap_once(folder, mishap, items):
    """`squares`, but the first worker to be given item 0 meets `mishap` first."""
    if 0 in items and first_time(folder / "first"):
        (folder / "pid").write_text(str(os.getpid()))
        if (answer := mishap()) is not None:
            return [answer] * len(items)
    return squares(items)


def start_with_mishap(pool, folder, mishap):
    return pool.map_batches_async(functools.partial(mishap_once, folder, mishap), range(40))


def all_pids(pool, count):
    """Returns only once `count` workers are free at the same time."""
    barrier = roving.Barrier(count)
    return set(pool.map(lambda _: (barrier.wait(), os.getpid())[1], range(count), chunksize=1))


SQUARES = squares(range(40))


def test_results_are_flat_and_in_order_and_batches_are_bounded(pool):
    assert pool.map_batches(squares, iter(range(1000))) == squares(range(1000))
    assert pool.map_batches(np.square, range(40)) == SQUARES
    assert pool.map_batches(squares, []) == []
    assert max(pool.map_batches(sizes, range(1000), batch_size=7)) <= 7
    with roving.Pool(1) as alone:
        called = []
        result = alone.map_batches_async(sizes, range(16), callback=called.append)
        assert result.get() == [8] * 8 + [4] * 4 + [2] * 2 + [1] * 2
        assert (called, result.reissued) == ([result.get()], 0)


def test_evenly_gives_each_worker_its_whole_share(tmp_path):
    with roving.Pool(2) as pool:
        # On a busy machine a batch may be overdue, and go out again in other sizes.
        with mock.patch.object(LatencyEstimate, "allowance", return_value=PATIENCE):
            assert pool.map_batches(sizes, range(9), evenly=True) == [5] * 5 + [4] * 4
        stalling = functools.partial(mishap_once, tmp_path, block)
        assert pool.map_batches(stalling, range(40), evenly=True) == SQUARES


def test_a_worker_that_loses_a_rerun_is_not_taken_for_slow():
    stragglers, call = (
        StragglerDetector(print, may_reissue=True),
        mock.MagicMock(_function=squares, reissued=0),
    )
    stragglers.start(call, [0], batch_size=1, evenly=False)
    speculation = stragglers.speculations[call]
    speculation.latency.learn(1, 0.001, call, worker_count=2)
    first, second = (mock.Mock(slowness=1.0, times_overtaken=0, batches=()) for _ in range(2))
    speculation.reissue(original := Attempt(speculation, speculation.cut(2, 1), first))
    speculation.reissue(rerun := Attempt(speculation, speculation.cut(2, 1), second))
    rerun.began -= 1
    stragglers.on_reply(original, worker_count=2)
    stragglers.on_reply(rerun, worker_count=2)
    assert second.slowness == 1


def test_what_goes_wrong_is_raised_and_the_pool_goes_on(pool):
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        pool.map_batches(squares, [1], batch_size=0)
    with pytest.raises(ValueError, match="with a list of 1 and returned a list of 2"):
        pool.map_batches(lambda items: items * 2, [1])
    with pytest.raises(ValueError, match="returned None"):
        pool.map_batches(lambda items: None, range(40))
    with pytest.raises(ZeroDivisionError):
        pool.map_batches(lambda items: [1 / (item - 5) for item in items], range(40))
    unpicklable = Unpicklable()
    with pytest.raises(TypeError, match="refuses to be pickled"):
        pool.map_batches(sizes, [*range(40), unpicklable])
    with pytest.raises(TypeError, match="refuses to be pickled"):
        pool.map_batches(lambda items: unpicklable, range(40))
    with pytest.raises(roving.pool.MaybeEncodingError):
        pool.map_batches(lambda items: [item or Unpicklable() for item in items], range(40))
    assert pool.map_batches(squares, range(40)) == SQUARES


def test_an_error_does_not_wait_for_other_batches(pool):
    errors = []
    result = pool.map_batches_async(
        lambda items: 1 / 0 if items == [0] else block(), range(2), error_callback=errors.append
    )
    with pytest.raises(ZeroDivisionError) as raised:
        result.get(PATIENCE)
    assert errors == [raised.value]


@pytest.mark.parametrize(
    "late", [lambda: "late", lambda: 1 / 0, die], ids=["value", "error", "death"]
)
def test_a_straggler_is_overtaken_and_what_it_does_later_is_dropped(pool, tmp_path, late):
    result = start_with_mishap(pool, tmp_path, lambda: (wait_for_file(tmp_path / "go"), late())[1])
    assert result.get(PATIENCE) == SQUARES
    assert result.reissued > 0
    (tmp_path / "go").touch()
    assert len(all_pids(pool, 2)) == 2
    assert result.get() == SQUARES


def test_the_first_answer_stands_while_the_call_goes_on(tmp_path):
    def answer(items):
        if items == [0]:
            if not first_time(tmp_path / "first"):
                return ["early"]
            wait_for_file(tmp_path / "go")
        elif items == [1] and first_time(tmp_path / "held"):
            wait_for_file(tmp_path / "end")
        elif items == [1]:
            if not first_time(tmp_path / "reissued"):
                (tmp_path / "reissued again").touch()
            wait_for_file(tmp_path / "end")
        return ["late"]

    with roving.Pool(3) as pool:
        result = pool.map_batches_async(answer, range(3))
        wait_for_file(tmp_path / "reissued")
        wait_until(lambda: result._answered[0])
        (tmp_path / "go").touch()
        # Only the straggler can take either of these, and only after its answer.
        task = pool.apply_async(os.getpid)
        wait_until(lambda: task.ready() or (tmp_path / "reissued again").exists())
        assert not result.ready()
        (tmp_path / "end").touch()
        assert result.get(PATIENCE) == ["early", "late", "late"]


@pytest.mark.slow
def test_a_stopped_worker_holds_up_neither_the_call_nor_join(tmp_path):
    roving.init(lost_after=10 * PATIENCE)
    pool = roving.Pool(2)
    result = start_with_mishap(pool, tmp_path, lambda: die(signal.SIGSTOP))
    pool.close()
    assert result.get(PATIENCE) == SQUARES
    assert not is_gone(pid := int((tmp_path / "pid").read_text()))
    wait_until(lambda: not pool._scheduler.thread.is_alive(), "the pool to wind down")
    pool.join()
    assert is_gone(pid)


@pytest.mark.slow
def test_a_worker_that_is_stuck_on_stale_work_is_replaced(tmp_path, caplog):
    roving.init(lost_after=2)
    with roving.Pool(2) as pool:
        all_pids(pool, 2)
        assert start_with_mishap(pool, tmp_path, block).get(PATIENCE) == SQUARES
        stuck = int((tmp_path / "pid").read_text())
        assert stuck not in all_pids(pool, 2)
    assert f"(pid {stuck} on " in caplog.text
    assert "is being replaced" in caplog.text


def test_a_slow_worker_gets_smaller_batches_and_one_notice(pool, tmp_path, caplog):
    def answer(slow, folder, items):
        if os.getpid() == slow:
            (folder / "size").write_text(str(len(items)))
            wait_for_file(folder / "go")
        else:
            wait_for_file(folder / "size")
        return items

    slow, given = min(all_pids(pool, 2)), []
    for turn in range(5):
        (folder := tmp_path / str(turn)).mkdir()
        function = functools.partial(answer, slow, folder)
        assert pool.map_batches(function, range(400), batch_size=40) == [*range(400)]
        given.append(int((folder / "size").read_text()))
        (folder / "go").touch()
        all_pids(pool, 2)
    assert given[0] == 40
    assert max(given[1:]) < 20
    assert caplog.text.count(f"(pid {slow} on ") == caplog.text.count("is slow") == 1


@pytest.mark.slow
def test_an_item_is_with_at_most_three_workers(tmp_path):
    def answer(items):
        if items == [0]:
            (tmp_path / f"run-{os.getpid()}").touch()
            wait_for_file(tmp_path / "go")
        return items

    with roving.Pool(4) as pool:
        result = pool.map_batches_async(answer, range(2), batch_size=1)
        wait_until(lambda: len(list(tmp_path.glob("run-*"))) == 3)
        (speculation,) = pool._scheduler._speculations.values()
        wait_until(lambda: all(attempt.was_overdue for attempt in list(speculation.attempts)))
        pool.apply(os.getpid, timeout=PATIENCE)  # The fourth is still free.
        (tmp_path / "go").touch()
        assert result.get(PATIENCE) == [0, 1]
    assert len(list(tmp_path.glob("run-*"))) == 3


@pytest.mark.slow
def test_workers_join_and_leave_in_mid_call(tmp_path):
    def pids(items):
        (tmp_path / f"worker-{os.getpid()}").touch()
        wait_for_file(tmp_path / "go")
        return [(item, os.getpid()) for item in items]

    with roving.Pool(1) as pool:
        result = pool.map_batches_async(pids, range(60), batch_size=2)
        wait_until(lambda: any(tmp_path.glob("worker-*")))
        pool.resize(3)
        wait_until(lambda: len(list(tmp_path.glob("worker-*"))) == 3)
        pool.resize(1)
        wait_until(lambda: len(pool._scheduler.worker_set.staying) == 1)
        (tmp_path / "go").touch()
        items, workers = zip(*result.get(PATIENCE), strict=True)
    assert items == tuple(range(60))
    assert len(set(workers[6:])) == 1


@pytest.mark.one_pass
def test_a_draining_worker_finishes_its_batch_and_its_successor_does_the_rest(supervised, tmp_path):
    def pids(items):
        (tmp_path / f"job-{os.getppid()}").touch()
        wait_for_file(tmp_path / "go")
        return [os.getpid()] * len(items)

    with roving.Pool(1) as pool:
        result = pool.map_batches_async(pids, range(20), batch_size=2)
        (first,) = wait_until(lambda: list(tmp_path.glob("job-*")))
        os.kill(int(first.name.removeprefix("job-")), signal.SIGUSR1)
        wait_until(lambda: len(list(tmp_path.glob("job-*"))) == 2)
        (tmp_path / "go").touch()
        workers = result.get(PATIENCE)
    assert workers[0] not in workers[2:]


@pytest.mark.slow
def test_a_death_is_charged_only_to_the_item_that_caused_it(tmp_path):
    with roving.Pool(1, retries=1) as pool:
        result = start_with_mishap(pool, tmp_path, die)
        assert (result.get(PATIENCE), result.reissued) == (SQUARES, 20)
        with pytest.raises(roving.WorkerLost, match=r"<lambda>\(\[3\]\) lost its worker 2 times"):
            pool.map_batches(lambda items: die() if 3 in items else items, range(40))


@pytest.mark.one_pass
def test_a_lost_jobs_items_are_run_again_in_batches(supervised, tmp_path):
    def answer(items):
        if first_time(tmp_path / "first"):
            os.kill(os.getppid(), signal.SIGKILL)
            block()
        return sizes(items)

    with roving.Pool(1, retries=1) as pool:
        assert pool.map_batches(answer, range(16))[:8] == [8] * 8


@pytest.mark.slow
def test_a_timeout_is_for_each_item_and_names_the_one_to_blame():
    with roving.Pool(1, squares, ([],)) as pool:
        assert pool.map_batches(
            lambda items: time.sleep(0.4 * (0 in items)) or items, range(40), timeout=0.3
        )
        with pytest.raises(TaskTimeout, match=r"<lambda>\(\[1\]\) ran past its timeout of 0.3 s"):
            pool.map_batches(lambda items: block() if 1 in items else items, range(4), timeout=0.3)


def test_a_batch_is_one_task_to_maxtasksperchild():
    with roving.Pool(1, maxtasksperchild=2) as pool:
        result = pool.map_batches_async(lambda items: [os.getpid()] * len(items), range(8))
        pool.close()
        pool.join()
    pids = result.get(0)
    assert pids == [pids[0]] * 6 + [pids[-1]] * 2
    assert pids[0] != pids[-1]


def test_a_pool_that_ends_ends_the_call(tmp_path):
    with roving.Pool(1) as pool:
        result = pool.map_batches_async(lambda _: announce_and_block(tmp_path / "pid"), range(9))
        announced_pid(tmp_path / "pid")
    with pytest.raises(roving.RovingError, match="terminated"):
        result.get(PATIENCE)
    errors = []
    with roving.Pool(1, lambda: 1 / 0) as pool:
        result = pool.map_batches_async(squares, range(9), error_callback=errors.append)
        with pytest.raises(roving.RovingError, match="cannot start") as raised:
            result.get(PATIENCE)
    assert errors == [raised.value]


@pytest.mark.one_pass
def test_a_share_crosses_to_each_job_once_and_is_freed(supervised, monkeypatch, tmp_path):
    def lengths(big, arrivals, items):
        if items[0] < 4 and first_time(arrivals / str(items[0])):
            wait_until(lambda: len(list(arrivals.iterdir())) == 4)
        return [len(big)] * len(items)

    sent, send = [], large_values.Stored.send
    roving.init(workers_per_job=2)
    with roving.Pool(4) as pool:
        pool.wait_until_workers_up()
        monkeypatch.setattr(
            large_values.Stored, "send", lambda *args: sent.append(0) or send(*args)
        )
        handle = pool.share(bytes(1 << 20))
        function = functools.partial(lengths, handle, tmp_path)
        assert pool.map_batches(function, range(40), batch_size=1) == [1 << 20] * 40
        assert len(sent) == 2
        watched = weakref.ref(handle)
        del handle, function
        wait_until(lambda: gc.collect() >= 0 and watched() is None, "the share to be freed")


@pytest.mark.no_workers
def test_the_latency_estimate_follows_episodes_that_vary_and_grow_longer():
    latency, generator, worker = LatencyEstimate(), random.Random(0), Unpicklable()
    overdue = 0
    for batch in range(2000):
        count, longest = generator.choice([1, 2, 8]), 40 + batch * 960 // 2000
        seconds = sum(generator.randint(20, longest) for _ in range(count)) / 1000
        overdue += seconds > latency.allowance(count)
        latency.learn(count, seconds, worker, worker_count=8)
    assert overdue < 20
    assert latency.allowance(8) < 3 * 8 * 0.51
