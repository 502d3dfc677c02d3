"""Pools that grow with their backlog, give machines back, pause, or get only part of their size."""

import os
import re
import weakref

import psutil
import pytest
from support import PATIENCE, identity, is_gone, square, wait_for_file, wait_until

import roving
from roving._core import control, worker_group
from roving._messages import event_listeners
from roving.backends import JobStatus
from roving.backends._local import LocalWorkers
from roving.pool._scaling import Load, first_workers, more_workers

state = {}


def pids_at_once(pool, count):
    """Returns only once `count` workers have run a task at the same time."""
    barrier = roving.Barrier(count)
    results = pool.map_async(lambda _: (barrier.wait(), os.getpid())[1], range(count))
    return set(results.get(PATIENCE))


def has_no_workers():
    return not roving.active_children()


@pytest.fixture
def events():
    texts = []
    event_listeners.append(listener := lambda level, text: texts.append(text))
    yield texts
    event_listeners.remove(listener)


@pytest.mark.slow
def test_it_grows_to_its_size_shrinks_to_nothing_and_works_again(events):
    with roving.Pool(3, state.update, ({"key": 1},), min_workers=0, idle_timeout="0.2s") as pool:
        pool.wait_until_workers_up()
        assert has_no_workers()
        table = pool.share({"key": 2})
        assert len(pids_at_once(pool, 3)) == 3
        wait_until(has_no_workers)
        assert pool.apply(lambda table: state["key"] + table["key"], (table,)) == 3
        wait_until(has_no_workers)
        results = pool.map_batches_async(list, range(50))
        pool.close()
        pool.join()
        assert results.get(0) == list(range(50))
    changes = re.findall(r"The pool (grew|shrank) from (\d) to (\d) worker", " ".join(events))
    assert [before for _, before, _ in changes] == ["0", *(after for *_, after in changes[:-1])]
    assert {("grew", "3"), ("shrank", "0")} <= {(verb, after) for verb, _, after in changes}


@pytest.mark.slow
@pytest.mark.one_pass
def test_it_gives_back_whole_jobs_and_keeps_its_least(supervised, tmp_path):
    roving.init(workers_per_job=2)
    with roving.Pool(4, min_workers=1, idle_timeout=0.2) as pool:
        barrier = roving.Barrier(5)
        task = lambda: (barrier.wait(), wait_for_file(tmp_path / "go"), os.getppid())[2]  # noqa: E731
        results = [pool.apply_async(task) for _ in range(4)]
        barrier.wait(PATIENCE)
        (tmp_path / "go").touch()
        jobs = {result.get() for result in results}
        wait_until(lambda: sum(map(is_gone, jobs)) == 1 and len(roving.active_children()) == 2)
        (kept,) = {psutil.Process(worker.pid).ppid() for worker in roving.active_children()}
        assert pool.apply(os.getppid) == kept


def test_each_affinity_in_use_has_a_worker_and_the_others_have_none():
    with roving.Pool(8, idle_timeout="1h") as pool:

        def pids():
            return [pool.apply_async(os.getpid, affinity=n).get(PATIENCE) for n in (0, 5)]

        wait_until(lambda: len(set(pids())) == 2)
        assert pids() == pids()
        assert len(roving.active_children()) == 2


@pytest.mark.pure
@pytest.mark.parametrize(
    ("before", "waiting", "done", "more"),
    [
        pytest.param(1000, 700, 300, 0, id="it will be gone before a worker starts"),
        pytest.param(1000, 900, 100, 8, id="each newcomer has enough to do"),
        pytest.param(1000, 998, 2, 500, id="long tasks"),
        pytest.param(1, 1, 0, 1, id="nothing moves"),
        pytest.param(40, 40, 20, 4, id="it is refilled as fast as it drains"),
    ],
)
def test_growth_follows_what_will_be_left_of_the_backlog(before, waiting, done, more):
    now = Load(1, waiting, min(waiting, 500), done, workers=2)
    assert more_workers(Load(0, before, before, 0, 2), now, seconds_to_start=5) == more


@pytest.mark.pure
def test_a_pool_with_no_worker_asks_for_one_unless_it_knows_better():
    load = Load(0, waiting=100, parts=100, done=0, workers=0)
    assert first_workers(load, seconds_a_task=0.001, seconds_to_start=30, waited=35) == 1
    assert first_workers(load, seconds_a_task=60, seconds_to_start=30, waited=0) == 100
    assert first_workers(load, seconds_a_task=0, seconds_to_start=0, waited=35) == 8


def test_a_paused_pool_keeps_its_tasks_until_it_is_resized_or_closed(tmp_path, events):
    go = tmp_path / "go"
    with roving.Pool(1) as pool:
        running = pool.apply_async(lambda: ((tmp_path / "began").touch(), wait_for_file(go)))
        wait_for_file(tmp_path / "began")
        pool.resize(0)
        go.touch()
        running.get(PATIENCE)
        wait_until(has_no_workers)
        waiting = pool.map_async(square, range(3))
        pool.resize(1)
        assert waiting.get(PATIENCE) == [0, 1, 4]
        assert [text for text in events if "scaled" in text] == [
            "The pool was scaled from 1 worker to 0 workers (paused).",
            "The pool was scaled from 0 workers (paused) to 1 worker.",
        ]
        pool.resize(0)
        wait_until(has_no_workers)
        waiting = pool.apply_async(square, (3,), affinity=4)
        pool.close()
        pool.join()
        assert waiting.get(0) == 9


@pytest.fixture
def no_other_pool(monkeypatch):
    monkeypatch.setattr(control, "pools", weakref.WeakSet())


def test_a_pause_from_outside_outlasts_close_and_can_still_be_ended(no_other_pool):
    with roving.Pool(1, min_workers=0) as pool:
        assert control._answer(["scale", 0])["paused"]
        result = pool.apply_async(square, (3,))
        pool.close()
        wait_until(lambda: pool._scheduler._autoscaler._has_told_of_pause)
        assert has_no_workers()
        answer = control._answer(["scale", 2, None])
        assert answer == {"min_workers": 0, "max_workers": 2, "paused": False}
        pool.join()
        assert result.get(0) == 9


def test_a_restarted_driver_keeps_its_scale(no_other_pool, monkeypatch, tmp_path):
    def restart(number):
        monkeypatch.setenv("ROVING_START", str(number))
        monkeypatch.setattr(control, "_has_resumed", False)

    monkeypatch.setenv("ROVING_RUN_DIR", str(tmp_path))
    monkeypatch.setenv("ROVING_RUN_ID", "abc")
    restart(1)
    with roving.Pool(1):
        control._answer(["scale", 3, 0])
        control._answer(["scale", 0, None])
    with roving.Pool(1) as later:
        assert not later._report()["paused"]
    for number in (2, 3):
        restart(number)
        with roving.Pool(2, min_workers=0) as other, roving.Pool(1) as pool:
            assert pool._report() == {"min_workers": 0, "max_workers": 3, "paused": True}
            assert other._report() == {"min_workers": 0, "max_workers": 2, "paused": False}
            wait_until(has_no_workers)


def test_cancelled_futures_need_no_worker(no_other_pool):
    executor = roving.Executor(2, min_workers=0)
    control._answer(["scale", 0])
    future = executor.submit(square, 2)
    executor.shutdown(cancel_futures=True)
    assert future.cancelled()


@pytest.mark.pure
@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"min_workers": 3}, "at most the pool's size, 2, not 3"),
        ({"min_workers": -1}, "at least 0"),
        ({"min_workers": 0.5}, "whole number"),
        ({"idle_timeout": "soon"}, "span such as"),
        ({"idle_timeout": -1}, "span such as"),
        ({"idle_timeout": float("nan")}, "span such as"),
    ],
)
def test_bad_bounds_are_refused(options, problem):
    with pytest.raises(roving.UsageError, match=problem):
        roving.Pool(2, **options)


@pytest.fixture
def room_for_one(supervised, monkeypatch):
    """What the local backend cannot be made to show: an engine that runs only the first job."""

    def submit(self, spec, count):
        ids = [] if begun else real_submit(self, spec, 1)
        begun.extend(ids)
        others = [f"other-{spec.name}-{index}" for index in range(len(ids), count)]
        pending.update(others)
        return ids + others

    def status(self, ids):
        return real_status(self, set(ids) & set(begun)) | dict.fromkeys(pending, answer[0])

    def cancel(self, ids):
        pending.difference_update(ids)
        real_cancel(self, set(ids) & set(begun))

    begun, pending, answer = [], set(), [JobStatus("pending", "no room")]
    real_submit, real_status, real_cancel = (
        LocalWorkers.submit,
        LocalWorkers.status,
        LocalWorkers.cancel,
    )
    monkeypatch.setattr(worker_group, "_connected", {})
    for method in submit, status, cancel:
        monkeypatch.setattr(LocalWorkers, method.__name__, method)
    monkeypatch.setattr(LocalWorkers, "logs", lambda self, job_id: "")
    yield pending, answer
    wait_until(lambda: not pending, "the pending jobs to be withdrawn")


@pytest.mark.one_pass
def test_jobs_that_are_still_pending_are_cancelled_with_the_backlog(room_for_one, tmp_path):
    pending, _ = room_for_one
    with roving.Pool(3, min_workers=1, idle_timeout=0.2) as pool:
        results = pool.map_async(wait_for_file, [tmp_path / "go"] * 3)
        wait_until(lambda: len(pending) == 2)
        (tmp_path / "go").touch()
        results.get(PATIENCE)
        wait_until(lambda: not pending)
        assert len(roving.active_children()) == 1


@pytest.mark.one_pass
def test_a_pool_runs_with_the_workers_that_a_quota_allows(room_for_one, tmp_path):
    pending, answer = room_for_one
    answer[0] = JobStatus("ended", "was refused by a quota", permanent=True)
    pool = roving.Pool(3, wait_for_file, (tmp_path / "refused",))
    results = pool.map_async(identity, range(5))
    wait_until(lambda: pool._scheduler.worker_set._refusal and not pending)
    (tmp_path / "refused").touch()
    pool.close()
    pool.join()
    assert results.get(0) == list(range(5))
